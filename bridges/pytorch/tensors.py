"""The array kind of torch tensors."""

from collections.abc import Hashable

import numpy as np
import torch

from statetree.arrays.kinds import ArrayKind, Part
from statetree.arrays.source import Array
from statetree.sharding.box import Box
from statetree.sharding.dtypes import ML_DTYPES, DType, as_dtype, dtype_name
from statetree.sharding.spec import Spec

from . import lowbit

# NumPy cannot take these dtypes from torch, so their bits cross as integers.
_BITS = {getattr(torch, name): name for name in ML_DTYPES if hasattr(torch, name)}
_INTEGERS = {1: (torch.uint8, np.uint8), 2: (torch.int16, np.int16)}


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype_name(dtype))
    return found


def to_numpy(tensor: torch.Tensor) -> Array:
    """A view of a plain CPU tensor's memory."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype not in _BITS:
        return tensor.numpy()
    return tensor.view(_INTEGERS[tensor.itemsize][0]).numpy().view(as_dtype(tensor.dtype))


def from_numpy(values: Array) -> torch.Tensor:
    if not values.flags.writeable or min(values.strides, default=0) < 0:
        values = values.copy()
    dtype = torch_dtype(values.dtype)
    if dtype not in _BITS:
        return torch.from_numpy(values)
    return torch.from_numpy(values.view(_INTEGERS[values.itemsize][1])).view(dtype)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are in its own storage, rather than in tensors that it wraps."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory. Unlike a data pointer, it serves meta and empty ones too."""
    return int(tensor.untyped_storage()._cdata)


def swap_in(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Make `tensor` hold `data`, and stay the object that modules, ties and optimizers know."""
    with torch.inference_mode(False):
        if isinstance(tensor, torch.nn.Parameter):
            data = torch.nn.Parameter(data, tensor.requires_grad)
        else:
            data.requires_grad_(tensor.requires_grad)
    vars(data).update(vars(tensor))
    torch.utils.swap_tensors(tensor, data)  # type: ignore[no-untyped-call]


def default_device() -> torch.device:
    device = torch.get_default_device()
    return torch.device("cpu") if device.type == "meta" else device


class TensorKind(ArrayKind):
    name = "torch"

    def spec(self, array: torch.Tensor) -> Spec:
        if isinstance(array, torch.nn.parameter.UninitializedTensorMixin):
            raise TypeError("it belongs to a lazy module that has not run yet")
        if array.layout != torch.strided or array.is_nested or array.is_quantized:
            raise TypeError(
                f"a {'quantized' if array.is_quantized else 'nested or sparse'} tensor cannot be stored here"
            )
        if not is_plain(array) and not lowbit.is_coded(array):
            raise TypeError(f"the tensor subclass {type(array).__name__} cannot be stored here")
        return Spec(array.shape, array.dtype)

    def parts(self, array: torch.Tensor) -> list[Part]:
        data = array.detach() if array.requires_grad else array
        return [
            Part(
                Box.whole(tuple(array.shape)),
                lowbit.coded(array) if lowbit.is_coded(array) else data,
            )
        ]

    def identity(self, array: torch.Tensor) -> tuple[Hashable, ...]:
        if lowbit.is_coded(array):
            return (*self.identity(array.codes), "coded")  # type: ignore[attr-defined]
        if (
            not is_plain(array)
            or array.layout != torch.strided
            or array.is_nested
            or torch.nn.parameter.is_lazy(array)
        ):
            return (id(array),)
        view = array.storage_offset(), array.shape, array.stride(), array.dtype
        return storage_id(array), *view, array.is_conj(), array.is_neg()

    def has_data(self, array: torch.Tensor) -> bool:
        return not array.is_meta

    def empty(self, spec: Spec, like: torch.Tensor | None = None) -> torch.Tensor:
        if like is not None and lowbit.is_coded(like) and tuple(like.shape) == spec.shape:
            return lowbit.empty_like(like)
        device = torch.device("cpu") if like is None or like.is_meta else like.device
        return torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=device)

    def writable(self, array: torch.Tensor) -> torch.Tensor:
        if array.is_meta:
            self.materialize(array, default_device())
        elif is_plain(array) and any(
            n > 1 and not s for n, s in zip(array.shape, array.stride(), strict=True)
        ):
            array.data = torch.empty(
                array.shape, dtype=array.dtype, device=array.device
            )  # it was expanded
        return array

    def materialize(self, array: torch.Tensor, device: torch.device) -> None:
        swap_in(array, torch.empty_like(array.detach(), device=device))

    def filled(self, array: torch.Tensor) -> torch.Tensor:
        if not array.is_inference():  # autograd did not see the writes through NumPy
            torch.autograd.graph.increment_version(array)
        return array

    def view(self, data: torch.Tensor) -> Array | None:
        return to_numpy(data) if data.is_cpu and not (data.is_conj() or data.is_neg()) else None

    def fetch(self, data: torch.Tensor) -> Array:
        return to_numpy(data.detach().resolve_conj().resolve_neg().cpu())

    def put(self, data: torch.Tensor, values: Array) -> None:
        with torch.inference_mode(data.is_inference()), torch.no_grad():
            data.copy_(from_numpy(values))


TENSOR = TensorKind()
