"""What the core asks of PyTorch: its array kinds, live objects, ranks and generators."""

from typing import Any

import torch

from statetree.extend import ArrayKind, Bridge, in_place

from . import fsdp1, loaders, modules, optimizers, sparse, subclasses, zero
from .devices import get_rng, set_rng, synchronize
from .dtensors import DTENSOR, is_dtensor_type
from .permuted import PERMUTED, PermutedShard
from .process import world
from .tensors import TENSOR

__all__ = ["BRIDGES", "KIND", "MAKERS", "get_rng", "kind_of", "set_rng", "synchronize", "world"]

KIND = TENSOR
MAKERS = {sparse.NAME: sparse.make, subclasses.NAME: subclasses.make}

# The first bridge that matches is used.
BRIDGES = (
    *fsdp1.BRIDGES,
    *zero.BRIDGES,
    *subclasses.BRIDGES,
    *loaders.BRIDGES,
    Bridge(sparse.is_sparse, lambda tensor, _: sparse.take_apart(tensor)),
    Bridge(
        lambda obj: isinstance(obj, torch.nn.Module), lambda m, _: modules.Module(m), is_model=True
    ),
    Bridge(lambda obj: isinstance(obj, torch.optim.Optimizer), optimizers.open_optimizer),
    Bridge(
        lambda obj: type(obj) is torch.Generator,
        lambda generator, _: in_place(generator, generator.get_state(), generator.set_state),
    ),
)


def kind_of(cls: type[Any]) -> ArrayKind | None:
    if not issubclass(cls, torch.Tensor):
        return PERMUTED if cls is PermutedShard else None
    return DTENSOR if is_dtensor_type(cls) else TENSOR


def copies_in_parallel() -> bool:
    return torch.get_num_threads() > 1
