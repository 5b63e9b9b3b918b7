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

    def _read(self, writer: int) -> Index:
        data = self._folder.read(self.index_key(writer), MAX_BYTES)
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
