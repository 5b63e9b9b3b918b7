"""The bytes of a stored object: a Zarr shard whose every chunk is followed by a stamp.

    chunk, crc32c, stamp | chunk, crc32c, stamp | ... | index, crc32c

Zarr readers go by the index and never see the stamps. A stamp binds its chunk to one save, one
object and one place in it, so a sound chunk in the wrong place is caught by reading that chunk
alone.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import islice
from math import prod
from typing import Any

import numpy as np
from fastcrc.crc32 import iscsi

from ..arrays.form import Grid
from ..arrays.source import Array
from ..sharding.box import Box, Shape, ceil_div, points
from .folder import Damaged

_TRAILER = struct.Struct("<IQ")
TRAILER = _TRAILER.size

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


def seal(save_id: str, key: str) -> int:
    """The number from which the stamps of the object `key` are made."""
    return int.from_bytes(blake2b(f"{save_id}/{key}".encode(), digest_size=8).digest(), "little")


def trailer(chunk: Any, seal: int, number: int) -> bytes:
    crc = crc32c(chunk)
    return _TRAILER.pack(crc, (seal + (number << 32) + crc) % 2**64)


def as_bytes(values: Array) -> Array:
    """A byte view of contiguous `values`."""
    return values.reshape(-1).view(np.uint8)


def encode(values: Array, grid: Grid, seal: int) -> list[Any]:
    """The object that holds `values`, as buffers to join. Whole chunks are not copied."""
    counts = (1,) * values.ndim if values.shape == grid.chunk else chunk_counts(grid, values.shape)
    chunks: list[Array] = []
    if values.flags.c_contiguous and values.shape[1:] == grid.chunk[1:]:
        whole = values.shape[0] // grid.chunk[0]
        chunks += list(
            as_bytes(values)[: whole * grid.chunk_bytes].reshape(whole, grid.chunk_bytes)
        )
    if len(chunks) < prod(counts):
        for cell in islice(points(Box.whole(counts)), len(chunks), None):
            part = values[
                tuple(slice(i * n, i * n + n) for i, n in zip(cell, grid.chunk, strict=True))
            ]
            if part.shape != grid.chunk:
                padded = np.zeros(grid.chunk, grid.dtype)
                padded[tuple(map(slice, part.shape))] = part
                part = padded
            chunks.append(as_bytes(np.ascontiguousarray(part)))
    buffers: list[Any] = []
    for number, chunk in enumerate(chunks):
        buffers += chunk, trailer(chunk, seal, number)
    return [*buffers, index(grid.chunks, counts, grid.chunk_bytes)]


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
