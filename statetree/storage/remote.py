"""A folder in S3 or Google Cloud Storage. tensorstore reads and writes its objects."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ..arrays.jobs import Job, pause, run_jobs
from ..arrays.source import Array
from ..errors import Damaged
from ..format.manifest import MANIFEST, generation_of
from . import catalog
from .catalog import Declined
from .drivers import OutOfRange, Unsupported, open_driver, put, refusals, together, wait
from .folder import Buffers, Folder, scatter
from .settings import Bucket, driver, find_bucket

if TYPE_CHECKING:
    from tensorstore import Future, KvStore

T = TypeVar("T")

log = logging.getLogger("statetree")

_LARGEST = 1 << 43  # bytes; no store takes a larger object
_logged: set[Bucket] = set()


class RemoteFolder(Folder):
    threads = 32
    swaps_by_rename = False
    read_copies = 3  # tensorstore's copy, Python's copy, and what malloc keeps of the two

    def __init__(
        self, scheme: str, bucket: str, path: str, parent: "RemoteFolder | None" = None
    ) -> None:
        parts = path.rstrip("/").split("/") if path.rstrip("/") else []
        self.url = self.address = "/".join([f"{scheme}://{bucket}", *parts])
        if {"", ".", ".."} & set(parts):
            raise ValueError(
                f'{self.url!r} has an empty part, "." or "..", which URLs do not resolve.'
            )
        self._place = scheme, bucket
        self._prefix = "".join(part + "/" for part in parts)
        self._bucket: Bucket = parent._bucket if parent else find_bucket(scheme, bucket)
        self._root: KvStore = (
            parent._root if parent else open_driver(*driver(self._bucket), self.url)
        )

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteFolder, (*self._place, self._prefix)

    def child(self, name: str) -> "RemoteFolder":
        return RemoteFolder(*self._place, self._prefix + name, self)

    def _wait(self, start: Callable[[], "Future[T]"], action: str) -> T:
        return wait(start, action, attempts=self._bucket.attempts)

    def _list(self, prefix: str) -> list[str]:
        import tensorstore

        start = self._prefix + prefix
        stop = start[:-1] + "0" if start else ""  # "0" follows "/"
        span = tensorstore.KvStore.KeyRange(start, stop)
        action = f"list {self.url}/{prefix}"
        # tensorstore takes a page that Google Cloud Storage refuses for an empty last page.
        before = refusals() if self._place[0] == "gs" else None
        found = self._wait(lambda: self._root.list(span), action)
        if before is not None and (refused := refusals() - before):
            kind = PermissionError if refused.keys() & {401, 403} else OSError
            raise kind(f"Could not {action}: a request was refused (HTTP {min(refused)}).")
        return sorted(key.decode()[len(self._prefix) :] for key in found)

    def names(self) -> list[str] | None:
        try:
            files, folders = catalog.level(self._bucket, self._prefix)
        except Declined as reason:
            names = self._names_of_all_keys()
            if self._bucket not in _logged:
                _logged.add(self._bucket)
                log.warning("Listing every object under %s, which is slow: %s", self, reason)
            return names
        # Some stores still list a folder that was emptied. It must not pass for a save's remains.
        if MANIFEST not in files and any(generation_of(name) is not None for name in folders):
            return self._names_of_all_keys()
        return sorted({*files, *folders}) or None

    def _names_of_all_keys(self) -> list[str] | None:
        return sorted({key.partition("/")[0] for key in self._list("")} - {""}) or None

    def keys(self, name: str) -> list[str]:
        return self._list(name + "/")

    def _get(self, key: str, span: slice | None = None) -> "KvStore.ReadResult":
        return self._wait(
            lambda: self._root.read(self._prefix + key, byte_range=span), f"read {self.url}/{key}"
        )

    def read(self, key: str, limit: int) -> bytes | None:
        # tensorstore does not report an object's size, so ask for the first byte past the limit.
        with suppress(OutOfRange):
            if self._get(key, slice(limit, limit + 1)).state == "missing":
                return None
            raise Damaged(f"has more than the limit of {limit:,} bytes")
        found = self._get(key)
        return None if found.state == "missing" else found.value

    def read_many(self, keys: Sequence[str], limit: int) -> dict[str, bytes]:
        def read(
            keys: Iterable[str], span: slice | None
        ) -> "dict[str, KvStore.ReadResult | OSError]":
            start = partial(self._root.read, byte_range=span)
            return together({key: partial(start, self._prefix + key) for key in keys})

        past = read(keys, slice(limit, limit + 1))
        found = read([key for key in keys if isinstance(past[key], OutOfRange)], None)
        sound = {key: x for key, x in found.items() if not isinstance(x, OSError)}
        return {key: x.value for key, x in sound.items() if x.state == "value"}

    def read_into(self, key: str, offset: int, buffers: Buffers, total: int | None) -> None:
        scatter(self.lend(key, offset, sum(map(len, buffers)), total, True).data, buffers)

    def read_with_version(self, key: str, offset: int, buffer: Array) -> object:
        data, version = self._range(key, offset, len(buffer))
        scatter(data.data, [buffer])
        return version

    def lend(self, key: str, offset: int, size: int, total: int | None, once: bool) -> Array:
        return self._range(key, offset, size)[0]

    def _range(self, key: str, offset: int, size: int) -> tuple[Array, object]:
        try:
            found = self._get(key, slice(offset, offset + size))
        except OutOfRange:
            raise Damaged("is cut short") from None
        if found.state == "missing":
            raise Damaged("is missing")
        data = np.frombuffer(found.value, np.uint8)
        if len(data) != size:
            raise Damaged("is cut short")
        return data, found.stamp.generation

    def size(self, key: str) -> int:
        def ends_before(at: int) -> bool:
            try:
                self._range(key, at, 1)
            except Damaged:
                return True
            return False

        with suppress(Declined):
            return catalog.size(self._bucket, self._prefix + key)
        return bisect_left(range(_LARGEST), True, key=ends_before)

    def tensorstore(self) -> "KvStore":
        return self._root / self._prefix

    def write(self, key: str, data: bytes | Array) -> None:
        action = f"write {self.url}/{key}"
        put(self._root, self._prefix + key, data, action, attempts=self._bucket.attempts)

    def share(self, source: Folder, source_key: str, key: str, size: int) -> None:
        if not isinstance(source, RemoteFolder) or source._place != self._place:
            return super().share(source, source_key, key, size)
        catalog.copy(self._bucket, source._prefix + source_key, self._prefix + key)
        if self.size(key) != size:
            raise Damaged(f"does not have {size:,} bytes")

    def version(self, key: str) -> object:
        found = self._get(key, slice(0, 0))
        return None if found.state == "missing" else found.stamp.generation

    def is_file(self) -> bool:
        key = self._prefix.rstrip("/")
        read = partial(self._root.read, key, byte_range=slice(0, 0))
        return bool(key) and self._wait(read, f"read {self.url}").state != "missing"

    def swap(self, key: str, data: bytes, version: object, scratch: str) -> bool:
        """A store may ignore the condition, refuse it, or say that it fails when it holds.

        Ceph has done the last two. On such stores, the check before the write is the only guard.
        """
        for attempt in range(3):
            now = self._get(key, slice(0, 0))
            if version != (None if now.state == "missing" else now.stamp.generation):
                # If a response is lost, the retry fails its condition on our own first write.
                return attempt > 0 and self._get(key).value == data
            if attempt == 2:
                break
            write = partial(self._root.write, self._prefix + key, data)
            with suppress(Unsupported):
                action = f"write {self.url}/{key}"
                if self._wait(partial(write, if_equal=now.stamp.generation), action).generation:
                    return True
            pause(0.05)
        self.write(key, data)
        return True

    def delete(self, keys: Iterable[str]) -> None:
        def delete(key: str) -> None:
            self._wait(
                lambda: self._root.write(self._prefix + key, None), f"delete {self.url}/{key}"
            )

        run_jobs(Job(0, partial(delete, key), self.threads) for key in keys)

    def create_marker(self, key: str) -> None:
        self.write(key, b"")
