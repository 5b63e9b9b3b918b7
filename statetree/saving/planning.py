"""The rounds in which the ranks agree on what a checkpoint holds, and on who writes each object."""

import warnings
from dataclasses import replace
from functools import partial

from ..format import manifest
from ..format.form import Write
from ..format.manifest import Manifest
from ..ranks.call import Call
from ..tree.values import Doc
from . import delta, replicas
from .describe import Description
from .merge import merge
from .writes import choose_layout, deal, writes


def plan(
    call: Call, mine: Description, layout: str, memory: int, mode: replicas.Mode = "check"
) -> tuple[Manifest, list[Write]]:
    """A manifest that has no place in a folder yet, and the objects that this rank writes.

    The leader shows its tree, and the ranks say where theirs differ. Only the leader's manifest
    has the tree. Storage is not touched.
    """
    ranks, leads = call.world.ranks, call.world.is_coordinator
    drafts: list[Manifest] = []

    def decide(messages: list[list[Doc]]) -> Doc:
        tree, entries = merge(*delta.variants(mine.tree, mine.forms, messages, ranks), ranks)
        deal(entries, memory)
        chosen = choose_layout(entries) if layout == "auto" else layout
        drafts.append(Manifest("0" * 32, 0.0, len(ranks), 0, chosen, None, None, entries, tree))
        return _to_json(drafts[0]) if len(ranks) > 1 else None

    base = call.all_reduce((), lambda _: {"tree": mine.tree, "forms": list(mine.forms)})
    nodes, leaves = ([], []) if leads else delta.diff(base["tree"], mine.tree)
    forms = {name: mine.forms[name] for name in sorted(mine.forms.keys() - set(base["forms"]))}
    answer = call.all_reduce([[nodes, forms], leaves], decide)
    draft = drafts[0] if leads else _from_json(answer)
    if len(ranks) > 1:
        _compare_replicas(call, draft, mine, mode)
    return draft, list(writes(draft.arrays, call.world.rank))


def _compare_replicas(call: Call, draft: Manifest, mine: Description, mode: replicas.Mode) -> None:
    """Raise if replicas differ and must not; else leave those that do to their first holders."""
    ranks = call.world.ranks
    shared = replicas.find(draft.arrays, mine.unchecked, call.world.rank)
    for on_device in (True, False):
        sums = replicas.checksums_of(shared, on_device)
        if call.all_reduce([replicas.digests(shared, sums)], replicas.all_equal):
            return
        listing = replicas.listing(shared, sums)
        differing = call.all_reduce([listing], partial(replicas.differing, mode, ranks))
        if differing is not None:
            break
    if mode == "check":
        summaries = replicas.summaries([replica for replica in shared if replica.key in differing])
        call.all_reduce([summaries], partial(replicas.require_rounding, ranks))
    replicas.keep_first_holders(draft.arrays, list(differing))
    warnings.warn(replicas.warning(list(differing.values()), mode), stacklevel=1)


def _to_json(draft: Manifest) -> Doc:
    labels = [entry.label for entry in draft.arrays]
    return {"manifest": manifest.encode(replace(draft, tree=None)).decode(), "labels": labels}


def _from_json(doc: Doc) -> Manifest:
    draft = manifest.decode(doc["manifest"].encode(), "the plan")
    for entry, label in zip(draft.arrays, doc["labels"], strict=True):
        entry.label = label
    return draft
