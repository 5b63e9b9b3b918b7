"""NumPy's functions on sources, with NumPy's arguments. Each gives a source, and reads nothing.

NumPy itself judges the arguments and finds the dtypes, on arrays that take no memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from operator import index as as_int
from typing import Any

import numpy as np

from ..sharding.box import Box, Shape, blocks
from ..sharding.spec import DType, Spec
from . import indexing
from .computed import Computed, products
from .operations import Cast, Concatenate, Elementwise, Product, Reshape, Slice, Transpose
from .source import CHUNK, Array, Source, row_chunk, widened

_TERMS = 256  # of a matrix product, the fewest that are summed at once
_PRODUCTS = 3  # in a row, that stay lazy


class NotLazy(Exception):
    """These arguments need NumPy's own function, on the values."""


def cast(x: Source, dtype: DType) -> Source:
    if dtype == x.spec.dtype:
        return x
    return Computed(Cast(dtype), [x], Spec(x.spec.shape, dtype), _chunks(x))


def elementwise(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Source:
    arrays = [x for x in arguments if isinstance(x, Source)]
    operation = Elementwise(
        partial(function, **options),
        f"{function.__name__}{options}",
        tuple(... if isinstance(x, Source) else x for x in arguments),
        tuple(x.spec.shape for x in arrays),
    )
    shape = np.broadcast_shapes(*operation.shapes)
    spec = Spec(shape, operation.call([np.empty(0, x.spec.dtype) for x in arrays]).dtype)
    # Blocks follow the stored operand, if another is in memory or is a product of small ones.
    whole = [x for x in arrays if x.spec.shape == shape and x.chunks]
    chunks = _chunks(min(whole, key=products)) if whole else row_chunk(spec)
    return Computed(operation, arrays, spec, chunks)


def rearrange(function: Callable[..., Array], x: Source, /, *args: Any, **options: Any) -> Source:
    """For a `function` that only puts axes in another order, such as `np.swapaxes`."""
    numbered = function(_hollow(tuple(range(len(x.spec.shape)))), *args, **options)
    axes, chunks = numbered.shape, _chunks(x)
    spec = Spec([x.spec.shape[a] for a in axes], x.spec.dtype)
    return Computed(Transpose(axes), [x], spec, tuple(chunks[a] for a in axes))


def reshape(function: Callable[..., Array], x: Source, /, *args: Any, **options: Any) -> Source:
    """For a `function` that only gives the elements another shape, such as `np.squeeze`."""
    orders = [each for each in (*args, options.get("order")) if isinstance(each, str)]
    if orders not in ([], ["C"]) or options.get("copy"):
        raise NotLazy
    return _reshaped(x, function(_hollow(x.spec.shape), *args, **options).shape)


def _reshaped(x: Source, shape: Shape) -> Source:
    if shape == x.spec.shape:
        return x
    operation, chunks = Reshape(Spec(x.spec.shape, x.spec.dtype), shape), shape
    if x.spec.size:
        # In each group of axes, as many elements as one of the operand's chunks reaches across.
        chunks, old_chunks = (), _chunks(x)
        for old, new in operation.groups:
            sides, lengths = old_chunks[old], x.spec.shape[old]
            first = next((a for a, n in enumerate(sides) if n > 1), len(sides))
            reach = prod(sides[first : first + 1]) * prod(lengths[first + 1 :])
            chunks += next(blocks(Box.whole(shape[new]), reach)).shape
    return Computed(operation, [x], Spec(shape, x.spec.dtype), chunks)


def getitem(x: Source, key: Any) -> Source:
    """`x[key]`, for a key of integers, slices, `...` and None."""
    shape = np.shape(_hollow(x.spec.shape)[key])
    picks, rest = indexing.split(key, x.spec.shape)
    items = [item for item in rest if item is not None]
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [0] * (len(picks) - len(items) + (... in items))
    ranges = tuple(
        each[item] if isinstance(item, slice) else each
        for each, item in zip(picks, items, strict=True)
        if isinstance(each, range)
    )
    chunks = tuple(n // abs(each.step) for n, each in zip(_chunks(x), ranges, strict=True))
    spec = Spec(tuple(map(len, ranges)), x.spec.dtype)
    sliced = Computed(Slice(Spec(x.spec.shape, x.spec.dtype), ranges), [x], spec, chunks)
    return _reshaped(sliced, shape)


def concatenate(arrays: Sequence[Source], /, axis: int | None = 0, *, dtype: Any = None) -> Source:
    _require_sources(arrays)
    if axis is None:
        arrays, axis = [_reshaped(x, (x.spec.size,)) for x in arrays], 0
    ndim = len(arrays[0].spec.shape)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    axis = as_int(axis) % ndim
    empty = [
        np.empty([0 if a == axis else n for a, n in enumerate(x.spec.shape)], x.spec.dtype)
        for x in arrays
    ]
    joined = np.concatenate(empty, axis, dtype=dtype)
    edges = tuple(accumulate((x.spec.shape[axis] for x in arrays), initial=0))
    spec = Spec((*joined.shape[:axis], edges[-1], *joined.shape[axis + 1 :]), joined.dtype)
    chunks = _chunks(max(arrays, key=lambda x: (bool(x.chunks), x.spec.size)))
    return Computed(Concatenate(axis, edges), [cast(x, spec.dtype) for x in arrays], spec, chunks)


def stack(arrays: Sequence[Source], /, axis: int = 0, *, dtype: Any = None) -> Source:
    _require_sources(arrays)
    if len({x.spec.shape for x in arrays}) > 1:
        shapes = ", ".join(map(str, dict.fromkeys(x.spec.shape for x in arrays)))
        raise ValueError(f"All arrays to stack must have the same shape, got {shapes}.")
    return concatenate([reshape(np.expand_dims, x, axis) for x in arrays], axis, dtype=dtype)


def vstack(arrays: Sequence[Source], /, dtype: Any = None) -> Source:
    _require_sources(arrays)
    return concatenate([reshape(np.atleast_2d, x) for x in arrays], 0, dtype=dtype)


def hstack(arrays: Sequence[Source], /, dtype: Any = None) -> Source:
    _require_sources(arrays)
    arrays = [reshape(np.atleast_1d, x) for x in arrays]
    return concatenate(arrays, int(len(arrays[0].spec.shape) > 1), dtype=dtype)


def matmul(a: Source, b: Source, /) -> Source:
    """A long sum is cut into a chain of short ones, so that no block needs all of `b` at once."""
    _require_sources([a, b])
    left, right = a.spec.shape, b.spec.shape
    if not left or not right or left[-1] != right[max(0, len(right) - 2)]:
        raise ValueError(f"There is no matrix product of {a.spec} and {b.spec}.")
    # Each block works `b` out again. Where that is a large product, the costs would multiply.
    is_costly = products(b) and b.spec.nbytes > 4 * CHUNK
    if is_costly or max(products(a), products(b)) >= _PRODUCTS or not left[-1]:
        raise NotLazy
    a = a if left[1:] else _reshaped(a, (1, *left))
    b = b if right[1:] else _reshaped(b, (*right, 1))
    batch = np.broadcast_shapes(left[:-2], right[:-2])
    found = np.matmul(*(np.empty((0, 0), x.spec.dtype) for x in (a, b)))
    spec = Spec((*batch, a.spec.shape[-2], b.spec.shape[-1]), widened(found).dtype)
    step = max(_TERMS, 4 * CHUNK // max(1, b.spec.shape[-1] * b.spec.dtype.itemsize))
    total: list[Source] = []
    for start in range(0, left[-1], step):
        terms = range(start, min(start + step, left[-1]))
        operation = Product(a.spec, b.spec, terms, _chunks(a), spec.dtype)
        total = [Computed(operation, [a, b, *total], spec, row_chunk(spec))]
    shape = (*batch, *left[-2:-1], *(right[-1:] if right[1:] else ()))
    return _reshaped(cast(total[0], found.dtype), shape)


def dot(a: Source, b: Source, /) -> Source:
    _require_sources([a, b])
    if not all(0 < len(x.spec.shape) < 3 and x.spec.dtype.itemsize > 2 for x in (a, b)):
        raise NotLazy
    return matmul(a, b)


def where(condition: Any, /, *choices: Any) -> Source:
    if len(choices) != 2 or any(isinstance(x, list | tuple) for x in (condition, *choices)):
        raise NotLazy
    return elementwise(np.where, condition, *choices)


def _require_sources(arrays: Any) -> None:
    if not isinstance(arrays, list | tuple) or not all(isinstance(x, Source) for x in arrays):
        raise NotLazy


def _hollow(shape: Shape) -> Array:
    return np.broadcast_to(np.empty((), []), shape)


def _chunks(x: Source) -> Shape:
    return x.chunks or row_chunk(x.spec)


METHODS: dict[str, Callable[..., Source]] = {
    **{name: partial(rearrange, getattr(np.ndarray, name)) for name in ("swapaxes", "transpose")},
    **{name: partial(reshape, getattr(np.ndarray, name)) for name in ("reshape", "squeeze")},
    **dict.fromkeys(("flatten", "ravel"), partial(reshape, lambda x, order="C": x.reshape(-1))),
}
# Each with how many of its first arguments are arrays. `np.split` and its kin, `np.flip` and some
# others are lazy through slicing and the methods above.
FUNCTIONS: dict[Callable[..., Any], tuple[Callable[..., Source], int]] = {
    **{f: (partial(rearrange, f), 1) for f in (np.moveaxis, np.swapaxes, np.transpose)},
    **{f: (partial(reshape, f), 1) for f in (np.expand_dims, np.reshape, np.squeeze)},
    np.ravel: (METHODS["ravel"], 1),
    np.concatenate: (concatenate, 1),
    np.stack: (stack, 1),
    np.vstack: (vstack, 1),
    np.hstack: (hstack, 1),
    np.dot: (dot, 2),
    np.where: (where, 3),
}
