"""Joins the ranks' descriptions into the one tree of a checkpoint.

Ranks that agree share a variant, so the work follows the differences and not the rank count.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from operator import or_
from typing import Any

from ..arrays.coding import Coding
from ..arrays.form import Entry, Form, RankSet, members, runs
from ..errors import StateTreeError
from ..sharding.box import Box, cover_fault
from ..sharding.mesh import Mesh
from ..sharding.ranks import Policy
from ..sharding.shardings import BoxSharding, NamedSharding
from ..sharding.spec import Spec
from ..tree.paths import Path, shown
from ..tree.values import Doc, decode_value, dumps
from .delta import items, same, with_items
from .keys import array_key, names

Variants = list[tuple[Doc, RankSet]]


@dataclass(frozen=True)
class _Place:
    path: Path = ()
    folders: tuple[str, ...] = ()
    policy: Policy = "small"  # of plain values here
    union: int = 1  # for how many more levels ranks may have different keys, whatever these hold

    def child(self, key: Hashable, folder: str) -> "_Place":
        return _Place((*self.path, key), (*self.folders, folder), self.policy, self.union - 1)


def rank_text(ranks: RankSet) -> str:
    spans = [str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in runs(ranks)]
    listed = ", ".join(spans[:20]) + ", ..." * (len(spans) > 20)
    return f"rank {listed}" if ranks.bit_count() == 1 else f"ranks {listed}"


def merge(
    variants: Variants, forms: Mapping[str, Doc], ranks: Sequence[int]
) -> tuple[Doc, list[Entry]]:
    """The checkpoint's tree and its arrays, from the trees of `ranks`."""
    merger = _Merger(forms, ranks)
    return merger.node(variants, _Place()), merger.entries


def _grouped(variants: Iterable[tuple[Doc, RankSet]], key: Callable[[Doc], Hashable]) -> Variants:
    groups: dict[Hashable, tuple[Doc, RankSet]] = {}
    for doc, ranks in variants:
        first, before = groups.get(name := key(doc), (doc, 0))
        groups[name] = first, before | ranks
    return list(groups.values())


def _all(variants: Variants) -> RankSet:
    return reduce(or_, (ranks for _, ranks in variants))


def _tag(doc: Doc) -> str:
    if type(doc) is list:
        return "list"
    return doc["type"] if type(doc) is dict and ("items" in doc or "form" in doc) else "value"


def _has_arrays(doc: Doc) -> bool:
    return _tag(doc) in ("array", "model", "optimizer") or any(map(_has_arrays, items(doc) or ()))


class _Merger:
    def __init__(self, forms: Mapping[str, Doc], ranks: Sequence[int]) -> None:
        self.ranks = ranks
        self.forms = {
            name: replace(Form.from_json(doc), split=doc["split"]) for name, doc in forms.items()
        }
        self.entries: list[Entry] = []
        self.tied: dict[Hashable, Doc] = {}
        self.checked: dict[Hashable, Form] = {}

    def node(self, variants: Variants, place: _Place) -> Doc:
        if len(variants) > 1:
            variants = _grouped(variants, id)
        tags = {_tag(doc) for doc, _ in variants}
        tag = _tag(variants[0][0])
        if len(tags) > 1:
            return self.differing(variants, place, "what it is")
        if tag == "array":
            return self.array(variants, place)
        if tag == "own":
            own = [(doc["items"][0], 1 << r) for doc, ranks in variants for r in members(ranks)]
            return self.by_rank(own, place, "own")
        if tag == "value":
            if all(same(doc, variants[0][0]) for doc, _ in variants):
                return variants[0][0]
            return self.by_rank(_grouped(variants, dumps), place, place.policy)
        if "keys" in variants[0][0] and tag != "list":
            return self.mapping(variants, place, tag)
        return self.sequence(variants, place)

    def sequence(self, variants: Variants, place: _Place) -> Doc:
        first = variants[0][0]
        lists = [(items(doc) or [], ranks) for doc, ranks in variants]
        if len(variants) > 1 and place.union < 1:
            if not any(_has_arrays(doc) for doc, _ in variants):
                variants = _grouped(variants, dumps)
                if len(variants) > 1:
                    return self.by_rank(variants, place, place.policy)
            elif len({len(listed) for listed, _ in lists}) > 1:
                return self.differing(variants, place, "its length")
        merged = []
        for i in range(max(len(listed) for listed, _ in lists)):
            below = [(listed[i], ranks) for listed, ranks in lists if i < len(listed)]
            if len(below) == 1 and type(below[0][0]) not in (dict, list):
                merged.append(below[0][0])
            else:
                merged.append(self.node(below, place.child(i, str(i))))
        return with_items(first, merged)

    def mapping(self, variants: Variants, place: _Place, tag: str) -> Doc:
        first = variants[0][0]
        if tag == "object":
            place = replace(place, policy="object", union=0)
        elif tag in ("model", "optimizer") and place.policy != "object":
            place = replace(place, union=1 if tag == "model" else 3)
        # Variants that come from one description share their list of keys.
        known: dict[int, list[Hashable]] = {}
        key_docs: dict[Hashable, Doc] = {}
        notes: dict[Hashable, Doc] = {}
        below: dict[Hashable, Variants] = {}
        for doc, ranks in variants:
            if id(doc["keys"]) not in known:
                keys = known[id(doc["keys"])] = [decode_value(key) for key in doc["keys"]]
                for key, key_doc in zip(keys, doc["keys"], strict=True):
                    key_docs.setdefault(key, key_doc)
                for key, note in zip(keys, doc.get("notes", ()), strict=False):
                    notes[key] = _joined(notes.get(key), note)
            for key, item in zip(known[id(doc["keys"])], doc["items"], strict=True):
                listed = below.setdefault(key, [])
                if listed and listed[-1][0] is item:
                    listed[-1] = item, listed[-1][1] | ranks
                else:
                    listed.append((item, ranks))
        if (
            place.union < 1
            and any(len(keys) != len(below) for keys in known.values())
            and (place.policy == "object" or not any(_has_arrays(doc) for doc, _ in variants))
            and not any(self.is_sharded(doc) for doc, _ in variants)
        ):
            return self.by_rank(_grouped(variants, dumps), place, place.policy)
        if place.union == 1 and place.path[-2:-1] == ("param_groups",) and "params" in below:
            # Each pipeline stage lists its own parameters.
            listed = [n for doc, _ in below["params"] for n in doc if type(n) in (str, int)]
            below["params"] = [(list(dict.fromkeys(listed)), _all(variants))]
        merged = [
            self.node(inner, place.child(key, folder))
            for (key, inner), folder in zip(below.items(), names(below), strict=True)
        ]
        head = first | {"keys": list(key_docs.values()), "items": merged}
        metas = _grouped(((doc["meta"], 0) for doc, _ in variants if "meta" in doc), id)
        if len(metas) > 1:
            head["meta"] = reduce(_joined_dicts, (meta for meta, _ in metas))
        return head | ({"notes": [notes.get(key) for key in below]} if notes else {})

    def is_sharded(self, doc: Doc) -> bool:
        if _tag(doc) == "array":
            return "region" in doc or self.forms[doc["form"]].split
        return any(map(self.is_sharded, items(doc) or ()))

    def differing(self, variants: Variants, place: _Place, what: str) -> Doc:
        """Keep each rank's own if the difference is in small state, else refuse."""

        def small(doc: Doc) -> bool:
            if _tag(doc) == "array":
                return "data" in doc or doc["policy"] not in ("same", "declared")
            return _tag(doc) != "own" and all(map(small, items(doc) or ()))

        if all(small(doc) and not self.is_sharded(doc) for doc, _ in variants):
            policies = {
                doc["policy"] for doc, _ in variants if _tag(doc) == "array" and "data" not in doc
            }
            policy = "local" if "local" in policies else place.policy
            return self.by_rank(_grouped(variants, dumps), place, policy)
        found = _grouped(variants, self.summary)
        if len(found) == 1:
            groups = " and on ".join(rank_text(r) for _, r in _grouped(variants, dumps)[:3])
            raise StateTreeError(
                f"{shown(place.path)} is not sharded, yet holds different values on {groups}. If "
                "each rank has a value of its own, wrap it in statetree.PerRank; if they are parts "
                "of one array, in statetree.Shard."
            )
        said = "; ".join(f"{self.summary(doc)} on {rank_text(ranks)}" for doc, ranks in found[:4])
        raise StateTreeError(
            f"Ranks disagree on {shown(place.path)}, in {what}: {said}. If each rank has a value of "
            "its own, wrap it in statetree.PerRank; if they are parts of one array, in "
            "statetree.Shard."
        )

    def summary(self, doc: Doc) -> str:
        tag = _tag(doc)
        if tag == "array":
            spec = self.forms[doc["form"]].spec
            return (
                f"a Shard of {spec}" if "region" in doc else f"{spec} {spec.sharding or ''}".strip()
            )
        if tag in ("value", "own"):
            return "a plain value" if tag == "value" else "a PerRank"
        return f"a {tag} of {len(items(doc) or ())}"

    def by_rank(self, variants: Variants, place: _Place, policy: Policy) -> Doc:
        which = {rank: i for i, (_, ranks) in enumerate(variants) for rank in members(ranks)}
        values = [
            self.node([variant], replace(place, folders=(*place.folders, str(i)), union=0))
            for i, variant in enumerate(variants)
        ]
        order = [which.get(rank) for rank in self.ranks]
        return {"type": "ranks", "policy": policy, "which": order, "items": values}

    def array(self, variants: Variants, place: _Place) -> Doc:
        first = variants[0][0]
        form = self.forms[first["form"]]
        if len(variants) > 1:
            if any(
                doc["form"] != first["form"] or ("region" in doc) != ("region" in first)
                for doc, _ in variants
            ):
                return self.differing(variants, place, "its shape, dtype or sharding")
            compared = [(doc, ranks) for doc, ranks in variants if "data" in doc] or variants
            sums = _grouped(compared, lambda doc: (doc.get("sum"), doc.get("data")))
            if len(sums) > 1 and "region" not in first:
                if "data" in sums[0][0]:
                    return self.by_rank(sums, place, place.policy)
                return self.differing(variants, place, "its values")
        tie = None
        if all("tie" in doc for doc, _ in variants):
            tie = frozenset((d["tie"], r) for d, r in _grouped(variants, lambda doc: doc["tie"]))
            if tie in self.tied:
                return self.tied[tie]
        number = len(self.entries)
        if form.spec.shape and form.spec.size:
            form = self.placed(form, variants, place)
            self.entries.append(Entry(form, first["label"], key=array_key(place.folders, number)))
        else:
            data = next((doc["data"] for doc, _ in variants if "data" in doc), None)
            if data is None:
                raise StateTreeError(f"No rank that is saving holds {shown(place.path)}.")
            self.entries.append(Entry(form, first["label"], data=data))
        doc = {"type": "array", "number": number}
        if tie is not None:
            self.tied[tie] = doc
        return doc

    def placed(self, form: Form, variants: Variants, place: _Place) -> Form:
        """`form` with the ranks that hold the array, once it is sure that they hold all of it."""
        first, ranks = variants[0][0], _all(variants)
        coded = [(doc["coding"], r) for doc, r in variants if "coding" in doc]
        if any(coding != coded[0][0] for coding, _ in coded):
            raise StateTreeError(f"Ranks quantize {shown(place.path)} in different ways.")
        by_hand = _by_hand(form.spec, variants, place) if "region" in first else None
        key = first["form"], ranks, by_hand, coded and (dumps(coded[0][0]), _all(coded)) or None
        if key not in self.checked:
            form = replace(form, ranks=ranks)
            if by_hand:
                form = replace(
                    form, spec=Spec(form.spec.shape, form.spec.dtype, by_hand), split=True
                )
            if coded:
                form = replace(form, coding=Coding.from_json(coded[0][0]), coded=_all(coded))
            self.checked[key] = _covered(form, place)
        return self.checked[key]


def _by_hand(spec: Spec, variants: Variants, place: _Place) -> BoxSharding:
    if len({doc["region"][2] for doc, _ in variants}) > 1:
        if len(spec.shape) > 1:
            raise StateTreeError(f"Only some ranks give flat shards of {shown(place.path)}.")
    for region, ranks in _grouped(variants, lambda doc: dumps(doc["region"][:2])):
        twins = (doc for doc, r in variants if r & ranks) if ranks.bit_count() > 1 else ()
        if any(doc.get("sum") != region.get("sum") for doc in twins):
            box = Box(*map(tuple, region["region"][:2]))
            raise StateTreeError(
                f"The shards of {shown(place.path)} overlap at {box}: {rank_text(ranks)} hold "
                "different values there."
            )
    boxes = {rank: [doc["region"][:2]] for doc, ranks in variants for rank in members(ranks)}
    return BoxSharding(boxes, flat=variants[0][0]["region"][2] and len(spec.shape) > 1)


def _covered(form: Form, place: _Place) -> Form:
    sharding = form.sharding
    if sharding is None:
        return form
    if isinstance(sharding, NamedSharding) and not _mesh_ranks(sharding.mesh) & ~form.ranks:
        return form
    regions = list(form.touching(form.space))
    fault = cover_fault(form.space.shape, regions) if isinstance(sharding, BoxSharding) else None
    for region in () if fault else regions:
        if not form.holders(region):
            absent = sum(1 << rank for rank in sharding.holders(form.spec.shape, region))
            fault = f"leave a gap at {region}, which lives on {rank_text(absent)}"
            break
    if fault:
        flat = " of the flattened array" * form.flat
        raise StateTreeError(f"The shards of {shown(place.path)}, {form.spec}, {fault}{flat}.")
    if form.flat and len(regions) == 1:  # whole on its holders: no need for pieces
        return replace(form, split=False, ranks=sum(1 << r for r in form.holders(regions[0])))
    return form


@lru_cache(maxsize=16)
def _mesh_ranks(mesh: Mesh) -> RankSet:
    return sum(1 << rank for rank in mesh.ranks.ravel().tolist())


def _joined(old: Any, new: Any) -> Any:
    """Two ranks' notes on one child as one; the first rank's word stands where both speak."""
    if type(old) is dict and type(new) is dict and old != new:
        return {key: _joined(old.get(key), new.get(key)) for key in old | new}
    return new if old is None else old


def _joined_dicts(old: Doc, new: Doc) -> Doc:
    """The same for the encoded `meta` of a node."""
    if _tag(old) != "dict" or _tag(new) != "dict" or old == new:
        return old
    merged = dict(
        zip(map(dumps, old["keys"]), zip(old["keys"], old["items"], strict=True), strict=True)
    )
    for key, item in zip(new["keys"], new["items"], strict=True):
        known = merged.get(dumps(key))
        merged[dumps(key)] = key, item if known is None else _joined_dicts(known[1], item)
    return old | {"keys": [k for k, _ in merged.values()], "items": [i for _, i in merged.values()]}
