"""The full and sharded state dicts of FSDP2 (`fully_shard`), with or without tensor parallelism."""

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
    """A `ModelState` or `OptimizerState` as FSDP2's "full" or "sharded" dict.

    It equals what `get_model_state_dict` or `get_optimizer_state_dict` of
    `torch.distributed.checkpoint.state_dict` gives, for their `set_` functions, with new tensors.

    Every rank of the model calls this. With `rank0_only` the first of them gets a full dict, on
    the CPU, and the others None.
    """
    return convert.to_state_dict("fsdp2", state, model, optimizer, kind, rank0_only, timeout)
