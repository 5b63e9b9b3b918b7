"""The full, sharded and local state dicts of FSDP1 (`FullyShardedDataParallel`)."""

from typing import Any

from torch import nn

from statetree.extend import TIMEOUT

from .dicts import convert
from .dicts.convert import from_state_dict

__all__ = ["from_state_dict", "to_state_dict"]


def to_state_dict(
    state: Any,
    model: nn.Module,
    optimizer: Any = None,
    kind: str = "full",
    *,
    rank0_only: bool = False,
    timeout: float = TIMEOUT,
) -> Any:
    """A `ModelState` or `OptimizerState` as FSDP1's "full", "sharded" or "local" dict.

    It equals FSDP1's own under that `StateDictType`, and has new tensors. A full or sharded
    optimizer dict is that of `FSDP.optim_state_dict`, for `FSDP.optim_state_dict_to_load`; a local
    one is `optimizer.state_dict()`, for `optimizer.load_state_dict`.

    Every rank of the model calls this. With `rank0_only` the first of them gets a full dict, on
    the CPU, and the others None.
    """
    return convert.to_state_dict("fsdp1", state, model, optimizer, kind, rank0_only, timeout)
