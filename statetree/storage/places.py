"""Finds an object in a checkpoint, through its writer's index where the format has one."""

import json
import threading
from typing import NamedTuple

from ..errors import Damaged
from ..format import hashes, objects
from ..format.form import Entry
from ..format.hashes import Index
from ..format.manifest import MAX_BYTES, Manifest, excess_of, folder_name
from ..tree.codec import MALFORMED
from .fetch import Span
from .folder import Folder

_GROWTH, _MOST = 8, 256  # of the number of indexes that are fetched at once
_AHEAD = 32 << 20  # their bytes


class Place(NamedTuple):
    file: str  # its key in the checkpoint
    offset: int | None  # None if the object is the whole file
    origin: str  # what its stamps derive from: the save's id or, in format 2, the object's hash


class Places:
    """In format 1 an index needs no checksum: a wrong place shows in the stamps."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._prefix = folder_name(manifest.generation)
        self._is_packed, self._is_hashed = manifest.layout == "packed", manifest.version > 1
        self.has_indexes = self._is_packed or self._is_hashed
        self._indexes: dict[int, Index] = {}
        self._ahead: dict[str, bytes] = {}  # indexes that were fetched, and not yet wanted
        self._batch, self._most = 1, _MOST
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Places, (self._folder, self._manifest)

    def index_key(self, writer: int) -> str:
        name = hashes.index_name if self._is_hashed else objects.index_name
        return f"{self._prefix}/{name(writer)}"

    def find(self, key: str, writer: int) -> Place:
        """Raises `Damaged`, of the writer's index."""
        origin = self._manifest.id
        if not self.has_indexes:
            return Place(f"{self._prefix}/{key}", None, origin)
        try:
            found = (self._indexes.get(writer) or self.index(writer)).objects[key]
            if self._is_hashed:
                origin, *found = found
                if not self._is_packed:
                    return Place(f"{self._prefix}/{key}", None, str(origin))
            number, offset = found
            if type(number) is type(offset) is int and 0 <= min(number, offset) <= offset < 1 << 62:
                return Place(f"{self._prefix}/{objects.pack_name(writer, number)}", offset, origin)
        except MALFORMED:
            pass
        raise Damaged("does not say where it lies")

    def index(self, writer: int) -> Index:
        with self._lock:
            if writer not in self._indexes:
                self._indexes[writer] = self._read(writer)
        return self._indexes[writer]

    def _fetch(self, writer: int) -> bytes | None:
        """Fetch the next writers' indexes too, and more of them the more have been wanted.

        A rank that reads only its own shards must not fetch the index of every other.
        """
        key, ranks = self.index_key(writer), self._manifest.ranks
        if key in self._ahead:
            return self._ahead.pop(key)
        if self._batch > 1 and writer < ranks:
            others = (n % ranks for n in range(writer, writer + min(self._batch, ranks)))
            keys = {self.index_key(n) for n in others if n not in self._indexes} - set(self._ahead)
            self._ahead |= (found := self._folder.read_many(list(keys), _AHEAD // len(keys)))
            self._most = _MOST if found else 1  # a disk gives none
        data = self._ahead.pop(key, None) or self._folder.read(key, MAX_BYTES)
        room = _AHEAD // (2 * len(data or b"") + 1)
        self._batch = min(self._batch * _GROWTH, self._most, max(1, room))
        return data

    def _read(self, writer: int) -> Index:
        data = self._fetch(writer)
        if data is None:
            raise Damaged("is missing")
        if excess := excess_of(data):
            raise Damaged(f"has {excess}")
        try:
            if self._is_hashed:
                return hashes.decode_index(data, self._manifest.id)
            return Index(json.loads(data), {})
        except MALFORMED:
            raise Damaged("does not say where it lies") from None


def writer_of(entry: Entry, span: Span) -> int:
    """The rank that wrote the span's object. Its region must have holders."""
    return span.holders[(entry.first + span.number) % len(span.holders)]
