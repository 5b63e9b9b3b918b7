"""The calls into tensorstore, with its errors turned into Python's."""

import os
import re
from collections.abc import Callable
from typing import Any

from ..arrays.jobs import IO_TIMEOUT
from ..arrays.source import Array
from ..errors import StateTreeError

_user: int | None = None  # the process that first used tensorstore


class OutOfRange(OSError):
    """A range was asked for that the object does not have."""


class Unsupported(OSError):
    """The store does not implement what a request asks for."""


_KINDS: dict[str, type[OSError]] = {
    "OUT_OF_RANGE": OutOfRange,
    "NOT_FOUND": FileNotFoundError,
    "PERMISSION_DENIED": PermissionError,
    "UNAUTHENTICATED": PermissionError,
}


def _check_process() -> None:
    global _user
    _user = _user or os.getpid()
    if _user != os.getpid():
        raise StateTreeError(
            "This process was forked from one that has saved a checkpoint or used object storage, "
            'and tensorstore would abort in it. Start it with the "spawn" method instead.'
        )


def open_driver(spec: dict[str, Any], context: dict[str, Any], url: str) -> Any:
    """A tensorstore key-value store. The import is here since it takes most of a second."""
    import tensorstore

    return wait(
        lambda: tensorstore.KvStore.open(spec, context=tensorstore.Context(context)), f"open {url}"
    )


def put(store: Any, key: str, data: bytes | Array, doing: str) -> None:
    """Write one file. An array is not copied; the last part of its key must be a number.

    A key-value store copies what it is given, and holds Python's lock meanwhile. A Zarr array does
    neither, so the file is written as one chunk of an array of bytes that is never itself stored.
    """
    if isinstance(data, bytes):
        wait(lambda: store.write(key, data), doing)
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
        lambda: tensorstore.open(spec, kvstore=place, open=True, assume_metadata=True), doing
    )
    chunk = array[number * size :]
    wait(lambda: chunk.write(data, can_reference_source_data_indefinitely=True), doing)


def wait(start: Callable[[], Any], doing: str) -> Any:
    """The result of the tensorstore future that `start` gives; OSError if it fails."""
    _check_process()
    try:
        return start().result(timeout=IO_TIMEOUT.get())
    except TimeoutError:
        raise TimeoutError(f"Could not {doing}: no answer in {IO_TIMEOUT.get()} s.") from None
    except NotImplementedError as error:
        raise Unsupported(str(_translated(str(error), doing))) from None
    except (ValueError, IndexError) as error:
        raise _translated(str(error), doing) from None


def _translated(text: str, doing: str) -> OSError:
    cause = re.sub(r" ?\[[\w -]+(\[\d+\])?='.*?'\]", "", text, flags=re.S)
    status = re.search(r"http_response_code='(\d+)'", text)
    message = f"Could not {doing}: {cause}{f' (HTTP {status[1]})' if status else ''}."
    if code := re.search(r"os_error_code='(\d+)'|OS error (\d+)", text):
        return OSError(int(code[1] or code[2]), message)
    return _KINDS.get(text.partition(":")[0], OSError)(message)
