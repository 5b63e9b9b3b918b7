"""Boxes: rectangular parts of an array, and the arithmetic on them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from operator import add, ne, sub
from typing import Any, NamedTuple

Shape = tuple[int, ...]

_CORNERS = 64  # a box's, on average: bounds the work that a damaged manifest can ask for


class Box(NamedTuple):
    """The elements from `offset` up to `offset + shape` on every axis."""

    offset: Shape
    shape: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), shape)

    @staticmethod
    def between(start: int, stop: int) -> "Box":
        return Box((start,), (stop - start,))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def stop(self) -> Shape:
        return tuple(map(add, self.offset, self.shape))

    def intersect(self, other: "Box") -> "Box | None":
        """The elements in both boxes, or None if there are none."""
        if self == other:
            return None if 0 in self.shape else self
        offset = tuple(map(max, self.offset, other.offset))
        shape = tuple(min(a, b) - o for a, b, o in zip(self.stop, other.stop, offset, strict=True))
        return None if min(shape) <= 0 else Box(offset, shape)

    def within(self, outer: "Box") -> "Box":
        """This box, counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.offset, outer.offset, strict=True)), self.shape)

    def moved(self, by: Shape) -> "Box":
        return Box(tuple(map(add, self.offset, by)), self.shape)

    def index(self, outer: "Box") -> tuple[Any, ...]:  # type: ignore[override]
        """The index that gives a view of this box in an array that holds `outer`."""
        inner = self.within(outer)
        return (*map(slice, inner.offset, inner.stop), ...)

    def __str__(self) -> str:
        return "[" + ", ".join(map("{}:{}".format, self.offset, self.stop)) + "]"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ravel(index: Sequence[int], shape: Sequence[int]) -> int:
    """The place of `index` in C order."""
    flat = 0
    for i, n in zip(index, shape, strict=True):
        flat = flat * n + i
    return flat


def unravel(flat: int, shape: Sequence[int]) -> Shape:
    index = []
    for n in reversed(shape):
        flat, i = divmod(flat, n)
        index.append(i)
    return tuple(reversed(index))


def flat_span(box: Box, shape: Shape) -> Box:
    """The shortest range of the flattened array that holds the non-empty `box`."""
    return Box.between(ravel(box.offset, shape), ravel([n - 1 for n in box.stop], shape) + 1)


def unflatten(span: Box, shape: Shape) -> Iterator[tuple[Box, slice]]:
    """Cut a range of the flattened array into boxes, each with its slice of the range."""
    (start,), (stop,) = span.offset, span.stop
    if not shape and stop > start:
        yield Box((), ()), slice(0, 1)
        return
    at = start
    while at < stop:
        index = unravel(at, shape)
        # The first axis on which a whole step starts here and fits gives the largest box.
        for axis in range(len(shape)):
            step = prod(shape[axis + 1 :])
            if at % step == 0 and at + step <= stop:
                break
        count = min((stop - at) // step, shape[axis] - index[axis])
        box = Box(index, (1,) * axis + (count,) + shape[axis + 1 :])
        yield box, slice(at - start, at - start + count * step)
        at += count * step


def blocks(box: Box, limit: int) -> Iterator[Box]:
    """Cut `box` into boxes of at most `limit` elements that follow each other in C order."""
    if box.size <= limit:
        if box.size:
            yield box
        return
    axis = next(a for a in range(len(box.shape)) if prod(box.shape[a + 1 :]) <= limit)
    tail = box.shape[axis + 1 :]
    step = limit // prod(tail)
    for lead in range(prod(box.shape[:axis])):
        corner = unravel(lead, box.shape[:axis])
        for at in range(0, box.shape[axis], step):
            shape = (1,) * axis + (min(step, box.shape[axis] - at),) + tail
            yield Box((*corner, at, *(0,) * len(tail)), shape).moved(box.offset)


def cells(box: Box, cell: Shape) -> Box:
    """The cells that `box` touches, in a regular grid of cells of shape `cell`."""
    first = tuple(o // c for o, c in zip(box.offset, cell, strict=True))
    counts = (ceil_div(s, c) - f for s, c, f in zip(box.stop, cell, first, strict=True))
    return Box(first, tuple(counts))


def points(box: Box) -> Iterator[Shape]:
    """Every index in `box`, in C order, without holding any axis in memory."""
    if box.size <= 1024:
        return product(*map(range, box.offset, box.stop))
    return (tuple(map(add, unravel(i, box.shape), box.offset)) for i in range(box.size))


def cover_fault(shape: Shape, boxes: Sequence[Box]) -> str | None:
    """Say where `boxes` leave a gap in an array or overlap, or None if they tile it exactly.

    How often an element is held is the running sum, along every axis, of +1 and -1 at the corners
    of the boxes. So they tile the array if and only if all corners but its own first cancel.
    """
    corners: Counter[Shape] = Counter({(0,) * len(shape): -1})
    budget = _CORNERS * len(boxes) + (1 << 16)
    for box in (box for box in boxes if box.size):
        edges = zip(box.offset, box.stop, shape, strict=True)
        sides = [(start, stop) if stop < n else (start,) for start, stop, n in edges]
        budget -= prod(map(len, sides))
        if budget < 0:
            return "are cut along too many axes to be checked"
        for corner in product(*sides):
            corners[corner] += -1 if sum(map(ne, corner, box.offset)) % 2 else 1
    first = min((corner for corner, count in corners.items() if count), default=None)
    if first is None or 0 in shape:
        return None
    ends = (
        min((c[axis] for c in corners if c[axis] > at), default=shape[axis])
        for axis, at in enumerate(first)
    )
    region = Box(first, tuple(map(sub, ends, first)))
    return f"overlap at {region}" if corners[first] > 0 else f"leave a gap at {region}"
