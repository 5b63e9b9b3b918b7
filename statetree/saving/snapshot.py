"""One copy of a rank's share in host memory, which each background save uses again."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .. import late
from ..arrays import staging
from ..arrays.jobs import THREADS, Job, run_jobs
from ..arrays.kinds import ArrayKind, Copy
from ..arrays.local import LocalArray
from ..arrays.source import Array, Source
from ..ranks.call import Call
from ..sharding.box import Box
from ..storage.writer import Share, origin

_SMALL = 1 << 20  # bytes: too few to be worth another thread


class _Kept:
    """The memory, and the arrays in it for the share that was last copied."""

    def __init__(self) -> None:
        self.memory: staging.HostMemory | None = None
        self._share: Share | None = None
        self._arrays: list[Array] = []
        self._copiers: dict[ArrayKind, tuple[list[int], Callable[[list[Any]], object]]] = {}

    def arrays_for(self, share: Share) -> list[Array]:
        """The memory only grows, so a small save between two large ones costs neither anything."""
        if share is not self._share:
            self._share, self._arrays, self._copiers = None, [], {}
            specs = [(w.object.box.shape, w.object.tile.grid.dtype) for w in share.writes]
            *starts, size = staging.room_for(specs)
            if self.memory is None or len(self.memory.bytes) < size:
                old, self.memory = self.memory, None
                if old:
                    old.close()
                    del old
                self.memory = staging.HostMemory(
                    size + size // 64
                )  # for a tree that grows a little
            placed = zip(specs, starts, strict=True)
            self._arrays = [np.ndarray(*spec, self.memory.bytes, start) for spec, start in placed]
            self._share = share
        return self._arrays

    def copy_small(self, kind: ArrayKind, data: dict[int, Any]) -> None:
        """Copy each of `data`, which is on the host, into the array with that number."""
        numbers = list(data)
        if kind not in self._copiers or self._copiers[kind][0] != numbers:
            self._copiers[kind] = numbers, kind.copier([self._arrays[n] for n in numbers])
        self._copiers[kind][1](list(data.values()))


_kept = _Kept()
os.register_at_fork(after_in_child=_kept.__init__)  # type: ignore[misc]


def snapshot(call: Call, share: Share, sources: Sequence[Source]) -> list[Array]:
    """A copy of the values of each of the share's objects, good until the next call."""
    arrays = _kept.arrays_for(share)
    small: defaultdict[ArrayKind, dict[int, Any]] = defaultdict(dict)
    on_device: list[Copy] = []
    jobs: list[Job] = []
    threads = _threads(call)
    for number, (write, into) in enumerate(zip(share.writes, arrays, strict=True)):
        source: Any
        source, box, flat = origin(write, sources)
        data = source.find(box, flat) if type(source) is LocalArray else None
        if data is None:
            jobs.append(Job(into.nbytes, partial(_compute, into, source, box, flat), threads))
        elif (kind := source.array_kind).is_on_device(data):
            on_device.append((into, data))
        elif into.nbytes < _SMALL:
            small[kind][number] = data
        else:
            jobs.append(Job(0, partial(kind.to_host, [(into, data)]), threads))
    if on_device and _kept.memory:
        _kept.memory.pin(on_device[0][1])
        staging.to_host(on_device)
    for kind, batch in small.items():
        _kept.copy_small(kind, batch)
    if threads > 1 and jobs:
        run_jobs(jobs, share.memory, call)
        return arrays
    for job in jobs:
        job.run()
        call.progress()
    return arrays


def _compute(into: Array, source: Source, box: Box, flat: bool) -> None:
    run_jobs(source.jobs(box, into, flat))


def _threads(call: Call) -> int:
    """As many as this rank has cores for, unless torch spreads each copy over threads itself."""
    if (torch := late.torch_bridge()) and torch.copies_in_parallel():
        return 1
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks = int(neighbours) if neighbours.isdigit() else min(len(call.world.ranks), 8)
    return min(max(cores // max(ranks, 1), 1), THREADS)
