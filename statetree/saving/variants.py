"""One node as the ranks see it: each distinct version of it, with the ranks that have that one.

A rank sends its tree as its differences from rank 0's, so that messages stay small.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from ..sharding.ranks import RankSet
from ..tree.plain import LONG, SCALARS
from ..tree.values import Doc, dumps

Delta = Sequence[tuple[Sequence[int], Doc]]  # (positions from a node down, what to put there)


class Variant(NamedTuple):
    """`doc` with `changes` applied, as `ranks` have it.

    The changes are kept apart, so that a rank with one leaf of its own costs one leaf and not a
    copy of the tree. They only swap leaves for others of their sort: `doc` has the true structure.
    """

    doc: Doc
    ranks: RankSet
    changes: Delta = ()

    @property
    def whole(self) -> Doc:
        return patch(self.doc, self.changes)


def items(doc: Doc) -> list[Doc] | None:
    """The children of a node in JSON, or None for a leaf."""
    if type(doc) is list:
        return doc
    return doc.get("items") if type(doc) is dict else None


def with_items(doc: Doc, new: list[Doc]) -> Doc:
    return new if type(doc) is list else doc | {"items": new}


def tag(doc: Doc) -> str:
    """A node's type, "array" for an array, "own" for a `PerRank`, or "value"."""
    if type(doc) is list:
        return "list"
    return doc["type"] if type(doc) is dict and ("items" in doc or "form" in doc) else "value"


def is_plain(doc: Doc) -> bool:
    """Whether `doc` is plain values throughout: no array, no object's state, no `PerRank`."""
    if type(doc) is not list and tag(doc) not in ("value", "tuple", "deque", "dict"):
        return False
    below = items(doc) or ()
    return SCALARS.issuperset(map(type, below)) or all(map(is_plain, below))


def is_long_doc(doc: Doc) -> bool:
    """Whether `doc` has so many plain values that ranks compare and keep it whole."""
    return len(items(doc) or ()) >= LONG and is_plain(doc)


def same(a: Doc, b: Doc) -> bool:
    """Equality that tells 1 from 1.0 and from True, and 0.0 from -0.0."""
    return a is b or (a == b and repr(a) == repr(b))


def patch(doc: Doc, changes: Delta) -> Doc:
    """`doc` with `changes` applied. What is unchanged is shared with `doc`, not copied."""
    if not changes:
        return doc
    if not changes[0][0]:
        return changes[0][1]
    new = list(items(doc) or ())
    for i, inner in _by_child(changes).items():
        new[i] = patch(new[i], inner)
    return with_items(doc, new)


def _by_child(changes: Delta) -> dict[int, Delta]:
    below: dict[int, list[tuple[Sequence[int], Doc]]] = {}
    for place, new in changes:
        below.setdefault(place[0], []).append((place[1:], new))
    return dict(below)


def branches(variants: Sequence[Variant]) -> Iterator[tuple[Doc, list[list[Variant]]]]:
    """Each distinct `doc` among `variants`, with the variants of each of its children."""
    alike: dict[int, list[Variant]] = {}
    for variant in variants:
        alike.setdefault(id(variant.doc), []).append(variant)
    for group in alike.values():
        doc, ranks = group[0].doc, all_ranks(group)
        below = [[Variant(item, ranks)] for item in items(doc) or ()]
        for variant in group:
            for i, inner in _by_child(variant.changes).items():
                unchanged = below[i][0]
                below[i][0] = Variant(unchanged.doc, unchanged.ranks & ~variant.ranks)
                if inner[0][0]:
                    below[i].append(Variant(unchanged.doc, variant.ranks, inner))
                else:
                    below[i].append(Variant(inner[0][1], variant.ranks))
        yield doc, [listed if listed[0].ranks else listed[1:] for listed in below]


def grouped(variants: Iterable[Variant], key: Callable[[Doc], Hashable] = dumps) -> list[Variant]:
    """One variant, with its changes applied, for each `key`; by default for each distinct one."""
    groups: dict[Hashable, Variant] = {}
    for variant in variants:
        doc = variant.whole
        first = groups.get(name := key(doc), Variant(doc, 0))
        groups[name] = Variant(first.doc, first.ranks | variant.ranks)
    return list(groups.values())


def all_ranks(variants: Iterable[Variant]) -> RankSet:
    return reduce(or_, (variant.ranks for variant in variants), 0)


def differences(base: Doc, doc: Doc) -> tuple[Delta, Delta]:
    """Where `doc` differs from `base`: in structure, and in the values of leaves.

    They are apart because ranks tend to share the first (a pipeline stage) but not the second.
    """
    nodes: list[tuple[Sequence[int], Doc]] = []
    leaves: list[tuple[Sequence[int], Doc]] = []

    def visit(old: Doc, new: Doc, place: list[int]) -> None:
        if same(old, new):
            return
        if not _alike(old, new) or is_long_doc(new):
            nodes.append((place, new))
        elif tag(new) in ("value", "array", "own"):
            leaves.append((place, new))
        else:
            for i, pair in enumerate(zip(items(old) or (), items(new) or (), strict=True)):
                visit(*pair, [*place, i])

    visit(base, doc, [])
    return nodes, leaves


def _alike(old: Any, new: Any) -> bool:
    """Whether two nodes differ at most in their values, or in what their children are."""
    sort = tag(new)
    if sort != tag(old):
        return False
    if sort == "array":
        return old["form"] == new["form"] and ("region" in old) == ("region" in new)
    return sort in ("value", "own") or (
        len(items(old) or ()) == len(items(new) or ())
        and same(with_items(old, []), with_items(new, []))
    )


def variants_of(
    base: Doc, forms: Mapping[str, Doc], messages: Sequence[Sequence[Doc]], ranks: Sequence[int]
) -> tuple[list[Variant], dict[str, Doc]]:
    """The ranks' trees and all their forms, from each one's `[[nodes, new forms], leaves]`."""
    texts: dict[int, bytes] = {}
    senders: dict[tuple[bytes, bytes], tuple[Doc, Doc, int]] = {}
    for rank, (structure, leaves) in zip(ranks, messages, strict=True):
        for part in (structure, leaves):
            if id(part) not in texts:
                texts[id(part)] = dumps(part)
        key = texts[id(structure)], texts[id(leaves)]
        senders[key] = structure, leaves, (senders[key][2] if key in senders else 0) | 1 << rank
    stages: dict[bytes, Doc] = {}
    found, table = [], dict(forms)
    for (stage, _), (structure, leaves, who) in senders.items():
        if stage not in stages:
            stages[stage] = patch(base, structure[0])
            table |= structure[1]
        is_root = leaves and not leaves[0][0]
        found.append(Variant(leaves[0][1], who) if is_root else Variant(stages[stage], who, leaves))
    return found, table
