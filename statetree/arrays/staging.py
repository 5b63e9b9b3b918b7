"""Staging: arrays that the host cannot address, such as a GPU's, pass through host memory.

Copies go in batches, with one wait for the device each, through a small buffer that is pinned
once. Batches run on the threads that do the I/O, so one's copy overlaps another's read or write.
"""

import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..sharding.box import Box, Shape, ceil_div
from ..sharding.spec import DType
from .jobs import Job, merged, require_wanted
from .kinds import ArrayKind, Copy, require_kind
from .source import Array, Source

BUFFER = 64 << 20
BATCH = 8 << 20
_BATCH_ARRAYS = 4096
_ALIGN = 64


# Linux's advice, by number since Python does not name all of it.
HUGE = 14  # MADV_HUGEPAGE
WIPE_ON_FORK = 18


def new_pages(size: int, *advice: int) -> Array:
    """`size` bytes from the start of a page. Advice that the kernel does not know is dropped.

    The kernel gets them back as soon as the array is dropped. What malloc hands to a thread stays
    with that thread, and object storage has dozens of them.
    """
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    for each in advice if sys.platform == "linux" else ():
        with suppress(OSError):
            pages.madvise(each)
    return np.frombuffer(pages, np.uint8)


class HostMemory:
    """Memory that is kept from call to call, and pinned once a device first uses it."""

    def __init__(self, size: int) -> None:
        # Pages shared with a forked DataLoader worker would each be copied at the next write.
        self.bytes = new_pages(max(size, 1), WIPE_ON_FORK, HUGE)
        self._unpin: Callable[[], object] | None = None
        self._tried = False

    def pin(self, data: Any) -> None:
        """For copies to and from the device of `data`. If it cannot be, those are only slower."""
        if not self._tried:
            self._tried = True
            self._unpin = require_kind(data).pin(self.bytes, data)

    def close(self) -> None:
        if self._unpin:
            self._unpin()


class _Buffer:
    """Lends ranges of one `HostMemory`. A range is free again once no array refers to it.

    So a read that is stuck keeps its range, and can never write into another call's data.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # which a signal handler's save may enter again
        self._memory: HostMemory | None = None
        self._lent: list[tuple[int, int, weakref.ref[Array]]] = []

    def lend(self, size: int, data: Any) -> Array | None:
        with self._lock:
            self._memory = self._memory or HostMemory(BUFFER)
            self._memory.pin(data)
            self._lent = [lent for lent in self._lent if lent[2]() is not None]
            start = 0
            for at, stop, _ in sorted(self._lent, key=lambda lent: lent[0]):
                if at - start >= size:
                    break
                start = stop
            if start + size > len(self._memory.bytes):
                return None
            # Through a memoryview, so that NumPy makes this array the base of its views.
            array = np.frombuffer(self._memory.bytes.data[start : start + size], np.uint8)
            self._lent.append((start, start + size, weakref.ref(array)))
            return array


_buffer = _Buffer()
os.register_at_fork(after_in_child=_buffer.__init__)  # type: ignore[misc]


def room_for(specs: Iterable[tuple[Shape, DType]]) -> list[int]:
    """Where each of these arrays starts when they lie end to end; and last, their size."""
    sizes = (ceil_div(prod(shape) * dtype.itemsize, _ALIGN) * _ALIGN for shape, dtype in specs)
    return list(accumulate(sizes, initial=0))


def empty(specs: Sequence[tuple[Shape, DType]], data: Any) -> list[Array]:
    """Host arrays for copies to or from the device of `data`: pinned, while there is room."""
    *starts, size = room_for(specs)
    pins = size and require_kind(data).is_on_device(data)
    memory = _buffer.lend(size, data) if pins else None
    if memory is None:
        return [np.empty(shape, dtype) for shape, dtype in specs]
    return [np.ndarray(*spec, memory, start) for spec, start in zip(specs, starts, strict=True)]


def _by_kind(copies: Iterable[Copy]) -> Iterable[tuple[ArrayKind, list[Copy]]]:
    found: dict[ArrayKind, list[Copy]] = {}
    for copy in copies:
        found.setdefault(require_kind(copy[1]), []).append(copy)
    return found.items()


def to_host(copies: Iterable[Copy]) -> None:
    for kind, batch in _by_kind(copies):
        kind.to_host(batch)


def from_host(copies: Iterable[Copy]) -> None:
    for kind, batch in _by_kind(copies):
        kind.from_host(batch)


def host_values(arrays: Sequence[Any]) -> list[Array]:
    """The values of local arrays: views of those on the host, and one batch of copies."""
    kinds = [require_kind(data) for data in arrays]
    values: list[Any] = [kind.view(data) for kind, data in zip(kinds, arrays, strict=True)]
    if staged := [i for i, view in enumerate(values) if view is None]:
        specs = [(tuple(arrays[i].shape), kinds[i].spec(arrays[i]).dtype) for i in staged]
        for i, array in zip(staged, empty(specs, arrays[staged[0]]), strict=True):
            values[i] = array
        to_host((values[i], arrays[i]) for i in staged)
    return values


class StagedRead(NamedTuple):
    """`region` of `source` is to go into `data`, which the host cannot address."""

    source: Source
    region: Box
    flat: bool
    data: Any
    dtype: DType


def read_jobs(work: Iterable[Job | StagedRead]) -> Iterator[Job]:
    """`work` as jobs. A staged read is the source's usual jobs, and then a copy for its batch."""
    batch: list[StagedRead] = []
    size = 0
    for item in work:
        if isinstance(item, Job):
            yield item
            continue
        nbytes = item.region.size * item.dtype.itemsize
        if batch and (size + nbytes > BATCH or len(batch) >= _BATCH_ARRAYS):
            yield from _batch_jobs(batch, size)
            batch, size = [], 0
        batch.append(item)
        size += nbytes
    if batch:
        yield from _batch_jobs(batch, size)


def _batch_jobs(reads: list[StagedRead], size: int) -> list[Job]:
    arrays = empty([(read.region.shape, read.dtype) for read in reads], reads[0].data)
    pairs = list(zip(arrays, reads, strict=True))
    jobs = list(merged(j for x, r in pairs for j in r.source.jobs(r.region, x, r.flat)))
    upload = _Upload([(array, read.data) for array, read in pairs], len(jobs))
    return [_Staged(job, upload, size // len(jobs)) for job in jobs]


class _Upload:
    """The copies of one batch, which the last of its jobs to end makes."""

    def __init__(self, copies: list[Copy], jobs: int) -> None:
        self._copies, self._left, self._lock = copies, jobs, threading.Lock()

    def job_done(self) -> None:
        with self._lock:
            self._left -= 1
            is_last = not self._left
        if is_last:
            require_wanted()
            from_host(self._copies)
            self._copies = []


class _Staged(Job):
    __slots__ = ("_job", "_upload", "size")

    def __init__(self, job: Job, upload: _Upload, size: int) -> None:
        self._job, self._upload, self.size = job, upload, size
        self.cost, self.threads = job.cost + size, job.threads

    def run(self) -> None:
        self._job.run()
        del self._job  # and with it, its hold on the buffer
        self._upload.job_done()
