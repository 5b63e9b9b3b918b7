"""Zip archives, as `torch.save` and `numpy.savez` write them: their entries as storages."""

import struct
import zipfile
from functools import cached_property
from typing import IO

from statetree.extend import CorruptError

from .arrays import Storage
from .files import File

ZIP = b"PK\x03\x04"
HEADER = 30  # bytes of an entry before its name


def open_archive(file: File, stream: IO[bytes]) -> zipfile.ZipFile:
    with file.parsing("the index of its zip archive"):
        if not zipfile.is_zipfile(stream):
            raise file.truncated("the index at the end of its zip archive is missing")
        return zipfile.ZipFile(stream)


class Entry(Storage):
    """An entry's bytes as they lie in the file. Its header is read only once they are wanted."""

    @cached_property
    def start(self) -> int:
        header = self.file.read(self._start, HEADER)
        if not header.startswith(ZIP):
            raise CorruptError(f"{self.file} is damaged: a tensor is not where its index says.")
        return self._start + HEADER + int(sum(struct.unpack("<HH", header[-4:])))
