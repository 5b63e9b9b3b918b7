"""What Linux offers for files beyond Python's `os`, and where it can be relied on."""

import ctypes
import errno
import os
import re
import sys
from functools import cache, lru_cache

_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
_NO_WAIT = 8  # RWF_NOWAIT, which a Python that was built for an old glibc lacks


@lru_cache(maxsize=64)
def is_plain_disk(device: int) -> bool:
    """Whether the files with this `st_dev` are on ext4 or XFS, under Linux 5.8 or later.

    There `syncfs` promises what `fsync` does, and direct reads are quick. Older kernels hide the
    errors of `syncfs`; network and FUSE file systems may do less, and live on their caches.
    """
    if sys.platform != "linux":
        return False
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    name = os.path.realpath(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").split("/")[-1]
    return release >= (5, 8) and any(os.path.isdir(f"/sys/fs/{x}/{name}") for x in ("ext4", "xfs"))


def sync_file_system(fd: int, path: str) -> None:
    """Raises for any write that has failed there since `fd` was opened."""
    if _libc().syncfs(fd):
        raise OSError(code := ctypes.get_errno(), os.strerror(code), path)


def start_writing(path: str) -> None:
    """Send a file to the disk without waiting for it. Only a hint: the sync reports any error."""
    fd = os.open(path, os.O_RDONLY)
    try:
        _libc().sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)
    finally:
        os.close(fd)


def is_cached(fd: int, offset: int) -> bool:
    """False if that byte is known not to be in the page cache. `mincore` would cost far more.

    Recent kernels then fetch its page, so the next to ask about the same byte hears True.
    """
    if not hasattr(_libc(), "preadv2"):
        return True
    byte = ctypes.c_char()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    failed = _libc().preadv2(fd, vector, 1, ctypes.c_int64(offset), _NO_WAIT) < 0
    return not (failed and ctypes.get_errno() == errno.EAGAIN)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
