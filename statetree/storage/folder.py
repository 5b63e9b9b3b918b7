"""The place where a checkpoint lives, and how a user's path names one."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal
from urllib.parse import unquote

from ..arrays.jobs import Job
from ..arrays.source import Array

PathLike = str | os.PathLike[str]

REQUEST = 4 << 20  # the bytes worth asking for at once
LARGEST_REQUEST = REQUEST + REQUEST // 4  # with the neighbours that a request has taken in


class Folder(ABC):
    """Files by key: a path with "/" between its parts, relative to the folder."""

    url: str
    address: str  # a path to it that holds wherever the process goes
    threads: int  # requests worth having under way at once
    read_copies: int  # how many times over `read_into` holds the bytes, besides the buffers

    def __str__(self) -> str:
        return self.url

    @abstractmethod
    def child(self, name: str) -> "Folder": ...

    @abstractmethod
    def names(self) -> list[str] | None:
        """The files and folders directly in this one, or None if it does not exist."""

    @abstractmethod
    def keys(self, name: str) -> list[str]:
        """Every file under the sub-folder `name`. Links are not followed."""

    @abstractmethod
    def read(self, key: str, limit: int) -> bytes | None:
        """A whole file, or None if it is absent. `Damaged` if it has more than `limit` bytes."""

    @abstractmethod
    def read_into(self, key: str, offset: int, buffers: Sequence[Any], total: int | None) -> None:
        """Fill the byte `buffers` in turn from `offset` on, or raise `Damaged`.

        `total` is the size that the file should have; it is checked where that is free.
        """

    @abstractmethod
    def lend(self, key: str, offset: int, size: int, total: int | None, once: bool) -> Array | None:
        """The same bytes in memory of the folder's own, good until this thread's next call.

        None where `read_into` is quicker. `once` says that no cache need keep them.
        """

    @abstractmethod
    def write(self, key: str, data: bytes | Array) -> None:
        """Write a new file, of bytes or `uint8`s. It is durable once `sync`'s jobs have run."""

    def sync(self) -> Iterator[Job]:
        return iter(())

    @abstractmethod
    def version(self, key: str) -> object:
        """A token that changes whenever the file does; None if it is absent."""

    def refresh(self) -> None:  # noqa: B027
        """Forget that files were absent, which a network file system remembers for a while."""

    def stage(self, scratch: str, data: bytes) -> None:  # noqa: B027
        """Do the part of a `swap` that no reader sees, using the key `scratch` if need be."""

    @abstractmethod
    def swap(self, key: str, data: bytes, version: object, scratch: str) -> bool:
        """Put the staged `data` at `key`, whole and durably, if the file still has `version`."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Delete files, durably."""

    def prune(self, name: str = "") -> None:  # noqa: B027
        """Remove the empty folders in the sub-folder `name`, or this one if it is empty."""

    @abstractmethod
    def mark(self, key: str) -> None:
        """Create an empty file durably, and hold it until `release` or the end of this process."""

    def release(self, key: str) -> None:  # noqa: B027
        pass

    def holder(self, key: str) -> Literal["alive", "dead", "unknown"]:
        """What can be told of the process that called `mark(key)`."""
        return "unknown"


def locate(path: PathLike) -> Folder:
    """The folder that `path` names. What looks like a URL never becomes a local folder."""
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
