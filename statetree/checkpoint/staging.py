"""One copy of a rank's share in host memory, which each background save uses again."""

import mmap
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from .. import registry
from ..arrays import pump
from ..arrays.coding import Coded
from ..arrays.form import Write
from ..arrays.held import Held
from ..arrays.pump import Job
from ..arrays.source import Array, Source, copy
from ..sharding.box import Box
from ..store import writer
from .call import Call

_ALIGN = 64
_BATCH = 16 << 20  # small objects are copied together, by one thread
_WIPE_ON_FORK = 18  # Linux's MADV_WIPEONFORK, which Python does not name


class _Memory:
    """Pages of the process's own, locked in place once a device copies into them."""

    def __init__(self, size: int) -> None:
        pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            # Pages shared with a forked DataLoader worker would each be copied at the next write.
            for advice in (_WIPE_ON_FORK, mmap.MADV_HUGEPAGE):
                with suppress(OSError):
                    pages.madvise(advice)
        self.bytes = np.frombuffer(pages, np.uint8)
        self.unpin: Callable[[], None] | None = None


_kept: list[_Memory] = []
os.register_at_fork(after_in_child=_kept.clear)


def _memory(size: int) -> _Memory:
    if not (_kept and size <= len(_kept[0].bytes) <= 2 * size + _BATCH):
        while _kept:
            if unpin := _kept.pop().unpin:
                unpin()
        _kept.append(_Memory(size + size // 64))  # a tree that grows a little keeps its pages
    return _kept[0]


def make_room(share: Sequence[Write]) -> list[Array]:
    """An array for each object of `share`. They take the place of those of the last call."""
    shapes = [write.tile.grid.box(write.cell).shape for write in share]
    starts = [0]
    for write in share:
        starts.append(starts[-1] + -(-write.nbytes // _ALIGN) * _ALIGN)
    memory = _memory(starts[-1]).bytes
    return [
        np.ndarray(shape, write.tile.grid.dtype, memory, start)
        for write, shape, start in zip(share, shapes, starts, strict=False)
    ]


def fill(
    slots: Sequence[Array],
    share: Sequence[Write],
    sources: Mapping[str, Source],
    memory: int,
    call: Call,
) -> None:
    """Copy the values of each object of `share` into its slot."""
    cuda = (bridge := registry.torch_bridge()) and bridge.process
    from_device: list[tuple[Array, Any]] = []
    from_host: list[tuple[Array, Source, Box, bool]] = []
    for slot, write in zip(slots, share, strict=True):
        source, box, flat = writer.origin(write, sources[write.entry.label])
        if cuda and (data := _on_device(source, box, flat, cuda.is_cuda)) is not None:
            from_device.append((slot, data))
        else:
            from_host.append((slot, source, box, flat))
    if from_device:
        _kept[0].unpin = _kept[0].unpin or cuda.pin(_kept[0].bytes)
        cuda.copy_to_host(from_device)
    pump.run(_jobs(from_host), memory, call)


def _on_device(source: Source, box: Box, flat: bool, is_cuda: Callable[[Any], bool]) -> Any:
    if isinstance(source, Held) and source.flat == flat:
        for region, data in source.parts:
            if not isinstance(data, Coded) and is_cuda(data) and box.intersect(region) == box:
                return data[box.index(region)]
    return None


def _jobs(copies: Sequence[tuple[Array, Source, Box, bool]]) -> Iterator[Job]:
    def batch(start: int, stop: int) -> None:
        for slot, source, box, flat in copies[start:stop]:
            copy(slot, source.take(box, flat))

    start = size = 0
    for stop, (slot, *_) in enumerate(copies, 1):
        size += slot.nbytes
        if size >= _BATCH or stop == len(copies):
            yield Job(size, partial(batch, start, stop))
            start, size = stop, 0
