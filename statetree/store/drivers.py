"""The calls into tensorstore, with its errors turned into Python's."""

import os
import re
from collections.abc import Callable
from typing import Any

from ..errors import StateTreeError

_user: int | None = None  # the process that first used tensorstore


class OutOfRange(OSError):
    """A range was asked for that the object does not have."""


def _check_process() -> None:
    global _user
    _user = _user or os.getpid()
    if _user != os.getpid():
        raise StateTreeError(
            "This process was forked from one that has saved a checkpoint or used object storage, "
            'and tensorstore would abort in it. Start it with the "spawn" method instead.'
        )


def open_driver(spec: dict[str, Any], context: dict[str, Any]) -> Any:
    """A tensorstore key-value store. tensorstore is imported here, since that takes most of a second."""
    import tensorstore

    return wait(
        lambda: tensorstore.KvStore.open(spec, context=tensorstore.Context(context)),
        f"open {spec.get('bucket', '')}/{spec['path'].lstrip('/')}",
    )


def wait(start: Callable[[], Any], doing: str) -> Any:
    """The result of the tensorstore future that `start` gives; OSError if it fails."""
    _check_process()
    try:
        return start().result()
    except (ValueError, IndexError) as error:
        raw = str(error)
        cause = re.sub(
            r" ?\[(source locations|tensorstore_spec|os_error_code)[^=]*='.*?'\]",
            "",
            raw,
            flags=re.S,
        )
        message = f"Could not {doing}: {cause}"
        if code := re.search(r"os_error_code='(\d+)'|OS error (\d+)", raw):
            raise OSError(int(code[1] or code[2]), message) from None
        kinds = {"OUT_OF_RANGE": OutOfRange, "PERMISSION_DENIED": PermissionError}
        raise kinds.get(raw.partition(":")[0], OSError)(message) from None
