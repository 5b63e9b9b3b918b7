"""Flattens a tree once, and describes it for the other ranks: structure, specs and small values."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import repeat
from typing import Any, NamedTuple

from .. import late
from ..arrays.checksums import checksums, compared_data
from ..arrays.coding import Coded, Coding
from ..arrays.kinds import Part, survey
from ..arrays.local import LocalArray, as_source, has_data, identity, is_array, take_all
from ..arrays.source import Source
from ..errors import StateTreeError
from ..format.form import Form
from ..format.manifest import MAX_BYTES
from ..interrupts import cached_property
from ..live.capture import flatten_live
from ..sharding.box import Box, Shape
from ..sharding.shardings import BoxSharding
from ..sharding.spec import Shard, Spec
from ..tree.codec import EncodedStructure, encode_leaf, encode_structure
from ..tree.nodes import SCALARS, Structure
from ..tree.paths import Path, shown
from ..tree.plain import CONTAINERS, count_values
from ..tree.ties import copies
from ..tree.values import MAX_VALUES, Doc, dumps, to_base64
from .variants import items, tag, with_items


class ArrayFacts(NamedTuple):
    """All that planning needs to know of an array."""

    spec: Spec
    kind: str
    is_split: bool  # whether the ranks hold the parts that the spec's sharding gives them
    is_lazy: bool = False
    is_here: bool = True  # False for a 0-d array that only other ranks hold
    region: tuple[Box, bool] | None = None  # of a `Shard` without a sharding, and if it is flat
    coding: Coding | None = None
    plain: tuple[Shape, ...] = ()  # where a low-bit array has pieces of plain values


@dataclass(frozen=True)
class FlatState:
    """A captured tree. Each list has an item for each leaf, which is None unless it is an array."""

    structure: Structure
    leaves: list[Any]
    sources: list[Any]
    facts: list[ArrayFacts | None]
    ties: dict[int, int]  # for each later name of an array, the number of its first

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """Equal for trees that differ only in values. A repr tells the keys 1 and True apart."""
        return repr(self.structure), self.facts, self.ties


def flatten_state(tree: Any, rank: int) -> FlatState:
    """Raises for an array that cannot be saved. No data is read."""
    leaves, structure = flatten_live(tree)
    late.synchronize()
    with suppress(TypeError, ValueError):  # paths are worked out only for an error's sake
        state = _classify(structure, leaves, repeat(()), rank)
        if not any(isinstance(leaves[number], Source) for number in state.ties):
            return state
    paths = encode_structure(structure).paths
    new = copies(zip(paths, leaves, strict=True))  # a lazy array that is used twice is no tie
    return _classify(structure, list(map(new.get, paths, leaves)), paths, rank)


def _classify(
    structure: Structure, leaves: list[Any], paths: Iterable[Path], rank: int
) -> FlatState:
    sources: list[Any] = [None] * len(leaves)
    facts: list[ArrayFacts | None] = [None] * len(leaves)
    keys, memories, data = survey(leaves)
    usual: dict[Hashable, tuple[ArrayFacts | None, LocalArray, Box]] = {}  # by key
    for number, (leaf, path, key) in enumerate(zip(leaves, paths, keys, strict=False)):
        if known := usual.get(key):
            facts[number], like, region = known
            parts = [Part(region, data[number])]
            sources[number] = LocalArray(leaf, like.array_kind, like.spec, parts, like.flat)
        elif type(leaf) not in SCALARS and (source := source_of(leaf, path)) is not None:
            sources[number], memories[number] = source, identity(leaf)[0]
            if type(source) is not LocalArray:
                facts[number] = _lazy_facts(source, rank)
                continue
            facts[number] = _local_facts(source, path, rank)
            if key is not None and len(source.parts) == 1:
                usual[key] = facts[number], source, source.parts[0].region
    return FlatState(structure, leaves, sources, facts, _ties(leaves, memories))


def source_of(leaf: Any, path: Path) -> Source | None:
    if isinstance(leaf, Spec):
        raise TypeError(f"{shown(path)} is a Spec, which has no data to save.")
    if not is_array(leaf):
        return None
    if not has_data(leaf):
        raise ValueError(
            f"{shown(path)} has no data to save: it is on the meta device, or was deleted or "
            "donated."
        )
    return as_source(leaf, path)


def _ties(leaves: list[Any], memories: list[Hashable]) -> dict[int, int]:
    """Only arrays that share memory can be tied, and few do."""
    counts = Counter(memories)
    counts[None] = 0
    shared = [number for number, memory in enumerate(memories) if counts[memory] > 1]
    firsts: dict[Hashable, int] = {}
    pairs = [(number, firsts.setdefault(identity(leaves[number]), number)) for number in shared]
    return {number: first for number, first in pairs if first != number}


def _local_facts(array: LocalArray, path: Path, rank: int) -> ArrayFacts:
    leaf, spec, region = array.array, array.spec, None
    if isinstance(leaf, Shard) and leaf.sharding is None:
        region = leaf.region, leaf.flat
    elif isinstance(leaf, Shard) and not _is_in_place(leaf, rank):
        raise ValueError(f"{shown(path)} is not where its sharding puts rank {rank}.")
    is_split = bool(spec.sharding) and (isinstance(leaf, Shard) or array.array_kind.over_ranks)
    if not spec.shape or not spec.size:
        is_here = bool(spec.shape) or not array.lacks(Box.whole(()))
        return ArrayFacts(spec, array.kind, is_split, is_here=is_here)
    data = array.parts[0].data if array.parts else None
    coding = data.coding if isinstance(data, Coded) else None
    return ArrayFacts(spec, array.kind, is_split, region=region, coding=coding)


def _is_in_place(shard: Shard, rank: int) -> bool:
    assert shard.sharding is not None
    expected = [region for region in shard.sharding.regions(shard.shape, rank) if region.size]
    return shard.flat == shard.sharding.flat and expected == [shard.region][: shard.region.size]


def _lazy_facts(source: Source, rank: int) -> ArrayFacts:
    """Any rank can write any part of a lazy array. Only low-bit pieces stay as they are cut."""
    spec = Spec(source.spec.shape, source.spec.dtype)
    pieces = list(source.coded(Box.whole(spec.shape))) if spec.shape and spec.size else []
    if not pieces:
        return ArrayFacts(spec, source.kind, False, is_lazy=True)
    if len(regions := source.regions()) > 1:
        spec = Spec(spec.shape, spec.dtype, BoxSharding({rank: regions}))
    plain = tuple(sorted(region.offset for region in set(regions) - {p.box for p in pieces}))
    is_split, coding = spec.sharding is not None, pieces[0].coding
    return ArrayFacts(spec, source.kind, is_split, is_lazy=True, coding=coding, plain=plain)


@dataclass(frozen=True)
class Description:
    """What stays the same from save to save of one tree. `read_values` adds the rest.

    An array's node names it by a `label`, its path's repr, and its spec by an id in `forms`. It may
    also have its `region`, the id of its `coding`, and the `tie` that it shares with other names.
    """

    signature: tuple[object, ...]
    structure: EncodedStructure
    nodes: list[Doc] = field(default_factory=list)  # for each leaf; None unless it is an array
    forms: dict[str, Doc] = field(default_factory=dict)
    numbers: dict[str, int] = field(default_factory=dict)  # of the leaves, by label
    # The numbers of the leaves that are:
    values: list[int] = field(default_factory=list)  # plain values
    scalars: list[int] = field(default_factory=list)  # 0-d arrays, which the manifest holds
    summed: list[int] = field(default_factory=list)  # kept for each rank if their checksums differ
    bulk: set[int] = field(default_factory=set)  # planned without a look at their values


def describe(state: FlatState, is_alone: bool) -> Description:
    structure = encode_structure(state.structure)
    found = Description(state.signature, structure)
    if is_alone:
        _require_whole_optimizers(structure)
    ties: dict[int, list[int]] = {}
    for number, first in state.ties.items():
        ties.setdefault(first, [first]).append(number)
    known: dict[int, dict[str, Doc]] = {}
    for number, facts in enumerate(state.facts):
        if facts is None:
            found.nodes.append(None)
            found.values.append(number)
            continue
        if id(facts) not in known:
            known[id(facts)] = _array_node(facts, found.forms)
        label = repr(structure.paths[number])
        found.nodes.append(
            known[id(facts)] | {"label": label, "policy": structure.policies[number]}
        )
        found.numbers[label] = number
        if not facts.spec.shape:
            if facts.is_here:
                found.scalars.append(number)
        elif 0 not in facts.spec.shape:
            is_sharded = (facts.is_split or facts.region) and not facts.is_lazy
            # A tie is kept for each rank only if all of its names allow that, in whichever order.
            tie = ties.get(state.ties.get(number, number), (number,))
            policies = set(map(structure.policies.__getitem__, tie)) - {"own"}
            if is_alone or is_sharded or not policies or policies & {"same", "declared"}:
                found.bulk.add(number)
            else:
                found.summed.append(number)
    for numbers in ties.values():
        first_label = min(found.nodes[number]["label"] for number in numbers)
        for number in numbers:
            found.nodes[number]["tie"] = first_label
    return found


def _array_node(facts: ArrayFacts, forms: dict[str, Doc]) -> dict[str, Doc]:
    def named(doc: Doc) -> str:
        """An id that is the same on every rank."""
        name = blake2b(dumps(doc), digest_size=8).hexdigest()
        forms[name] = doc
        return name

    form = Form(facts.spec, facts.kind).to_json() | {"split": facts.is_split}
    node: dict[str, Doc] = {"type": "array", "form": named(form)}
    if 0 in facts.spec.shape:
        node["data"] = ""
    if facts.coding:
        node["coding"] = named(facts.coding.to_json())
    if facts.plain:
        node["plain"] = list(map(list, facts.plain))
    if facts.region:
        box, is_flat = facts.region
        node["region"] = [list(box.offset), list(box.shape), is_flat]
    return node


def _require_whole_optimizers(structure: EncodedStructure) -> None:
    """State that lies whole on other ranks leaves no gap in any array for the plan to find."""
    for path, node in structure.optimizers:
        if node._elsewhere:
            raise StateTreeError(
                f"{shown(path)} is a sharded optimizer: other ranks hold the state of "
                f"{min(map(str, node._elsewhere))}. All of its ranks must save it together."
            )


def read_values(description: Description, state: FlatState) -> list[Doc]:
    """Each leaf's JSON, with plain values, the `data` of 0-d arrays and any `sum` as they are now.

    Arrays are read all at once, so that a device is not waited for leaf by leaf.
    """
    nodes, paths, whole = list(description.nodes), description.structure.paths, Box.whole(())
    _require_room({number: state.leaves[number] for number in description.values}, paths)
    for number in description.values:
        nodes[number] = encode_leaf(state.leaves[number], paths[number])
    scalars = take_all([(state.sources[number], whole, False) for number in description.scalars])
    for number, values in zip(description.scalars, scalars, strict=True):
        nodes[number] = nodes[number] | {"data": to_base64(values.tobytes())}
    if description.summed:
        sums = checksums([compared_data(state.sources[number]) for number in description.summed])
        for number, checksum in zip(description.summed, sums, strict=True):
            nodes[number] = nodes[number] | {"sum": checksum}
    return nodes


def _require_room(values: dict[int, Any], paths: list[Path]) -> None:
    """Refuse plain values that alone are past the manifest's limits, before they are encoded."""
    counts = {n: count_values(v) for n, v in values.items() if type(v) in CONTAINERS}
    counts |= {n: len(v) for n, v in values.items() if type(v) in (set, frozenset)}
    sizes = {n: len(v) for n, v in values.items() if type(v) is str}
    sizes |= {n: len(v) * 4 // 3 for n, v in values.items() if type(v) in (bytes, bytearray)}
    for found, limit, unit in ((counts, MAX_VALUES, "values"), (sizes, MAX_BYTES, "bytes")):
        if sum(found.values()) > limit:
            path, most = paths[number := max(found, key=found.__getitem__)], found[number]
            raise StateTreeError(
                f"The manifest would have more than {limit:,} {unit}, and {shown(path)} has "
                f"{most:,} or more of them. Keep bulk data in arrays."
            )


def split(template: Doc, bulk: Collection[int]) -> tuple[Doc, Doc]:
    """A tree's template as two: one with the `bulk` leaves, and a dict of all other subtrees.

    The first has a "hole" for each of those subtrees, with its key in the second.
    """
    rest: dict[str, Doc] = {}

    def hole(node: Doc, keys: list[Doc]) -> Doc:
        rest[label := repr(keys)] = node
        return {"type": "hole", "label": label, "items": []}

    def visit(node: Doc, keys: list[Doc]) -> Doc | None:
        if type(node) is int:
            return node if node in bulk else None
        if tag(node) in ("own", "ranks"):
            return None
        below = items(node) or []
        names = node["keys"] if type(node) is dict and "keys" in node else range(len(below))
        found = [  # the first test only spares a call for each leaf
            child if type(child) is int and child in bulk else visit(child, [*keys, key])
            for key, child in zip(names, below, strict=True)
        ]
        if found.count(None) == len(found):
            return None
        triples = zip(names, below, found, strict=True)
        return with_items(
            node, [hole(old, [*keys, k]) if x is None else x for k, old, x in triples]
        )

    first = visit(template, [])
    first = hole(template, []) if first is None else first
    return first, {"type": "dict", "keys": list(rest), "items": list(rest.values())}
