"""`torch.save` files: a zip archive of one pickle and its storages, or the older plain stream."""

import io
import struct
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from statetree.extend import CorruptError, Source, StateTreeError, TorchValue

from . import pickles, tensors
from .arrays import Storage, contents
from .files import File
from .pickles import Call

_ZIP = b"PK\x03\x04"
_STREAM = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # the number that the first pickle holds
_HEADER = 30  # bytes of a zip entry before its name
_ALIGN = 64  # of a storage in the file, so that torch can map it


def matches(head: bytes) -> bool:
    return head.startswith(_ZIP) or _STREAM in head


def read(file: File, start: int = 0, length: int | None = None) -> Any:
    """What was saved to a file, or to a part of one, with lazy arrays for tensors."""
    with file.parsing("its pickle"):
        stream = file.stream(start, length)
        is_zip = stream.read(len(_ZIP)) == _ZIP
        stream.seek(0)
        return (_read_zip if is_zip else _read_stream)(file, start, stream)


class _Entry(Storage):
    """A storage in a zip archive. Its header is read only once its bytes are wanted."""

    @cached_property
    def start(self) -> int:
        header = self.file.read(self._start, _HEADER)
        if not header.startswith(_ZIP):
            raise CorruptError(f"{self.file} is damaged: a tensor is not where its index says.")
        return self._start + _HEADER + int(sum(struct.unpack("<HH", header[-4:])))


def _read_zip(file: File, start: int, stream: IO[bytes]) -> Any:
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile:
        raise file.truncated("the index at the end of its zip archive is missing") from None
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        raise StateTreeError(f"{file} is a zip archive, but not one that torch.save wrote.")
    if any(entry.compress_type or entry.flag_bits & 1 for entry in entries.values()):
        raise StateTreeError(
            f"{file} is compressed or encrypted, as TorchScript and repacked archives are, so it "
            "cannot be read in slices. Load it with torch, and save its state dict."
        )

    def whole(name: str) -> bytes:
        if not entries[name].CRC:  # torch can be told to leave checksums out
            del entries[name].CRC
        return archive.read(entries[name])

    if "byteorder" in entries and whole("byteorder") != b"little":
        raise StateTreeError(f"{file} is big-endian. Load it with torch, and save it again.")

    @cache
    def storage(key: str) -> Storage:
        entry = entries[f"data/{key}"]
        return _Entry(file, start + entry.header_offset, entry.file_size, entry.CRC)

    return tensors.TensorReader(storage)(pickles.parse(io.BytesIO(whole("data.pkl"))))


def _read_stream(file: File, start: int, stream: IO[bytes]) -> Any:
    """Five pickles, of which the last lists the storages that follow, each after its length."""
    kinds: dict[str, Any] = {}
    _, _, system, saved, keys = [pickles.parse(stream, kinds) for _ in range(5)]
    if not system["little_endian"]:
        raise StateTreeError(f"{file} is big-endian. Load it with torch, and save it again.")
    storages, at = {}, start + stream.tell()
    for key in keys:
        kind, count = kinds[key]
        size = count * tensors.item_size(kind)
        storages[key] = Storage(file, at + 8, size)
        at += 8 + size
    file.require(at)
    return tensors.TensorReader(storages.__getitem__)(saved)


class _Forward(io.RawIOBase):
    """A file that counts from where it is now, and in which zipfile cannot go back."""

    def __init__(self, out: IO[bytes]) -> None:
        self._out, self._at = out, 0

    def tell(self) -> int:
        return self._at

    def write(self, data: Any) -> int:
        count = self._out.write(data)
        self._at += count
        return count


def write_file(value: Any, path: Path, advance: Callable[[int], None]) -> None:
    with open(path, "wb") as out:
        write(value, out, advance)


def write(value: Any, out: IO[bytes], advance: Callable[[int], None]) -> None:
    """Append to `out` what `torch.save(value)` would, holding one block of an array at a time."""
    sources: dict[int, tuple[str, Source]] = {}

    def replace(node: Any) -> Any:
        if isinstance(node, Source):
            key, _ = sources.setdefault(id(node), (str(len(sources)), node))
            return tensors.pickled(node.spec, key)
        return _as_pickled(node)

    pickled, forward = pickles.dumps(value, replace), _Forward(out)
    with zipfile.ZipFile(forward, "w") as archive:
        for name, data in (("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, source in sources.values():
            entry, is_large = zipfile.ZipInfo(f"archive/data/{key}"), source.spec.nbytes >= 1 << 30
            padding = -(forward.tell() + _HEADER + len(entry.filename) + 4 + 20 * is_large) % _ALIGN
            entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=is_large) as storage:
                for block in contents(source):
                    advance(storage.write(block))


def _as_pickled(node: Any) -> Any:
    """Containers are spelled out, because they may hold arrays."""
    if isinstance(node, TorchValue):
        if node.name == "dtype":
            return Call(f"torch.{node.value}")
        return Call(f"torch.{node.name}", (node.value,))
    if type(node) is OrderedDict:
        return Call("collections.OrderedDict", (), vars(node) or None, node)
    if type(node) is Counter:
        return Call("collections.Counter", (dict(node),))
    if type(node) is deque:
        return Call("collections.deque", (list(node), node.maxlen))
    # torch.load takes neither of these unless it is told to run any pickle.
    if type(node) is defaultdict:
        return dict(node)
    return node.item() if isinstance(node, np.number | np.bool_ | np.str_) else node
