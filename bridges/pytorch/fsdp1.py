"""The bridges for FSDP1 and fairscale's FSDP. They gather nothing: each rank has flat ranges."""

from statetree.extend import Bridge

from .flat_modules import FlatModule, is_flat_model
from .flat_optimizers import FlatOptimizer, is_flat_optimizer
from .optimizers import open_optimizer

BRIDGES = (
    Bridge(is_flat_model, lambda module, _: FlatModule(module), is_model=True),
    Bridge(is_flat_optimizer, lambda opt, owners: open_optimizer(opt, owners, FlatOptimizer)),
)
