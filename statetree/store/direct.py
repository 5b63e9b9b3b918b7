"""Reads from a local disk past the page cache, which takes longer to fill than the disk to read."""

import fcntl
import os
import threading
from contextlib import suppress

from ..arrays import pages
from ..arrays.source import Array
from . import linux
from .folder import LARGEST_REQUEST

LEAST = 256 << 10  # a shorter read gains nothing
MEMORY = 32 << 20  # a smaller budget has no room for the buffer that each thread keeps
_ALIGN = 4096

_thread = threading.local()


def read(fd: int, offset: int, size: int) -> Array | None:
    """That range of the file, good until this thread's next call, unless it is cached.

    `fd` serves nothing else afterwards. With None the caller is to read as usual, which also gives
    any fault its proper error.
    """
    with suppress(OSError):
        if (
            size <= LARGEST_REQUEST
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
        # Huge pages, so that a request to the disk has few parts.
        _thread.buffer = pages.new(LARGEST_REQUEST + (1 << 20), pages.HUGE)
    buffer: Array = _thread.buffer
    return buffer
