"""State that only some ranks step, as Muon's momentum is on the rank that owns the parameter.

Only the optimizer knows who owns what. So a save records which ranks had no use for an entry, and
a restore of the same optimizer at the same world size gives each rank what it had. Any other
restore gives every rank everything, and remembers checksums: a copy that has not changed by the
next save gives way to one that has. `saving/owners.py` is the other half.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from statetree.extend import (
    Done,
    Step,
    as_source,
    checksums,
    compared_data,
    host_values,
    is_array,
    walk,
)

from .placing import arrays
from .roles import Entry
from .tensors import ORDINARY

Key = tuple[int, Hashable]  # the id of a parameter, and a key of its state

# For each optimizer: what was restored and may be of no use here, with its status and checksum.
_restored: WeakKeyDictionary[Any, dict[Key, tuple[str, Hashable]]] = WeakKeyDictionary()


def setup_of(class_name: str, groups: Iterable[Iterable[Hashable]]) -> dict[str, Any]:
    """All that an optimizer can be expected to assign its parameters by. Empty on one rank."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return {}
    facts = class_name, dist.get_world_size(), [list(group) for group in groups]
    return {"setup": blake2b(ascii(facts).encode(), digest_size=8).hexdigest()}


def _values(entries: Mapping[torch.Tensor, Entry]) -> dict[Key, Any]:
    return {
        (id(parameter), key): value
        for parameter, entry in entries.items()
        for key, value in entry.items()
        if type(key) is str
    }


def _fingerprints(values: Sequence[Any]) -> list[Hashable]:
    data = [[d for _, x in arrays(v) for d in compared_data(as_source(x))] for v in values]
    plain = (repr([leaf for _, leaf in walk(v) if not is_array(leaf)]) for v in values)
    return list(zip(checksums(data), plain, strict=True))


def statuses(optimizer: object, entries: Mapping[torch.Tensor, Entry]) -> dict[Key, str]:
    """For each entry: "restored" or "zeros" if no step has changed it on this rank, else "used"."""
    values = _values(entries)
    found = dict.fromkeys(values, "used")
    unwritten = {
        key: value.any()
        for key, value in values.items()
        if type(value) in ORDINARY and value.layout == torch.strided and not value.is_meta
        if value.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
        if not value.is_inference() and value._version == 0
    }
    for key, has_any in zip(unwritten, host_values(list(unwritten.values())), strict=True):
        found[key] = "used" if has_any else "zeros"
    tracked = _restored.get(optimizer, {})
    keys = [key for key in tracked if key in values]
    for key, fingerprint in zip(keys, _fingerprints([values[key] for key in keys]), strict=True):
        if fingerprint == tracked[key][1]:
            found[key] = tracked[key][0]
        else:
            del tracked[key]
    return found


def remember(
    optimizer: object, entries: Mapping[torch.Tensor, Entry], restored: Mapping[Key, str]
) -> None:
    """Called once `entries` are in place, with the status of those that were just `restored`."""
    values, tracked = _values(entries), _restored.setdefault(optimizer, {})
    for key in restored:
        tracked.pop(key, None)
    keys = [key for key, status in restored.items() if status != "used" and key in values]
    sums = _fingerprints([values[key] for key in keys])
    tracked |= {key: (restored[key], each) for key, each in zip(keys, sums, strict=True)}


def saved_status(
    meta: Mapping[str, Any], setup: Mapping[str, Any], note: Mapping[str, Any], key: Hashable
) -> str:
    """What this rank had under `key` at the save: one of `statuses`, or "none".

    If the `setup` is not that in the saved state's `meta`, nobody knows, and it is "restored".
    """

    def is_among(runs: Iterable[Sequence[int]]) -> bool:
        return any(start <= dist.get_rank() < stop for start, stop in runs)

    if meta.get("setup") != setup["setup"] or not is_among(meta.get("ranks", ())):
        return "restored"
    unused = note.get("unused", {}).get(key, {})
    return next((status for status, runs in unused.items() if is_among(runs)), "used")


@dataclass(frozen=True)
class Zeroed(Step):
    """For a rank that had zeros where the owner has the state."""

    tensor: Step

    def run(self, done: Done) -> Any:
        with torch.no_grad():
            return self.tensor.run(done).zero_()
