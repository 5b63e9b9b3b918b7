"""Any lazy tree as a read-only zarr group of whole arrays, whatever its layout or pieces."""

import asyncio
from collections.abc import AsyncIterator, Hashable, Iterable
from typing import Any, Literal

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from ..arrays.source import Source
from ..format.form import Grid, even_chunk
from ..format.manifest import folder_names
from ..format.objects import ZARR_JSON, array_json, group_json
from ..sharding.box import Box, cells, points
from ..tree.nodes import fold
from ..tree.paths import Path
from ..tree.values import dumps
from .zarr_dtypes import register_dtype


def group(tree: Any) -> zarr.Group:
    """The arrays of `tree`, named as the directory layout names them. Ties show under each name."""
    return zarr.open_group(_TreeStore(tree), mode="r", zarr_format=3, use_consolidated=False)


def _array(_: Path, leaf: Any) -> Source | None:
    if not isinstance(leaf, Source):
        return None
    register_dtype(leaf.spec.dtype)  # now: while it reads, zarr iterates over its registry
    return leaf


def _folder(_: Path, node: Any, below: dict[Hashable, Any]) -> dict[str, Any] | None:
    """The children that hold arrays, by folder name, or None if there are none."""
    found = zip(folder_names(below), below.values(), strict=True)
    return {name: child for name, child in found if child is not None} or None


def _grid(array: Source) -> Grid:
    chunk = even_chunk(array.spec)
    return Grid(array.spec.shape, array.spec.dtype, chunk, chunk)


class _TreeStore(Store):
    """Makes up each file when it is asked for. Chunks go through our reader, and so are checked."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, tree: Any) -> None:
        super().__init__(read_only=True)
        root = fold(tree, _array, _folder)
        self._root = {"~0": root} if isinstance(root, Source) else root or {}

    def __eq__(self, other: object) -> bool:
        return self is other

    def _find(self, key: str) -> tuple[Any, list[str]]:
        """The deepest node on the way to `key`, and the parts of the key that are left."""
        node, parts = self._root, [part for part in key.split("/") if part]
        while parts and isinstance(node, dict) and parts[0] in node:
            node = node[parts.pop(0)]
        return node, parts

    def _box(self, node: Any, parts: list[str]) -> Box | None:
        if isinstance(node, dict) or parts[:1] != ["c"] or len(parts) != len(node.spec.shape) + 1:
            return None
        if not all(part.isdecimal() for part in parts[1:]):
            return None
        box = _grid(node).box(tuple(map(int, parts[1:])))
        return box if min(box.shape, default=1) > 0 else None

    def _file(self, key: str) -> bytes | None:
        node, parts = self._find(key)
        if parts == [ZARR_JSON]:
            if isinstance(node, dict):
                return dumps(group_json())
            plain = [{"name": "bytes", "configuration": {"endian": "little"}}]
            return dumps(array_json(_grid(node), {}) | {"codecs": plain})
        if (box := self._box(node, parts)) is None:
            return None
        chunk = np.zeros(_grid(node).chunk, node.spec.dtype)
        node.read(box, chunk[box.index(box)])
        return chunk.tobytes()

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.to_thread(self._file, key)
        if data is None:
            return None
        if isinstance(byte_range, RangeByteRequest):
            data = data[byte_range.start : byte_range.end]
        elif isinstance(byte_range, OffsetByteRequest):
            data = data[byte_range.offset :]
        elif byte_range is not None:
            data = data[max(0, len(data) - byte_range.suffix) :]
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, span) for key, span in key_ranges]

    async def exists(self, key: str) -> bool:
        node, parts = self._find(key)
        return parts == [ZARR_JSON] or self._box(node, parts) is not None

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    # zarr 3.1.0 requires these two; later releases have dropped partial writes.
    @property
    def supports_partial_writes(self) -> Literal[False]:
        return False

    async def set_partial_values(self, key_start_values: Iterable[Any]) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        node, parts = self._find(prefix)
        for name in () if parts else (ZARR_JSON, *(node if isinstance(node, dict) else "c")):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in _keys(self._root, ""):
            if key.startswith(prefix):
                yield key

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


def _keys(node: Any, prefix: str) -> Iterable[str]:
    yield prefix + ZARR_JSON
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _keys(child, f"{prefix}{name}/")
    else:
        for cell in points(cells(Box.whole(node.spec.shape), _grid(node).chunk)):
            yield prefix + "/".join(["c", *map(str, cell)])
