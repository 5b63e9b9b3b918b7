"""The packed layout: each writer's objects end to end in a few files, with one index per writer."""

import json
import threading
from collections.abc import Iterable
from typing import Any, TypeVar

from ..tree.values import dumps
from .folder import Damaged, Folder
from .manifest import MAX_BYTES, excess_of

T = TypeVar("T")

PACK = 20 << 20


def pack_name(rank: int, number: int) -> str:
    return f"packs/{rank}/{number}"


def index_name(rank: int) -> str:
    return f"packs/{rank}/index"


def fill(objects: Iterable[tuple[str, int, T]], limit: int) -> tuple[list[list[T]], bytes]:
    """Group `(key, size, item)` into packs of at most `limit` bytes, and make their index."""
    packs: list[list[T]] = []
    places, used = {}, 0
    for key, size, item in objects:
        if not packs or used + size > limit:
            packs.append([])
            used = 0
        packs[-1].append(item)
        places[key] = len(packs) - 1, used
        used += size
    return packs, dumps(places)


class Index:
    """Finds objects in packs. An index needs no checksum: a wrong place shows in the stamps."""

    def __init__(self, folder: Folder, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._writers: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._folder, self._prefix)

    def find(self, key: str, writer: int) -> tuple[str, int]:
        """The file that holds the object `key`, and its offset there."""
        try:
            if writer not in self._writers:
                self._load(writer)
            number, offset = self._writers[writer][key]
            if type(number) is type(offset) is int and 0 <= min(number, offset) <= offset < 1 << 62:
                return pack_name(writer, number), offset
        except (LookupError, RecursionError, TypeError, ValueError):
            pass
        raise Damaged("does not say where it lies")

    def _load(self, writer: int) -> None:
        with self._lock:
            if writer not in self._writers:
                data = self._folder.read(f"{self._prefix}/{index_name(writer)}", MAX_BYTES)
                if data is None:
                    raise Damaged("is missing")
                if excess := excess_of(data):
                    raise Damaged(f"has {excess}")
                self._writers[writer] = json.loads(data)
