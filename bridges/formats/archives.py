"""Zip archives, as `torch.save` and `numpy.savez` write them: their entries as storages."""

import struct
import threading
import zipfile
import zlib
from typing import IO, Any, NamedTuple

from statetree.extend import BLOCK, CorruptError, cached_property

from .arrays import Storage
from .files import File

ZIP = b"PK\x03\x04"
EMPTY_ZIP = b"PK\x05\x06"
HEADER = 30  # bytes of an entry before its name

_STRIDE = 4 << 20  # between the places from which inflating can go on; each takes 40 kB
_INPUT = 256 << 10


def open_archive(file: File, stream: IO[bytes]) -> zipfile.ZipFile:
    with file.parsing("the index of its zip archive"):
        if not zipfile.is_zipfile(stream):
            raise file.truncated("the index at the end of its zip archive is missing")
        return zipfile.ZipFile(stream)


class Entry(Storage):
    """An entry's bytes as they lie in the file. Its header is read only once they are wanted."""

    @cached_property
    def start(self) -> int:
        header = self.file.read(self._start, HEADER) if self._start >= 0 else b""
        if not header.startswith(ZIP):
            raise CorruptError(f"{self.file} is damaged: an array is not where its index says.")
        return self._start + HEADER + int(sum(struct.unpack("<HH", header[-4:])))


class _Place(NamedTuple):
    """How far a deflate stream has been inflated."""

    inflater: Any
    used: int  # bytes of the stream
    crc: int  # of all that they gave


class Deflated(Storage):
    """What the entry `packed` inflates to. Deflate can only be read from its start, so the
    inflater's state is kept at intervals, for later reads to go on from."""

    def __init__(self, packed: Storage, size: int, crc: int) -> None:
        super().__init__(packed.file, 0, size, crc)
        self._packed = packed
        self._places: dict[int, _Place] = {}  # by the number of strides before them
        self._lock = threading.Lock()  # side by side, threads would each inflate the same bytes

    @property
    def gap(self) -> int:
        return BLOCK

    def __reduce__(self) -> tuple[object, ...]:
        return Deflated, (self._packed, self.size, self.crc)

    def read_into(self, offset: int, buffer: Any) -> None:
        with self._lock:
            self._inflate(offset, memoryview(buffer))

    def _inflate(self, offset: int, out: memoryview) -> None:
        stop = offset + len(out)
        known = next((n for n in range(offset // _STRIDE, 0, -1) if n in self._places), 0)
        inflater, used, crc = self._places.get(known) or (zlib.decompressobj(-15), 0, 0)
        inflater, at, pending = inflater.copy(), known * _STRIDE, b""
        while at < stop:
            if not pending:  # a header should not cost more than a small read
                count = min(_INPUT, stop - at + 1024, self._packed.size - used)
                pending, used = self._packed.read(used, count), used + count
            try:
                data = inflater.decompress(pending, min(stop - at, _STRIDE - at % _STRIDE))
            except zlib.error:
                raise self._damaged("cannot be decompressed") from None
            if not data and (inflater.eof or not pending):
                raise self._damaged("end too soon")
            pending, crc = inflater.unconsumed_tail, zlib.crc32(data, crc)
            if (skip := max(0, offset - at)) < len(data):
                out[at + skip - offset : at + len(data) - offset] = memoryview(data)[skip:]
            at += len(data)
            if data and not at % _STRIDE:
                self._places[at // _STRIDE] = _Place(inflater.copy(), used - len(pending), crc)
        if at == self.size and crc != self.crc:
            raise self._damaged("fail their checksum")

    def _damaged(self, how: str) -> CorruptError:
        return CorruptError(f"{self.file} is damaged: an array's bytes {how}.")
