"""Local disks: durable writes with few waits, and reads past the page cache."""

import ctypes
import errno
import fcntl
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial

from ..arrays.jobs import Job
from ..arrays.source import Array
from ..arrays.staging import HUGE, new_pages
from .folder import LARGEST_REQUEST, Buffers, scatter

LARGE = 1 << 20  # smaller files are not sent to the disk until the final sync
MANY = 64  # with more files and folders than this, one sync of their file system is quicker
_THREADS = 16
_CANNOT = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS


def fsync(path: str | os.PathLike[str]) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        # Some network file systems cannot sync a folder, and have no need to.
        if not (error.errno in _CANNOT and os.path.isdir(path)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        os.close(fd)


class Unsynced:
    """Tracks the files written under `root`, and their parent folders, until they are synced."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._keys: set[str] = set()
        self._lock = threading.Lock()
        self._has_syncfs: bool | None = None  # unknown until the first write

    def before_write(self) -> None:
        """Open the descriptor for `syncfs`, which reports only errors that came after that."""
        with self._lock:
            if self._has_syncfs is None:
                root = self._root
                self._has_syncfs = os.path.isdir(root) and is_plain_disk(os.stat(root).st_dev)
                if self._has_syncfs:
                    self._fd = os.open(root, os.O_RDONLY)
                    # It stays open at exit, when a last background save may still need it.
                    weakref.finalize(self, os.close, self._fd).atexit = False

    def add(self, key: str, size: int) -> None:
        path = f"{self._root}/{key}"
        if size >= LARGE and not self._has_syncfs:
            fsync(path)
        else:
            self._keys.add(key)
            if size >= LARGE:
                start_writing(path)
        while key:
            key = key.rpartition("/")[0]
            self._keys.add(key)

    def discard(self, key: str) -> None:
        self._keys.discard(key)

    def jobs(self) -> Iterator[Job]:
        """Yield the jobs that make every added file durable."""
        # Flushing along the way was measured too, and made a 15 GB save a quarter slower.
        keys = sorted(self._keys, reverse=True)
        if self._has_syncfs and len(keys) > MANY:
            yield Job(0, lambda: sync_file_system(self._fd, self._root))  # keeps `self` alive
        else:
            yield from (Job(0, partial(fsync, f"{self._root}/{key}"), _THREADS) for key in keys)


_WAITING_READ = 1 << 20  # bytes; the kernel reads ahead of them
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
    """Sync the file system, and raise for any write that has failed since `fd` was opened."""
    if _libc().syncfs(fd):
        raise OSError(code := ctypes.get_errno(), os.strerror(code), path)


def start_writing(path: str) -> None:
    """Send a file to the disk without waiting. This is a hint; the sync reports any error."""
    fd = os.open(path, os.O_RDONLY)
    try:
        _libc().sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)
    finally:
        os.close(fd)


def is_cached(fd: int, offset: int) -> bool:
    """Return False if the byte is known not to be in the page cache. `mincore` costs far more.

    Recent kernels then fetch its page, so a second question about the same byte returns True.
    """
    if not hasattr(_libc(), "preadv2"):
        return True
    byte = ctypes.c_char()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    failed = _libc().preadv2(fd, vector, 1, ctypes.c_int64(offset), _NO_WAIT) < 0
    return not (failed and ctypes.get_errno() == errno.EAGAIN)


def read_some(fd: int, buffers: Buffers, offset: int) -> int:
    """As `preadv`. Only cached bytes are read in place, since a read that waits may be stuck."""
    with suppress(OSError, NotImplementedError):
        if got := os.preadv(fd, buffers, offset, _NO_WAIT):  # type: ignore[arg-type]
            return got
    data = os.pread(fd, min(sum(map(len, buffers)), _WAITING_READ), offset)
    scatter(memoryview(data), buffers)
    return len(data)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


LEAST_DIRECT = 256 << 10  # a shorter read gains nothing
DIRECT_MEMORY = 32 << 20  # a smaller budget has no room for the buffer that each thread keeps
_ALIGN = 4096

_thread = threading.local()


def read_direct(fd: int, offset: int, size: int) -> Array | None:
    """Read a range with O_DIRECT into a buffer that is valid until this thread's next call.

    `fd` is of no other use afterwards. If the range is cached or the read fails, this returns None:
    the caller then reads as usual, which also gives any failure its proper error.
    """
    with suppress(OSError):
        if (
            size <= LARGEST_REQUEST
            and is_plain_disk(os.fstat(fd).st_dev)
            and not is_cached(fd, offset + size // 2)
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
        # With huge pages, a request to the disk has few segments.
        _thread.buffer = new_pages(LARGEST_REQUEST + (1 << 20), HUGE)
    buffer: Array = _thread.buffer
    return buffer
