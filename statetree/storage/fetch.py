"""Reads a box of one Zarr array: the chunks that it touches, checked, and in place if possible."""

from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..arrays.jobs import Job, require_wanted
from ..arrays.source import Array, copy
from ..errors import Damaged
from ..format import objects
from ..format.form import Form, Grid, Tile
from ..sharding.box import Box, Shape, ceil_div, cells, points, ravel
from .folder import LARGEST_REQUEST, REQUEST, Folder

_BUFFERS = 1000  # one system call takes 1,024


class ChunkRun(NamedTuple):
    """Chunks that follow each other along `axis` of an object, and so side by side in its file."""

    cell: Shape
    name: str
    first: int
    length: int
    axis: int
    shape: Shape  # of the chunks together, with their padding
    source: Any  # the index of the wanted elements in that
    target: Any  # and their index in the box that is being read
    direct: bool  # whether the chunks, end to end, are just those elements in C order
    tail: bytes  # the object's index, if it follows this run
    total: int  # the object's size


def _put(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def _runs(grid: Grid, box: Box) -> Iterator[ChunkRun]:
    most = max(1, min(REQUEST // grid.chunk_bytes, _BUFFERS // 2 - 1))
    for cell in points(cells(box, grid.object)):
        held = grid.box(cell)
        wanted = box.intersect(held) or held
        counts, span = (
            objects.chunk_counts(grid, held.shape),
            cells(wanted.within(held), grid.chunk),
        )
        axis = max((a for a, n in enumerate(counts) if n > 1), default=0)
        side, start = grid.chunk[axis], wanted.offset[axis] - held.offset[axis]
        # Chunks that are wanted in part go in runs of their own, so the rest can be read in place.
        inner = ceil_div(start, side), (start + wanted.shape[axis]) // side
        edges = sorted({span.offset[axis], *inner, span.stop[axis]})
        for corner in points(Box(span.offset, _put(span.shape, axis, 1))):
            for low, high in pairwise(edges):
                for at in range(low, high, most):
                    length, place = min(most, high - at), _put(corner, axis, at)
                    offset = tuple(i * n for i, n in zip(place, grid.chunk, strict=True))
                    covered = Box(offset, _put(grid.chunk, axis, length * side)).moved(held.offset)
                    both = covered.intersect(wanted) or covered
                    first = ravel(place, counts)
                    is_last = first + length == prod(counts)
                    yield ChunkRun(
                        cell,
                        objects.object_name(cell),
                        first,
                        length,
                        axis,
                        covered.shape,
                        both.index(covered),
                        both.index(box),
                        both == covered and (length == 1 or prod(grid.chunk[:axis]) == 1),
                        objects.index(grid.chunks, counts, grid.chunk_bytes) if is_last else b"",
                        objects.object_size(grid, held.shape),
                    )


class Span(NamedTuple):
    """A run of one of `tile`'s objects. Arrays that are alike share these."""

    run: ChunkRun
    tile: Tile
    region: Box  # the saved one, which the tile stores
    name: str  # what follows its array's key
    holders: tuple[int, ...]  # of the region
    number: int  # the object's among those of the tile, which the holders wrote in turn
    place: int  # the object's in its Zarr array, and
    objects: int  # how many that has
    offset: int  # of the run in its object
    size: int


def spans(form: Form, region: Box, tile: Tile, box: Box) -> Iterator[Span]:
    """The spans that cover `box` of `tile`."""
    grid, holders, mine = tile.grid, form.holders(region), tile.cells
    counts = cells(Box.whole(grid.shape), grid.object).shape
    stride = grid.chunk_bytes + objects.TRAILER
    for run in _runs(grid, box):
        number = ravel(Box(run.cell, ()).within(mine).offset, mine.shape)
        place = ravel(run.cell, counts), prod(counts)
        extent = run.first * stride, run.length * stride + len(run.tail)
        yield Span(run, tile, region, tile.name + run.name, holders, number, *place, *extent)


class Owner(Protocol):
    """The array that a span is read for."""

    def damaged(self, file: str, fault: Damaged) -> Exception: ...

    def check_metadata(self, span: Span) -> None: ...


class _Read(NamedTuple):
    span: Span
    into: Array
    direct: bool  # whether it can be read in place
    seal: int
    owner: Owner


# The chunks of a run, and the same as buffers: each chunk, its trailer, and any index.
_Arrived = tuple[Array, list[Any]]


class Fetch(Job):
    """One request for a range of a file. It takes in the requests that continue it."""

    __slots__ = (
        "buffers",
        "file",
        "folder",
        "group",
        "offset",
        "reads",
        "size",
        "total",
        "uncached",
    )

    def __init__(
        self,
        folder: Folder,
        file: str,
        start: int | None,
        span: Span,
        into: Array,
        seal: int,
        owner: Owner,
        once: bool,
    ) -> None:
        """`start` is where the object lies in `file`, or None if it is the whole file.

        `once` says that no other rank wants the elements of `into`.
        """
        run, size = span.run, span.size
        direct = run.direct and into.dtype == span.tile.grid.dtype and into.flags.c_contiguous
        self.folder, self.file, self.threads = folder, file, folder.threads
        self.group = id(folder), file
        self.offset, self.size = (start or 0) + span.offset, size
        self.total = run.total if start is None else None
        # The bytes that no cache need keep. Chunks that are wanted in part hold other ranks' too.
        self.uncached = size if once and (direct or _is_most(into.size, prod(run.shape))) else 0
        self.cost = size * max(folder.read_copies, once) + (0 if direct else 2 * size)
        self.buffers = 2 * run.length + 1
        self.reads = [_Read(span, into, direct, seal, owner)]

    def absorb(self, other: Job) -> bool:
        if not (
            isinstance(other, Fetch)
            and other.offset == self.offset + self.size
            and self.size + other.size <= LARGEST_REQUEST
            and self.buffers + other.buffers <= _BUFFERS
        ):
            return False
        self.reads += other.reads
        self.size += other.size
        self.uncached += other.uncached
        self.cost += other.cost
        self.buffers += other.buffers
        return True

    def run(self) -> None:
        owner = self.reads[0].owner
        try:
            once = _is_most(self.uncached, self.size)
            data = self.folder.lend(self.file, self.offset, self.size, self.total, once)
            arrived = self._read_in_place() if data is None else self._cut(data)
            require_wanted()
            for read, (values, buffers) in zip(self.reads, arrived, strict=True):
                span, into, direct, seal, owner = read
                run = span.run
                objects.check(buffers, seal, run.first)
                if run.tail and buffers[-1] != run.tail:
                    raise Damaged("has a damaged index")
                if not direct:
                    copy(into, np.moveaxis(values, 0, run.axis).reshape(run.shape)[run.source])
                elif values is not into:
                    into.reshape(-1).view(np.uint8).reshape(values.shape)[:] = values
                if self.total is not None and not run.first:
                    owner.check_metadata(span)
        except Damaged as fault:
            raise owner.damaged(self.file, fault) from None

    def _read_in_place(self) -> list[_Arrived]:
        arrived, joined = [], []
        for span, into, direct, _, _ in self.reads:
            run, grid = span.run, span.tile.grid
            values = into if direct else np.empty((run.length, *grid.chunk), grid.dtype)
            data = values.reshape(-1).view(np.uint8)
            buffers: list[Any] = []
            for chunk in (data,) if run.length == 1 else data.reshape(run.length, -1):
                buffers += chunk, bytearray(objects.TRAILER)
            if run.tail:
                buffers.append(bytearray(len(run.tail)))
            arrived.append((values, buffers))
            joined += buffers
        self.folder.read_into(self.file, self.offset, joined, self.total)
        return arrived

    def _cut(self, data: Array) -> list[_Arrived]:
        arrived, view, at = [], data.data, 0
        for span, _, direct, _, _ in self.reads:
            run, grid = span.run, span.tile.grid
            size, stride = grid.chunk_bytes, grid.chunk_bytes + objects.TRAILER
            stop = at + run.length * stride
            buffers: list[memoryview] = []
            for start in range(at, stop, stride):
                buffers += view[start : start + size], view[start + size : start + stride]
            if run.tail:
                buffers.append(view[stop : at + span.size])
            values = data[at:stop].reshape(run.length, -1)[:, :size]
            if not direct:
                values = values.view(grid.dtype).reshape(run.length, *grid.chunk)
            arrived.append((values, buffers))
            at += span.size
        return arrived


def _is_most(part: int, whole: int) -> bool:
    return 4 * part > 3 * whole
