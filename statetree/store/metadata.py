"""The `zarr.json` files, for any Zarr v3 reader. They follow from the manifest."""

from typing import Any

from ..arrays.form import Form, Grid, Tile
from ..sharding.box import Box
from ..sharding.dtypes import dtype_name
from ..tree.values import Doc

FILE = "zarr.json"

_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


def group(attributes: dict[str, Any] | None = None) -> Doc:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}


def array(grid: Grid, attributes: dict[str, Any]) -> Doc:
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


def of_tile(save_id: str, key: str, form: Form, region: Box, tile: Tile) -> list[tuple[str, Doc]]:
    """The files that go with a tile's first object: its array's, and those of groups it starts."""
    own = {"statetree": save_id, "key": key + tile.name}
    if not form.pieces:
        return [(f"{key}/{FILE}", array(tile.grid, own))]
    place = {"flat_offset": region.offset[0]} if form.flat else {"offset": list(region.offset)}
    piece, _, part = tile.name[1:].partition("/")
    files = [(f"{key}{tile.name}/{FILE}", array(tile.grid, own if part else own | place))]
    if part == "scales":
        return files
    if form.coding is not None and part:
        facts = {"shape": list(region.shape), "coding": form.coding.to_json()}
        files.append((f"{key}/{piece}/{FILE}", group(place | facts)))
    if not any(region.offset):
        spec = {"shape": list(form.spec.shape), "dtype": dtype_name(form.spec.dtype)}
        files.append((f"{key}/{FILE}", group(spec)))
    return files


def parents(keys: list[str]) -> list[str]:
    """The groups between the root and the arrays at `keys`."""
    found: dict[str, None] = {}
    for key in keys:
        while (key := key.rpartition("/")[0]) and key not in found:
            found[key] = None
    return list(found)
