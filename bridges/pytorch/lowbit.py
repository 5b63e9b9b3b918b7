"""torchao's low-bit optimizer state: tensor subclasses that hold codes and scales."""

from functools import partial
from typing import Any

import torch

from statetree.arrays.coding import Coded, Coding
from statetree.arrays.source import Array

_BITS = {"OptimState8bit": 8, "OptimState4bit": 4, "OptimStateFp8": 8}


def is_coded(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    return kind.__name__ in _BITS and kind.__module__.startswith("torchao.")


def coded(tensor: Any) -> Coded:
    table = getattr(tensor, "qmap", None)
    coding = Coding(
        _BITS[type(tensor).__name__],
        tensor.block_size,
        None if table is None else table.cpu().numpy().astype("<f4").tobytes(),
    )
    return Coded(coding, tensor.codes.view(-1), tensor.scale, partial(_encode, tensor))


def _encode(like: Any, values: Array) -> tuple[Array, Array]:
    """Quantize whole blocks with torchao's own code, by copying them into a new state."""
    from .tensors import TENSOR

    signed = {"signed": like.signed} if hasattr(like, "signed") else {}
    state = type(like).zeros(values.shape, block_size=like.block_size, device="cpu", **signed)
    state.copy_(torch.from_numpy(values))
    return TENSOR.fetch(state.codes), TENSOR.fetch(state.scale)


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
