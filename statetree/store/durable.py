"""Makes new local files durable, with the disk kept busy and few waits for it."""

import ctypes
import errno
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import cache, partial

from ..arrays.pump import Job

LARGE = 1 << 20  # smaller files wait for the end
MANY = 64  # with more files and folders than this, one sync of their file system is quicker
_THREADS = 16
_START_WRITING = 2  # Linux's SYNC_FILE_RANGE_WRITE


def fsync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        # Some network file systems cannot sync a folder, and have no need to.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and os.path.isdir(path)):
            raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)


class Unsynced:
    """The files that are being written under the folder `root`, and the folders above them."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._keys: set[str] = set()
        self._lock = threading.Lock()
        self._whole: bool | None = None  # whether the file system can be synced as a whole

    def expect(self) -> None:
        """Call before a write: `syncfs` reports the errors since its descriptor was opened."""
        with self._lock:
            if self._whole is None:
                self._whole = has_sound_syncfs(self._root)
                if self._whole:
                    self._fd = os.open(self._root, os.O_RDONLY)
                    # Not at exit, when a last background save may still need it.
                    weakref.finalize(self, os.close, self._fd).atexit = False

    def add(self, key: str, size: int) -> None:
        path = f"{self._root}/{key}"
        if size >= LARGE and not self._whole:
            fsync(path)
        else:
            self._keys.add(key)
            if size >= LARGE:
                _start_writing(path)
        while key:
            key = os.path.dirname(key)
            self._keys.add(key)

    def jobs(self) -> Iterator[Job]:
        """Once these have run, all that was added is durable."""
        keys = sorted(self._keys, reverse=True)
        if self._whole and len(keys) > MANY:
            yield Job(0, self._sync_file_system)
        else:
            yield from (Job(0, partial(fsync, f"{self._root}/{key}"), _THREADS) for key in keys)

    def _sync_file_system(self) -> None:
        if _libc().syncfs(self._fd):
            raise OSError(code := ctypes.get_errno(), os.strerror(code), self._root)


def has_sound_syncfs(path: str) -> bool:
    """Whether `syncfs` there promises what `fsync` does: on ext4 and XFS, from Linux 5.8 on.

    Older kernels hide its errors, and network and FUSE file systems may do less.
    """
    if sys.platform != "linux" or not os.path.isdir(path):
        return False
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    device = os.stat(path).st_dev
    name = os.path.realpath(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").split("/")[-1]
    return release >= (5, 8) and any(os.path.isdir(f"/sys/fs/{x}/{name}") for x in ("ext4", "xfs"))


def _start_writing(path: str) -> None:
    """Send a file to the disk without waiting for it. Only a hint: the sync reports any error."""
    fd = os.open(path, os.O_RDONLY)
    try:
        _libc().sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)
    finally:
        os.close(fd)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
