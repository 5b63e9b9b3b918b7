"""The checkpoint that an incremental save shares with. Nothing wrong with it fails the save."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ..errors import Damaged, StateTreeError
from ..format import objects
from ..format.manifest import Manifest
from ..format.objects import Write
from ..tree.codec import MALFORMED
from .fetch import spans
from .folder import Folder, read_manifest
from .places import Place, Places, writer_of


class Candidate(NamedTuple):
    """The base's object of the same key. Its place's origin is its hash."""

    place: Place
    file_size: int


class Base:
    """`damage` is as in `reader.DAMAGE`, of all ranks."""

    def __init__(self, folder: Folder, manifest: Manifest, damage: Mapping[str, float]) -> None:
        self._folder, self._places = folder, Places(folder, manifest)
        # A save from before the damage was seen may share the very file that has it.
        suspects = {key for key, seen in damage.items() if seen >= manifest.time}
        self._entries = {e.key: e for e in manifest.arrays if e.key and e.key not in suspects}
        self._writers: dict[tuple[int, int, int], int | None] = {}
        self._unreadable: set[int] = set()
        self.refusal = ""  # why some file could not be shared

    def candidate(self, write: Write) -> Candidate | None:
        _, mine, stored = write
        entry = self._entries.get(mine.key or "")
        if entry is None:
            return None
        alike = id(entry.form), entry.first, id(stored)
        if alike not in self._writers:
            self._writers[alike] = self._writer(write)
        writer = self._writers[alike]
        if writer is None or writer in self._unreadable:
            return None
        try:
            packs = self._places.index(writer).packs
        except (Damaged, OSError) as error:
            self._unreadable.add(writer)
            self.refusal = f"{self._places.index_key(writer)}: {error}"
            return None
        with suppress(Damaged, *MALFORMED):
            place = self._places.find(f"{mine.key}{stored.name}", writer)
            name = place.file.rpartition("/")[2]
            return Candidate(place, stored.size if place.offset is None else int(packs[name]))
        return None

    def _writer(self, write: Write) -> int | None:
        """Who wrote that object there, which among replicas need not be this rank."""
        _, mine, stored = write
        entry = self._entries[mine.key or ""]
        form = entry.form
        if (form.space, form.pieces) != (mine.form.space, mine.form.pieces):
            return None
        with suppress(StopIteration):
            region = next(form.touching(stored.region if form.pieces else stored.box))
            tile = next(x for x in form.tiles(region) if x[:2] == stored.tile[:2])
            span = next(spans(form, region, tile, tile.grid.box(stored.cell)))
            return writer_of(entry, span) if span.holders else None
        return None

    def share(self, candidate: Candidate, write: Write, into: Folder, key: str) -> bool:
        """Make the candidate's file the file `key` of `into`, if it is what its index says."""
        try:
            into.share(self._folder, candidate.place.file, key, candidate.file_size)
            # The base may have been replaced meanwhile. One stamp says whose bytes these are.
            _, offset, origin = candidate.place
            found = np.empty(objects.TRAILER, np.uint8)
            into.read_into(key, (offset or 0) + write.object.tile.grid.chunk_bytes, [found], None)
            if objects.seal_in(found) == objects.seal(origin, write.key):
                return True
            raise Damaged("has a wrong stamp")
        except (Damaged, OSError) as error:
            self.refusal = f"{candidate.place.file}: {error}"
        if into.version(key) is not None:
            into.delete([key])
        return False


def open_base(folder: Folder, damage: Mapping[str, float]) -> Base | str:
    """The base, or why there is nothing to share."""
    try:
        manifest = read_manifest(folder)
    except (StateTreeError, OSError):
        return "it cannot be read"
    if manifest is None:
        return "it holds no statetree checkpoint"
    if manifest.version == 1:
        return "it is in format 1, which has no hashes"
    return "it has shown damage" if manifest.id in damage else Base(folder, manifest, damage)
