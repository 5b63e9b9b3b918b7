"""The state dicts of an unsharded PyTorch model and its optimizer: bare, compiled or under DDP."""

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
    """A `ModelState` or `OptimizerState` as the dict that `load_state_dict` takes.

    It equals `model.state_dict()` or `optimizer.state_dict()` for that state, with new tensors on
    the CPU. `kind="named"` keys an optimizer's parameters by name, not by position.

    If the state or the model spans several ranks, all of them call this. With `rank0_only` the
    first of them gets the dict, and the others None.
    """
    return convert.to_state_dict("plain", state, model, optimizer, kind, rank0_only, timeout)
