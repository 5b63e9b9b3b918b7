"""A tensor over a lazy array, so that PyTorch code can rearrange it and read nothing."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from statetree.extend import EditedArray, InlineArray, LazyArray, Source, Spec, as_dtype, lazily

from ..tensors import to_numpy, torch_dtype


class LazyTensor(torch.Tensor):
    """Takes the operations that move elements or cast them. Any other is an error that names it."""

    array: LazyArray

    @staticmethod
    def __new__(cls, source: Source) -> "LazyTensor":
        shape, dtype = source.spec.shape, torch_dtype(source.spec.dtype)
        cpu = torch.device("cpu")  # whatever the default device
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=cpu)
        tensor.array = source if isinstance(source, LazyArray) else EditedArray(source, source.kind)
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        edit = _EDITS.get(operator.overloadpacket.__name__)
        if edit is None or operator is torch.ops.aten.view.dtype:  # which reinterprets bits
            raise NotImplementedError(f"{operator} is not supported on a lazy array")
        # PyTorch itself judges the arguments and gives the shapes, on tensors without data.
        empty = tree_map_only(torch.Tensor, _on_meta, args)
        like = operator(*empty, **{k: v for k, v in (options or {}).items() if k != "device"})
        result = lazily(edit, like, *tree_map_only(torch.Tensor, array_of, args))
        return list(map(cls, result)) if isinstance(result, list) else cls(result)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.array)


def array_of(tensor: torch.Tensor) -> LazyArray:
    return tensor.array if isinstance(tensor, LazyTensor) else _in_memory(to_numpy(tensor))


def _in_memory(values: Any) -> LazyArray:
    return InlineArray(Spec(values.shape, values.dtype), "torch", values)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _along(x: Any, dim: int, key: slice) -> Any:
    return x if key == slice(None) else x[(slice(None),) * (dim % x.ndim) + (key,)]


def _split(likes: Sequence[torch.Tensor], x: Any, sizes: Any, dim: int = 0) -> list[Any]:
    edges = accumulate((like.shape[dim] for like in likes), initial=0)
    return [_along(x, dim, slice(*span)) for span in pairwise(edges)]


def _select(like: torch.Tensor, x: Any, dim: int, index: int) -> Any:
    return _along(x, dim, slice(index, index + 1 or None)).reshape(tuple(like.shape))


def _index(like: torch.Tensor, x: Any, indices: Sequence[Any]) -> Any:
    *before, picked = indices
    if any(index is not None for index in before) or picked.ndim != 1 or picked.dtype.kind != "i":
        raise NotImplementedError("a lazy array takes only one list of integers as an index")
    spans = (slice(at, at + 1 or None) for at in picked.values.tolist())
    return np.concatenate([_along(x, len(before), span) for span in spans], len(before))


def _zeros(like: torch.Tensor, *_: Any) -> Any:
    return _in_memory(np.broadcast_to(np.zeros((), as_dtype(like.dtype)), like.shape))


def _cast(like: torch.Tensor, x: Any) -> Any:
    return x.astype(like.dtype)


def _reshape(like: torch.Tensor, x: Any, *_: Any) -> Any:
    return x.reshape(tuple(like.shape))


# By the name of ATen's operator. Each takes a meta tensor like the result, and then its arguments.
_EDITS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "detach", "_to_copy"), _cast),
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    "t": lambda _, x: x.transpose(),
    "transpose": lambda _, x, a, b: x.swapaxes(a, b),
    "permute": lambda _, x, dims: x.transpose(dims),
    "slice": lambda _, x, dim=0, *span: _along(x, dim, slice(*(*span, None, None)[:3])),
    "select": _select,
    "unbind": lambda likes, x, dim=0: [_select(like, x, dim, i) for i, like in enumerate(likes)],
    "index": _index,
    "cat": lambda like, xs, dim=0: np.concatenate([_cast(like, x) for x in xs], dim),
    "stack": lambda like, xs, dim=0: np.stack([_cast(like, x) for x in xs], dim),
    "new_zeros": _zeros,
}
