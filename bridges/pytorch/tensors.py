"""The array kind of torch tensors."""

import gc
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from operator import attrgetter

import numpy as np
import torch

from statetree.extend import (
    ML_DTYPES,
    Array,
    ArrayKind,
    Box,
    Copy,
    DType,
    Part,
    Spec,
    Survey,
    as_dtype,
    copy,
    dtype_name,
)

from . import devices, lowbit, subclasses, versions
from .meta import default_device

# NumPy cannot take these dtypes from torch, so their bits cross as integers.
_BITS = {getattr(torch, name): name for name in ML_DTYPES if hasattr(torch, name)}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # which torch copies faster than NumPy
_LONG = 256 << 10  # bytes from which that makes up for wrapping the target in a tensor
ORDINARY = (torch.Tensor, torch.nn.Parameter)
_INTEGERS = {1: (torch.uint8, np.uint8), 2: (torch.int16, np.int16)}


def torch_dtype(dtype: DType) -> torch.dtype:
    return versions.dtype_named(dtype_name(dtype))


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
    """Equal for tensors that share memory. Unlike a data pointer, it serves meta ones too."""
    return int(tensor.untyped_storage()._cdata)


def is_partitioned(parameter: object) -> bool:
    """Whether DeepSpeed's stage 3 holds the values of this parameter elsewhere."""
    return hasattr(parameter, "ds_tensor")


def _stands_for_partitioned(tensor: torch.Tensor) -> bool:
    """`state_dict` gives such a parameter as an empty tensor, which only its storage betrays."""
    if tensor.shape != (0,) or sys.modules.get("deepspeed") is None:
        return False
    parameters = (each for each in gc.get_objects() if type(each) is torch.nn.Parameter)
    return storage_id(tensor) in map(storage_id, filter(is_partitioned, parameters))


def swap_in(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Make `tensor` hold `data`, and stay the object that modules, ties and optimizers know."""
    data.requires_grad_(tensor.requires_grad)
    if not is_plain(tensor):  # it keeps its data in attributes
        vars(data).update(vars(tensor) | vars(data))
        torch.utils.swap_tensors(tensor, data)
        return
    # swap_tensors would take the class away too, and refuses the weakly referenced weights of RNNs.
    torch._C._swap_tensor_impl(tensor, data)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)  # setting them attaches them to the new data


def _is_expanded(tensor: torch.Tensor) -> bool:
    """Whether several of its elements are one place in memory."""
    return any(n > 1 and not s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


_spec = lru_cache(maxsize=1024)(Spec)


@lru_cache(maxsize=1024)
def _whole(shape: torch.Size, dtype: torch.dtype) -> tuple[Spec, Box]:
    return _spec(shape, dtype), Box.whole(tuple(shape))


_FACTS = attrgetter("shape", "dtype", "layout", "is_meta")


def _detached(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]


class TensorKind(ArrayKind):
    name = "torch"

    def accepts(self, array: torch.Tensor) -> bool:
        if type(array) in ORDINARY:
            return not array.is_sparse
        return not subclasses.is_wrapper(array)

    def spec(self, array: torch.Tensor) -> Spec:
        if torch.nn.parameter.is_lazy(array):
            raise TypeError("it belongs to a lazy module that has not run yet")
        if array.layout != torch.strided or array.is_nested or array.is_quantized:
            if array.is_quantized or array.is_nested:
                what = "quantized" if array.is_quantized else "nested"
                raise TypeError(f"a {what} tensor cannot be stored; save its parts instead")
            raise TypeError(f"a tensor of layout {array.layout} cannot be stored; use to_sparse()")
        if is_plain(array):
            return _spec(array.shape, array.dtype)
        if not lowbit.is_coded(array):
            raise TypeError(
                f"the tensor subclass {type(array).__name__} cannot be stored: it has no "
                "__tensor_flatten__, or lies inside a DTensor"
            )
        return _spec(array.shape, torch.float32)  # which its codes decode to exactly

    def parts(self, array: torch.Tensor) -> list[Part]:
        data = array.detach() if array.requires_grad else array
        whole = Box.whole(tuple(array.shape))
        return [Part(whole, lowbit.coded(array) if lowbit.is_coded(array) else data)]

    def describe(self, array: torch.Tensor) -> tuple[Spec, list[Part]]:
        if type(array) in ORDINARY and array.layout is torch.strided:
            if not (array.is_nested or array.is_quantized):
                spec, whole = _whole(array.shape, array.dtype)
                if not array.numel() and _stands_for_partitioned(array):
                    raise TypeError(
                        "it is the empty placeholder of a parameter that DeepSpeed has "
                        "partitioned; put the engine or its module in the tree instead"
                    )
                return spec, [Part(whole, array.detach() if array.requires_grad else array)]
        return self.spec(array), self.parts(array)

    def survey(self, arrays: list[torch.Tensor]) -> Survey | None:
        if not set(map(type, arrays)).issubset(ORDINARY):
            return None
        if "deepspeed" in sys.modules and not all(map(torch.numel, arrays)):
            return None  # each empty one must be described
        try:
            memories: list[Hashable] = [array.untyped_storage()._cdata for array in arrays]
            return Survey(list(map(_FACTS, arrays)), memories, _detached(arrays))
        except RuntimeError:  # one is nested or sparse, and `spec` will say so
            return None

    def identity(self, array: torch.Tensor) -> tuple[Hashable, ...]:
        if type(array) not in ORDINARY:
            if lowbit.is_coded(array):
                return (*self.identity(array.codes), "coded")  # type: ignore[attr-defined]
            if not is_plain(array) or torch.nn.parameter.is_lazy(array):
                return (id(array),)
        if array.layout is not torch.strided or array.is_nested:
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
        elif 0 in array.stride() and is_plain(array) and _is_expanded(array):
            array.data = torch.empty(array.shape, dtype=array.dtype, device=array.device)
        return array

    def materialize(self, array: torch.Tensor, device: torch.device) -> None:
        with torch.inference_mode(False):
            swap_in(array, torch.empty_like(array.detach(), device=device))

    def filled(self, array: torch.Tensor) -> torch.Tensor:
        if not array.is_inference():  # autograd did not see the writes through NumPy
            torch.autograd.graph.increment_version(array)
        return array

    def view(self, data: torch.Tensor) -> Array | None:
        return to_numpy(data) if data.is_cpu and not (data.is_conj() or data.is_neg()) else None

    def to_host(self, copies: Sequence[Copy]) -> None:
        queued = []
        for values, data in copies:
            if not data.is_cpu:
                queued.append((from_numpy(values), data))
            elif values.nbytes >= _LONG and data.dtype in _FLOATS:
                from_numpy(values).copy_(data)
            else:
                found = self.view(data)
                found = to_numpy(data.resolve_conj().resolve_neg()) if found is None else found
                (np.copyto if found.dtype == values.dtype else copy)(values, found)
        devices.copy(queued)

    def copier(self, arrays: list[Array]) -> Callable[[list[torch.Tensor]], object]:
        if not all(torch_dtype(dtype) in _FLOATS for dtype in {array.dtype for array in arrays}):
            return super().copier(arrays)
        with torch.inference_mode(False):
            return partial(torch._foreach_copy_, list(map(from_numpy, arrays)))

    def from_host(self, copies: Sequence[Copy]) -> None:
        devices.copy([(data, from_numpy(values)) for values, data in copies])

    def is_on_device(self, data: torch.Tensor) -> bool:
        return not data.is_cpu and devices.has_streams(data.device)

    def pin(self, memory: Array, data: torch.Tensor) -> Callable[[], object] | None:
        return devices.pin(memory, data.device)

    def hashes(self, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return devices.hashes(arrays)


TENSOR = TensorKind()
