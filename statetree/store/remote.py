"""A folder in S3 or Google Cloud Storage, through tensorstore."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from ..arrays import pump
from .drivers import OutOfRange, open_driver, wait
from .folder import Damaged, Folder


class RemoteFolder(Folder):
    threads = 32
    read_copies = 2

    def __init__(self, scheme: str, bucket: str, path: str, root: Any = None) -> None:
        parts = path.rstrip("/").split("/") if path.rstrip("/") else []
        self.url = "/".join([f"{scheme}://{bucket}", *parts])
        if {"", ".", ".."} & set(parts):
            raise ValueError(
                f'{self.url!r} has an empty part, "." or "..", which URLs do not resolve.'
            )
        self._place = scheme, bucket
        self._prefix = "".join(part + "/" for part in parts)
        self._root = root or open_driver(*_driver(scheme, bucket))

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFolder, (*self._place, self._prefix)

    def child(self, name: str) -> "RemoteFolder":
        return RemoteFolder(*self._place, self._prefix + name, self._root)

    def _list(self, prefix: str) -> list[str]:
        import tensorstore

        start = self._prefix + prefix
        span = tensorstore.KvStore.KeyRange(
            start, start[:-1] + "0" if start else ""
        )  # "0" follows "/"
        found = wait(lambda: self._root.list(span), f"list {self.url}/{prefix}")
        return sorted(key.decode()[len(self._prefix) :] for key in found)

    def names(self) -> list[str] | None:
        return sorted({key.partition("/")[0] for key in self._list("")} - {""}) or None

    def keys(self, name: str) -> list[str]:
        return self._list(name + "/")

    def _get(self, key: str, span: slice | None = None) -> Any:
        return wait(
            lambda: self._root.read(self._prefix + key, byte_range=span), f"read {self.url}/{key}"
        )

    def read(self, key: str, limit: int) -> bytes | None:
        found = self._get(key)
        if found.state == "missing":
            return None
        data: bytes = found.value
        if len(data) > limit:
            raise Damaged(f"has {len(data):,} bytes, and the limit is {limit:,}")
        return data

    def read_into(self, key: str, offset: int, buffers: Sequence[Any], total: int | None) -> None:
        size = sum(map(len, buffers))
        try:
            found = self._get(key, slice(offset, offset + size))
        except OutOfRange:
            raise Damaged("is cut short") from None
        if found.state == "missing":
            raise Damaged("is missing")
        data = memoryview(found.value)
        if len(data) != size:
            raise Damaged("is cut short")
        for buffer in buffers:
            memoryview(buffer)[:], data = data[: len(buffer)], data[len(buffer) :]

    def write(self, key: str, data: bytes) -> None:
        wait(lambda: self._root.write(self._prefix + key, data), f"write {self.url}/{key}")

    def version(self, key: str) -> object:
        found = self._get(key, slice(0, 0))
        return None if found.state == "missing" else found.stamp.generation

    def swap(self, key: str, data: bytes, version: object, scratch: str) -> bool:
        if version is None:
            absent = self._get(key, slice(0, 0))
            if absent.state != "missing":
                return False
            version = absent.stamp.generation
        stamp = wait(
            lambda: self._root.write(self._prefix + key, data, if_equal=version),
            f"write {self.url}/{key}",
        )
        # A write whose answer was lost is tried again, and then fails on its own first try.
        return bool(stamp.generation) or self._get(key).value == data

    def delete(self, keys: Iterable[str]) -> None:
        def delete(key: str) -> None:
            wait(lambda: self._root.write(self._prefix + key, None), f"delete {self.url}/{key}")

        pump.run(pump.Job(0, partial(delete, key), self.threads) for key in keys)

    def mark(self, key: str) -> None:
        self.write(key, b"")


def _driver(scheme: str, bucket: str) -> tuple[dict[str, Any], dict[str, Any]]:
    if scheme == "gs":
        return {"driver": "gcs", "bucket": bucket, "path": ""}, {}
    spec = {"driver": "s3", "bucket": bucket, "path": ""}
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        spec["endpoint"] = endpoint.rstrip("/")
    if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        spec["aws_region"] = region
    return spec, {}
