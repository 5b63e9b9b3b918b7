"""Writes a rank's share in format 2: hashes each object, and writes what the base lacks."""

import secrets
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ..arrays.jobs import Job
from ..arrays.source import Array
from ..format.hashes import Index, content_hash, encode_index, index_name
from ..format.objects import pack_name
from ..tree.values import Doc
from .base import Base, Candidate
from .writer import Writer, pack_size

# A pack is shared whole, with its outdated objects, while this much of it is still wanted.
_WANTED = 1 / 4


class _Hashed(NamedTuple):
    number: int  # among the share's writes
    values: Array
    hash: str


class IncrementalWriter:
    def __init__(self, writer: Writer, base: Base | None, rank: int) -> None:
        self._writer, self._base, self._rank = writer, base, rank
        self._writes = writer.share.writes
        self._is_packed = writer.share.layout == "packed"
        self._candidates: list[Candidate | None] = []
        self._objects: dict[str, Doc] = {}
        self._packs: dict[str, Doc] = {}
        self._shared: list[int] = []

    @property
    def shared(self) -> int:
        """The bytes of the arrays' values that were not written again."""
        return sum(self._shared)

    def jobs(self) -> Iterator[Job]:
        yield from self._writer.group_jobs()
        base = self._base
        found = [base and base.candidate(write) for write in self._writes]
        # Of a base in the other layout, no file is one that this save needs.
        self._candidates = [
            x if x and (x.place.offset is not None) == self._is_packed else None for x in found
        ]
        for numbers, size in self._batches():
            yield Job(2 * size, partial(self._store, numbers), self._writer.folder.threads)

    def write_index(self) -> None:
        """Once all jobs have run."""
        if self._objects:
            data = encode_index(Index(self._objects, self._packs), self._writer.save_id)
            self._writer.write(index_name(self._rank), data)

    def _batches(self) -> Iterator[tuple[list[int], int]]:
        """Objects to take at once, and their size. Those of one pack of the base stay together."""
        limit = pack_size(self._writer.share.memory) if self._is_packed else 0
        by_file: defaultdict[object, list[int]] = defaultdict(list)
        for number, candidate in enumerate(self._candidates):
            by_file[candidate.place.file if candidate else number].append(number)
        batch: list[int] = []
        size = 0
        for numbers in by_file.values():
            sizes = [self._writes[number].object.size for number in numbers]
            room = limit - sum(sizes)
            for number, more in zip(numbers, sizes, strict=True):
                if batch and size > min(room, limit - more):
                    yield batch, size
                    batch, size = [], 0
                batch.append(number)
                size, room = size + more, limit
        if batch:
            yield batch, size

    def _store(self, numbers: list[int]) -> None:
        changed: list[_Hashed] = []
        same: defaultdict[str, list[_Hashed]] = defaultdict(list)
        for number, values in zip(numbers, self._writer.values(numbers), strict=True):
            each = _Hashed(number, values, content_hash(self._writes[number].object, values))
            candidate = self._candidates[number]
            is_same = candidate and candidate.place.origin == each.hash
            (same[candidate.place.file] if candidate and is_same else changed).append(each)
        # What did not change gets packs of its own, which the next save can then share.
        self._write([each for some in same.values() if not self._share(some) for each in some])
        self._write(changed)
        if not self._is_packed:
            self._writer.write_metadata(numbers[0])

    def _share(self, same: list[_Hashed]) -> bool:
        """Share the one file of the base that has these objects."""
        writes = [self._writes[each.number] for each in same]
        candidates = [x for each in same if (x := self._candidates[each.number])]
        size, writer = candidates[0].file_size, self._writer
        if not self._base or sum([write.object.size for write in writes]) < _WANTED * size:
            return False
        pack = self._new_pack(size)
        name = writes[0].key if pack is None else pack_name(self._rank, pack)
        if not self._base.share(candidates[0], writes[0], writer.folder, writer.key(name)):
            self._packs.pop(str(pack), None)
            return False
        for write, (place, _) in zip(writes, candidates, strict=True):
            self._list(write.key, place.origin, pack, place.offset)
        self._shared.append(sum([write.object.nbytes for write in writes]))
        return True

    def _write(self, found: list[_Hashed]) -> None:
        if not found:
            return
        writes = [self._writes[each.number] for each in found]
        size = sum([write.object.size for write in writes])
        pack, offset = self._new_pack(size), 0
        name = writes[0].key if pack is None else pack_name(self._rank, pack)
        _, values, hashes = zip(*found, strict=True)
        self._writer.write_objects(name, size, writes, values, hashes)
        for write, hash in zip(writes, hashes, strict=True):
            self._list(write.key, hash, pack, offset)
            offset += write.object.size

    def _list(self, key: str, hash: str, pack: int | None, offset: int | None) -> None:
        self._objects[key] = [hash] if pack is None else [hash, pack, offset]

    def _new_pack(self, size: int) -> int | None:
        """A random number, so that a checkpoint saved in this one's place has no such file."""
        while self._is_packed:
            number, token = secrets.randbits(30), object()
            if self._packs.setdefault(str(number), token) is token:
                self._packs[str(number)] = size
                return number
        return None
