"""Checks that ranks which hold the same shard hold the same values, since only one writes it.

This runs once the plan says who holds what. Each rank sends one hash per set of holders, and the
checksums themselves only if those hashes differ.
"""

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from .. import registry
from ..arrays.coding import Coded
from ..arrays.form import Entry, Form
from ..arrays.held import Held, hold
from ..arrays.pump import BLOCK
from ..arrays.source import Array
from ..errors import StateTreeError
from ..sharding.box import Box, blocks
from ..sharding.spec import Spec
from ..tree.paths import Path, shown
from ..tree.values import Doc

SAMPLE = 1024  # elements compared of an array whose replicas a wrapper vouches for

ADVICE = (
    "If each rank has a value of its own, wrap it in statetree.PerRank; if they are parts of one "
    "array, in statetree.Shard."
)

# For each set of holders: the path, the region and the checksum of each shard that they share.
Sums = dict[str, list[tuple[str, str, int]]]


def checksums(entries: Sequence[Entry], held: dict[str, tuple[Path, Held]], rank: int) -> Sums:
    """The checksums of this rank's shards that others hold too. `held` is a `Description`'s."""
    sums: Sums = {}
    known: dict[tuple[int, Spec], list[tuple[Box, str, bool]]] = {}
    for entry in entries:
        if entry.key is not None and entry.label in held:
            path, mine = held[entry.label]
            key = id(entry.form), mine.spec
            if key not in known:
                known[key] = list(_shared(entry.form, mine.spec, rank))
            for region, group, declared in known[key]:
                # A flat shard that is the whole array is stored in the array's own shape.
                data = next((p for p in mine.parts if p.region == region), mine.parts[0]).data
                found = shown(path), str(region), checksum(data, declared)
                sums.setdefault(group, []).append(found)
    return sums


def _shared(form: Form, spec: Spec, rank: int) -> Iterator[tuple[Box, str, bool]]:
    """Each region with a name for its holders, and whether `spec` declares them to be replicas."""
    for region in sorted(form.regions(rank)):
        holders = form.holders(region)
        if len(holders) > 1:
            yield region, _hash(holders), spec.sharding == form.spec.sharding


def digest(sums: Sums) -> dict[str, str]:
    return {group: _hash(listed) for group, listed in sums.items()}


def all_equal(messages: Sequence[Sequence[Doc]]) -> bool:
    """Whether the replicas agree, from each rank's `[digest]`."""
    seen: dict[str, str] = {}
    return all(
        seen.setdefault(group, mine) == mine
        for (groups,) in messages
        for group, mine in groups.items()
    )


def refuse(ranks: Sequence[int], messages: Sequence[Sequence[Doc]]) -> None:
    """Raise an error that names a shard whose replicas differ, from each rank's `[sums]`."""
    seen: dict[tuple[str, int], tuple[int, int]] = {}
    for rank, (sums,) in zip(ranks, messages, strict=True):
        for group, listed in sums.items():
            for i, (path, region, mine) in enumerate(listed):
                first, expected = seen.setdefault((group, i), (rank, mine))
                if mine != expected:
                    raise StateTreeError(
                        f"The shards of {path} overlap at {region}: ranks {first} and {rank} both "
                        f"hold it, as replicas would, but with different values. {ADVICE}"
                    )
    raise StateTreeError("Ranks disagree on which of their shards are replicas.")


def checksum(data: Any, sample: bool) -> int:
    """The checksum of a part's data, or of a sample that is spread over all of it."""
    total = 0
    for array in (data.codes, data.scales) if isinstance(data, Coded) else (data,):
        for values in [_sample(array)] if sample else _blocks(array):
            total = crc32c(np.ascontiguousarray(values).reshape(-1).view(np.uint8), total)  # type: ignore[arg-type]
    return total


def _sample(array: Any) -> Array:
    kind = registry.require_kind(array)
    side = SAMPLE ** (1 / max(1, sum(n > 1 for n in array.shape)))
    index = tuple(slice(None, None, max(1, int(n / side)) | 1) for n in array.shape)
    view = kind.view(array)
    return kind.fetch(array[index]) if view is None else view[index]


def _blocks(array: Any) -> Iterator[Array]:
    held = hold(array)
    return map(held.take, blocks(Box.whole(held.spec.shape), BLOCK // held.spec.dtype.itemsize))


def _hash(value: object) -> str:
    return blake2b(ascii(value).encode(), digest_size=8).hexdigest()
