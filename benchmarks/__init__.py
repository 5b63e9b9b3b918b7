"""Measurements of statetree beside its peers. `make bench` runs them all."""
