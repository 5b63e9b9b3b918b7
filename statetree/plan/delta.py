"""One rank's description as its differences from rank 0's, so that messages stay small."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..tree.values import Doc

Delta = list[tuple[list[int], Doc]]  # (positions from the root down, the node to put there)


def items(doc: Doc) -> list[Doc] | None:
    """The children of a node in JSON, or None for a leaf."""
    if type(doc) is list:
        return doc
    return doc.get("items") if type(doc) is dict else None


def with_items(doc: Doc, new: list[Doc]) -> Doc:
    return new if type(doc) is list else doc | {"items": new}


def same(a: Doc, b: Doc) -> bool:
    """Equality that tells 1 from 1.0 and from True, and 0.0 from -0.0."""
    return a is b or (a == b and repr(a) == repr(b))


def diff(base: Doc, doc: Doc) -> tuple[Delta, Delta]:
    """The nodes and the leaves in which `doc` differs from `base`.

    They are apart because ranks tend to share the first (a pipeline stage) but not the second.
    """
    nodes: Delta = []
    leaves: Delta = []

    def visit(old: Doc, new: Doc, place: list[int]) -> None:
        before, after = items(old), items(new)
        if after is None:
            if not same(old, new):
                leaves.append((place, new))
        elif before is None or len(before) != len(after) or not _same_head(old, new):
            nodes.append((place, new))
        else:
            for i, pair in enumerate(zip(before, after, strict=True)):
                visit(*pair, [*place, i])

    visit(base, doc, [])
    return nodes, leaves


def _same_head(a: Any, b: Any) -> bool:
    return same(with_items(a, []), with_items(b, []))


def patch(base: Doc, delta: Delta) -> Doc:
    """`base` with `delta` applied. What is unchanged is shared with `base`, not copied."""

    def visit(doc: Doc, changes: Delta, depth: int) -> Doc:
        if len(changes[0][0]) == depth:
            return changes[0][1]
        below: dict[int, Delta] = {}
        for change in changes:
            below.setdefault(change[0][depth], []).append(change)
        new = list(items(doc) or ())
        for i, inner in below.items():
            new[i] = visit(new[i], inner, depth + 1)
        return with_items(doc, new)

    return visit(base, delta, 0) if delta else base


def variants(
    base: Doc, forms: Mapping[str, Doc], messages: Sequence[Sequence[Doc]], ranks: Sequence[int]
) -> tuple[list[tuple[Doc, int]], dict[str, Doc]]:
    """Every rank's tree, with a bit for the rank, and all their forms, from their differences."""
    stages: dict[int, Doc] = {}
    found, forms = [], dict(forms)
    for rank, (structure, leaves, *_) in zip(ranks, messages, strict=True):
        if id(structure) not in stages:
            stages[id(structure)] = patch(base, structure[0])
            forms |= structure[1]
        found.append((patch(stages[id(structure)], leaves), 1 << rank))
    return found, forms
