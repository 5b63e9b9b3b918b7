"""The operations of lazy edits. Each is a function from a box to the boxes that it needs.

They are plain data and read nothing: `computed.py` follows them down to the stored arrays.
"""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, product
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..interrupts import cached_property
from ..sharding.box import Box, Shape, flat_span, unflatten
from ..sharding.spec import DType, Spec, is_float
from . import indexing
from .source import CHUNK, Array, copy, overflowed, whole_chunks


class Need(NamedTuple):
    """`box` of an operand. If `shared`, the next box of the result is likely to need it too."""

    operand: int
    box: Box
    shared: bool = False


class Operation(Protocol):
    def needs(self, box: Box) -> list[Need]:
        """What the non-empty `box` of the result is computed from."""

    def compute(self, box: Box, values: Sequence[Array]) -> Array:
        """That box, from the values of its needs. It may be a view, and must not change them."""


@dataclass(frozen=True)
class Cast:
    dtype: DType

    def needs(self, box: Box) -> list[Need]:
        return [Need(0, box)]

    def compute(self, box: Box, values: Sequence[Array]) -> Array:
        return _cast(self.dtype, values[0])


@dataclass(frozen=True)
class Elementwise:
    """`function` of operands of `shapes`, which broadcast. They take the `...` in `arguments`."""

    function: Callable[..., Any] = field(repr=False)
    name: str
    arguments: tuple[Any, ...]
    shapes: tuple[Shape, ...]

    def needs(self, box: Box) -> list[Need]:
        parts = (_broadcast_from(shape, box) for shape in self.shapes)
        return [Need(i, part, part.size < box.size) for i, part in enumerate(parts)]

    def compute(self, box: Box, values: Sequence[Array]) -> Array:
        return np.asarray(self.call(values)).reshape(box.shape)

    def call(self, values: Sequence[Array]) -> Any:
        # NumPy 1 promotes a 0-d array by its value, and might compute in too narrow a dtype.
        arrays = map(np.atleast_1d, values)
        return self.function(*(next(arrays) if x is ... else x for x in self.arguments))


@dataclass(frozen=True)
class Transpose:
    axes: Shape

    def needs(self, box: Box) -> list[Need]:
        back = sorted(range(len(self.axes)), key=self.axes.__getitem__)
        return [Need(0, Box(*(tuple(side[a] for a in back) for side in box)))]

    def compute(self, box: Box, values: Sequence[Array]) -> Array:
        return values[0].transpose(self.axes)


@dataclass(frozen=True)
class Slice:
    """The elements of an array of `spec` that lie in `ranges`, one for each axis."""

    spec: Spec
    ranges: tuple[range, ...]

    def needs(self, box: Box) -> list[Need]:
        return [Need(0, part) for part, _ in self._parts(box)]

    def compute(self, box: Box, values: Sequence[Array]) -> Array:
        steps: Any = (*(slice(None, None, each.step) for each in self.ranges), ...)
        places = [place for _, place in self._parts(box)]
        return _joined(box.shape, places, [part[steps] for part in values])

    def _parts(self, box: Box) -> Iterator[tuple[Box, tuple[slice, ...]]]:
        picks = [r[a:b] for r, a, b in zip(self.ranges, box.offset, box.stop, strict=True)]
        for place in product(*map(indexing.clusters, picks, indexing.strides(self.spec))):
            near = [each[span] for each, span in zip(picks, place, strict=True)]
            offset = tuple(min(each[0], each[-1]) for each in near)
            yield Box(offset, tuple(abs(each[-1] - each[0]) + 1 for each in near)), place


@dataclass(frozen=True)
class Concatenate:
    """Operand `i` lies from `edges[i]` up to `edges[i + 1]` on `axis`."""

    axis: int
    edges: Shape

    def needs(self, box: Box) -> list[Need]:
        start, stop, edges = box.offset[self.axis], box.stop[self.axis], self.edges
        needs = []
        for i in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
            low, high = max(start, edges[i]), min(stop, edges[i + 1])
            needs.append(Need(i, along(box, self.axis, low - edges[i], high - low)))
        return needs

    def compute(self, box: Box, values: Sequence[Array]) -> Array:
        return np.concatenate(values, self.axis) if values[1:] else values[0]


class _Run(NamedTuple):
    """`box` of one group of a reshape's axes. It lies within `span` of the group, flattened."""

    box: Box
    span: Box
    parts: list[tuple[Box, slice]]  # the boxes of the operand's axes that make up the span


@dataclass(frozen=True)
class Reshape:
    """An array of `spec` in another `shape`, in C order.

    The axes fall into groups that hold the same elements on both sides, as (12,) and (3, 4) do.
    Each group is worked out alone, so an axis that the reshape leaves alone is cut exactly.
    """

    spec: Spec
    shape: Shape

    @cached_property
    def groups(self) -> list[tuple[slice, slice]]:
        """The axes of each group: the operand's, and the result's."""
        old, new, found = self.spec.shape, self.shape, []
        a = b = 0
        while a < len(old) or b < len(new):
            i, j = min(a + 1, len(old)), min(b + 1, len(new))
            while (mine := prod(old[a:i])) != (theirs := prod(new[b:j])):
                i, j = (i + 1, j) if mine < theirs else (i, j + 1)
            found.append((slice(a, i), slice(b, j)))
            a, b = i, j
        return found

    def needs(self, box: Box) -> list[Need]:
        return [
            Need(0, _side_by_side([part for part, _ in parts]))
            for runs in self._runs(box)
            for parts in product(*(run.parts for run in runs))
        ]

    def compute(self, box: Box, values: Sequence[Array]) -> Array:
        left, places, results = iter(values), [], []
        for runs in self._runs(box):
            spans = list(product(*([span for _, span in run.parts] for run in runs)))
            parts = [next(left).reshape([s.stop - s.start for s in span]) for span in spans]
            flat = _joined(tuple(run.span.size for run in runs), spans, parts)
            wanted = _side_by_side([run.box for run in runs])
            places.append(wanted.index(box))
            results.append(self._picked(flat, wanted.shape))
        return _joined(box.shape, places, results)

    def _picked(self, flat: Array, shape: Shape) -> Array:
        """The box of `shape` in `flat`, which has an axis for the span of each group."""
        if flat.size == prod(shape):
            return flat.reshape(shape)
        flat = np.ascontiguousarray(flat)
        strides = [
            prod(flat.shape[group + 1 :]) * prod(self.shape[axis + 1 : new.stop]) * flat.itemsize
            for group, (_, new) in enumerate(self.groups)
            for axis in range(new.start, new.stop)
        ]
        return np.ndarray(shape, flat.dtype, flat.reshape(-1).view(np.uint8), 0, strides)

    def _runs(self, box: Box) -> Iterator[tuple[_Run, ...]]:
        return product(
            *(self._cut(Box(*(v[new] for v in box)), old, new) for old, new in self.groups)
        )

    def _cut(self, box: Box, old: slice, new: slice) -> list[_Run]:
        """One group's `box` as one run, unless its rows lie too far apart to read through."""
        shape = self.shape[new]
        axis = next((a for a, n in enumerate(box.shape) if n > 1), None)
        if axis is not None:
            rows = range(box.offset[axis], box.stop[axis])
            gap = prod(shape[axis + 1 :]) - flat_span(along(box, axis, 0, 1), shape).size
            if indexing.is_far(gap * prod(self.spec.shape[old.stop :]) * self.spec.dtype.itemsize):
                return [run for at in rows for run in self._cut(along(box, axis, at, 1), old, new)]
        span = flat_span(box, shape)
        return [_Run(box, span, list(unflatten(span, self.spec.shape[old])))]


@dataclass(frozen=True)
class Product:
    """`a[..., terms] @ b[..., terms, :]` in `dtype`, added to a third operand if `terms` has any
    before it. `chunks` are those of `a`."""

    a: Spec
    b: Spec
    terms: range
    chunks: Shape
    dtype: DType

    def needs(self, box: Box) -> list[Need]:
        left, right = self._factors(box)
        # A small factor is read in whole chunks, and a large one in whole rows if its chunks are:
        # so the boxes and the terms that follow need the very same.
        wide = whole_chunks(left, self.chunks, self.a.shape)
        if wide.size * self.a.dtype.itemsize > 2 * CHUNK:
            wide = along(left, len(left.shape) - 1, wide.offset[-1], wide.shape[-1])
        return [Need(0, wide, True), Need(1, right, True), *[Need(2, box)] * (self.terms.start > 0)]

    def compute(self, box: Box, values: Sequence[Array]) -> Array:
        a = values[0][self._factors(box)[0].index(self.needs(box)[0].box)]
        result: Array = np.matmul(_cast(self.dtype, a), _cast(self.dtype, values[1]))
        return np.add(result, values[2], out=result) if values[2:] else result

    def _factors(self, box: Box) -> tuple[Box, Box]:
        last, terms = len(box.shape) - 1, (self.terms.start, len(self.terms))
        return (
            _broadcast_from(self.a.shape, along(box, last, *terms)),
            _broadcast_from(self.b.shape, along(box, last - 1, *terms)),
        )


def along(box: Box, axis: int, start: int, length: int) -> Box:
    """`box` with another extent on `axis`."""
    offset, shape = list(box.offset), list(box.shape)
    offset[axis], shape[axis] = start, length
    return Box(tuple(offset), tuple(shape))


def _broadcast_from(shape: Shape, box: Box) -> Box:
    """The box of an array of `shape` that broadcasts to `box`."""
    lead = len(box.shape) - len(shape)
    sides = zip(shape, box.offset[lead:], box.shape[lead:], strict=True)
    spans = [(0, 1) if length == 1 else (at, n) for length, at, n in sides]
    return Box(tuple(at for at, _ in spans), tuple(n for _, n in spans))


def _side_by_side(boxes: Sequence[Box]) -> Box:
    """The box that has the axes of all `boxes`."""
    return Box(tuple(chain(*(b.offset for b in boxes))), tuple(chain(*(b.shape for b in boxes))))


def _joined(shape: Shape, places: Sequence[Any], parts: Sequence[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    result = np.empty(shape, parts[0].dtype)
    for place, part in zip(places, parts, strict=True):
        result[place] = part
    return result


def _cast(dtype: DType, values: Array) -> Array:
    if values.dtype == dtype:
        return values
    result = np.empty(values.shape, dtype)
    copy(result, values)
    if is_float(dtype) and dtype.itemsize < min(4, values.itemsize) and overflowed(result, values):
        text = f"Values too large for {dtype.name} became infinite or NaN."
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    return result
