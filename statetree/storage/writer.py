"""Turns a rank's share of the objects into jobs that write them, in either layout."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ..arrays.jobs import THREADS, Job
from ..arrays.source import Array, Source
from ..arrays.staging import HUGE, new_pages
from ..format import objects
from ..format.form import Write
from ..format.manifest import Manifest, folder_name
from ..format.objects import (
    PACK,
    ZARR_JSON,
    fill_packs,
    group_json,
    index_name,
    pack_name,
    parent_groups,
    tile_json,
)
from ..sharding.box import Box
from ..tree.values import Doc, dumps
from .folder import Folder

_LARGE = 1 << 20
_LONG = 64 << 10
_ROOM = 16 << 20  # what a job for an object of the usual size holds


def origin(write: Write, source: Source) -> tuple[Source, Box, bool]:
    """Where the object's values are: a source, its region, and whether that is a flat range."""
    entry, region, tile, cell = write
    box = tile.grid.box(cell)
    if not entry.form.pieces:
        return source, box, False
    part = tile.name[1:].partition("/")[2]
    if part:
        piece = next(source.coded(region))
        return piece.codes if part == "codes" else piece.scales, box, False
    return source, box.moved(region.offset), entry.form.flat


def write_jobs(
    folder: Folder,
    manifest: Manifest,
    writes: Sequence[Write],
    take: Callable[[Sequence[int]], list[Array]],
    rank: int,
    turn: slice,
    memory: int,
) -> Iterator[Job]:
    """Jobs that store `writes`; `take` gives the values of those with the given numbers.

    `turn` picks this rank's share of the groups' metadata. A job may hold its bytes twice:
    staged from a device or another source, and joined.
    """
    prefix = folder_name(manifest.generation)
    keys = [f"{w.entry.key}{w.tile.name}{objects.object_name(w.cell)}" for w in writes]
    sizes = [objects.object_size(w.tile.grid, w.tile.grid.box(w.cell).shape) for w in writes]
    pack = min(PACK, memory // 8)
    at_once = max(THREADS, min(folder.threads, memory // _ROOM))
    spares = [new_pages(pack, HUGE) for _ in range(at_once)]

    def encoded(i: int, values: Array) -> list[Any]:
        # A low-bit array's plain pieces may be held in a narrower float than it is stored in.
        grid = writes[i].tile.grid
        held = values.astype(grid.dtype, copy=False)
        return objects.encode(held, grid, objects.seal(manifest.id, keys[i]))

    def store(name: str, numbers: list[int]) -> Job:
        def work() -> None:
            buffers = [b for parts in map(encoded, numbers, take(numbers)) for b in parts]
            with _joined(buffers, spares) as data:
                buffers.clear()  # frees the staged values for the next job, while this one writes
                folder.write(f"{prefix}/{name}", data)

        return Job(2 * sum(sizes[i] for i in numbers), work, folder.threads)

    def small(name: str, data: bytes) -> Job:
        return Job(len(data), partial(folder.write, f"{prefix}/{name}", data), folder.threads)

    if turn.start == 0:
        yield small(ZARR_JSON, dumps(root_group(manifest)))
    if manifest.layout == "packed":
        listed = zip(keys, sizes, range(len(writes)), strict=True)
        filled, index = fill_packs(listed, pack)
        for number, numbers in enumerate(filled):
            yield store(pack_name(rank, number), numbers)
        if filled:
            yield small(index_name(rank), index)
        return
    for i, (entry, region, tile, cell) in enumerate(writes):
        yield store(keys[i], [i])
        if not any(cell):
            for name, doc in tile_json(manifest.id, str(entry.key), entry.form, region, tile):
                yield small(name, dumps(doc))
    for name in parent_groups([entry.key for entry in manifest.arrays if entry.key])[turn]:
        yield small(f"{name}/{ZARR_JSON}", dumps(group_json()))


@contextmanager
def _joined(buffers: list[Any], spares: list[Array]) -> Iterator[bytes | Array]:
    """The buffers end to end: in one of `spares` if possible, as new memory is slow to touch."""
    size = sum(map(len, buffers))
    if size < _LARGE:
        yield b"".join(buffers)
        return
    spare = None
    with suppress(IndexError):
        spare = spares.pop() if size <= len(spares[0]) else None
    out = new_pages(size) if spare is None else spare[:size]
    view, at = out.data, 0
    for buffer in buffers:
        # NumPy lets other threads run during a copy, which is worth it only for a long one.
        (out if len(buffer) >= _LONG else view)[at : at + len(buffer)] = memoryview(buffer)
        at += len(buffer)
    yield out
    if spare is not None:
        spares.append(spare)


def root_group(manifest: Manifest) -> Doc:
    return group_json({"statetree": manifest.id, "layout": manifest.layout})
