"""Checkpoints for training frameworks: the modules `lightning`, `fabric` and `accelerate`."""
