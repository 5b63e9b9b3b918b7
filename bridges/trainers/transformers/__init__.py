"""Hugging Face's `Trainer` with statetree's checkpoints, and the mixin for its subclasses."""

from statetree.extend import needs_extra

with needs_extra("transformers"):
    import accelerate  # noqa: F401  (transformers would miss it only when a Trainer is built)

    from .trainer import Checkpointing, Trainer

__all__ = ["Checkpointing", "Trainer"]
