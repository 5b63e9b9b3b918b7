"""The interface to a folder on a disk or in a bucket, and the parsing of a user's path."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote

from ..arrays.jobs import Job, require_wanted
from ..arrays.source import Array
from ..errors import CorruptError, Damaged
from ..format.manifest import (
    HEAD_BYTES,
    MANIFEST,
    MAX_BYTES,
    SAVE_ID,
    Header,
    Manifest,
    decode,
    decode_header,
)

if TYPE_CHECKING:
    from tensorstore import KvStore

PathLike = str | os.PathLike[str]
Buffers = Sequence[bytearray | memoryview | Array]
Owner = Literal["alive", "dead", "unknown"]

REQUEST = 4 << 20  # bytes in one read; 4 MiB keeps many requests in flight within the budget
LARGEST_REQUEST = REQUEST + REQUEST // 4  # after neighbouring ranges were merged into it


class Folder(ABC):
    """Holds files by key. A key is a path relative to the folder, with "/" between its parts."""

    url: str
    address: str  # an absolute path or URL, which survives a change of the working directory
    threads: int  # how many requests are worth having in flight at once
    swaps_by_rename: bool  # else by a conditional write, which uses no scratch file
    read_copies: int  # how many extra copies of the bytes `read_into` holds at its peak

    def __str__(self) -> str:
        return self.url

    @abstractmethod
    def child(self, name: str) -> "Folder": ...

    @abstractmethod
    def names(self) -> list[str] | None:
        """List the files and folders directly in this one, or None if it does not exist."""

    @abstractmethod
    def keys(self, name: str) -> list[str]:
        """List every file under the sub-folder `name`. Links are not followed."""

    def has_links(self, name: str) -> bool:
        """Whether the sub-folder `name` is a symbolic link, or holds one."""
        return False

    @abstractmethod
    def read(self, key: str, limit: int) -> bytes | None:
        """Return a whole file, or None if it is absent. Raises `Damaged` above `limit` bytes."""

    @abstractmethod
    def read_into(self, key: str, offset: int, buffers: Buffers, total: int | None) -> None:
        """Fill the byte `buffers` in turn, starting at `offset`, or raise `Damaged`.

        `total` is the size that the file should have; it is checked where that is free.
        """

    def read_many(self, keys: Sequence[str], limit: int) -> dict[str, bytes]:
        """Read whole files at once, where that is quicker. Any of them may be left out."""
        return {}

    def read_with_version(self, key: str, offset: int, buffer: Array) -> object:
        """As `read_into`, and return the file's `version` at the end of the read."""
        self.read_into(key, offset, [buffer], None)
        return self.version(key)

    @abstractmethod
    def size(self, key: str) -> int:
        """Return the bytes in a file that exists."""

    @abstractmethod
    def lend(self, key: str, offset: int, size: int, total: int | None, once: bool) -> Array | None:
        """Read a range into the folder's own buffer, which is valid until this thread's next call.

        Returns None where `read_into` is quicker. `once` says that the bytes need not be cached.
        """

    @abstractmethod
    def tensorstore(self) -> "KvStore":
        """Return the folder as a store of tensorstore's, to read other libraries' Zarr arrays."""

    @abstractmethod
    def write(self, key: str, data: bytes | Array) -> None:
        """Write a new file, of bytes or `uint8`s. It is durable once `sync`'s jobs have run."""

    def share(self, source: "Folder", source_key: str, key: str, size: int) -> None:
        """Make `key` a file with the bytes of another, of `size`, without sending them again.

        It is durable once `sync`'s jobs have run. Raises `Damaged` or an OSError if it cannot.
        """
        raise OSError("it is on other storage")

    def sync(self) -> Iterator[Job]:
        return iter(())

    @abstractmethod
    def version(self, key: str) -> object:
        """Return a token that changes whenever the file does, or None if the file is absent."""

    def is_file(self) -> bool:
        """Whether the path names an object in a bucket. On a disk, `names` raises for a file."""
        return False

    @property
    def lag(self) -> float:
        """The seconds after which a file that another machine has written must show here."""
        return 0.0

    def refresh(self) -> None:  # noqa: B027
        """Forget that files were absent, which a network file system remembers for a while."""

    def prepare_swap(self, scratch: str, data: bytes) -> None:  # noqa: B027
        """Do the part of a swap that no reader can see, using the key `scratch` if need be."""

    @abstractmethod
    def swap(self, key: str, data: bytes, version: object, scratch: str) -> bool:
        """Put the prepared `data` at `key`, atomically and durably, if it still has `version`."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Delete files, durably."""

    def prune(self, name: str = "") -> None:  # noqa: B027
        """Remove the empty folders in the sub-folder `name`, or this one if it is empty."""

    @abstractmethod
    def create_marker(self, key: str) -> None:
        """Create an empty file durably, and lock it until `unlock_marker` or this process ends."""

    def unlock_marker(self, key: str) -> None:  # noqa: B027
        pass

    def marker_owner(self, key: str) -> Owner:
        """Say whether the process that created the marker is alive, where its lock can tell."""
        return "unknown"


def scatter(data: memoryview, buffers: Buffers) -> None:
    """Fill `buffers` as far as `data` goes, unless the call gave up while it waited for that."""
    require_wanted()
    for buffer in buffers:
        part, data = data[: len(buffer)], data[len(buffer) :]
        memoryview(buffer)[: len(part)] = part  # type: ignore[arg-type]


def locate(path: PathLike) -> Folder:
    """Return the folder that `path` names. What looks like a URL never becomes a local folder."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path or a URL, got {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text.strip() or "\0" in text:
        raise ValueError(f"{text!r} is not a path.")
    if match := re.fullmatch(r"(s3|gs)://([a-z0-9][\w.-]*)(?:/(.*))?", text, re.ASCII):
        from .remote import RemoteFolder

        return RemoteFolder(match[1], match[2], match[3] or "")
    if text.startswith("file:///"):
        text = unquote(text.removeprefix("file://"))
    elif "://" in text or re.search(
        r"(?i)^\s*[a-z][a-z0-9+.-]+:[/\\]|^\s*(s3|gs)(:|//)|/(s3|gs):/", text
    ):
        raise ValueError(
            f"{text!r} looks like a URL, but not like s3://bucket/path or gs://bucket/path. Pass a "
            "URL as a str, since pathlib.Path drops one of its slashes."
        )
    from .local import LocalFolder

    return LocalFolder(text)


def read_manifest(folder: Folder) -> Manifest | None:
    """Read the folder's manifest, or return None if it has none."""
    data = _manifest_bytes(folder)
    return None if data is None else decode(data, folder)


def read_header(folder: Folder) -> Header | None:
    data = _manifest_bytes(folder)
    return None if data is None else decode_header(data, folder)


def _manifest_bytes(folder: Folder) -> bytes | None:
    try:
        return folder.read(MANIFEST, MAX_BYTES)
    except Damaged as damage:
        raise CorruptError(f"The manifest of {folder} is refused: {MANIFEST} {damage}.") from None


def read_save_id(folder: Folder) -> str | None:
    """Read the save's id from the start of the manifest, or return None if there is none."""
    if folder.version(MANIFEST) is None:
        return None
    head = bytearray(HEAD_BYTES)
    folder.read_into(MANIFEST, 0, [head], None)
    if match := SAVE_ID.search(head):
        return match[1].decode()
    raise Damaged("has no id")
