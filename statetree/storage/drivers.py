"""The calls into tensorstore, with retries, and with its errors turned into Python's."""

import logging
import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, TypeVar

from ..arrays.jobs import IO_TIMEOUT, call_timeout, pause
from ..arrays.source import Array
from ..errors import StateTreeError

if TYPE_CHECKING:
    from tensorstore import Future, KvStore, WriteFutures

T = TypeVar("T")

log = logging.getLogger("statetree")

PATIENCE = 40.0  # seconds of retries in a call that has no `timeout`
_FIRST_DELAY, _LONGEST_DELAY = 0.2, 15.0
_QUIET = 10.0  # seconds of retries before they are logged, and between two such lines
_dice = random.SystemRandom()  # ranks seed Python's generator alike, and a save must not move it
_last_logged = 0.0

# Answers that requests on other threads get in the normal course of things, or that are retried.
_ORDINARY = dict.fromkeys((404, 408, 412, 416, 429), 0)

_first_pid: int | None = None  # the process that first used tensorstore


class OutOfRange(OSError):
    """A range was asked for that the object does not have."""


class Unsupported(OSError):
    """The store does not implement what a request asks for (501), or does not understand it."""


class Outage(OSError):
    """The connection failed, or the server gave an answer such as 503: it may work later."""


_KINDS: dict[str, type[OSError]] = {
    "OUT_OF_RANGE": OutOfRange,
    "NOT_FOUND": FileNotFoundError,
    "PERMISSION_DENIED": PermissionError,
    "UNAUTHENTICATED": PermissionError,
}


def check_process() -> None:
    global _first_pid
    _first_pid = _first_pid or os.getpid()
    if _first_pid != os.getpid():
        raise StateTreeError(
            "This process was forked from one that has saved a checkpoint or used object storage, "
            'and tensorstore would abort in it. Start it with the "spawn" method instead.'
        )


def open_driver(spec: dict[str, object], context: dict[str, object], url: str) -> "KvStore":
    """Open a key-value store. tensorstore is imported here because that takes most of a second."""
    import tensorstore

    return wait(
        lambda: tensorstore.KvStore.open(spec, context=tensorstore.Context(context)), f"open {url}"
    )


def put(
    store: "KvStore", key: str, data: bytes | Array, action: str, *, attempts: int | None = None
) -> None:
    """Write one file. An array is not copied; the last part of its key must be a number.

    A key-value store copies what it is given, and holds the GIL meanwhile. A Zarr array does
    neither, so the file is written as one chunk of an array of bytes that is never itself stored.
    """
    if isinstance(data, bytes):
        wait(lambda: store.write(key, data), action, attempts=attempts)
        return
    import tensorstore

    folder, _, name = key.rpartition("/")
    number, size = int(name), len(data)
    metadata = {
        "data_type": "uint8",
        "shape": [(number + 1) * size],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [size]}},
        "chunk_key_encoding": {"name": "v2"},
        "codecs": ["bytes"],
    }
    spec = {"driver": "zarr3", "metadata": metadata, "store_data_equal_to_fill_value": True}
    place = store / f"{folder}/"
    array = wait(
        lambda: tensorstore.open(spec, kvstore=place, open=True, assume_metadata=True), action
    )
    chunk = array[number * size :]
    write = partial(chunk.write, data, can_reference_source_data_indefinitely=True)
    wait(write, action, attempts=attempts)


def wait(
    start: Callable[[], "Future[T] | WriteFutures"], action: str, *, attempts: int | None = None
) -> T:
    """Wait for the tensorstore future that `start` returns. A failure becomes an OSError.

    Through an outage it is started again, after random delays so that ranks do not return together.
    That ends a little before the call's timeout, which could not say what was wrong.
    """
    check_process()
    began, limit, longest = time.monotonic(), 0.9 * (call_timeout() or PATIENCE), _FIRST_DELAY
    for made in count(2, 2):  # tensorstore makes two attempts each time
        try:
            return _result(start, action)
        except Outage as outage:
            waited = time.monotonic() - began
            if waited >= limit or (attempts and made + 2 > attempts):
                raise OSError(f"{outage} It was tried {made} times in {waited:.1f} s.") from None
            _log_outage(outage, waited, limit)
        pause(min(_dice.uniform(0, longest), limit - waited))
        longest = min(2 * longest, _LONGEST_DELAY)
    raise AssertionError


def together(starts: Mapping[str, Callable[[], "Future[T]"]]) -> dict[str, T | OSError]:
    """Start all requests at once, and return the result or the error of each, with no retry."""
    check_process()
    results: dict[str, T | OSError] = {}
    for name, future in {name: start() for name, start in starts.items()}.items():
        try:
            results[name] = _result(lambda: future, f"read {name}")  # noqa: B023
        except TimeoutError:
            raise
        except OSError as error:
            results[name] = error
    return results


def _log_outage(outage: Outage, waited: float, limit: float) -> None:
    global _last_logged
    if waited > _QUIET and time.monotonic() - _last_logged > _QUIET:
        _last_logged = time.monotonic()
        log.warning("%s Trying again, for up to %.0f s more.", outage, limit - waited)


def _result(start: Callable[[], "Future[T] | WriteFutures"], action: str) -> T:
    future = None
    try:
        future = start()
        return future.result(timeout=IO_TIMEOUT.get())
    except TimeoutError:
        raise TimeoutError(f"Could not {action}: no answer in {IO_TIMEOUT.get()} s.") from None
    except NotImplementedError as error:
        raise Unsupported(str(_translated(str(error), action))) from None
    except (ValueError, IndexError) as error:
        raise _translated(str(error), action) from None
    except (KeyboardInterrupt, SystemExit):
        if future is not None:  # a write must not land after the call has cleaned up
            with suppress(Exception):
                future.result(timeout=IO_TIMEOUT.get())
        raise


def refusals() -> Counter[int]:
    """How often, by HTTP status, servers have refused a request of this process for good."""
    import tensorstore

    metrics = tensorstore.experimental_collect_matching_metrics("/tensorstore/http/response_codes")
    counts = {int(each["code"]): each["value"] for metric in metrics for each in metric["values"]}
    return Counter({code: n for code, n in counts.items() if code // 100 == 4} | _ORDINARY)


def _translated(text: str, action: str) -> OSError:
    cause = re.sub(r" ?\[[\w -]+(\[\d+\])?='.*?'\]", "", text, flags=re.S)
    cause, is_outage = re.subn(r"All \d+ retry attempts failed: ", "", cause)
    cause = cause.removeprefix("ABORTED: ") if is_outage else cause
    status = re.search(r"http_response_code='(\d+)'", text)
    message = f"Could not {action}: {cause}{f' (HTTP {status[1]})' if status else ''}."
    if "SSL peer certificate" in cause:
        message += " If its authority is a private one, name its certificate in AWS_CA_BUNDLE."
    if is_outage:
        return Outage(message)
    if status and status[1] == "400":
        return Unsupported(message)
    if code := re.search(r"os_error_code='(\d+)'|OS error (\d+)", text):
        return OSError(int(code[1] or code[2]), message)
    return _KINDS.get(text.partition(":")[0], OSError)(message)
