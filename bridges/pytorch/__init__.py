"""What the core asks of PyTorch: its array kinds, live objects, ranks and generators."""

from typing import Any

import torch

from statetree.extend import ArrayKind, Bridge, in_place

from . import (
    engines,
    flat_modules,
    flat_optimizers,
    holders,
    loaders,
    modules,
    optimizers,
    partitions,
    sparse,
    subclasses,
    zero,
)
from .devices import synchronize
from .dtensors import DTENSOR, is_dtensor_type
from .generators import get_rng, set_rng
from .permuted import PERMUTED, PermutedShard
from .process import world
from .tensors import TENSOR

__all__ = ["BRIDGES", "KIND", "MAKERS", "get_rng", "kind_of", "set_rng", "synchronize", "world"]

KIND = TENSOR
MAKERS = {sparse.NAME: sparse.make, subclasses.NAME: subclasses.make}

# The first bridge that matches is used.
BRIDGES = (
    Bridge(partitions.is_engine, lambda engine, _: engines.Engine(engine)),
    Bridge(lambda x: type(x) is engines.Part, lambda part, _: part.live),
    Bridge(engines.is_bare_module, lambda x, _: engines.open_bare_module(x), is_model=True),
    Bridge(partitions.is_engines_optimizer, lambda x, _: engines.refuse_optimizer(x)),
    Bridge(flat_modules.is_flat_model, lambda x, _: flat_modules.FlatModule(x), is_model=True),
    Bridge(flat_optimizers.is_flat_optimizer, flat_optimizers.FlatOptimizer.open),
    Bridge(zero.is_zero, zero.Zero),
    Bridge(subclasses.is_wrapper, lambda tensor, _: subclasses.Wrapper(tensor)),
    Bridge(loaders.is_loader, lambda loader, _: loaders.open_loader(loader)),
    Bridge(sparse.is_sparse, lambda tensor, _: sparse.take_apart(tensor)),
    Bridge(lambda x: isinstance(x, torch.nn.Module), lambda x, _: modules.Module(x), is_model=True),
    Bridge(lambda obj: isinstance(obj, torch.optim.Optimizer), optimizers.Optimizer.open),
    Bridge(
        lambda obj: type(obj) is torch.Generator,
        lambda generator, _: in_place(generator, generator.get_state(), generator.set_state),
    ),
    Bridge(holders.is_optimizer_like, lambda x, _: holders.WholeOptimizer(x, x.state_dict())),
    Bridge(holders.may_hold_dtensors, holders.Holder),
)


def kind_of(cls: type[Any]) -> ArrayKind | None:
    if not issubclass(cls, torch.Tensor):
        return PERMUTED if cls is PermutedShard else None
    return DTENSOR if is_dtensor_type(cls) else TENSOR


def copies_in_parallel() -> bool:
    return torch.get_num_threads() > 1
