"""Reads from a local disk past the page cache, which takes longer to fill than the disk to read."""

import fcntl
import mmap
import os
import threading
from contextlib import suppress

import numpy as np

from ..arrays.source import Array
from . import linux

LEAST = 256 << 10  # a shorter read gains nothing
MOST = 5 << 20  # each thread that reads keeps a buffer of this size
MEMORY = 32 << 20  # a smaller budget has no room for those buffers
_ALIGN = 4096

_thread = threading.local()


def read(fd: int, offset: int, size: int) -> Array | None:
    """That range of the file, good until this thread's next call, unless it is cached.

    `fd` serves nothing else afterwards. With None the caller is to read as usual, which also gives
    any fault its proper error.
    """
    with suppress(OSError):
        if (
            LEAST <= size <= MOST
            and linux.is_plain_disk(os.fstat(fd).st_dev)
            and not linux.is_cached(fd, offset + size // 2)
        ):
            # The disk wants aligned ranges and memory, which chunks and tensors are not.
            lead, buffer = offset % _ALIGN, _buffer()
            stop = lead + size
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
            if os.preadv(fd, [buffer[: stop + -stop % _ALIGN].data], offset - lead) >= stop:
                return buffer[lead:stop]
    return None


def _buffer() -> Array:
    if not hasattr(_thread, "buffer"):
        pages = mmap.mmap(-1, MOST + (1 << 20), mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # so that a request to the disk has few parts
        _thread.buffer = np.frombuffer(pages, np.uint8)
    buffer: Array = _thread.buffer
    return buffer
