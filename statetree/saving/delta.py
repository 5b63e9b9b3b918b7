"""One rank's description as its differences from rank 0's, so that messages stay small."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..tree.values import Doc, dumps
from .variants import Delta, Variant, items, patch, same, tag, with_items


def diff(base: Doc, doc: Doc) -> tuple[Delta, Delta]:
    """Where `doc` differs from `base`: in structure, and in the values of leaves.

    They are apart because ranks tend to share the first (a pipeline stage) but not the second.
    """
    nodes: list[tuple[Sequence[int], Doc]] = []
    leaves: list[tuple[Sequence[int], Doc]] = []

    def visit(old: Doc, new: Doc, place: list[int]) -> None:
        if same(old, new):
            return
        if not _alike(old, new):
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


def variants(
    base: Doc, forms: Mapping[str, Doc], messages: Sequence[Sequence[Doc]], ranks: Sequence[int]
) -> tuple[list[Variant], dict[str, Doc]]:
    """The ranks' trees and all their forms, from each one's `[[nodes, new forms], leaves]`."""
    texts: dict[int, bytes] = {}
    senders: dict[tuple[bytes, bytes], tuple[Doc, Doc, int]] = {}
    for rank, (structure, leaves, *_) in zip(ranks, messages, strict=True):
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
