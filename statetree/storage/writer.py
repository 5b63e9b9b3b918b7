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

Values = Callable[[slice], list[Array]]  # gives the values of a run of a share's writes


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
        runs, listing = fill_packs(keys, sizes, _pack_size(memory))
        files = [File(pack_name(world.rank, i), run, sum(sizes[run])) for i, run in enumerate(runs)]
        index = (index_name(world.rank), listing) if files else None
    else:
        files = [File(key, slice(i, i + 1), sizes[i]) for i, key in enumerate(keys)]
        above = parent_groups([entry.key for entry in entries if entry.key])
        groups += above[world.position :: len(world.ranks)]
    nbytes = sum([write.object.nbytes for write in writes])
    return Share(layout, writes, files, index, groups, nbytes, memory)


def _pack_size(memory: int) -> int:
    return min(PACK, memory // 8)


def origin(write: Write, sources: Sequence[Source]) -> tuple[Source, Box, bool]:
    """Where the object's values are: a source, its region, and whether that is a flat range."""
    source, stored = sources[write.leaf], write.object
    if stored.part:
        source = getattr(next(source.coded(stored.region)), stored.part)
    return source, stored.box, stored.flat


def values_from(sources: Sequence[Source], share: Share, run: slice) -> list[Array]:
    """`Values`, straight from the leaves: views of those that are on the host."""
    return take_all([origin(write, sources) for write in share.writes[run]])


def write_jobs(
    folder: Folder, save_id: str, generation: int, share: Share, values: Values
) -> Iterator[Job]:
    """A job may hold its bytes twice: staged from a device or another source, and encoded."""
    prefix = folder_name(generation)
    # New memory is slow to touch, so the jobs pass these on. Untouched, they cost nothing.
    pack, at_once = _pack_size(share.memory), min(folder.threads, share.memory // _ROOM)
    spares = [new_pages(pack, HUGE) for _ in range(max(THREADS, at_once))]

    def write_file(file: File) -> None:
        spare = None
        if _LARGE <= file.size <= pack:
            with suppress(IndexError):  # other threads have them all
                spare = spares.pop()
        if file.size < _LARGE:
            out = np.empty(file.size, np.uint8)
        else:
            out = new_pages(file.size) if spare is None else spare[: file.size]
        objects.encode(out, share.writes[file.writes], values(file.writes), save_id)
        folder.write(f"{prefix}/{file.name}", out if file.size >= _LARGE else out.tobytes())
        if spare is not None:
            spares.append(spare)
        _, entry, stored = share.writes[file.writes.start]
        if share.layout == "directory" and not any(stored.cell):
            key = str(entry.key)
            for name, doc in tile_json(save_id, key, entry.form, stored.region, stored.tile):
                folder.write(f"{prefix}/{name}", dumps(doc))

    def small(name: str, data: bytes) -> Job:
        return Job(len(data), partial(folder.write, f"{prefix}/{name}", data), folder.threads)

    for group in share.groups:
        doc = group_json() if group else root_group_json(save_id, share.layout)
        yield small(f"{group}/{ZARR_JSON}".lstrip("/"), dumps(doc))
    for file in share.files:
        yield Job(2 * file.size, partial(write_file, file), folder.threads)
    if share.index:
        yield small(*share.index)
