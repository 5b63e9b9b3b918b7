"""What one rank tells the others about its tree: its structure, values and specs, but no data."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from .. import registry
from ..arrays.coding import Coded
from ..arrays.form import Form
from ..arrays.held import Held, as_source, has_data, hold, identity, is_array, local
from ..arrays.pump import BLOCK
from ..arrays.source import Array, Source
from ..sharding.box import Box, blocks
from ..sharding.ranks import Policy
from ..sharding.spec import Shard, Spec
from ..tree.codec import encode
from ..tree.paths import Path, shown
from ..tree.values import Doc, dumps, to_base64

_SAMPLE = 1024  # elements compared of an array whose replicas a wrapper vouches for


@dataclass
class Description:
    """`tree` names each array by a label, its path's repr, and its spec by an id in `forms`."""

    rank: int
    compare: bool  # whether there are other ranks, whose replicas must equal ours
    tree: Doc = None
    forms: dict[str, Doc] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    # Checksums of replicated shards: by the ranks that hold them, then by path.
    replicas: dict[str, dict[str, int]] = field(default_factory=dict)
    _ids: dict[Hashable, tuple[str, str | None]] = field(default_factory=dict)
    _ties: dict[Hashable, list[Doc]] = field(default_factory=dict)

    def add(self, leaf: Any, path: Path, policy: Policy) -> Doc | None:
        if isinstance(leaf, Spec):
            raise TypeError(f"{shown(path)} is a Spec, which has no data to save.")
        if not is_array(leaf):
            return None
        if not has_data(leaf):
            raise ValueError(f"{shown(path)} is on the meta device, so it has no data to save.")
        label, tied = repr(path), self._ties.setdefault(identity(leaf), [])
        if tied:
            doc = tied[0] | {"label": label}
            self.sources[label] = self.sources[tied[0]["label"]]
        else:
            source = self.sources[label] = as_source(leaf, path)
            doc = {"type": "array", "label": label} | self._facts(leaf, source, path, policy)
        doc["policy"] = policy
        tied.append(doc)
        return doc

    def _facts(self, leaf: Any, source: Source, path: Path, policy: Policy) -> dict[str, Any]:
        spec = source.spec
        held = source if isinstance(source, Held) else None
        whole = Box.whole(spec.shape)
        by_hand = isinstance(leaf, Shard) and leaf.sharding is None
        split = bool(held and spec.sharding and registry.require_kind(local(leaf)).over_ranks)
        if isinstance(leaf, Shard) and leaf.sharding:
            expected = leaf.sharding.regions(spec.shape, self.rank)
            if leaf.flat != leaf.sharding.flat or [r for r in expected if r.size] != (
                [leaf.region] if leaf.region.size else []
            ):
                raise ValueError(f"{shown(path)} is not where its sharding puts rank {self.rank}.")
        if held is None and spec.sharding is not None:
            spec = Spec(spec.shape, spec.dtype)  # a lazy array is written anew, by any rank
        form, holders = self._form(spec, source.kind, split)
        facts: dict[str, Any] = {"form": form}
        if not spec.shape or not spec.size:
            if not source.lacks(whole):
                facts["data"] = to_base64(source.take(whole).tobytes() if spec.size else b"")
            return facts
        if held is None:
            corner = next(blocks(whole, _SAMPLE))
            return facts | ({"sum": _checksum(source.take(corner))} if self.compare else {})
        if coded := next(held.coded(whole), None):
            facts["coding"] = coded.coding.to_json()
        if by_hand:
            facts["region"] = [list(leaf.region.offset), list(leaf.region.shape), leaf.flat]
        if self.compare and holders:
            self.replicas.setdefault(holders, {})[shown(path)] = _checksum_parts(held, sample=True)
        elif self.compare and not split and policy != "own":
            facts["sum"] = _checksum_parts(held, sample=policy == "declared")
        return facts

    def _form(self, spec: Spec, kind: str, split: bool) -> tuple[str, str | None]:
        """The form's id and, if other ranks hold this rank's shard too, a name for those ranks."""
        key = spec, kind, split
        if key not in self._ids:
            doc = Form(spec, kind).to_json() | {"split": split}
            name = blake2b(dumps(doc), digest_size=8).hexdigest()
            self.forms[name] = doc
            holders: tuple[int, ...] = ()
            if split and spec.sharding:
                mine = [r for r in spec.sharding.regions(spec.shape, self.rank) if r.size]
                holders = spec.sharding.holders(spec.shape, mine[0]) if mine else ()
            group = blake2b(repr(holders).encode(), digest_size=6).hexdigest()
            self._ids[key] = name, group if len(holders) > 1 else None
        return self._ids[key]


def describe(tree: Any, rank: int, compare: bool) -> Description:
    """Describe a captured tree. Raises for whatever in it cannot be saved."""
    description = Description(rank, compare)
    description.tree = encode(tree, description.add)
    for tied in description._ties.values():
        if len(tied) > 1:
            tie = min(doc["label"] for doc in tied)
            for doc in tied:
                doc["tie"] = tie
    return description


def _checksum(values: Array, start: int = 0) -> int:
    return crc32c(np.ascontiguousarray(values).reshape(-1).view(np.uint8), start)  # type: ignore[arg-type]


def _checksum_parts(held: Held, sample: bool) -> int:
    total = 0
    for region, data in held.parts:
        for array in (data.codes, data.scales) if isinstance(data, Coded) else (data,):
            if not region.size:
                continue
            if sample:
                kind = registry.require_kind(array)
                view = kind.view(array)
                side = _SAMPLE ** (1 / max(1, sum(n > 1 for n in array.shape)))
                index = tuple(slice(None, None, max(1, int(n / side)) | 1) for n in array.shape)
                total = _checksum(kind.fetch(array[index]) if view is None else view[index], total)
                continue
            part = hold(array)
            for block in blocks(Box.whole(part.spec.shape), BLOCK // part.spec.dtype.itemsize):
                total = _checksum(part.take(block), total)
    return total
