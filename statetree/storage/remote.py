"""A folder in S3 or Google Cloud Storage, through tensorstore."""

import configparser
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ..arrays.jobs import Job, run_jobs
from ..arrays.source import Array
from ..errors import Damaged
from .drivers import OutOfRange, Unsupported, open_driver, put, wait
from .folder import Buffers, Folder, scatter

if TYPE_CHECKING:
    from tensorstore import KvStore

_RETRIES = 10  # with the delays below, a request is given up after some 40 seconds
_DELAYS = {"initial_delay": "100ms", "max_delay": "8s"}
_STALL = "60"  # seconds after which a silent connection is dropped, and its request made again


class RemoteFolder(Folder):
    threads = 32
    read_copies = 3  # tensorstore's copy, Python's copy, and what malloc keeps of the two

    def __init__(self, scheme: str, bucket: str, path: str, root: "KvStore | None" = None) -> None:
        parts = path.rstrip("/").split("/") if path.rstrip("/") else []
        self.url = self.address = "/".join([f"{scheme}://{bucket}", *parts])
        if {"", ".", ".."} & set(parts):
            raise ValueError(
                f'{self.url!r} has an empty part, "." or "..", which URLs do not resolve.'
            )
        self._place = scheme, bucket
        self._prefix = "".join(part + "/" for part in parts)
        self._root = root or open_driver(*_driver(scheme, bucket), self.url)

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteFolder, (*self._place, self._prefix)

    def child(self, name: str) -> "RemoteFolder":
        return RemoteFolder(*self._place, self._prefix + name, self._root)

    def _list(self, prefix: str) -> list[str]:
        import tensorstore

        start = self._prefix + prefix
        stop = start[:-1] + "0" if start else ""  # "0" follows "/"
        span = tensorstore.KvStore.KeyRange(start, stop)
        found = wait(lambda: self._root.list(span), f"list {self.url}/{prefix}")
        return sorted(key.decode()[len(self._prefix) :] for key in found)

    def names(self) -> list[str] | None:
        return sorted({key.partition("/")[0] for key in self._list("")} - {""}) or None

    def keys(self, name: str) -> list[str]:
        return self._list(name + "/")

    def _get(self, key: str, span: slice | None = None) -> "KvStore.ReadResult":
        return wait(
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

    def read_into(self, key: str, offset: int, buffers: Buffers, total: int | None) -> None:
        scatter(self.lend(key, offset, sum(map(len, buffers)), total, True).data, buffers)

    def lend(self, key: str, offset: int, size: int, total: int | None, once: bool) -> Array:
        try:
            found = self._get(key, slice(offset, offset + size))
        except OutOfRange:
            raise Damaged("is cut short") from None
        if found.state == "missing":
            raise Damaged("is missing")
        data = np.frombuffer(found.value, np.uint8)
        if len(data) != size:
            raise Damaged("is cut short")
        return data

    def tensorstore(self) -> "KvStore":
        return self._root / self._prefix

    def write(self, key: str, data: bytes | Array) -> None:
        put(self._root, self._prefix + key, data, f"write {self.url}/{key}")

    def version(self, key: str) -> object:
        found = self._get(key, slice(0, 0))
        return None if found.state == "missing" else found.stamp.generation

    def swap(self, key: str, data: bytes, version: object, scratch: str) -> bool:
        # This check is the only guard on a store that ignores or lacks conditional writes.
        now = self._get(key, slice(0, 0))
        if version != (None if now.state == "missing" else now.stamp.generation):
            return False
        try:
            stamp = wait(
                lambda: self._root.write(self._prefix + key, data, if_equal=now.stamp.generation),
                f"write {self.url}/{key}",
            )
        except Unsupported:
            self.write(key, data)
            return True
        # If a response is lost, the retry finds our own first write and fails its condition.
        return bool(stamp.generation) or self._get(key).value == data

    def delete(self, keys: Iterable[str]) -> None:
        def delete(key: str) -> None:
            wait(lambda: self._root.write(self._prefix + key, None), f"delete {self.url}/{key}")

        run_jobs(Job(0, partial(delete, key), self.threads) for key in keys)

    def create_marker(self, key: str) -> None:
        self.write(key, b"")


def _driver(scheme: str, bucket: str) -> tuple[dict[str, object], dict[str, object]]:
    """Build tensorstore's spec and context from the environment, never from a checkpoint."""
    # tensorstore has no option for this, and by default waits for ever.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", _STALL)
    if scheme == "gs":
        retries = {"max_retries": _RETRIES, **_DELAYS}
        return {"driver": "gcs", "bucket": bucket}, {"gcs_request_retries": retries}
    profile = _aws_profile()

    def setting(name: str, *variables: str) -> str | None:
        return next(filter(None, map(os.environ.get, variables)), profile.get(name))

    spec: dict[str, object] = {"driver": "s3", "bucket": bucket, "use_conditional_write": True}
    if endpoint := setting("endpoint_url", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": "us-east-1"}
    if region := setting("region", "AWS_REGION", "AWS_DEFAULT_REGION"):
        spec["aws_region"] = region
    attempts = setting("max_attempts", "AWS_MAX_ATTEMPTS") or ""
    retries = {"max_retries": max(1, int(attempts) - 1) if attempts.isdecimal() else _RETRIES}
    context: dict[str, object] = {"s3_request_retries": retries | _DELAYS}
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        # The default chain would pick these too, after logging errors about absent files.
        context["aws_credentials"] = {"type": "environment"}
    return spec, context


def _aws_profile() -> dict[str, str]:
    """Read the chosen profile of AWS's config file. tensorstore takes only credentials from it."""
    name = os.environ.get("AWS_PROFILE") or "default"
    config = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, UnicodeError):
        config.read(os.path.expanduser(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config"))
    sections = [section for section in (f"profile {name}", name) if section in config]
    return dict(config[sections[0]]) if sections else {}
