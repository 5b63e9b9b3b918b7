"""Settles whose copy of a parameter's optimizer state counts, where only its owner steps it.

A bridge marks such state with a "setup" in its meta, and notes each entry's status as "held". Of
one entry, only the copies with the best status are compared and stored. The checkpoint records the
other ranks as "unused", so that each can get back what it had.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from ..sharding.ranks import RankSet, rank_runs
from ..tree.codec import decode, encode
from ..tree.paths import Path
from ..tree.values import Doc, decode_value
from .variants import Variant, all_ranks

_BEST_FIRST = "used", "restored", "zeros"

Dropped = dict[Path, RankSet]  # by a parameter's name and a key of its state


def settle_owners(variants: Sequence[Variant], head: Doc) -> tuple[Doc, Dropped]:
    """`head`, the united node without its children, as it is stored; and the copies to drop."""
    if "meta" not in head or "setup" not in head["meta"].get("keys", ()):
        return head, {}
    docs: dict[int, Variant] = {}
    for doc, ranks, _ in variants:
        docs[id(doc)] = Variant(doc, ranks | docs.get(id(doc), Variant(doc, 0)).ranks)
    holders: dict[Hashable, dict[str, dict[str, RankSet]]] = {}
    for doc, ranks, _ in docs.values():
        for name, note in zip(doc["keys"], doc.get("notes", ()), strict=False):
            for key, status in (note or {}).get("held", {}).items():
                found = holders.setdefault(decode_value(name), {}).setdefault(key, {})
                found[status] = found.get(status, 0) | ranks
    if not holders:
        return head, {}  # nothing has been stepped, or this is a copy of a checkpoint
    everyone, notes = all_ranks(variants), []
    dropped: Dropped = {}
    for name, note in zip(map(decode_value, head["keys"]), head["notes"], strict=True):
        unused: dict[str, Any] = {}
        for key, found in holders.get(name, {}).items():
            having = sum(found.values())
            if worse := having & ~found[min(found, key=_BEST_FIRST.index)]:
                dropped[name, key] = worse
            found |= {"used": 0, "none": everyone & ~having}
            if runs := {status: rank_runs(ranks) for status, ranks in found.items() if ranks}:
                unused[key] = runs
        kept = {field: value for field, value in (note or {}).items() if field != "held"}
        notes.append(kept | {"unused": unused} if unused else kept)
    # Pipeline stages lack each other's state for another reason.
    is_alike = all(doc.get("meta") == head["meta"] for doc, *_ in docs.values())
    meta = decode(head["meta"]) | {"ranks": rank_runs(everyone) if is_alike else []}
    return head | {"meta": encode(meta), "notes": notes}, dropped
