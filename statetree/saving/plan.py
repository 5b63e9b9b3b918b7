"""Plans a save on all ranks: what the checkpoint holds, and who writes each object.

Most of the work is in the bulk of the tree, the arrays whose place does not depend on their values.
That part of the plan is reused while no rank's structure or specs change. The rest, such as plain
values, step counts and state that differs by rank, is merged anew at each save.
"""

import secrets
import warnings
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..arrays.checksums import checksums, compared_data
from ..arrays.source import Array
from ..format.form import Entry, Form, lay_out
from ..format.manifest import Manifest
from ..format.objects import StoredObject, Write, objects_of
from ..ranks.call import Call
from ..ranks.world import World
from ..sharding.box import ceil_div
from ..sharding.ranks import RankSet
from ..storage.writer import Share, plan_files
from ..tree.codec import fill_in
from ..tree.paths import Selection
from ..tree.values import Doc
from . import replicas
from .describe import Description, FlatState, describe, flatten_state, read_values, split
from .merge import MergedBulk, merge_bulk, merge_rest
from .select import require_used, select, unstorable
from .variants import Variant, differences, variants_of


class ObjectCount(NamedTuple):
    objects: int
    nbytes: int


@dataclass(frozen=True)
class SavePlan:
    share: Share  # what this rank writes
    manifest: Manifest  # whole only on rank 0; it has no id and no place in a folder yet
    nbytes: int  # of all ranks


@dataclass(frozen=True)
class _BulkPlan:
    id: str  # the same on the ranks that made it together
    description: Description
    memory: int
    rest_template: Doc
    entries: list[Entry]
    writes: list[Write]
    replicas: list[replicas.Replica]
    merged: MergedBulk | None  # on rank 0
    size: ObjectCount


@dataclass(frozen=True)
class _LastSave:
    bulk: _BulkPlan
    outcome: Doc = None  # all else that `share` depends on
    share: Share | None = None


_last: dict[tuple[int, tuple[int, ...]], _LastSave] = {}  # by this rank and its group


class Described(NamedTuple):
    """A tree that can be saved, with the JSON of each leaf."""

    state: FlatState
    description: Description
    nodes: list[Doc]
    last: _LastSave | None  # unless some rank's tree has changed since


def describe_on_all_ranks(
    call: Call, tree: Any, memory: int, selection: Selection | None = None
) -> Described:
    """Raises on all ranks if one of them has a leaf that cannot be saved."""
    selection = selection or Selection()
    try:
        chosen, globs = (tree, None) if selection.everything else select(tree, selection)
        mine = _describe(call.world, chosen, memory)
    except (TypeError, ValueError) as first:
        if error := unstorable(tree, selection):
            raise error from first.__cause__
        raise

    def agree(messages: Sequence[Doc]) -> bool:
        ids, used = zip(*messages, strict=True)
        if any(used):
            require_used(used)
        return ids.count(ids[0]) == len(ids)

    # A plan is reused only if every rank still has that very one.
    all_have_it = call.all_reduce([mine.last.bulk.id if mine.last else None, globs], agree)
    return mine if all_have_it else mine._replace(last=None)


def _describe(world: World, tree: Any, memory: int) -> Described:
    state = flatten_state(tree, world.rank)
    last = _last.get((world.rank, world.ranks))
    if last and (last.bulk.description.signature, last.bulk.memory) != (state.signature, memory):
        last = None
    description = last.bulk.description if last else describe(state, len(world.ranks) == 1)
    return Described(state, description, read_values(description, state), last)


def plan_save(
    call: Call, mine: Described, layout: str, memory: int, mode: replicas.Mode
) -> SavePlan:
    """Storage is not touched. Rank 0's `layout` and `mode` hold for all ranks."""
    world, description = call.world, mine.description
    last = mine.last or _LastSave(_plan_bulk(call, description, memory, description.bulk))
    bulk = last.bulk
    rest = _plan_rest(call, bulk, mine.nodes, layout, mode)
    entries = bulk.entries + rest.entries

    drifted: set[str] = set()
    if len(world.ranks) > 1:
        shared = bulk.replicas + replicas.find(rest.entries, description, world.rank)
        drifted = _compare_replicas(call, shared, mine.state, rest.mode)
    if drifted:
        entries = replicas.keep_first_holders(entries, drifted)

    outcome = [rest.layout, rest.stored, drifted]
    share = last.share if outcome == last.outcome else None
    if share is None:
        if drifted:
            writes = list_writes(entries, description.numbers, world.rank)
        else:
            writes = bulk.writes + list_writes(rest.entries, description.numbers, world.rank)
        share = plan_files(writes, entries, rest.layout, world, memory)
    _last[world.rank, world.ranks] = _LastSave(bulk, outcome, share)

    manifest = Manifest("", 0.0, len(world.ranks), 0, rest.layout, None, None, entries, rest.tree)
    return SavePlan(share, manifest, bulk.size.nbytes + count_objects(rest.entries).nbytes)


class _RestPlan(NamedTuple):
    entries: list[Entry]  # after those of the bulk; other ranks than 0 get only the stored ones
    stored: Doc  # those as JSON
    layout: str
    mode: replicas.Mode
    tree: Doc  # the checkpoint's, on rank 0


def _plan_rest(
    call: Call, bulk: _BulkPlan, nodes: list[Doc], layout: str, mode: replicas.Mode
) -> _RestPlan:
    gathered = _gather_variants(call, fill_in(bulk.rest_template, nodes), {})
    if gathered is None or bulk.merged is None:
        stored, layout, mode = call.broadcast()
        return _RestPlan(_from_json(stored), stored, layout, mode, None)
    tree, entries = merge_rest(bulk.merged, gathered[0])
    entries = assign_writers(entries, bulk.memory)
    if layout == "auto":
        layout = choose_layout(bulk.size, count_objects(entries))
    call.broadcast([stored := _to_json(entries), layout, mode])
    return _RestPlan(entries, stored, layout, mode, tree)


def _plan_bulk(call: Call, description: Description, memory: int, bulk: set[int]) -> _BulkPlan:
    world = call.world
    template, rest = split(description.structure.template, bulk)
    merged = answer = None
    if found := _gather_variants(call, fill_in(template, description.nodes), description.forms):
        if merged := merge_bulk(*found, world.ranks):
            entries = assign_writers(merged.entries, memory)
            answer = [secrets.token_hex(8), _to_json(entries) if len(world.ranks) > 1 else None]
    if (answer := call.broadcast(answer)) is None:
        # The trees differ in a way that only their values can settle. With nothing as bulk, each
        # tree is a single hole, and those always merge.
        return _plan_bulk(call, description, memory, set())
    entries = entries if merged else _from_json(answer[1])
    writes = list_writes(entries, description.numbers, world.rank)
    shared = replicas.find(entries, description, world.rank) if len(world.ranks) > 1 else []
    size = count_objects(entries)
    return _BulkPlan(answer[0], description, memory, rest, entries, writes, shared, merged, size)


def _gather_variants(
    call: Call, tree: Doc, forms: dict[str, Doc]
) -> tuple[list[Variant], dict[str, Doc]] | None:
    """On rank 0, every rank's `tree` and all their forms. Ranks send only how theirs differ."""
    base, known = call.all_reduce((), lambda _: [tree, list(forms)])
    nodes, leaves = ([], []) if call.world.is_coordinator else differences(base, tree)
    new_forms = {name: forms[name] for name in sorted(forms.keys() - set(known))}
    messages = call.gather([[nodes, new_forms], leaves])
    return variants_of(tree, forms, messages, call.world.ranks) if messages else None


def _to_json(entries: list[Entry]) -> Doc:
    """The stored arrays, for the other ranks. Those that are alike share a form."""
    stored = [entry for entry in entries if entry.key is not None]
    forms = {id(entry.form): entry.form for entry in stored}
    places = {key: place for place, key in enumerate(forms)}
    listed = [[places[id(e.form)], e.label, e.key, e.first] for e in stored]
    return [[form.to_json() for form in forms.values()], listed]


def _from_json(doc: Doc) -> list[Entry]:
    forms = list(map(Form.from_json, doc[0]))
    return [Entry(forms[form], label, key, None, first) for form, label, key, first in doc[1]]


def _compare_replicas(
    call: Call, shared: list[replicas.Replica], state: FlatState, mode: replicas.Mode
) -> set[str]:
    """The keys of the arrays whose replicas differ. Raises if they must not."""
    ranks = call.world.ranks
    # Holders that hashed in different places, a GPU and the host, hash again on the host.
    for on_device in (True, False):
        data = [compared_data(state.sources[replica.leaf], replica.region) for replica in shared]
        sums = checksums(data, on_device)
        if call.all_reduce([replicas.digests(shared, sums)], replicas.all_equal):
            return set()
        listing = replicas.listing(shared, sums)
        differing = call.all_reduce([listing], partial(replicas.differing, mode, ranks))
        if differing is not None:
            break
    if mode == "check":
        mine = [replica for replica in shared if replica.name in differing]
        summaries = replicas.summaries(mine, state.sources)
        call.all_reduce([summaries], partial(replicas.require_rounding, ranks))
    warnings.warn(replicas.warning([path for _, path in differing.values()], mode), stacklevel=1)
    return {key for key, _ in differing.values()}


def assign_writers(entries: list[Entry], memory: int) -> list[Entry]:
    """`entries`, each stored one with its grid and the replica that writes its first object.

    Large arrays go first, each starting at the replica that has the least to write so far.
    """
    forms: dict[int, Form] = {}
    sizes: dict[int, tuple[int, list[int]]] = {}  # with replicas: how many, and a region's objects
    for old in {id(entry.form): entry.form for entry in entries if entry.key is not None}.values():
        form = forms[id(old)] = lay_out(old, memory)
        region = next(form.touching(form.space))
        if (count := len(form.holders(region))) > 1:
            sizes[id(old)] = count, [each.nbytes for each in objects_of(form, region)]
    firsts: dict[int, int] = {}
    loads: dict[tuple[RankSet, int], Array] = {}
    shared = [i for i, entry in enumerate(entries) if id(entry.form) in sizes]
    for i in sorted(shared, key=lambda i: -max(sizes[id(entries[i].form)][1])):
        count, objects = sizes[id(entries[i].form)]
        load = loads.setdefault((entries[i].form.ranks, count), np.zeros(count))
        firsts[i] = int(load.argmin())
        np.add.at(load, (firsts[i] + np.arange(len(objects))) % count, objects)
    return [
        Entry(forms.get(id(form), form), label, key, data, firsts.get(i, 0))
        for i, (form, label, key, data, _) in enumerate(entries)
    ]


def count_objects(entries: list[Entry]) -> ObjectCount:
    known: dict[int, tuple[int, int]] = {}
    objects = nbytes = 0
    for form in [entry.form for entry in entries if entry.key is not None]:
        if id(form) not in known:
            cuts = form.sharding.cuts(form.spec.shape) if form.sharding else []
            cells = prod(map(ceil_div, form.space.shape, form.object))
            known[id(form)] = max(prod(map(len, cuts)), cells), form.spec.nbytes
        objects, nbytes = objects + known[id(form)][0], nbytes + known[id(form)][1]
    return ObjectCount(objects, nbytes)


def choose_layout(*counts: ObjectCount) -> str:
    """Pack when there would be thousands of small objects, or over 100,000 of any size."""
    objects, nbytes = map(sum, zip(*counts, strict=True))
    packed = objects > 100_000 or (objects >= 2000 and nbytes < objects << 20)
    return "packed" if packed else "directory"


def list_writes(entries: list[Entry], numbers: Mapping[str, int], rank: int) -> list[Write]:
    """The objects that `rank` writes. `numbers` has the place of each label among its leaves."""
    known: dict[tuple[int, int], list[StoredObject]] = {}
    writes = []
    for entry in entries:
        if entry.key is None:
            continue
        form = entry.form
        mine = known.get((id(form), entry.first))
        if mine is None:
            mine = known[id(form), entry.first] = []
            for region in form.regions(rank):
                holders = form.holders(region)
                start = (bisect_left(holders, rank) - entry.first) % len(holders)
                mine += objects_of(form, region, start, len(holders))
        for each in mine:
            writes.append(Write(numbers[entry.label], entry, each))
    return writes
