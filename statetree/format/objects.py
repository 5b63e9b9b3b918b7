"""The bytes of a stored object: a Zarr shard whose every chunk is followed by a stamp.

    chunk, crc32c, stamp | chunk, crc32c, stamp | ... | index, crc32c

Zarr readers go by the index and never see the stamps. A stamp binds its chunk to one save (in
format 2, one content), one object and one place in it, so a sound chunk in the wrong place is
caught by reading that chunk alone.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from math import prod
from typing import Any, NamedTuple

import numpy as np
from fastcrc.crc32 import iscsi

from ..arrays.source import Array
from ..errors import Damaged
from ..sharding.box import Box, Shape, ceil_div, points, unravel
from ..sharding.spec import dtype_name
from ..tree.values import Doc, dumps
from .form import Entry, Form, Grid, Tile

_TRAILER = struct.Struct("<IQ")
TRAILER = _TRAILER.size
_LONG = 64 << 10  # NumPy lets other threads run during a copy, which pays only for a long one

crc32c: Any = iscsi  # it takes any contiguous buffer, though its stubs say bytes


def object_name(cell: Shape) -> str:
    return "/c/" + "/".join(map(str, cell))


def chunk_counts(grid: Grid, shape: Shape) -> Shape:
    """How many chunks are stored on each axis of an object that holds `shape` elements."""
    return tuple(ceil_div(n, side) for n, side in zip(shape, grid.chunk, strict=True))


def object_size(grid: Grid, shape: Shape) -> int:
    return (
        prod(chunk_counts(grid, shape)) * (grid.chunk_bytes + TRAILER) + prod(grid.chunks) * 16 + 4
    )


@lru_cache(maxsize=256)
def index(room: Shape, counts: Shape, chunk_bytes: int) -> bytes:
    """The index of an object with `room` for chunks, of which `counts` are stored."""
    table = np.full((*room, 2), 2**64 - 1, "<u8")
    stored = table[tuple(map(slice, counts))]
    stored[..., 0] = np.arange(prod(counts)).reshape(counts) * (chunk_bytes + TRAILER)
    stored[..., 1] = chunk_bytes + 4
    data = table.tobytes()
    return data + struct.pack("<I", crc32c(data))


class StoredObject(NamedTuple):
    """The `cell` of `tile`'s grid, which stores `region`. Arrays that are alike share these."""

    region: Box
    tile: Tile
    cell: Shape
    name: str  # what follows its array's key
    box: Box  # of the leaf or, if `flat`, of it flattened; or of the region's `part`
    flat: bool
    part: str  # "codes" or "scales" of low-bit data, or empty
    nbytes: int
    size: int  # encoded
    index: bytes  # type: ignore[assignment]


class Write(NamedTuple):
    leaf: int  # its number in the flattened tree
    entry: Entry
    object: StoredObject

    @property
    def key(self) -> str:
        return f"{self.entry.key}{self.object.name}"


def objects_of(form: Form, region: Box, start: int = 0, step: int = 1) -> Iterator[StoredObject]:
    """Every `step`-th object of each of the region's tiles."""
    for tile in form.tiles(region):
        grid, span, part = tile.grid, tile.cells, tile.name[1:].partition("/")[2]
        for n in range(start, span.size, step):
            cell = Box(unravel(n, span.shape), ()).moved(span.offset).offset
            box = grid.box(cell)
            yield StoredObject(
                region,
                tile,
                cell,
                tile.name + object_name(cell),
                box.moved(region.offset) if form.pieces and not part else box,
                form.flat,
                part,
                box.size * grid.dtype.itemsize,
                object_size(grid, box.shape),
                index(grid.chunks, chunk_counts(grid, box.shape), grid.chunk_bytes),
            )


def seal(origin: str, key: str) -> int:
    """The number from which the stamps of the object `key` are made.

    `origin` is the save's id or, in format 2, the object's hash.
    """
    return int.from_bytes(blake2b(f"{origin}/{key}".encode(), digest_size=8).digest(), "little")


def trailer(chunk: Any, seal: int, number: int) -> bytes:
    crc = crc32c(chunk)
    return _TRAILER.pack(crc, (seal + (number << 32) + crc) % 2**64)


def seal_in(first_trailer: Array) -> int:
    crc, stamp = _TRAILER.unpack(first_trailer.data)
    return int(stamp - crc) % 2**64


def encode(
    out: Array, writes: Sequence[Write], values: Sequence[Array], origins: Sequence[str]
) -> None:
    """Fill `out` with these objects, end to end."""
    view, at = out.data, 0
    for (_, entry, stored), array, origin in zip(writes, values, origins, strict=True):
        grid, first = stored.tile.grid, seal(origin, f"{entry.key}{stored.name}")
        size = grid.chunk_bytes
        # A low-bit array's plain pieces may be held in a narrower float than it is stored in.
        array = array.astype(grid.dtype, copy=False)
        for number, part in enumerate([array] if array.shape == grid.chunk else _cut(array, grid)):
            if part.shape == grid.chunk and size < _LONG:
                view[at : at + size] = part.tobytes()
            else:
                if part.shape != grid.chunk:
                    out[at : at + size] = 0
                np.ndarray(grid.chunk, grid.dtype, out, at)[tuple(map(slice, part.shape))] = part
            view[at + size : at + size + TRAILER] = trailer(view[at : at + size], first, number)
            at += size + TRAILER
        view[at : at + len(stored.index)] = stored.index
        at += len(stored.index)


def _cut(values: Array, grid: Grid) -> Iterator[Array]:
    for cell in points(Box.whole(chunk_counts(grid, values.shape))):
        yield values[
            tuple([slice(i * n, i * n + n) for i, n in zip(cell, grid.chunk, strict=True)])
        ]


def check(buffers: Sequence[Any], seal: int, first: int) -> None:
    """Check chunks and their trailers, which alternate in `buffers`, from chunk `first` on."""
    for i in range(0, len(buffers) - 1, 2):
        expected = trailer(buffers[i], seal, first + i // 2)
        if buffers[i + 1] != expected:
            if buffers[i + 1][:4] != expected[:4]:
                raise Damaged("fails its checksum")
            raise Damaged(
                "has a wrong stamp, as a file of another leaf or another checkpoint would"
            )


ZARR_JSON = "zarr.json"

_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


def group_json(attributes: dict[str, Any] | None = None) -> Doc:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}


def root_group_json(save_id: str, layout: str) -> Doc:
    return group_json({"statetree": save_id, "layout": layout})


def array_json(grid: Grid, attributes: dict[str, Any]) -> Doc:
    name = dtype_name(grid.dtype)
    fill = {"bool": False, "complex64": [0, 0], "complex128": [0, 0], "float8_e8m0fnu": "NaN"}
    sharding = {"chunk_shape": list(grid.chunk), "codecs": _CODECS, "index_codecs": _CODECS}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(grid.shape),
        "data_type": name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(grid.object)}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": fill.get(name, 0),
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "attributes": attributes,
    }


def metadata_cell(key: str, grid: Grid) -> Shape:
    """The object whose writer writes `tile_json` too. The first would always be rank 0's."""
    counts = tuple(map(ceil_div, grid.shape, grid.object))
    return unravel(crc32c(ascii(key).encode()) % prod(counts), counts)


def tile_json(save_id: str, key: str, form: Form, region: Box, tile: Tile) -> list[tuple[str, Doc]]:
    """A tile's metadata files: its array's, and those of the groups that it starts."""
    own = {"statetree": save_id, "key": key + tile.name}
    if not form.pieces:
        return [(f"{key}/{ZARR_JSON}", array_json(tile.grid, own))]
    place = {"flat_offset": region.offset[0]} if form.flat else {"offset": list(region.offset)}
    piece, _, part = tile.name[1:].partition("/")
    files = [(f"{key}{tile.name}/{ZARR_JSON}", array_json(tile.grid, own if part else own | place))]
    if part == "scales":
        return files
    if form.coding is not None and part:
        facts = {"shape": list(region.shape), "coding": form.coding.to_json()}
        files.append((f"{key}/{piece}/{ZARR_JSON}", group_json(place | facts)))
    if not any(region.offset):
        spec = {"shape": list(form.spec.shape), "dtype": dtype_name(form.spec.dtype)}
        files.append((f"{key}/{ZARR_JSON}", group_json(spec)))
    return files


def parent_groups(keys: list[str]) -> list[str]:
    """The groups between the root and the arrays at `keys`."""
    found: dict[str, None] = {}
    for key in keys:
        while (key := key.rpartition("/")[0]) and key not in found:
            found[key] = None
    return list(found)


PACK = 20 << 20


def pack_name(rank: int, number: int) -> str:
    return f"packs/{rank}/{number}"


def index_name(rank: int) -> str:
    return f"packs/{rank}/index"


def fill_packs(keys: list[str], sizes: list[int], limit: int) -> tuple[list[slice], bytes]:
    """Cut a writer's objects into packs of at most `limit` bytes, and make their index."""
    starts: list[int] = []
    places, used = {}, 0
    for number, (key, size) in enumerate(zip(keys, sizes, strict=True)):
        if not starts or used + size > limit:
            starts.append(number)
            used = 0
        places[key] = len(starts) - 1, used
        used += size
    return list(map(slice, starts, [*starts[1:], len(keys)])), dumps(places)
