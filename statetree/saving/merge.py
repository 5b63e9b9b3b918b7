"""Joins the ranks' descriptions into the one tree of a checkpoint.

The walk sees each node as its variants, so the work follows the differences and not the world
size. Where variants differ there are three outcomes: their keys are united (pipeline stages),
each rank's is kept (small state), or the save is refused.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from ..errors import StateTreeError
from ..format.form import Entry
from ..format.manifest import array_key, folder_names
from ..sharding.ranks import ADVICE, Places, Policy, members, rank_text
from ..tree.codec import encode_places, fill_in
from ..tree.paths import Path, shown
from ..tree.states import UNITED
from ..tree.values import Doc, decode_value, dumps
from .owners import Dropped, settle_owners
from .placement import Placer
from .variants import (
    Variant,
    all_ranks,
    branches,
    grouped,
    is_long_doc,
    is_plain,
    items,
    same,
    tag,
    with_items,
)

# How many levels of these nodes are united: a model's names; an optimizer's state/name/key.
_UNITED = {"model": 1, "optimizer": 3}


class _Place(NamedTuple):
    path: Path = ()
    folders: tuple[str, ...] = ()
    policy: Policy = "small"  # of plain values here
    united: int = 1  # for how many more levels keys are united, whatever they hold
    dropped: Dropped | None = None  # in an optimizer's "state": the ranks whose copies do not count
    unites_dicts: bool = False  # whether plain dicts are united at any depth

    def children(self, keys: Iterable[Hashable], folders: Iterable[str]) -> list["_Place"]:
        rest = self.policy, self.united - 1, self.dropped, self.unites_dicts
        return [
            _Place((*self.path, key), (*self.folders, folder), *rest)
            for key, folder in zip(keys, folders, strict=True)
        ]


@dataclass(frozen=True)
class MergedBulk:
    template: Doc  # the checkpoint's tree, with each hole's number in its place
    holes: list[tuple[str, _Place]]
    entries: list[Entry]
    tied: dict[Hashable, Doc]
    placer: Placer
    ranks: Sequence[int]


class _NeedsValues(Exception):
    """Whether the ranks' trees agree depends on what is in their holes."""


def merge_bulk(
    variants: Sequence[Variant], forms: Mapping[str, Doc], ranks: Sequence[int]
) -> MergedBulk | None:
    """Join the first halves that `split` gave the ranks; None if they cannot be joined alone."""
    merger = _Merger(Placer(forms), ranks, None)
    try:
        template = merger.node(list(variants), _Place())
    except _NeedsValues:
        return None
    return MergedBulk(template, merger.holes, merger.entries, merger.tied, merger.placer, ranks)


def merge_rest(bulk: MergedBulk, variants: list[Variant]) -> tuple[Doc, list[Entry]]:
    """Join the second halves. Gives the checkpoint's tree, and its arrays after those of `bulk`."""
    merger, parts = _Merger(bulk.placer, bulk.ranks, bulk), _united(variants)[1]
    docs = [merger.node(parts[label], place) for label, place in bulk.holes]
    return fill_in(bulk.template, docs), merger.entries


class _Merger:
    def __init__(self, placer: Placer, ranks: Sequence[int], bulk: MergedBulk | None) -> None:
        self.placer, self.ranks, self.is_bulk = placer, ranks, bulk is None
        self.first_number = len(bulk.entries) if bulk else 0
        self.tied = dict(bulk.tied) if bulk else {}
        self.entries: list[Entry] = []
        self.holes: list[tuple[str, _Place]] = []

    def node(self, variants: list[Variant], place: _Place) -> Doc:
        if (
            place.united == 0
            and "params" in place.path[-1:]
            and "param_groups" in place.path[-3:-2]
        ):
            variants = _all_parameters(variants)
        if place.dropped and place.united == 0 and (gone := place.dropped.get(place.path[-2:])):
            variants = [v._replace(ranks=v.ranks & ~gone) for v in variants if v.ranks & ~gone]
        first, sort = variants[0].doc, tag(variants[0].doc)
        if len(variants) == 1 and is_plain(first):
            return variants[0].whole
        if len(variants) > 1 and place.united < 1 and all(is_long_doc(v.doc) for v in variants):
            variants = grouped(sorted(variants, key=lambda variant: variant.ranks & -variant.ranks))
            return self.by_rank(variants, place, place.policy) if variants[1:] else variants[0].doc
        if len(variants) > 1:
            if any(tag(variant.doc) != sort for variant in variants):
                return self.differing(variants, place, "what it is")
            variants.sort(key=lambda variant: variant.ranks & -variant.ranks)
        if sort == "value":
            if all(same(variant.doc, first) for variant in variants):
                return first
            return self.by_rank(grouped(variants), place, place.policy)
        if sort == "array":
            return self.array(variants, place)
        if sort == "hole":
            if any(variant.doc["label"] != first["label"] for variant in variants):
                raise _NeedsValues  # keys that are equal but not alike, such as 1 and 1.0
            self.holes.append((first["label"], place))
            return len(self.holes) - 1
        if sort == "own":
            return self.own(variants, place)
        if sort != "list" and "keys" in first:
            return self.mapping(variants, place, sort)
        return self.sequence(variants, place)

    def sequence(self, variants: list[Variant], place: _Place) -> Doc:
        if len(variants) > 1 and place.united < 1:
            docs = _distinct(variants)
            if all(map(is_plain, docs)):
                variants = grouped(variants)
                if len(variants) > 1:
                    return self.by_rank(variants, place, place.policy)
            elif len({len(items(doc) or ()) for doc in docs}) > 1 and not all(map(_is_parts, docs)):
                return self.differing(variants, place, "its length")
        below: dict[int, list[Variant]] = {}
        for _, children in branches(variants):
            for i, child in enumerate(children):
                below.setdefault(i, []).extend(child)
        merged = map(self.node, below.values(), place.children(below, map(str, below)))
        return with_items(variants[0].doc, list(merged))

    def mapping(self, variants: list[Variant], place: _Place, sort: str) -> Doc:
        if sort == "object":
            place = place._replace(policy="object", united=0)
        elif sort in _UNITED and place.policy != "object":
            place = place._replace(united=_UNITED[sort])
        head, below = _united(variants)
        if sort != "dict" or "meta" in head and UNITED in head["meta"]["keys"]:
            place = place._replace(unites_dicts=sort == "dict")
        if place.united == 2 and place.path[-1:] == ("state",):
            head, dropped = settle_owners(variants, head)
            place = place._replace(dropped=dropped)
        docs = _distinct(variants)
        keys_differ = any(len(doc["keys"]) != len(below) for doc in docs)
        if place.united < 1 and keys_differ and not place.unites_dicts:
            is_one_value = place.policy == "object" or all(map(is_plain, docs))
            if is_one_value and not any(map(self.is_sharded, docs)):
                return self.by_rank(grouped(variants), place, place.policy)
        merged = map(self.node, below.values(), place.children(below, folder_names(below)))
        return head | {"items": list(merged)}

    def array(self, variants: list[Variant], place: _Place) -> Doc:
        if len(variants) > 1:
            if not self.placer.agree(variants):
                return self.differing(variants, place, "its shape, dtype or sharding")
            # A 0-d DTensor has no data on the ranks outside its mesh.
            compared = [variant for variant in variants if "data" in variant.doc] or variants
            values = grouped(compared, lambda doc: (doc.get("sum"), doc.get("data")))
            if len(values) > 1 and "data" in values[0].doc:
                return self.by_rank(values, place, place.policy)
            if len(values) > 1:
                return self.differing(variants, place, "its values")
        if "tie" not in variants[0].doc or not all("tie" in variant.doc for variant in variants):
            return self.entry(variants, place)
        ties = grouped(variants, lambda doc: doc["tie"])
        tie = frozenset((variant.doc["tie"], variant.ranks) for variant in ties)
        if tie not in self.tied:
            self.tied[tie] = self.entry(variants, place)
        return self.tied[tie]

    def entry(self, variants: list[Variant], place: _Place) -> Doc:
        first, number = variants[0].doc, self.first_number + len(self.entries)
        form = self.placer.form(first)
        if form.spec.shape and 0 not in form.spec.shape:
            form = self.placer.place(variants, place.path)
            self.entries.append(Entry(form, first["label"], array_key(place.folders, number)))
        else:
            data = next((doc["data"] for doc, *_ in variants if "data" in doc), None)
            if data is None:
                raise StateTreeError(f"No rank that is saving holds {shown(place.path)}.")
            self.entries.append(Entry(form, first["label"], data=data))
        return {"type": "array", "number": number}

    def own(self, variants: list[Variant], place: _Place) -> Doc:
        """A `PerRank`. Its arrays are not compared, so only plain values can be shared."""
        values = grouped(Variant(doc["items"][0], ranks) for doc, ranks, _ in variants)
        each = [
            Variant(doc, who)
            for doc, ranks, _ in values
            for who in ([ranks] if is_plain(doc) else [1 << rank for rank in members(ranks)])
        ]
        return self.by_rank(each, place, "own") | self.group(variants, place.path)

    def group(self, variants: list[Variant], path: Path) -> Doc:
        """The fields for a `PerRank` that has a group."""
        sizes = grouped(variants, lambda doc: doc["place"][1] if "place" in doc else None)
        if sizes[1:]:
            said = "; ".join(
                f"{doc['place'][1] if 'place' in doc else 'none'} on {rank_text(who)}"
                for doc, who, _ in sizes[:4]
            )
            raise StateTreeError(f"Ranks disagree on the size of {shown(path)}'s group: {said}.")
        if "place" not in sizes[0].doc:
            return {}
        found = {rank: doc["place"][0] for doc, who, _ in variants for rank in members(who)}
        return encode_places(Places(sizes[0].doc["place"][1], tuple(map(found.get, self.ranks))))

    def by_rank(self, variants: list[Variant], place: _Place, policy: Policy) -> Doc:
        if self.is_bulk:
            raise _NeedsValues
        which = {rank: i for i, variant in enumerate(variants) for rank in members(variant.ranks)}
        values = [
            self.node([variant], place._replace(folders=(*place.folders, str(i)), united=0))
            for i, variant in enumerate(variants)
        ]
        order = [which.get(rank) for rank in self.ranks]
        return {"type": "ranks", "policy": policy, "which": order, "items": values}

    def differing(self, variants: list[Variant], place: _Place, what: str) -> Doc:
        """Keep each rank's own if the difference is in small state, else refuse."""
        if self.is_bulk:
            raise _NeedsValues
        variants = grouped(variants)
        if all(_is_small(doc) and not self.is_sharded(doc) for doc, *_ in variants):
            is_local = any(
                tag(doc) == "array" and doc["policy"] == "local" and "data" not in doc
                for doc, *_ in variants
            )
            return self.by_rank(variants, place, "local" if is_local else place.policy)
        found = grouped(variants, self.summary)
        if len(found) == 1:
            groups = " and on ".join(rank_text(variant.ranks) for variant in variants[:3])
            raise StateTreeError(
                f"{shown(place.path)} is not sharded, yet holds different values on {groups}. "
                + ADVICE
            )
        said = "; ".join(f"{self.summary(doc)} on {rank_text(who)}" for doc, who, _ in found[:4])
        raise StateTreeError(f"Ranks disagree on {shown(place.path)}, in {what}: {said}. {ADVICE}")

    def is_sharded(self, doc: Doc) -> bool:
        if tag(doc) == "array":
            return self.placer.is_sharded(doc)
        return any(map(self.is_sharded, items(doc) or ()))

    def summary(self, doc: Doc) -> str:
        sort = tag(doc)
        if sort == "array":
            spec = self.placer.form(doc).spec
            return f"a shard of {spec}" if self.is_sharded(doc) else str(spec)
        if sort in ("value", "own"):
            return "a plain value" if sort == "value" else "a PerRank"
        return f"a {sort} of {len(items(doc) or ())}"


def _distinct(variants: list[Variant]) -> list[Doc]:
    return list({id(variant.doc): variant.doc for variant in variants}.values())


def _is_parts(doc: Doc) -> bool:
    """Whether a list holds models or optimizers, of which ranks may have different numbers."""
    return all(tag(item) in _UNITED for item in items(doc) or ())


def _is_small(doc: Doc) -> bool:
    if tag(doc) == "array":
        return "data" in doc or doc["policy"] not in ("same", "declared")
    return tag(doc) != "own" and all(map(_is_small, items(doc) or ()))


def _all_parameters(lists: list[Variant]) -> list[Variant]:
    """A parameter group's names as one list, since each pipeline stage lists only its own."""
    if len(lists) == 1 or any(tag(variant.doc) != "list" for variant in lists):
        return lists
    listed = {dumps(name): name for variant in grouped(lists) for name in variant.doc}
    return [Variant(list(listed.values()), all_ranks(lists))]


def _united(variants: list[Variant]) -> tuple[Doc, dict[Hashable, list[Variant]]]:
    """A mapping with the keys, notes and meta of all variants; and each key's own variants."""
    keys: dict[Hashable, Doc] = {}
    notes: dict[Hashable, Doc] = {}
    below: dict[Hashable, list[Variant]] = {}
    for doc, children in branches(variants):
        listed = [key if type(key) is str else decode_value(key) for key in doc["keys"]]
        for key, encoded, child in zip(listed, doc["keys"], children, strict=True):
            keys.setdefault(key, encoded)
            below.setdefault(key, []).extend(child)
        for key, note in zip(listed, doc.get("notes", ()), strict=False):
            notes[key] = _joined_notes(notes.get(key), note)
    head = variants[0].doc | {"keys": list(keys.values())}
    if notes:
        head["notes"] = [notes.get(key) for key in below]
    if metas := [doc["meta"] for doc in _distinct(variants) if "meta" in doc]:
        head["meta"] = reduce(_joined_meta, metas)
    return head, below


def _joined_notes(old: Any, new: Any) -> Any:
    """Two ranks' notes on one child as one; the first rank's word stands where both speak."""
    if type(old) is dict and type(new) is dict and old != new:
        return {key: _joined_notes(old.get(key), new.get(key)) for key in old | new}
    return new if old is None else old


def _joined_meta(old: Doc, new: Doc) -> Doc:
    """The same for the encoded `meta` of a node."""
    if tag(old) != "dict" or tag(new) != "dict" or old is new or old == new:
        return old
    merged = {dumps(key): (key, item) for key, item in zip(old["keys"], old["items"], strict=True)}
    for key, item in zip(new["keys"], new["items"], strict=True):
        known = merged.get(dumps(key))
        merged[dumps(key)] = key, item if known is None else _joined_meta(known[1], item)
    return old | {"keys": [k for k, _ in merged.values()], "items": [i for _, i in merged.values()]}
