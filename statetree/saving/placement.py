"""Where an array lives, from what each rank says of it; and whether that is all of it, once."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice

import numpy as np

from ..arrays.coding import Coding
from ..errors import StateTreeError
from ..format.form import Form
from ..sharding.box import Box, cover_fault
from ..sharding.mesh import Mesh
from ..sharding.ranks import RankSet, members, rank_text
from ..sharding.shardings import BoxSharding, FlatSharding, NamedSharding, Sharding
from ..sharding.spec import Spec, as_dtype, is_float
from ..tree.paths import Path, shown
from ..tree.values import Doc
from .variants import Variant, all_ranks, grouped


class Placer:
    """`table` has the forms and codings that the ranks' arrays name. Alike arrays share a form."""

    def __init__(self, table: Mapping[str, Doc]) -> None:
        self._table = table
        self._parsed: dict[str, Form] = {}
        self._placed: dict[Hashable, Form] = {}

    def form(self, doc: Doc) -> Form:
        """The form of an array as one rank sees it."""
        name = doc["form"]
        if name not in self._parsed:
            found = self._table[name]
            self._parsed[name] = replace(Form.from_json(found), split=found["split"])
        return self._parsed[name]

    def is_sharded(self, doc: Doc) -> bool:
        return "region" in doc or self.form(doc).split

    def agree(self, variants: Sequence[Variant]) -> bool:
        """Whether the ranks can be speaking of one array."""
        specs = [self.form(doc).spec for doc, *_ in variants]
        dtypes = {spec.dtype for spec in specs}
        # Codes decode to float32, while a rank whose shard is too small for codes keeps bfloat16.
        is_mixed = any("coding" in doc for doc, *_ in variants) and all(map(is_float, dtypes))
        return (
            len({spec.shape for spec in specs}) == 1
            and (len(dtypes) == 1 or is_mixed)
            and len({self.is_sharded(doc) for doc, *_ in variants}) == 1
        )

    def place(self, variants: Sequence[Variant], path: Path) -> Form:
        """The form with the ranks that hold the array. Raises unless they hold it exactly."""
        key = tuple(
            [
                (d["form"], d.get("coding"), str(d.get("region")), str(d.get("plain")), ranks)
                for d, ranks, _ in variants
            ]
        )
        if key not in self._placed:
            self._placed[key] = _covered(self._joined(variants, path), path)
        return self._placed[key]

    def _joined(self, variants: Sequence[Variant], path: Path) -> Form:
        first = variants[0].doc
        form = replace(self.form(first), ranks=all_ranks(variants), split=self.is_sharded(first))
        dtype, sharding = form.spec.dtype, form.spec.sharding
        if form.split:
            sharding = self._declared(variants) or self._listed(variants, path)
        if coded := [variant for variant in variants if "coding" in variant.doc]:
            if len({variant.doc["coding"] for variant in coded}) > 1:
                raise StateTreeError(f"Ranks quantize {shown(path)} in different ways.")
            doc, dtype = coded[0].doc, as_dtype("float32")
            coding = Coding.from_json(self._table[doc["coding"]])
            form = replace(form, coding=coding, coded=all_ranks(coded))
            if "plain" in doc:
                form = replace(form, plain=tuple(map(tuple, doc["plain"])))
        return replace(form, spec=Spec(form.spec.shape, dtype, sharding))

    def _declared(self, variants: Sequence[Variant]) -> Sharding | None:
        """The sharding that the ranks name; or theirs side by side, if only their meshes differ."""
        if any("region" in variant.doc for variant in variants):
            return None
        by_form = grouped(variants, lambda doc: doc["form"])
        shardings = list(dict.fromkeys(self.form(doc).spec.sharding for doc, *_ in by_form))
        return shardings[0] if len(shardings) == 1 else _stacked(shardings)

    def _listed(self, variants: Sequence[Variant], path: Path) -> BoxSharding:
        boxes: dict[int, list[Box]] = {}
        flat = set()
        for doc, ranks, _ in variants:
            spec = self.form(doc).spec
            if "region" in doc:
                boxes |= dict.fromkeys(members(ranks), [Box(*doc["region"][:2])])
                flat.add(doc["region"][2] and len(spec.shape) > 1)
            elif spec.sharding:
                boxes |= {rank: spec.sharding.regions(spec.shape, rank) for rank in members(ranks)}
                flat.add(spec.sharding.flat)
        if len(flat) > 1:
            raise StateTreeError(f"Only some ranks give flat shards of {shown(path)}.")
        return BoxSharding(boxes, flat=flat.pop())


def _stacked(shardings: Sequence[Sharding | None]) -> Sharding | None:
    """One sharding for several over slices of a larger mesh, which hold replicas of each other."""
    first = shardings[0]
    if not isinstance(first, NamedSharding | FlatSharding):
        return None
    grids = []
    for other in shardings:
        if not isinstance(other, NamedSharding | FlatSharding) or type(other) is not type(first):
            return None
        if list(other.mesh.shape.items()) != list(first.mesh.shape.items()):
            return None
        if replace(other, mesh=first.mesh) != first:
            return None
        grids.append(other.mesh.ranks)
    grid, axis = np.stack(grids), "replica"
    if len(np.unique(grid)) < grid.size:
        return None
    while axis in first.mesh.axis_names:
        axis += "_"
    return replace(first, mesh=Mesh(grid, (axis, *first.mesh.axis_names)))


def _covered(form: Form, path: Path) -> Form:
    if form.sharding is None:
        return form
    if fault := _fault(form, form.sharding):
        flat = " of the flattened array" * form.flat
        raise StateTreeError(f"The shards of {shown(path)}, {form.spec}, {fault}{flat}.")
    if form.flat and len(regions := list(islice(form.touching(form.space), 2))) == 1:
        # It is whole on its holders, so it needs no pieces.
        return replace(form, split=False, ranks=sum(1 << r for r in form.holders(regions[0])))
    return form


def _fault(form: Form, sharding: Sharding) -> str | None:
    if isinstance(sharding, NamedSharding | FlatSharding):
        if not _mesh_ranks(sharding.mesh) & ~form.ranks:
            return None
    elif fault := cover_fault(form.space.shape, list(form.touching(form.space))):
        return fault
    for region in form.touching(form.space):
        if not form.holders(region):
            absent = sum(1 << rank for rank in sharding.holders(form.spec.shape, region))
            return f"leave a gap at {region}, which lives on {rank_text(absent)}"
    return None


@lru_cache(maxsize=16)
def _mesh_ranks(mesh: Mesh) -> RankSet:
    return sum(1 << rank for rank in mesh.ranks.ravel().tolist())
