"""A folder on a POSIX file system.

tensorstore writes the files. Reads go straight into the caller's memory, which takes a third of
the time that tensorstore takes, and also works in a forked child, where tensorstore would abort.
"""

import errno
import fcntl
import os
import re
import stat
import struct
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..arrays.jobs import THREADS, Job, call_timeout, require_wanted
from ..arrays.source import Array
from ..errors import Damaged
from ..format.manifest import HEAD_BYTES, MANIFEST, generation_of
from ..interrupts import cached_property
from . import mounts
from .disk import LEAST_DIRECT, Unsynced, fsync, is_plain_disk, read_direct, read_some
from .drivers import open_driver, put
from .folder import Buffers, Folder, Owner

if TYPE_CHECKING:
    from tensorstore import KvStore

_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW  # a named pipe must not block

# tensorstore takes a backslash for a slash, and refuses its locks' suffix and what is not UTF-8.
_UNSAFE_FOR_TENSORSTORE = re.compile(r"\\|\.__lock(/|$)|[\udc80-\udcff]")

_NO_RENAME = errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV
# Seconds. This machine has no cache, but may serve the disk to one that writes its files back late.
_LOCAL_LAG = 10.0

# The markers that this process has locked. Testing the lock would not show them: it never blocks.
_locked: dict[str, int | None] = {}
os.register_at_fork(after_in_child=_locked.clear)


class LocalFolder(Folder):
    threads = THREADS
    swaps_by_rename = True
    read_copies = 0

    def __init__(self, path: str) -> None:
        self.url = path.rstrip("/") or "/"
        self.root = self.address = os.path.realpath(os.path.expanduser(path))
        self._store: KvStore | None = None
        self._lock = threading.Lock()
        self._unsynced = Unsynced(self.root)
        self._plain_parents: set[str] = set()
        self._created_folders: list[str] = []

    def __reduce__(self) -> tuple[object, ...]:
        return LocalFolder, (self.root,)

    def _path(self, key: str) -> str:
        return f"{self.root}/{key}"

    @cached_property
    def _is_mount(self) -> bool:
        return mounts.is_caching_mount(self.root)

    @property
    def lag(self) -> float:
        return mounts.LAG if self._is_mount else _LOCAL_LAG

    def child(self, name: str) -> "LocalFolder":
        child = LocalFolder(self._path(name))
        child.url = f"{self.url}/{name}"
        return child

    def names(self) -> list[str] | None:
        try:
            names = sorted(os.listdir(self.root))
        except FileNotFoundError:
            return None
        if MANIFEST in names or not any(map(self._is_emptied, names)):
            return names
        return [name for name in names if not self._is_emptied(name)] or None

    def _is_emptied(self, name: str) -> bool:
        """A mounted bucket may still list a folder of arrays that was removed."""
        if generation_of(name) is None or not self._is_mount:
            return False
        path = self._path(name)
        is_folder = os.path.isdir(path) and not os.path.islink(path)
        return is_folder and not any(files for _, _, files in os.walk(path))

    def keys(self, name: str) -> list[str]:
        if os.path.islink(self._path(name)):
            return []
        cut = len(self.root) + 1
        return [
            f"{top[cut:]}/{file}" for top, _, files in os.walk(self._path(name)) for file in files
        ]

    def has_links(self, name: str) -> bool:
        inside = (f"{top}/{n}" for top, a, b in os.walk(self._path(name)) for n in a + b)
        return os.path.islink(self._path(name)) or any(map(os.path.islink, inside))

    def _open(self, key: str) -> tuple[int, int]:
        try:
            return self._open_now(key)
        except FileNotFoundError:
            if "/" not in key or not self._is_mount:
                raise
        self._wait_for(key)
        return self._open_now(key)

    def _wait_for(self, key: str) -> None:
        """A mount may show a new manifest before the other machines' files. That is no damage."""

        def is_settled() -> bool:
            self.refresh(key.rpartition("/")[0])
            try:
                age = time.time() - os.path.getmtime(self._path(MANIFEST))
            except OSError:
                return True
            return abs(age) > self.lag or os.path.lexists(self._path(key))

        limit = min(self.lag, (call_timeout() or 2 * self.lag) / 2)
        mounts.wait_until(is_settled, limit, require_wanted)

    def _open_now(self, key: str) -> tuple[int, int]:
        """Return the descriptor and size of a regular file.

        Links are followed, since a download cache is all links and stamps prove whose bytes they
        lead to. But their target is looked at first: merely opening a device can have an effect.
        """
        path = self._path(key)
        try:
            fd = None if self._has_linked_parent(key) else _open_unless_link(path)
            if fd is None:
                _require_regular(os.stat(path))
                fd = os.open(path, _READ & ~os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in (errno.ENAMETOOLONG, errno.ENXIO, errno.ELOOP):
                raise Damaged("is not a regular file") from None
            if error.errno == errno.ENOENT and os.path.islink(path):
                raise Damaged("is a link to a file that is missing") from None
            raise
        try:
            return fd, _require_regular(os.fstat(fd)).st_size
        except Damaged:
            os.close(fd)
            raise

    def _has_linked_parent(self, key: str) -> bool:
        unchecked = []
        while (key := key.rpartition("/")[0]) and key not in self._plain_parents:
            unchecked.append(key)
        for parent in reversed(unchecked):
            if os.path.islink(f"{self.root}/{parent}"):
                return True
            self._plain_parents.add(parent)
        return False

    def read(self, key: str, limit: int) -> bytes | None:
        try:
            fd, size = self._open(key)
        except (FileNotFoundError, NotADirectoryError):
            return None
        with open(fd, "rb") as file:
            if size > limit:
                raise Damaged(f"has {size:,} bytes, and the limit is {limit:,}")
            return file.read(size)

    def read_into(self, key: str, offset: int, buffers: Buffers, total: int | None) -> None:
        try:
            fd, size = self._open(key)
        except (FileNotFoundError, NotADirectoryError):
            raise Damaged("is missing") from None
        try:
            if total is not None and size != total:
                raise Damaged(f"has {size:,} bytes where {total:,} were saved")
            left = sum(map(len, buffers))
            while left:
                got = read_some(fd, buffers, offset) if offset < size else 0
                if not got:
                    raise Damaged("is cut short")
                left, offset = left - got, offset + got
                buffers = _after(buffers, got) if left else ()
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path(key)) from None
        finally:
            os.close(fd)

    def size(self, key: str) -> int:
        return os.path.getsize(self._path(key))

    def lend(self, key: str, offset: int, size: int, total: int | None, once: bool) -> Array | None:
        if not once or size < LEAST_DIRECT:
            return None
        try:
            fd, found = self._open_now(key)
        except OSError:
            return None
        try:
            return read_direct(fd, offset, size) if total in (None, found) else None
        finally:
            os.close(fd)

    def tensorstore(self) -> "KvStore":
        with self._lock:
            # Nothing is visible before the commit, so files need no lock and no rename.
            self._store = self._store or open_driver(
                {"driver": "file", "path": self.root + "/"},
                {"file_io_sync": False, "file_io_locking": {"mode": "non_atomic"}},
                self.url,
            )
        return self._store

    def write(self, key: str, data: bytes | Array) -> None:
        self._unsynced.before_write()
        if os.path.lexists(self._path(key)):  # a dead save's hard link must not be written through
            os.unlink(self._path(key))
        if _UNSAFE_FOR_TENSORSTORE.search(self.root):
            os.makedirs(os.path.dirname(self._path(key)), exist_ok=True)
            Path(self._path(key)).write_bytes(data)  # type: ignore[arg-type]
        else:
            put(self.tensorstore(), key, data, f"write {self.url}/{key}")
        self._unsynced.add(key, len(data))

    def share(self, source: Folder, source_key: str, key: str, size: int) -> None:
        if not isinstance(source, LocalFolder):
            return super().share(source, source_key, key, size)
        self._unsynced.before_write()
        os.makedirs(os.path.dirname(self._path(key)), exist_ok=True)
        os.link(source._path(source_key), self._path(key), follow_symlinks=False)
        status = os.lstat(self._path(key))
        if not stat.S_ISREG(status.st_mode) or status.st_size != size:
            os.unlink(self._path(key))
            raise Damaged(f"is not a regular file of {size:,} bytes")
        self._unsynced.add(key, 0)  # its bytes are on the disk already

    def sync(self) -> Iterator[Job]:
        written, self._unsynced = self._unsynced, Unsynced(self.root)
        return written.jobs()

    def version(self, key: str) -> object:
        try:
            status = os.stat(self._path(key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        # On a mounted bucket a file's inode number and time may change though the file has not,
        # and the time may count whole seconds. The start of a manifest has its id and checksum.
        is_plain = is_plain_disk(status.st_dev)
        if key == MANIFEST:
            return status.st_mtime_ns * is_plain, status.st_size, self._start_of(key)
        return status.st_mtime_ns, status.st_size, status.st_ino * is_plain

    def _start_of(self, key: str) -> bytes:
        with suppress(Damaged, FileNotFoundError, PermissionError):
            fd, _ = self._open_now(key)
            with open(fd, "rb", buffering=0) as file:
                return file.read(HEAD_BYTES)
        return b""

    def refresh(self, name: str = "") -> None:
        for folder in (*reversed((path := Path(self.root, name)).parents), path):
            with suppress(OSError):  # opening a folder makes an NFS client ask the server again
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))

    def prepare_swap(self, scratch: str, data: bytes) -> None:
        self.write(scratch, data)
        self._unsynced = Unsynced(self.root)  # its directory entry need not be durable
        fsync(self._path(scratch))

    def swap(self, key: str, data: bytes, version: object, scratch: str) -> bool:
        if self.version(key) != version:
            return False
        try:
            os.replace(self._path(scratch), self._path(key))
        except FileNotFoundError:  # a rival has deleted it, to stop this very swap
            return False
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
            if self.version(scratch) is None:
                return False
            self._write_in_place(key, data)
        fsync(self.root)
        return True

    def _write_in_place(self, key: str, data: bytes) -> None:
        """For a mounted bucket that cannot rename. It uploads a file whole, as that is closed."""
        self.swaps_by_rename = False
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        try:
            fd = os.open(self._path(key), flags, 0o666)
        except PermissionError as error:
            raise PermissionError(
                error.errno,
                f"{self} can neither rename a file nor overwrite {key}. Save to a new folder, or "
                "let the mount overwrite files, as Mountpoint's --allow-overwrite does.",
            ) from None
        _write_and_close(fd, data, self._path(key))

    def delete(self, keys: Iterable[str]) -> None:
        top = False
        for key in keys:
            self._unsynced.discard(key)
            with suppress(FileNotFoundError):
                os.unlink(self._path(key))
                top |= "/" not in key
        if top:  # only the manifest and the markers must disappear in order
            with suppress(FileNotFoundError):  # a bucket's folder goes with its last file
                fsync(self.root)

    def prune(self, name: str = "") -> None:
        if not name:
            empty = self._created_folders or [self.root]
        elif os.path.islink(self._path(name)):
            empty = []
        else:
            empty = [top for top, _, _ in os.walk(self._path(name), topdown=False)]
        for path in empty:
            with suppress(OSError):
                os.rmdir(path)

    def create_marker(self, key: str) -> None:
        path = self.root
        while not os.path.isdir(path):
            self._created_folders.append(path)
            path = os.path.dirname(path)
        os.makedirs(self.root, exist_ok=True)
        # A mounted bucket shows a file to other machines only when nobody has it open for writing.
        _locked[path := self._path(key)] = None
        if not os.path.lexists(path):
            _write_and_close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), b"", path)
        with suppress(OSError):  # some cluster file systems have no locks
            fd = _locked[path] = os.open(path, _READ)
            fcntl.lockf(fd, fcntl.LOCK_SH)
        for folder in (self.root, *map(os.path.dirname, self._created_folders)):
            fsync(folder)

    def unlock_marker(self, key: str) -> None:
        if (fd := _locked.pop(self._path(key), None)) is not None:
            os.close(fd)

    def marker_owner(self, key: str) -> Owner:
        if self._path(key) in _locked:
            return "alive"
        try:
            with open(os.open(self._path(key), _READ), "rb") as file:
                return "alive" if _is_locked(file.fileno()) else "dead"
        except FileNotFoundError:
            return "dead"
        except OSError:
            return "unknown"


def _is_locked(fd: int) -> bool:
    """Whether another process has a lock on the file. Python has no name for `struct flock`."""
    layout, at = ("hhqqi0q", 0) if sys.platform == "linux" else ("qqihhi", 3)
    fields = [fcntl.F_WRLCK * (i == at) for i in range(5 + bool(at))]
    answer = fcntl.fcntl(fd, fcntl.F_GETLK, struct.pack(layout, *fields))
    return bool(struct.unpack(layout, answer)[at] != fcntl.F_UNLCK)


def _write_and_close(fd: int, data: bytes | Array, path: str) -> None:
    """A mount may report a failed upload only to the descriptor that wrote the file."""
    try:
        with open(fd, "wb") as file:
            file.write(data)  # type: ignore[arg-type]
            file.flush()
            os.fsync(fd)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _open_unless_link(path: str) -> int | None:
    try:
        return os.open(path, _READ)
    except OSError as error:
        if error.errno == errno.ELOOP:
            return None
        raise


def _require_regular(status: os.stat_result) -> os.stat_result:
    if not stat.S_ISREG(status.st_mode):
        raise Damaged("is not a regular file")
    return status


def _after(buffers: Buffers, count: int) -> Buffers:
    """Return what is left to fill of `buffers` after `count` bytes."""
    for i, buffer in enumerate(buffers):
        if count < len(buffer):
            return [memoryview(buffer)[count:], *buffers[i + 1 :]]  # type: ignore[arg-type]
        count -= len(buffer)
    return []
