"""A committed checkpoint as a tree of lazy arrays."""

import json
import time
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ..arrays.coding import CodedPiece
from ..arrays.jobs import Job, run_jobs
from ..arrays.lazy import InlineArray, LazyArray
from ..arrays.source import Array, as_boxes, span_jobs
from ..errors import CorruptError, Damaged
from ..format import manifest as manifests
from ..format import objects
from ..format.form import Entry, Form, Tile
from ..format.manifest import MANIFEST, Manifest
from ..format.objects import tile_json
from ..sharding.box import Box, Shape, flat_span, unflatten
from ..sharding.spec import Spec
from ..tree import codec
from ..tree.nodes import walk
from ..tree.paths import shown, text
from ..tree.ties import note_ties
from ..tree.values import Doc, dumps, from_base64
from .fetch import Fetch, Span, spans
from .folder import Folder, read_save_id
from .places import Place, Places, writer_of

_FEW = 8  # spans, up to which those of a region are remembered
_REMEMBERED = 1024


# When this process last found damage: in a save, by its id, and in any save's array, by its key.
DAMAGE: dict[str, float] = {}


class Stored:
    """One save in a folder. Its arrays read from that save or fail, whatever replaces it."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.prefix = manifests.folder_name(manifest.generation)
        self.places = Places(folder, manifest)
        with manifests.parsing(folder):
            self.arrays = dict(enumerate(map(self._array, manifest.arrays)))
            self.tree = self._tree()
            self.metadata = codec.decode(manifest.metadata)
        self._paths: dict[str | None, str] = {}
        self.spans: dict[tuple[int, Box], list[Span] | None] = {}  # by a form's id and a region

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"spans": {}}  # ids mean nothing in another process

    def _tree(self) -> Any:
        names = 0

        def array(doc: Doc) -> LazyArray:
            nonlocal names
            names += 1
            return self.arrays[doc["number"]]

        tree = codec.decode(self.manifest.tree, array)
        if names > len(self.arrays):
            note_ties(tree)
        return tree

    def _array(self, entry: Entry) -> LazyArray:
        if entry.key is not None:
            return StoredArray(self, entry)
        spec = entry.form.spec
        values = np.frombuffer(from_base64(entry.data), spec.dtype)  # type: ignore[arg-type]
        return InlineArray(spec, entry.form.kind, values.reshape(spec.shape))

    def path_of(self, array: "StoredArray") -> str:
        """The first path at which `array` stands in the tree."""
        if not self._paths:
            leaves = reversed(list(walk(self.tree)))
            self._paths = {x.entry.key: shown(at) for at, x in leaves if isinstance(x, StoredArray)}
        return self._paths.get(array.entry.key, "an array")

    def is_replaced(self) -> bool:
        """Whether the folder has stopped holding this save."""
        try:
            return read_save_id(self.folder) != self.manifest.id
        except (OSError, Damaged):
            return False

    def damaged(self, array: "StoredArray", file: str, fault: Damaged) -> CorruptError:
        path = self.path_of(array)
        if self.is_replaced():
            what = "cannot be read: the checkpoint was overwritten or removed after it was opened"
        else:
            what = f"is damaged: {file} {fault}"
            DAMAGE.update(dict.fromkeys([self.manifest.id, str(array.entry.key)], time.time()))
        return CorruptError(f"{path} of {self.folder} {what}.", [path])

    def check_metadata(self, name: str, expected: Doc) -> None:
        """Raise `Damaged` unless the `zarr.json` at `name` says what the manifest implies."""
        key, saved = f"{self.prefix}/{name}", dumps(expected)
        try:  # the usual case takes one request and no parsing
            self.folder.read_into(key, 0, [found := bytearray(len(saved))], len(saved))
            if found == saved:
                return
        except Damaged:
            pass
        data = self.folder.read(key, 1 << 20)
        if data is None:
            raise Damaged("is missing")
        try:
            if json.loads(data) == expected:
                return
        except (RecursionError, ValueError):
            pass
        raise Damaged("does not say what was saved")


class StoredArray(LazyArray):
    """An array in a checkpoint. Indexing reads just the chunks that the index touches."""

    __slots__ = ("_once", "entry", "kind", "spec", "stored")

    def __init__(self, stored: Stored, entry: Entry, once: bool = False) -> None:
        self.stored, self.entry, self._once = stored, entry, once
        self.spec, self.kind = entry.form.spec, entry.form.kind

    @property
    def chunks(self) -> Shape | None:
        return super().chunks if self.entry.form.pieces else self.entry.form.chunk

    @property
    def threads(self) -> int:
        return self.stored.folder.threads

    def _saved_as(self) -> str:
        found = ((path, x) for path, x in walk(self.stored.tree) if isinstance(x, StoredArray))
        return " = ".join(text(path) for path, x in found if x.entry.key == self.entry.key)

    def read_once(self) -> "StoredArray":
        return StoredArray(self.stored, self.entry, once=True)

    def regions(self) -> list[Box]:
        """The regions in which the array was saved."""
        return list(self.entry.form.touching(self.entry.form.space))

    def read(self, box: Box, into: Array) -> None:
        run_jobs(self.jobs(box, into))

    def jobs(self, region: Box, into: Array, flat: bool = False) -> Iterable[Job]:
        """Layers repeat their shapes, so the way to a small region is worked out only once."""
        form, known = self.entry.form, self.stored.spans
        if flat != form.flat:
            return self._jobs(region, into, flat)
        found = known.get((id(form), region), ())
        if found == ():
            if len(known) >= _REMEMBERED:
                known.clear()
            found = known[id(form), region] = _few_spans(form, region)
        return self._fetches(found, into) if found else self._jobs(region, into, flat)

    def _jobs(self, region: Box, into: Array, flat: bool) -> Iterator[Job]:
        form = self.entry.form
        if flat == form.flat:
            for saved in form.touching(region):
                both = region.intersect(saved) or region
                target = into if both == region else into[both.index(region)]
                tiles = form.tiles(saved)
                if len(tiles) > 1:
                    yield from self._piece(saved, tiles).jobs(both, target)
                else:
                    box = both.within(saved) if form.pieces else both
                    yield from self.tile_jobs(saved, tiles[0], box, target)
        elif flat:
            for box, target in as_boxes(region, into, self.shape, flat):
                yield from self.jobs(box, target)
        elif (
            span := flat_span(region, self.shape)
        ).size == region.size and into.flags.c_contiguous:
            yield from self.jobs(span, into.reshape(-1), flat=True)
        else:
            read = lambda span, out: run_jobs(self.jobs(span, out, flat=True))  # noqa: E731
            yield from span_jobs(self.shape, region, into, read)

    def _piece(self, region: Box, tiles: list[Tile]) -> CodedPiece:
        assert self.entry.form.coding is not None
        codes, scales = (_TileArray(self, region, tile) for tile in tiles)
        return CodedPiece(region, self.entry.form.coding, codes, scales)

    def coded(self, box: Box) -> Iterator[CodedPiece]:
        for region in self.entry.form.touching(box) if self.entry.form.coding else ():
            if len(tiles := self.entry.form.tiles(region)) > 1:
                yield self._piece(region, tiles)

    def probe(self) -> None:
        for corner in ((0,) * self.ndim, tuple(n - 1 for n in self.shape)):
            self.take(Box(corner, (1,) * self.ndim))

    def damaged(self, file: str, fault: Damaged) -> CorruptError:
        return self.stored.damaged(self, file, fault)

    def tile_jobs(self, region: Box, tile: Tile, box: Box, into: Array) -> Iterator[Job]:
        """Jobs that read `box` of the Zarr array that stores `region`."""
        for span in spans(self.entry.form, region, tile, box):
            yield from self._fetches([span], into)

    def _fetches(self, found: Iterable[Span], into: Array) -> list[Job]:
        jobs: list[Job] = []
        for span in found:
            file, start, origin = self.place_of(span)
            seal = objects.seal(origin, f"{self.entry.key}{span.name}")
            target = into[span.run.target]
            jobs.append(
                Fetch(self.stored.folder, file, start, span, target, seal, self, self._once)
            )
        return jobs

    def place_of(self, span: Span) -> Place:
        places, writer = self.stored.places, 0
        if places.has_indexes:
            if not span.holders:
                raise self.damaged(MANIFEST, Damaged(f"names no writer for {span.region}"))
            writer = writer_of(self.entry, span)
        try:
            return places.find(f"{self.entry.key}{span.name}", writer)
        except Damaged as fault:
            raise self.damaged(places.index_key(writer), fault) from None

    def hashes(self) -> dict[Box, Hashable]:
        """Boxes that cover the array, each with what it has in common with equal ones; or none."""
        form = self.entry.form
        if self.stored.manifest.version == 1:
            return {}
        found: dict[Box, Hashable] = {}
        for region in self.regions():
            by_object = {
                span.name: (tile.grid.box(span.run.cell), self.place_of(span).origin)
                for tile in form.tiles(region)
                for span in spans(form, region, tile, tile.box)
            }
            if not form.pieces:
                found.update(by_object.values())
                continue
            whole = form.coding, tuple(by_object.values())
            boxes = [box for box, _ in unflatten(region, self.shape)] if form.flat else [region]
            found |= dict.fromkeys(boxes, (region, whole))
        return found

    def check_metadata(self, span: Span) -> None:
        """The reader of one object checks its array's `zarr.json`: so each rank does its share."""
        stored, entry, key = self.stored, self.entry, str(self.entry.key)
        if span.objects > 1 and span.place != objects.seal("", key) % span.objects:
            return
        for name, doc in tile_json(stored.manifest.id, key, entry.form, span.region, span.tile):
            try:
                stored.check_metadata(name, doc)
            except Damaged as fault:
                raise self.damaged(f"{stored.prefix}/{name}", fault) from None


def _few_spans(form: Form, box: Box) -> list[Span] | None:
    """The spans of `box`, if it lies in one saved region of plain values and has only a few."""
    region, *others = islice(form.touching(box), 2)
    tile, *more = form.tiles(region)
    if others or more:
        return None
    inner = box.within(region) if form.pieces else box
    found = list(islice(spans(form, region, tile, inner), _FEW + 1))
    return found if len(found) <= _FEW else None


class _TileArray(LazyArray):
    """The codes or the scales of one piece."""

    def __init__(self, array: StoredArray, region: Box, tile: Tile) -> None:
        self.spec = Spec(tile.grid.shape, tile.grid.dtype)
        self._jobs = partial(array.tile_jobs, region, tile)

    def read(self, box: Box, into: Array) -> None:
        run_jobs(self._jobs(box, into))

    def jobs(self, region: Box, into: Array, flat: bool = False) -> Iterator[Job]:
        return self._jobs(region, into)
