"""One copy of a rank's share in host memory, which each background save uses again."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .. import registry
from ..arrays import pages, pump
from ..arrays.coding import Coded
from ..arrays.form import Write
from ..arrays.held import Held, host
from ..arrays.kinds import Part
from ..arrays.pump import BLOCK, Job
from ..arrays.source import Array, Source, copy
from ..plan.describe import Description
from ..sharding.box import Box, blocks
from ..sharding.dtypes import DType
from ..store import writer
from .call import Call

_ALIGN = 64


class _Wanted(NamedTuple):
    """`box` of local `data` that lies at `region`; or, without a region, of `data(box)`."""

    data: Any
    region: Box | None
    box: Box
    dtype: DType


def local_bytes(mine: Description) -> int | None:
    """The bytes of this rank's arrays, replicas too; None if some are not in memory."""
    arrays = _arrays(mine)
    if not all(isinstance(held, Held) for held in arrays):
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
        id(held): Held(held.spec, held.kind, [Part(r, copied(x)) for r, x in held.parts], held.flat)
        for held in arrays
    }
    return replace(
        mine,
        sources={label: new[id(old)] for label, old in mine.sources.items() if id(old) in new},
        held={label: (path, new[id(old)]) for label, (path, old) in mine.held.items()},
    )


def copy_share(mine: Description, share: Sequence[Write], memory: int, call: Call) -> list[Array]:
    """A copy of the values of each object in `share`."""
    return _copy([_object(w, mine.sources[w.entry.label]) for w in share], memory, call)


def _arrays(mine: Description) -> list[Any]:
    """Each array once, but for those whose data is in the description itself."""
    found = {id(source): source for source in mine.sources.values()}
    return [source for source in found.values() if source.spec.shape and 0 not in source.spec.shape]


def _local_arrays(held: Held) -> Iterator[_Wanted]:
    for region, data in held.parts:
        if not isinstance(data, Coded):
            yield _Wanted(data, region, region, held.spec.dtype)
            continue
        for array in (data.codes, data.scales):
            spec = registry.require_kind(array).spec(array)
            yield _Wanted(array, Box.whole(spec.shape), Box.whole(spec.shape), spec.dtype)


def _object(write: Write, array: Source) -> _Wanted:
    source, box, flat = writer.origin(write, array)
    dtype = write.tile.grid.dtype
    if isinstance(source, Held) and source.flat == flat:
        for region, data in source.parts:
            if not isinstance(data, Coded) and box.intersect(region) == box:
                return _Wanted(data, region, box, dtype)
    return _Wanted(partial(source.take, flat=flat), None, box, dtype)


def _copy(wanted: Sequence[_Wanted], memory: int, call: Call) -> list[Array]:
    """The arrays that this gives take the place of those of the last call."""
    sizes = [-(-prod(w.box.shape) * w.dtype.itemsize // _ALIGN) * _ALIGN for w in wanted]
    room = _room(sum(sizes))
    starts = accumulate(sizes, initial=0)
    slots = [np.ndarray(w.box.shape, w.dtype, room.bytes, next(starts)) for w in wanted]
    torch = (bridge := registry.torch_bridge()) and bridge.process
    on_device, on_host = [], []
    for slot, what in zip(slots, wanted, strict=True):
        if not slot.size:
            continue
        if torch and torch.is_cuda(what.data):
            on_device.append((slot, _cut(what, what.box)))
        else:
            on_host.append((slot, what))
    if on_device:
        room.unpin = room.unpin or torch.pin(room.bytes)
        torch.copy_from_cuda(on_device)
    jobs = _jobs(on_host, torch, threads := _threads(call, torch))
    if threads > 1:
        pump.run(jobs, memory, call)
        return slots
    for job in jobs:
        job.run()
        call.progress()
    return slots


def _threads(call: Call, torch: Any) -> int:
    """As many as this rank has cores for, unless torch spreads each copy over threads itself."""
    if torch and torch.copies_in_parallel():
        return 1
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks = int(neighbours) if neighbours.isdigit() else min(len(call.world.ranks), 8)
    return min(max(cores // max(ranks, 1), 1), pump.THREADS)


def _cut(what: _Wanted, box: Box) -> Any:
    return what.data if box == what.region else what.data[box.index(what.region or box)]


def _jobs(copies: Sequence[tuple[Array, _Wanted]], torch: Any, threads: int) -> Iterator[Job]:
    """Jobs of about one block each: large arrays are cut, and small ones go together."""

    def run(batch: list[tuple[Array, _Wanted, Box]]) -> None:
        for into, what, box in batch:
            if what.region is None:
                copy(into, what.data(box))
            elif torch and torch.copies_quickly(what.data):
                torch.copy_from_cpu(into, _cut(what, box))
            else:
                copy(into, host(what.data, box, what.region))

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


class _Room:
    """Memory of the process's own, locked in place once a device copies into it."""

    def __init__(self, size: int) -> None:
        # Pages shared with a forked DataLoader worker would each be copied at the next write.
        self.bytes = pages.new(max(size, 1), pages.WIPE_ON_FORK, pages.HUGE)
        self.unpin: Callable[[], None] | None = None


_kept: list[_Room] = []
os.register_at_fork(after_in_child=_kept.clear)


def _room(size: int) -> _Room:
    """It only grows, so that a small save between two large ones costs neither anything."""
    if not _kept or len(_kept[0].bytes) < size:
        if _kept and (unpin := _kept.pop().unpin):
            unpin()
        _kept.append(_Room(size + size // 64))  # for a tree that grows a little
    return _kept[0]
