"""The source protocol: an array that can be read box by box, wherever it lives."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import prod
from operator import mul
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..sharding.box import Box, Shape, blocks, cells, flat_span, unflatten
from ..sharding.spec import Spec, is_float
from .jobs import BLOCK, THREADS, Job, run_jobs

if TYPE_CHECKING:
    from .coding import CodedPiece

Array = NDArray[Any]

CHUNK = 1 << 19  # bytes: the least that a slice costs, and what two ranks read twice at a new cut


class Source:
    """Has a `spec` and `read`. The other methods are there to be overridden for speed or safety.

    `kind` names the type that loading gives: "numpy", "torch" or "jax".
    """

    __slots__ = ()
    spec: Spec
    kind: str = "numpy"

    @property
    def chunks(self) -> Shape | None:
        """The cell of a regular grid whose cells are read whole, if there is one."""
        return None

    @property
    def threads(self) -> int:
        """How many reads are worth having under way at once."""
        return THREADS

    def read(self, box: Box, into: Array) -> None:
        """Write the non-empty `box` into `into`, which may have any strides and another dtype.

        Several threads may call this at once.
        """
        raise NotImplementedError

    def jobs(self, region: Box, into: Array, flat: bool = False) -> Iterable[Job]:
        """`read` as jobs. If `flat`, the region is a range of the flattened array."""
        for box, target in as_boxes(region, into, self.spec.shape, flat):
            for block in blocks(box, BLOCK // 8):
                cost = block.size * self.spec.dtype.itemsize
                yield Job(cost, partial(self.read, block, target[block.index(box)]))

    def take(self, region: Box, flat: bool = False) -> Array:
        """The values in `region`. They may be the array's own memory: do not write to them."""
        values = np.empty(region.shape, self.spec.dtype)
        run_jobs(self.jobs(region, values, flat))
        return values

    def read_once(self) -> "Source":
        """The same array, for a reader whose part of it no other process will want soon."""
        return self

    def lacks(self, box: Box) -> bool:
        """Whether some of `box` is out of this process's reach."""
        return False

    def coded(self, box: Box) -> "Iterator[CodedPiece]":
        """The low-bit pieces that touch `box`."""
        return iter(())

    def regions(self) -> list[Box]:
        """The pieces in which an array that has low-bit ones is stored, plain ones too."""
        return [Box.whole(self.spec.shape)]

    def probe(self) -> None:
        """Raise, cheaply, if the data cannot back the shape. Called before a large allocation."""


def as_boxes(region: Box, data: Any, shape: Shape, flat: bool) -> Iterator[tuple[Box, Any]]:
    """A region as non-empty boxes of the array, each with its view of the region's `data`."""
    if flat:
        for box, span in unflatten(region, shape):
            yield box, data[span].reshape(box.shape)
    elif region.size:
        yield region, data


def row_chunk(spec: Spec) -> Shape:
    """A chunk for an array that has none and lies in C order."""
    whole = Box.whole(tuple(max(1, n) for n in spec.shape))
    return next(blocks(whole, CHUNK // spec.dtype.itemsize)).shape


def whole_chunks(box: Box, chunk: Shape, shape: Shape) -> Box:
    """The chunks that the non-empty `box` touches, in an array of `shape`."""
    wide = Box(*(tuple(map(mul, numbers, chunk)) for numbers in cells(box, chunk)))
    return wide.intersect(Box.whole(shape)) or box


def chunk_blocks(box: Box, chunk: Shape, limit: int) -> Iterator[Box]:
    """Cut `box` between chunks, into blocks of one chunk or of at most `limit` elements."""
    for span in blocks(cells(box, chunk), max(1, limit // prod(chunk))):
        block = Box(*(tuple(map(mul, numbers, chunk)) for numbers in span))
        yield block.intersect(box) or block


def copy(into: Array, values: Array) -> None:
    with np.errstate(all="ignore"):
        kinds = into.dtype.kind, values.dtype.kind
        if into.dtype != values.dtype and values.dtype.itemsize < 4 and "V" in kinds:
            values = values.astype(np.float32)  # not every pair of small floats has a cast
        np.copyto(into, values, casting="unsafe")


def widened(values: Array) -> Array:
    """Floats narrower than float32 as float32. NumPy would sum them in their own few digits."""
    return values.astype(np.float32) if values.itemsize < 4 and is_float(values.dtype) else values


def overflowed(result: Array, values: Array) -> bool:
    """Whether a cast of `values` to floats made a finite one infinite or NaN."""
    finite = np.isfinite(result)
    return not finite.all() and bool(np.isfinite(values[~finite]).any())


def same_values(a: Source, b: Source, boxes: Iterable[Box]) -> bool:
    """Whether two arrays of one shape agree in `boxes`: bit for bit, if they have one dtype."""
    parts = (block for box in boxes for block in blocks(box, BLOCK // 8))
    if a.spec.dtype != b.spec.dtype:
        return all(np.array_equal(a.take(part), b.take(part)) for part in parts)
    return all(a.take(part).tobytes() == b.take(part).tobytes() for part in parts)


def span_jobs(
    shape: Shape, box: Box, into: Array, read_span: Callable[[Box, Array], None]
) -> Iterator[Job]:
    """Jobs that read `box` of an array of `shape` that can only be read by flat ranges."""
    lead = next((a for a, n in enumerate(box.shape) if n > 1), len(shape) - 1) + 1
    wide = Box(box.offset[:lead] + (0,) * len(shape[lead:]), box.shape[:lead] + shape[lead:])

    def read(block: Box, wanted: Box) -> None:
        values = np.empty(block.size, into.dtype)
        read_span(flat_span(block, shape), values)
        into[wanted.index(box)] = values.reshape(block.shape)[wanted.index(block)]

    for block in blocks(wide, BLOCK // 8):
        if wanted := block.intersect(box):
            yield Job(block.size * 16, partial(read, block, wanted))
