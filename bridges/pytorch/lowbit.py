"""torchao's low-bit optimizer state: tensor subclasses that hold codes and scales."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from statetree.extend import Array, Coded, Coding, host_values

from ..layouts import LOW_BIT_CLASSES

# Each moment has a table of its own on its device, which never changes. These are their bytes.
_tables = WeakIdKeyDictionary()


def is_coded(tensor: object) -> bool:
    kind = type(tensor)
    return kind.__name__ in LOW_BIT_CLASSES and kind.__module__.startswith("torchao.")


def read_tables(leaves: Iterable[Any]) -> None:
    """Bring the tables of these moments to the host, with one wait for the device."""
    tables = [leaf.qmap for leaf in leaves if is_coded(leaf) and hasattr(leaf, "qmap")]
    tables = [table for table in tables if table not in _tables]
    for table, values in zip(tables, host_values(tables), strict=True):
        _tables[table] = values.astype("<f4").tobytes()


def coded(tensor: Any) -> Coded:
    read_tables([tensor])
    table = _tables[tensor.qmap] if hasattr(tensor, "qmap") else None
    coding = Coding(LOW_BIT_CLASSES[type(tensor).__name__], tensor.block_size, table)
    return Coded(coding, tensor.codes.view(-1), tensor.scale, partial(_encode, tensor))


def _encode(like: Any, values: Array) -> tuple[Array, Array]:
    """Quantize whole blocks with torchao's own code, by copying them into a new state."""
    signed = {"signed": like.signed} if hasattr(like, "signed") else {}
    state = type(like).zeros(values.shape, block_size=like.block_size, device="cpu", **signed)
    state.copy_(torch.from_numpy(values))
    codes, scales = host_values([state.codes, state.scale])
    return codes, scales


def empty_like(tensor: Any) -> torch.Tensor:
    names, attributes = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name).clone() for name in names}
    new: torch.Tensor = type(tensor).__tensor_unflatten__(
        inner, attributes, tensor.shape, tensor.stride()
    )
    return new


def is_low_bit_optimizer(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer, "_new_buffer") and any(
        kind.__module__.startswith("torchao.") for kind in type(optimizer).__mro__
    )


def new_moment(optimizer: Any, parameter: torch.Tensor, key: object) -> torch.Tensor:
    """A moment as the optimizer's first step would make it: quantized if this shard qualifies."""
    moment: torch.Tensor = optimizer._new_buffer(parameter.detach(), key == "exp_avg")
    return moment
