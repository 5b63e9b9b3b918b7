"""Format 2's own bytes: the hash of an object, and the index in which a writer lists its own."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from ..arrays.source import Array
from ..errors import Damaged
from ..sharding.box import Shape
from ..sharding.spec import dtype_name
from ..tree.values import Doc, dumps
from .form import Grid
from .manifest import BLANK, checksum_holds, with_checksum
from .objects import StoredObject


class Index(NamedTuple):
    """One writer's objects. Each has `[hash]`, or in packs `[hash, pack's number, offset]`."""

    objects: Mapping[str, Doc]
    packs: Mapping[str, Doc]  # the size of each, by its number


def index_name(rank: int) -> str:
    return f"__index/{rank}"  # Zarr reserves names that begin so, and no leaf gets one


def content_hash(stored: StoredObject, values: Array) -> str:
    """Equal for two objects of one key only if all their stored bytes are."""
    grid = stored.tile.grid
    found = xxh3_128(_heading(grid, stored.box.shape))
    found.update(np.ascontiguousarray(values, grid.dtype).view(np.uint8).data)
    return found.hexdigest()


@lru_cache(maxsize=1024)
def _heading(grid: Grid, shape: Shape) -> bytes:
    return dumps([dtype_name(grid.dtype), shape, grid.object, grid.chunk])


def encode_index(index: Index, save_id: str) -> bytes:
    return with_checksum(dumps({"crc32c": BLANK, "id": save_id} | index._asdict()))


def decode_index(data: bytes, save_id: str) -> Index:
    """The id binds the hashes, and through their stamps the objects, to the manifest."""
    if not checksum_holds(data):
        raise Damaged("fails its checksum")
    doc = json.loads(data)
    if doc["id"] != save_id:
        raise Damaged("belongs to another checkpoint")
    return Index(dict(doc["objects"]), dict(doc["packs"]))
