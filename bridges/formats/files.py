"""Another library's file, on a disk or in an object store, read by ranges of bytes."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from tokenize import TokenError
from typing import IO, Any
from zipfile import BadZipFile

from statetree.extend import (
    MALFORMED,
    CorruptError,
    Damaged,
    Folder,
    LocalFolder,
    PathLike,
    StateTreeError,
    cached_property,
    locate,
)

_HEAD = 512
_LONGEST = 256 << 20
_LFS = b"version https://git-lfs"
_PARSE_ERRORS = (
    *MALFORMED,
    BadZipFile,
    EOFError,
    MemoryError,
    NotImplementedError,
    TokenError,
    UnpicklingError,
)
_SMALL = 32 << 10  # a part of a file that is read in one go
_MOST_AHEAD = 16 << 20


class File:
    """One version of a file: once it is replaced, reading it is an error."""

    def __init__(self, folder: Folder, key: str) -> None:
        self.url = f"{folder.url}/{key}".removeprefix("./")
        self._is_linked = False
        if isinstance(folder, LocalFolder):
            target = os.path.realpath(named := os.path.join(folder.root, key))
            self._is_linked, (root, key) = target != named, os.path.split(target)
            folder = LocalFolder(root or "/")
        self._folder, self._key = folder, key
        self._version, self._head = folder.version(key), b""
        self.is_local = isinstance(folder, LocalFolder)

    @staticmethod
    def at(path: PathLike) -> "File | None":
        """The file that `path` names; None for a folder, or for nothing."""
        place = locate(path)
        if isinstance(place, LocalFolder):
            parent, name = os.path.split(place.url)
            return File(LocalFolder(parent or "."), name) if os.path.isfile(place.root) else None
        parent, _, name = place.url.rpartition("/")
        file = None if parent.endswith("/") else File(locate(parent), name)
        return file if file and file.exists else None

    @staticmethod
    def named_by(index: object, folder: Folder, name: Any) -> "File":
        """A file of `folder` that `index` says is there."""
        name = name.removeprefix("./") if isinstance(name, str) else name
        if not isinstance(name, str) or {"", ".", ".."} & set(name.split("/")) or "\0" in name:
            raise CorruptError(f"{index} names the file {name!r}, which is not in its folder.")
        file = File(folder, name)
        if not file.exists:
            raise CorruptError(f"{file} is missing: it is a shard that {index} lists.")
        return file

    def __str__(self) -> str:
        return self.url

    @property
    def exists(self) -> bool:
        return self._version is not None

    @cached_property
    def size(self) -> int:
        return self._folder.size(self._key)

    def require(self, stop: int) -> None:
        if self.size < stop:
            self.require_unchanged()
            self.head()
            raise self.truncated(f"it has {self.size:,} bytes, and its data ends at {stop:,}")

    def truncated(self, how: str) -> CorruptError:
        return CorruptError(f"{self} is truncated: {how}. Copy or download it again.")

    def head(self) -> bytes:
        """The first few bytes, which tell the format."""
        head = self._head = self.read(0, min(_HEAD, self.size))
        if not head:
            self.require_unchanged()
            raise self.truncated("it is empty")
        if head.startswith(_LFS):
            raise CorruptError(
                f"{self} is a Git LFS pointer, not the file that it stands for. Run `git lfs pull`."
            )
        return head

    def whole(self) -> bytes:
        """All of a file that describes others, such as an index."""
        if self.size > _LONGEST:
            raise CorruptError(f"{self} has more than the limit of {_LONGEST:,} bytes.")
        self.head()
        return self.read(0, self.size)

    def read(self, offset: int, count: int) -> bytes:
        if 0 <= offset <= offset + count <= len(self._head):
            return self._head[offset : offset + count]
        self.read_into(offset, data := bytearray(count))
        return bytes(data)

    def read_into(self, offset: int, buffer: Any) -> None:
        if not len(buffer):
            return
        try:
            version = self._folder.read_with_version(self._key, offset, buffer)
        except Damaged as fault:
            self.require_unchanged()
            raise CorruptError(f"{self} {fault}.") from None
        self._require_version(version)

    def require_unchanged(self) -> None:
        self._require_version(self._folder.version(self._key))

    def _require_version(self, version: object) -> None:
        if version != self._version:
            raise CorruptError(f"{self} was changed or removed after it was opened.")

    def stream(self, start: int = 0, length: int | None = None) -> IO[bytes]:
        """A part of the file as a file of its own."""
        length = self.size - start if length is None else length
        if length <= _SMALL:
            return io.BytesIO(self.read(start, length))
        return io.BufferedReader(_Part(self, start, length), 1 << 10)

    @contextmanager
    def parsing(self, what: str, is_sound: bool = False) -> Iterator[None]:
        """Inside this, whatever a malformed file can set off becomes a `CorruptError`.

        If a checksum has shown that it `is_sound`, the fault is ours, and the error says so.
        """
        try:
            yield
        except Damaged as fault:
            raise CorruptError(f"{self} is damaged: {fault}.") from None
        except _PARSE_ERRORS as error:
            # An error may quote the bytes that it met, and a link may lead to any file.
            cause = type(error).__name__ if self._is_linked else repr(error)[:200]
            if is_sound:
                raise StateTreeError(
                    f"{self} is whole, but {what} has a form that is not supported ({cause})."
                ) from None
            if isinstance(error, EOFError) or "truncated" in str(error):
                raise self.truncated(f"it ends in the middle of {what}") from None
            raise CorruptError(f"{self} is damaged: {what} cannot be read ({cause}).") from None


class _Part(io.RawIOBase):
    """In a bucket it reads ahead, and further while it is read in order."""

    def __init__(self, file: File, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0
        self._held, self._held_at = b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._length - self._at))
        if self._file.is_local or not count:
            self._file.read_into(self._start + self._at, memoryview(buffer)[:count])
        else:
            data = self._through_held(count)
            memoryview(buffer)[: (count := len(data))] = data
        self._at += count
        return count

    def _through_held(self, count: int) -> memoryview:
        skip = self._at - self._held_at
        if not 0 <= skip < len(self._held):
            ahead = min(4 * len(self._held), _MOST_AHEAD) if skip == len(self._held) else 0
            size = min(max(count, ahead, 2 * _SMALL), self._length)
            self._held_at = min(self._at, self._length - size)  # an archive is read from its end
            self._held = self._file.read(self._start + self._held_at, size)
            skip = self._at - self._held_at
        return memoryview(self._held)[skip : skip + count]
