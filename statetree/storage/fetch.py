"""Reads a box of one Zarr array: the chunks that it touches, checked, and in place if possible."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..arrays.jobs import Job
from ..arrays.source import Array, copy
from ..errors import Damaged
from ..format import objects
from ..format.form import Grid
from ..sharding.box import Box, Shape, ceil_div, cells, points, ravel
from .folder import LARGEST_REQUEST, REQUEST, Folder

_BUFFERS = 1000  # one system call takes 1,024
_FEW = 8


class Run(NamedTuple):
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


def runs(grid: Grid, box: Box) -> Iterator[Run] | tuple[Run, ...]:
    """The runs that cover `box`. Layers repeat their shapes, so short lists are remembered."""
    first = _first_runs(grid, box)
    return first if len(first) < _FEW else _runs(grid, box)


@lru_cache(maxsize=256)
def _first_runs(grid: Grid, box: Box) -> tuple[Run, ...]:
    return tuple(islice(_runs(grid, box), _FEW))


def _put(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def _runs(grid: Grid, box: Box) -> Iterator[Run]:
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
                    yield Run(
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


class _Read(NamedTuple):
    grid: Grid
    run: Run
    into: Array
    direct: bool
    seal: int
    fail: Callable[[str, Damaged], Exception]


# The chunks of a run, and the same as buffers: each chunk, its trailer, and any index.
_Arrived = tuple[Array, list[Any]]


class Fetch(Job):
    """One request for a range of a file. It takes in the requests that continue it."""

    __slots__ = ("buffers", "file", "folder", "group", "offset", "once", "reads", "size", "total")

    def __init__(
        self,
        folder: Folder,
        file: str,
        start: int | None,
        grid: Grid,
        run: Run,
        into: Array,
        seal: int,
        fail: Callable[[str, Damaged], Exception],
        once: bool,
    ) -> None:
        """`start` is where the object lies in `file`, or None if it is the whole file.

        `once` says that no other rank wants the elements of `into`.
        """
        direct = run.direct and into.dtype == grid.dtype and into.flags.c_contiguous
        stride = grid.chunk_bytes + objects.TRAILER
        self.folder, self.file, self.threads = folder, file, folder.threads
        self.group = id(folder), file
        self.offset = (start or 0) + run.first * stride
        self.size = run.length * stride + len(run.tail)
        self.total = run.total if start is None else None
        # Chunks that are wanted in part hold other ranks' elements too.
        self.once = self.size if once and _is_most(into.size, prod(run.shape)) else 0
        self.cost = self.size * max(folder.read_copies, once) + (0 if direct else 2 * self.size)
        self.buffers = 2 * run.length + 1
        self.reads = [_Read(grid, run, into, direct, seal, fail)]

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
        self.once += other.once
        self.cost += other.cost
        self.buffers += other.buffers
        return True

    def run(self) -> None:
        read = self.reads[0]
        try:
            once = _is_most(self.once, self.size)
            data = self.folder.lend(self.file, self.offset, self.size, self.total, once)
            arrived = self._read_in_place() if data is None else self._cut(data)
            for read, (values, buffers) in zip(self.reads, arrived, strict=True):
                run = read.run
                objects.check(buffers, read.seal, run.first)
                if run.tail and buffers[-1] != run.tail:
                    raise Damaged("has a damaged index")
                if not read.direct:
                    copy(read.into, np.moveaxis(values, 0, run.axis).reshape(run.shape)[run.source])
                elif values is not read.into:
                    objects.as_bytes(read.into).reshape(values.shape)[:] = values
        except Damaged as fault:
            raise read.fail(self.file, fault) from None

    def _read_in_place(self) -> list[_Arrived]:
        staged = (
            r.into if r.direct else np.empty((r.run.length, *r.grid.chunk), r.grid.dtype)
            for r in self.reads
        )
        arrived = [(x, _buffers(r.run, x)) for r, x in zip(self.reads, staged, strict=True)]
        joined = [buffer for _, buffers in arrived for buffer in buffers]
        self.folder.read_into(self.file, self.offset, joined, self.total)
        return arrived

    def _cut(self, data: Array) -> Iterator[_Arrived]:
        for grid, run, _, direct, _, _ in self.reads:
            size = grid.chunk_bytes
            stop = run.length * (size + objects.TRAILER)
            rows = data[:stop].reshape(run.length, -1)
            buffers = [part for row in rows for part in (row[:size], row[size:].data)]
            tail, data = data[stop : stop + len(run.tail)], data[stop + len(run.tail) :]
            values = rows[:, :size]
            if not direct:
                values = values.view(grid.dtype).reshape(run.length, *grid.chunk)
            yield values, [*buffers, tail.data] if run.tail else buffers


def _is_most(part: int, whole: int) -> bool:
    return 4 * part > 3 * whole


def _buffers(run: Run, values: Array) -> list[Any]:
    data = objects.as_bytes(values)
    buffers: list[Any] = []
    for chunk in (data,) if run.length == 1 else data.reshape(run.length, -1):
        buffers += chunk, bytearray(objects.TRAILER)
    return [*buffers, bytearray(len(run.tail))] if run.tail else buffers
