"""The lazy arrays of other formats: one in a file, one made of pieces, and one seen flat."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from statetree.extend import (
    BLOCK,
    Array,
    Box,
    CodedPiece,
    CorruptError,
    Damaged,
    LazyArray,
    Opaque,
    Shape,
    Sharding,
    Source,
    Spec,
    as_boxes,
    blocks,
    cached_property,
    copy,
    run_jobs,
    span_jobs,
)

from ..layouts import c_strides
from .files import File

# Unwanted bytes that are cheaper to read through than to skip with another request.
_LOCAL_GAP, _REMOTE_GAP = 4 << 10, 1 << 20


class Storage:
    """`size` bytes of a file. A `crc` of 0 means that the format keeps no checksum of them."""

    def __init__(self, file: File, start: int, size: int, crc: int = 0) -> None:
        self.file, self._start, self.size, self.crc = file, start, size, crc

    @cached_property
    def start(self) -> int:
        return self._start

    @property
    def gap(self) -> int:
        return _LOCAL_GAP if self.file.is_local else _REMOTE_GAP

    def read_into(self, offset: int, buffer: Any) -> None:
        self.file.read_into(self.start + offset, buffer)

    def read(self, offset: int, count: int) -> bytes:
        self.read_into(offset, data := bytearray(count))
        return bytes(data)

    def check(self) -> None:
        crc = 0
        for at in range(0, self.size, BLOCK):
            crc = zlib.crc32(self.read(at, min(BLOCK, self.size - at)), crc)
        if self.crc and crc != self.crc:
            raise CorruptError(f"{self.file} is damaged: a tensor's bytes fail their checksum.")


class Unread(Opaque):
    """An opaque leaf whose bytes `verify` can still check."""

    def __init__(self, name: str, why: str, storage: Storage) -> None:
        super().__init__(name, why)
        self._storage = storage

    def storages(self) -> Iterator[Storage]:
        yield self._storage


class Foreign(LazyArray):
    kind = "torch"

    def storages(self) -> Iterator[Storage]:
        """The bytes that back this array."""
        return iter(())


class Strided(Foreign):
    """A view of a storage, as a torch tensor is. `offset` and `strides` count elements."""

    def __init__(
        self,
        spec: Spec,
        storage: Storage,
        offset: int = 0,
        strides: Shape | None = None,
        flags: frozenset[str] = frozenset(),  # torch's lazy "conj" and "neg"; "swap" for bytes
    ) -> None:
        self.spec, self.storage, self.offset, self.flags = spec, storage, offset, flags
        self.strides = c_strides(spec.shape) if strides is None else strides
        end = (offset + self._span(spec.shape)) * spec.dtype.itemsize
        if min((offset, *self.strides)) < 0 or (spec.size and end > storage.size):
            raise Damaged(f"an array {spec} does not fit the {storage.size:,} bytes saved for it")

    def _span(self, shape: Shape) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(shape, self.strides, strict=True))

    def storages(self) -> Iterator[Storage]:
        yield self.storage

    def read(self, box: Box, into: Array) -> None:
        storage, width, span = self.storage, self.dtype.itemsize, self._span(box.shape)
        first = self.offset + sum(i * s for i, s in zip(box.offset, self.strides, strict=True))
        start = first * width
        steps = [s if n > 1 else 0 for n, s in zip(box.shape, self.strides, strict=True)]
        in_order = all(
            n == 1 or s == c for n, s, c in zip(box.shape, steps, c_strides(box.shape), strict=True)
        )
        if in_order and into.dtype == self.dtype and into.flags.c_contiguous and not self.flags:
            storage.read_into(start, into.reshape(-1).view(np.uint8))
            return
        if span > 1:
            axis = steps.index(max(steps))
            gap = box.shape[axis] * steps[axis] - span
            if span * width > BLOCK or gap * width > storage.gap:
                for half in _halves(box, axis):
                    self.read(half, into[half.index(box)])
                return
        data = np.empty(span * width, np.uint8)
        storage.read_into(start, data)
        values: Array = np.ndarray(box.shape, self.dtype, data, 0, [s * width for s in steps])
        values = values.byteswap() if "swap" in self.flags else values
        values = np.conj(values) if "conj" in self.flags else values
        copy(into, -values if "neg" in self.flags else values)


class Pieces(Foreign):
    """An array of which each box is an array of its own. `saver` is `(rank, world size)`."""

    placed: Sharding | None = None  # if it was a DTensor, on a mesh of that one's shape

    def __init__(
        self,
        spec: Spec,
        pieces: Sequence[tuple[Box, Source]],
        saver: tuple[int, int] | None = None,
    ) -> None:
        self.spec, self.saver = spec, saver
        self.pieces = {box: piece for box, piece in pieces if box.size}
        for box, piece in self.pieces.items():
            if piece.spec.shape != box.shape or box.intersect(Box.whole(spec.shape)) != box:
                raise ValueError(f"a shard {piece.spec} does not fit {box} of {spec}")

    def storages(self) -> Iterator[Storage]:
        for piece in self.pieces.values():
            yield from piece.storages() if isinstance(piece, Foreign) else ()

    def read(self, box: Box, into: Array) -> None:
        for mine, piece in self.pieces.items():
            if both := box.intersect(mine):
                piece.read(both.within(mine), into[both.index(box)])

    def coded(self, box: Box) -> Iterator[CodedPiece]:
        for mine, piece in self.pieces.items():
            if both := box.intersect(mine):
                for found in piece.coded(both.within(mine)):
                    yield found._replace(box=found.box.moved(mine.offset))


class Reshaped(Foreign):
    """The elements of `source` from number `start` on, in another shape.

    They fill the `axes` from the last to the first: in C order, unless told otherwise.
    """

    def __init__(self, source: Source, shape: Shape, start: int = 0, axes: Shape = ()) -> None:
        self.spec, self.source, self.start = Spec(shape, source.spec.dtype), source, start
        self.axes = axes or tuple(range(len(shape)))

    def storages(self) -> Iterator[Storage]:
        return self.source.storages() if isinstance(self.source, Foreign) else iter(())

    def read(self, box: Box, into: Array) -> None:
        if not self.shape:
            return self._read_span(Box.between(0, 1), into.reshape(1))
        shape, offset, size = (tuple(each[a] for a in self.axes) for each in (self.shape, *box))
        run_jobs(span_jobs(shape, Box(offset, size), into.transpose(self.axes), self._read_span))

    def _read_span(self, span: Box, into: Array) -> None:
        for box, part in as_boxes(span.moved((self.start,)), into, self.source.spec.shape, True):
            self.source.read(box, part)


class LowBit(Foreign):
    """An array that torchao saved as codes and scales."""

    def __init__(self, spec: Spec, piece: CodedPiece, parts: Sequence[Foreign]) -> None:
        self.spec, self._piece, self._parts = spec, piece, parts

    def storages(self) -> Iterator[Storage]:
        return (storage for part in self._parts for storage in part.storages())

    def read(self, box: Box, into: Array) -> None:
        run_jobs(self._piece.jobs(box, into))

    def coded(self, box: Box) -> Iterator[CodedPiece]:
        yield self._piece


def _halves(box: Box, axis: int) -> Iterator[Box]:
    count = box.shape[axis]
    for skip, size in ((0, count // 2), (count // 2, count - count // 2)):
        offset, shape = list(box.offset), list(box.shape)
        offset[axis], shape[axis] = offset[axis] + skip, size
        yield Box(tuple(offset), tuple(shape))


def contents(source: Source) -> Iterator[memoryview]:
    """An array's bytes in C order, a block at a time."""
    for block in blocks(Box.whole(source.spec.shape), 2 * BLOCK // source.spec.dtype.itemsize):
        yield np.ascontiguousarray(source.take(block)).reshape(-1).view(np.uint8).data
