"""Makes new local files durable, with the disk kept busy and few waits for it."""

import errno
import os
import threading
import weakref
from collections.abc import Iterator
from functools import partial

from ..arrays.pump import Job
from . import linux

LARGE = 1 << 20  # smaller files wait for the end
MANY = 64  # with more files and folders than this, one sync of their file system is quicker
_THREADS = 16


def fsync(path: str | os.PathLike[str]) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        # Some network file systems cannot sync a folder, and have no need to.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and os.path.isdir(path)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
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
                root = self._root
                self._whole = os.path.isdir(root) and linux.is_plain_disk(os.stat(root).st_dev)
                if self._whole:
                    self._fd = os.open(root, os.O_RDONLY)
                    # Not at exit, when a last background save may still need it.
                    weakref.finalize(self, os.close, self._fd).atexit = False

    def add(self, key: str, size: int) -> None:
        path = f"{self._root}/{key}"
        if size >= LARGE and not self._whole:
            fsync(path)
        else:
            self._keys.add(key)
            if size >= LARGE:
                linux.start_writing(path)
        while key:
            key = os.path.dirname(key)
            self._keys.add(key)

    def jobs(self) -> Iterator[Job]:
        """Once these have run, all that was added is durable."""
        keys = sorted(self._keys, reverse=True)
        if self._whole and len(keys) > MANY:
            yield Job(0, lambda: linux.sync_file_system(self._fd, self._root))  # keeps `self` alive
        else:
            yield from (Job(0, partial(fsync, f"{self._root}/{key}"), _THREADS) for key in keys)
