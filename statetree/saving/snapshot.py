"""One copy of a rank's share in host memory, which each background save uses again."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .. import late
from ..arrays import staging
from ..arrays.coding import Coded
from ..arrays.jobs import BLOCK, THREADS, Job, run_jobs
from ..arrays.kinds import NUMPY, Part, require_kind
from ..arrays.local import LocalArray
from ..arrays.source import Array, Source, copy
from ..format.form import Write
from ..ranks.call import Call
from ..sharding.box import Box, blocks
from ..sharding.spec import DType
from ..storage import writer
from .describe import Description


class _Wanted(NamedTuple):
    """`box` of local `data` that lies at `region`; or, without a region, of `data(box)`."""

    data: Any
    region: Box | None
    box: Box
    dtype: DType


def local_bytes(mine: Description) -> int | None:
    """The bytes of this rank's arrays, replicas too; None if some are not in memory."""
    arrays = _arrays(mine)
    if not all(isinstance(held, LocalArray) for held in arrays):
        return None
    parts = (part for held in arrays for part in _local_arrays(held))
    return sum(prod(part.box.shape) * part.dtype.itemsize for part in parts)


def copy_all(mine: Description, memory: int, call: Call) -> Description:
    """`mine` with its arrays replaced by copies. They must all be in memory."""
    arrays = _arrays(mine)
    copies = iter(_copy([part for held in arrays for part in _local_arrays(held)], memory, call))

    def copied(data: Any) -> Any:
        if isinstance(data, Coded):
            return replace(data, codes=next(copies), scales=next(copies))
        return next(copies)

    new = {
        id(held): LocalArray(
            None, NUMPY, held.spec, [Part(r, copied(x)) for r, x in held.parts], held.flat
        )
        for held in arrays
    }
    return replace(
        mine,
        sources={label: new[id(old)] for label, old in mine.sources.items() if id(old) in new},
        unchecked={k: x._replace(source=new[id(x.source)]) for k, x in mine.unchecked.items()},
    )


def copy_share(mine: Description, share: Sequence[Write], memory: int, call: Call) -> list[Array]:
    """A copy of the values of each object in `share`."""
    return _copy([_object(w, mine.sources[w.entry.label]) for w in share], memory, call)


def _arrays(mine: Description) -> list[Any]:
    """Each array once, but for those whose data is in the description itself."""
    found = {id(source): source for source in mine.sources.values()}
    return [source for source in found.values() if source.spec.shape and 0 not in source.spec.shape]


def _local_arrays(held: LocalArray) -> Iterator[_Wanted]:
    for region, data in held.parts:
        if not isinstance(data, Coded):
            yield _Wanted(data, region, region, held.spec.dtype)
            continue
        for array in (data.codes, data.scales):
            spec = require_kind(array).spec(array)
            yield _Wanted(array, Box.whole(spec.shape), Box.whole(spec.shape), spec.dtype)


def _object(write: Write, array: Source) -> _Wanted:
    source, box, flat = writer.origin(write, array)
    dtype = write.tile.grid.dtype
    if isinstance(source, LocalArray) and (data := source.find(box, flat)) is not None:
        return _Wanted(data, box, box, dtype)
    return _Wanted(partial(source.take, flat=flat), None, box, dtype)


def _copy(wanted: Sequence[_Wanted], memory: int, call: Call) -> list[Array]:
    """The arrays that this gives take the place of those of the last call."""
    *starts, size = staging.room_for((w.box.shape, w.dtype) for w in wanted)
    room = _room(size)
    slots = [
        np.ndarray(w.box.shape, w.dtype, room.bytes, start)
        for w, start in zip(wanted, starts, strict=True)
    ]

    on_device, on_host = [], []
    for slot, what in zip(slots, wanted, strict=True):
        if not slot.size:
            continue
        if what.region and require_kind(what.data).is_on_device(what.data):
            on_device.append((slot, what.data))
        else:
            on_host.append((slot, what))
    if on_device:
        room.pin(on_device[0][1])
        staging.to_host(on_device)
    jobs = _jobs(on_host, threads := _threads(call))
    if threads > 1:
        run_jobs(jobs, memory, call)
        return slots
    for job in jobs:
        job.run()
        call.progress()
    return slots


def _threads(call: Call) -> int:
    """As many as this rank has cores for, unless torch spreads each copy over threads itself."""
    if (torch := late.torch_bridge()) and torch.copies_in_parallel():
        return 1
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks = int(neighbours) if neighbours.isdigit() else min(len(call.world.ranks), 8)
    return min(max(cores // max(ranks, 1), 1), THREADS)


def _cut(what: _Wanted, box: Box) -> Any:
    return what.data if box == what.region else what.data[box.index(what.region or box)]


def _jobs(copies: Sequence[tuple[Array, _Wanted]], threads: int) -> Iterator[Job]:
    """Jobs of about one block each: large arrays are cut, and small ones go together."""

    def run(batch: list[tuple[Array, _Wanted, Box]]) -> None:
        for into, what, box in batch:
            if what.region is None:
                copy(into, what.data(box))
            else:
                require_kind(what.data).to_host([(into, _cut(what, box))])

    batch, size = [], 0
    for slot, what in copies:
        whole = slot.nbytes <= BLOCK
        for box in (what.box,) if whole else blocks(what.box, BLOCK // slot.itemsize):
            batch.append((into := slot if whole else slot[box.index(what.box)], what, box))
            size += into.nbytes
            if size >= BLOCK:
                yield Job(BLOCK, partial(run, batch), threads)
                batch, size = [], 0
    yield Job(size, partial(run, batch), threads)


_kept: list[staging.HostMemory] = []
os.register_at_fork(after_in_child=_kept.clear)


def _room(size: int) -> staging.HostMemory:
    """It only grows, so that a small save between two large ones costs neither anything."""
    if not _kept or len(_kept[0].bytes) < size:
        if _kept:
            _kept.pop().close()
        _kept.append(staging.HostMemory(size + size // 64))  # for a tree that grows a little
    return _kept[0]
