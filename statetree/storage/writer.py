"""Turns a rank's share of the objects into files, and those into jobs that write them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..arrays.jobs import THREADS, Job
from ..arrays.local import take_all
from ..arrays.source import Array, Source
from ..arrays.staging import HUGE, new_pages
from ..format import objects
from ..format.form import Entry
from ..format.manifest import folder_name
from ..format.objects import (
    PACK,
    ZARR_JSON,
    Write,
    fill_packs,
    group_json,
    index_name,
    pack_name,
    parent_groups,
    root_group_json,
    tile_json,
)
from ..ranks.world import World
from ..sharding.box import Box
from ..tree.values import dumps
from .folder import Folder

_LARGE = 1 << 20
_ROOM = 16 << 20  # what a job for an object of the usual size holds
_LEAF = 4 << 10  # the memory that a leaf's description and plan take, out of the budget

Values = Callable[[Sequence[int]], list[Array]]  # gives the values of some of a share's writes


class File(NamedTuple):
    """The objects of a run of `writes`, end to end."""

    name: str
    writes: slice
    size: int


@dataclass(frozen=True)
class Share:
    """All that one rank writes. It has nothing of one save's own, so the next may reuse it."""

    layout: str
    writes: list[Write]
    files: list[File]
    index: tuple[str, bytes] | None  # the name and the bytes of the packs' index
    groups: list[str]  # the Zarr groups that this rank describes; "" is the root
    nbytes: int
    memory: int


def plan_files(
    writes: list[Write], entries: Sequence[Entry], layout: str, world: World, memory: int
) -> Share:
    memory = max(memory - _LEAF * len(entries), memory // 3)
    keys = [f"{write.entry.key}{write.object.name}" for write in writes]
    sizes = [write.object.size for write in writes]
    groups, index = [""] if world.is_coordinator else [], None
    if layout == "packed":
        runs, listing = fill_packs(keys, sizes, pack_size(memory))
        files = [File(pack_name(world.rank, i), run, sum(sizes[run])) for i, run in enumerate(runs)]
        index = (index_name(world.rank), listing) if files else None
    else:
        files = [File(key, slice(i, i + 1), sizes[i]) for i, key in enumerate(keys)]
        above = parent_groups([entry.key for entry in entries if entry.key])
        groups += above[world.position :: len(world.ranks)]
    nbytes = sum([write.object.nbytes for write in writes])
    return Share(layout, writes, files, index, groups, nbytes, memory)


def pack_size(memory: int) -> int:
    return min(PACK, memory // 8)


def origin(write: Write, sources: Sequence[Source]) -> tuple[Source, Box, bool]:
    """Where the object's values are: a source, its region, and whether that is a flat range."""
    source, stored = sources[write.leaf], write.object
    if stored.part:
        source = getattr(next(source.coded(stored.region)), stored.part)
    return source, stored.box, stored.flat


def values_from(sources: Sequence[Source], share: Share, numbers: Sequence[int]) -> list[Array]:
    """`Values`, straight from the leaves: views of those that are on the host."""
    return take_all([origin(share.writes[number], sources) for number in numbers])


class Writer:
    """Writes one rank's files of one save."""

    def __init__(
        self, folder: Folder, save_id: str, generation: int, share: Share, values: Values
    ) -> None:
        self.folder, self.save_id, self.share, self.values = folder, save_id, share, values
        self._prefix = folder_name(generation)
        # New memory is slow to touch, so the jobs pass these on. Untouched, they cost nothing.
        self._pack, at_once = pack_size(share.memory), min(folder.threads, share.memory // _ROOM)
        self._spares = [new_pages(self._pack, HUGE) for _ in range(max(THREADS, at_once))]

    def jobs(self) -> Iterator[Job]:
        """Format 1. A job may hold its bytes twice: staged from a device or source, and encoded."""
        yield from self.group_jobs()
        for file in self.share.files:
            yield Job(2 * file.size, partial(self._write_file, file), self.folder.threads)
        if self.share.index:
            yield self._small(*self.share.index)

    def group_jobs(self) -> Iterator[Job]:
        for group in self.share.groups:
            doc = group_json() if group else root_group_json(self.save_id, self.share.layout)
            yield self._small(f"{group}/{ZARR_JSON}".lstrip("/"), dumps(doc))

    def _small(self, name: str, data: bytes) -> Job:
        return Job(len(data), partial(self.write, name, data), self.folder.threads)

    def _write_file(self, file: File) -> None:
        writes = self.share.writes[file.writes]
        values = self.values(range(file.writes.start, file.writes.stop))
        self.write_objects(file.name, file.size, writes, values, [self.save_id] * len(writes))
        if self.share.layout == "directory":
            self.write_metadata(file.writes.start)

    def key(self, name: str) -> str:
        return f"{self._prefix}/{name}"

    def write(self, name: str, data: bytes | Array) -> None:
        self.folder.write(self.key(name), data)

    def write_objects(
        self,
        name: str,
        size: int,
        writes: Sequence[Write],
        values: Sequence[Array],
        origins: Sequence[str],
    ) -> None:
        spare = None
        if _LARGE <= size <= self._pack:
            with suppress(IndexError):  # other threads have them all
                spare = self._spares.pop()
        if size < _LARGE:
            out = np.empty(size, np.uint8)
        else:
            out = new_pages(size, HUGE) if spare is None else spare[:size]
        objects.encode(out, writes, values, origins)
        self.write(name, out if size >= _LARGE else out.tobytes())
        if spare is not None:
            self._spares.append(spare)

    def write_metadata(self, number: int) -> None:
        """In the directory layout, an array's `zarr.json` goes with one of its objects."""
        _, entry, stored = self.share.writes[number]
        if stored.cell == objects.metadata_cell(str(entry.key), stored.tile.grid):
            where = str(entry.key), entry.form, stored.region, stored.tile
            for name, doc in tile_json(self.save_id, *where):
                self.write(name, dumps(doc))
