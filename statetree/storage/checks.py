"""Cuts the work of reading a whole checkpoint into checks that each hold little memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import mul
from typing import NamedTuple

import numpy as np

from ..arrays.jobs import Job
from ..errors import CorruptError, Damaged
from ..format.form import Tile
from ..format.objects import ZARR_JSON, group_json, parent_groups, root_group_json
from ..sharding.box import Box, blocks, cells
from ..tree.values import Doc
from .reader import Stored, StoredArray

COPIES = 3  # how many times over a check may hold its bytes
_BLOCK = 4 << 20


class Check(NamedTuple):
    """Reads `nbytes` of `array`. Its jobs raise CorruptError, and may be made more than once."""

    array: StoredArray | None
    nbytes: int
    jobs: Callable[[], Iterable[Job]]


def of_array(array: StoredArray) -> Iterator[Check]:
    """Checks that together read each stored chunk of `array` once."""
    form = array.entry.form
    for region in form.touching(form.space):
        for tile in form.tiles(region):
            grid = tile.grid
            for span in blocks(cells(tile.box, grid.chunk), max(1, _BLOCK // grid.chunk_bytes)):
                box = Box(*(tuple(map(mul, side, grid.chunk)) for side in span))
                jobs = partial(_read_tile, array, region, tile, box.intersect(tile.box) or box)
                yield Check(array, span.size * grid.chunk_bytes, jobs)


def _read_tile(array: StoredArray, region: Box, tile: Tile, box: Box) -> Iterator[Job]:
    return array.tile_jobs(region, tile, box, np.empty(box.shape, tile.grid.dtype))


def of_groups(stored: Stored) -> Iterator[Check]:
    """Checks of the groups above the arrays, which statetree's own reads never open."""

    def check(name: str, expected: Doc) -> list[Job]:
        try:
            stored.check_metadata(name, expected)
        except Damaged as fault:
            raise CorruptError(f"{stored.prefix}/{name} {fault}") from None
        return []

    yield Check(
        None,
        0,
        partial(check, ZARR_JSON, root_group_json(stored.manifest.id, stored.manifest.layout)),
    )
    if stored.manifest.layout == "directory":
        for key in parent_groups([entry.key for entry in stored.manifest.arrays if entry.key]):
            yield Check(None, 0, partial(check, f"{key}/{ZARR_JSON}", group_json()))
