"""What one rank tells the others about its tree: its structure, values and specs, but no data."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from ..arrays.checksums import checksums
from ..arrays.coding import Coded, Coding
from ..arrays.kinds import require_kind
from ..arrays.local import LocalArray, as_source, has_data, identity, is_array, local, take_all
from ..arrays.source import Source
from ..errors import StateTreeError
from ..format.form import Form
from ..sharding.box import Box
from ..sharding.ranks import Policy
from ..sharding.shardings import BoxSharding
from ..sharding.spec import Shard, Spec
from ..tree.codec import encode
from ..tree.nodes import walk
from ..tree.paths import Path, shown
from ..tree.states import ModelState, OptimizerState
from ..tree.values import Doc, dumps, to_base64
from .replicas import Unchecked, compared_data


@dataclass
class Description:
    """`tree` names each array by a label, its path's repr, and its spec by an id in `forms`.

    An array's node may also have its `data` (if it is 0-d or empty), a `sum` of its values (if
    each rank keeps its own where they differ), its `region` (a `Shard` without a sharding), the id
    of its `coding`, and the `tie` that it shares with other names.
    """

    rank: int
    compare: bool  # whether there are other ranks, whose replicas must equal ours
    tree: Doc = None
    forms: dict[str, Doc] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    unchecked: dict[str, Unchecked] = field(default_factory=dict)
    _ids: dict[Hashable, str] = field(default_factory=dict)
    _specs: list[Spec] = field(default_factory=list)  # keeps those alive whose ids are keys
    # Arrays whose `data` or `sum` is still to be read, each with the nodes of all its names.
    _scalars: list[tuple[Source, list[Doc]]] = field(default_factory=list)
    _summed: list[tuple[Source, list[Doc]]] = field(default_factory=list)
    _ties: dict[Hashable, list[Doc]] = field(default_factory=dict)

    def add(self, leaf: Any, path: Path, policy: Policy) -> Doc | None:
        if isinstance(leaf, Spec):
            raise TypeError(f"{shown(path)} is a Spec, which has no data to save.")
        if not is_array(leaf):
            return None
        if not has_data(leaf):
            raise ValueError(
                f"{shown(path)} has no data to save: it is on the meta device, or was deleted or "
                "donated."
            )
        label, tied = repr(path), self._ties.setdefault(identity(leaf), [])
        if tied:
            first = tied[0]["label"]
            doc = tied[0] | {"label": label}
            self.sources[label] = self.sources[first]
            if first in self.unchecked:
                self.unchecked[label] = self.unchecked[first]._replace(path=path)
        else:
            source = self.sources[label] = as_source(leaf, path)
            doc = {"type": "array", "label": label}
            if isinstance(source, LocalArray):
                doc |= self._in_memory(leaf, source, path)
            else:
                doc |= self._lazy(source)
            self._note_values(doc, source, path, policy, tied)
        doc["policy"] = policy
        tied.append(doc)
        return doc

    def _note_values(
        self, doc: Doc, source: Source, path: Path, policy: Policy, docs: list[Doc]
    ) -> None:
        spec = source.spec
        if not spec.size:
            doc["data"] = ""
        elif not spec.shape:
            if not source.lacks(Box.whole(())):
                self._scalars.append((source, docs))
        elif self.compare:
            is_sharded = "region" in doc or self.forms[doc["form"]]["split"]
            if policy in ("same", "declared", "own") or (
                is_sharded and isinstance(source, LocalArray)
            ):
                self.unchecked[doc["label"]] = Unchecked(path, source, policy == "declared")
            else:
                self._summed.append((source, docs))

    def read_values(self) -> None:
        """All at once, so that a device is not waited for leaf by leaf."""
        scalars = take_all([(source, Box.whole(()), False) for source, _ in self._scalars])
        for (_, docs), values in zip(self._scalars, scalars, strict=True):
            for doc in docs:
                doc["data"] = to_base64(values.tobytes())
        sums = checksums([compared_data(source) for source, _ in self._summed])
        for (_, docs), checksum in zip(self._summed, sums, strict=True):
            for doc in docs:
                doc["sum"] = checksum
        self._scalars, self._summed = [], []

    def _in_memory(self, leaf: Any, held: LocalArray, path: Path) -> dict[str, Any]:
        spec = held.spec
        by_hand = isinstance(leaf, Shard) and leaf.sharding is None
        if isinstance(leaf, Shard) and not _is_in_place(leaf, self.rank):
            raise ValueError(f"{shown(path)} is not where its sharding puts rank {self.rank}.")
        split = bool(spec.sharding) and (
            isinstance(leaf, Shard) or require_kind(local(leaf)).over_ranks
        )
        facts: dict[str, Any] = {"form": self._form(spec, held.kind, split)}
        if not spec.shape or not spec.size:
            return facts
        if held.parts and isinstance(data := held.parts[0].data, Coded):
            facts["coding"] = self._coding(data.coding)
        if by_hand:
            facts["region"] = [list(leaf.region.offset), list(leaf.region.shape), leaf.flat]
        return facts

    def _lazy(self, source: Source) -> dict[str, Any]:
        """Any rank can write any part of a lazy array. Only low-bit pieces stay as they are cut."""
        spec, whole = Spec(source.spec.shape, source.spec.dtype), Box.whole(source.spec.shape)
        if not spec.shape or not spec.size:
            return {"form": self._form(spec, source.kind, False)}
        facts: dict[str, Any] = {}
        if pieces := list(source.coded(whole)):
            facts["coding"] = self._coding(pieces[0].coding)
            if len(regions := source.regions()) > 1:
                spec = Spec(spec.shape, spec.dtype, BoxSharding({self.rank: regions}))
            if plain := set(regions) - {piece.box for piece in pieces}:
                facts["plain"] = sorted(list(region.offset) for region in plain)
        return {"form": self._form(spec, source.kind, spec.sharding is not None)} | facts

    def _form(self, spec: Spec, kind: str, split: bool) -> str:
        # Kinds hand out one spec for alike arrays, and its id is quicker to hash than it is.
        key, quick = (spec, kind, split), (id(spec), kind, split)
        if quick not in self._ids:
            name = self._ids.get(key)
            self._ids[quick] = name or self._name(
                key, Form(spec, kind).to_json() | {"split": split}
            )
            self._specs.append(spec)
        return self._ids[quick]

    def _coding(self, coding: Coding) -> str:
        return self._ids.get(coding) or self._name(coding, coding.to_json())

    def _name(self, key: Hashable, doc: Doc) -> str:
        """An id that is the same on every rank."""
        name = self._ids[key] = blake2b(dumps(doc), digest_size=8).hexdigest()
        self.forms[name] = doc
        return name


def describe(tree: Any, rank: int, compare: bool) -> Description:
    """Describe a captured tree. Raises for whatever in it cannot be saved."""
    description = Description(rank, compare)
    description.tree = encode(tree, description.add)
    description.read_values()
    if not compare:
        _require_whole_optimizers(tree)
    for tied in description._ties.values():
        if len(tied) > 1:
            tie = min(doc["label"] for doc in tied)
            for doc in tied:
                doc["tie"] = tie
    return description


def _require_whole_optimizers(tree: Any) -> None:
    """State that lies whole on other ranks leaves no gap in any array for the plan to find."""
    for path, node in walk(tree, lambda node: isinstance(node, ModelState | OptimizerState)):
        if isinstance(node, OptimizerState) and node._elsewhere:
            raise StateTreeError(
                f"{shown(path)} is a sharded optimizer: other ranks hold the state of "
                f"{min(map(str, node._elsewhere))}. All of its ranks must save it together."
            )


def _is_in_place(shard: Shard, rank: int) -> bool:
    if shard.sharding is None:
        return True
    expected = [region for region in shard.sharding.regions(shard.shape, rank) if region.size]
    return shard.flat == shard.sharding.flat and expected == [shard.region][: shard.region.size]
