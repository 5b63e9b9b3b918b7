"""`torch.save` files: a zip archive of one pickle and its storages, or the older plain stream."""

import io
import json
import struct
import zipfile
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import IO, Any

from statetree.extend import Source, StateTreeError, TorchValue, decode, dumps, encode

from . import pickles, pickling, tensors
from .archives import HEADER, ZIP, Entry, open_archive
from .arrays import Storage, contents
from .files import File
from .pickling import Call

_MAGIC = 0x1950A86A20F9469CFC6C  # the number that a plain stream's first pickle holds
_ALIGN = 64  # of a storage in the file, so that torch can map it
_METADATA = "statetree.json"  # a checkpoint's metadata, in an entry that torch passes over


def is_stream(head: bytes) -> bool:
    return _MAGIC.to_bytes(10, "little") in head[:32] or head.startswith(b"L%dL" % _MAGIC)


def read(file: File, start: int = 0, length: int | None = None) -> Any:
    """What was saved to a file, or to a part of one, with lazy arrays for tensors."""
    stream = file.stream(start, length)
    if stream.read(len(ZIP)) == ZIP:
        return read_archive(file, open_archive(file, stream), start)[0]
    stream.seek(0)
    with file.parsing("its pickle"):
        return _read_stream(file, start, stream)


def read_archive(file: File, archive: zipfile.ZipFile, start: int = 0) -> tuple[Any, Any]:
    """The tree in an archive that begins at `start`, and its metadata."""
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        raise StateTreeError(
            f"{file} is a zip archive, but not one that torch.save or NumPy wrote."
        )
    if any(entry.compress_type or entry.flag_bits & 1 for entry in entries.values()):
        raise StateTreeError(
            f"{file} is compressed or encrypted, as TorchScript and repacked archives are, so it "
            "cannot be read in slices. Load it with torch, and save its state dict."
        )

    def whole(name: str) -> bytes:
        if not entries[name].CRC:  # torch can be told to leave checksums out
            del entries[name].CRC
        with file.parsing("its pickle"):
            return archive.read(entries[name])

    if "byteorder" in entries and whole("byteorder") != b"little":
        raise StateTreeError(f"{file} is big-endian. Load it with torch, and save it again.")

    @cache
    def storage(key: str) -> Storage | None:
        if (entry := entries.get(f"data/{key}")) is None:
            return None
        return Entry(file, start + entry.header_offset, entry.file_size, entry.CRC)

    with file.parsing("its pickle", is_sound=bool(entries["data.pkl"].CRC)):
        tree = tensors.TensorReader(file, storage)(pickles.parse(io.BytesIO(whole("data.pkl"))))
        return tree, decode(json.loads(whole(_METADATA))) if _METADATA in entries else {}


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
    return tensors.TensorReader(file, storages.get)(saved)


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


def write_file(
    value: Any, metadata: Mapping[Any, Any], path: Path, advance: Callable[[int], None]
) -> None:
    with open(path, "wb") as out:
        write(value, out, advance, metadata)


def write(
    value: Any,
    out: IO[bytes],
    advance: Callable[[int], None],
    metadata: Mapping[Any, Any] | None = None,
) -> None:
    """Append to `out` what `torch.save(value)` would, holding one block of an array at a time."""
    sources: dict[int, tuple[str, Source]] = {}

    def replace(node: Any) -> Any:
        if isinstance(node, Source):
            key, _ = sources.setdefault(id(node), (str(len(sources)), node))
            return tensors.pickled(node.spec, key)
        return _as_pickled(node)

    pickling.dump(value, pickled := io.BytesIO(), replace)
    records = {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}
    if metadata:
        records[_METADATA] = dumps(encode(metadata))
    with zipfile.ZipFile(forward := _Forward(out), "w") as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, source in sources.values():
            entry, is_large = zipfile.ZipInfo(f"archive/data/{key}"), source.spec.nbytes >= 1 << 30
            padding = -(forward.tell() + HEADER + len(entry.filename) + 4 + 20 * is_large) % _ALIGN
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
        return Call("collections.OrderedDict", (), vars(node) or None, node.items())
    if type(node) is Counter:
        return Call("collections.Counter", (dict(node),))
    if type(node) is deque:
        return Call("collections.deque", (list(node), node.maxlen))
    return node
