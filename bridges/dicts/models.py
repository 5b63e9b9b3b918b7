"""Model dicts: keys and shapes checked against the model, and FSDP1's flat ones taken apart."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from statetree.extend import (
    WRAPPERS,
    Box,
    MismatchError,
    Source,
    as_local,
    as_source,
    describe,
    first_few,
    identity,
    is_array,
    match_versions,
    same_values,
    versioned,
    without_wrappers,
)

from ..pytorch import flat_units, names
from ..pytorch.flat import Part, Unit
from ..pytorch.flat_modules import unwrapped
from ..pytorch.flat_state import data_of
from ..pytorch.flat_units import FLAT_PARAM
from . import sharded
from .subject import Subject, is_dense

# The parts of a module's path that the wrappers themselves leave out of keys.
_HIDDEN = WRAPPERS["FullyShardedDataParallel"], WRAPPERS["ActivationWrapper"]


def mismatch(
    head: str, missing: list[Any], extra: list[Any], misshapen: Mapping[Any, str], advice: str = ""
) -> MismatchError:
    lines = [f"  {name}: {why}" for name, why in list(misshapen.items())[:20]]
    lines += [f"  ... and {len(misshapen) - 20:,} more"] * (len(misshapen) > 20)
    lines += [f"  It lacks {_some(missing)}."] * bool(missing)
    lines += [f"  It has {_some(extra)}, for which there is no place."] * bool(extra)
    text = "\n".join([head, *lines, *[advice] * bool(advice)])
    return MismatchError(text, map(str, missing), map(str, extra), map(str, misshapen))


def _some(keys: Iterable[Hashable]) -> str:
    return first_few(map(repr, keys), 4)


def check(subject: Subject, entries: Mapping[Any, Any], versions: Any, what: str) -> None:
    """Raise unless `entries` are the model's: all of them, or all that it trains."""
    state = subject.state
    misshapen = {}
    for name, member in state.members.items():
        wanted, value = tuple(member.leaf.shape), entries.get(name, member.leaf)
        if not hasattr(value, "shape") or tuple(value.shape) != wanted:
            misshapen[name] = f"found {describe(value)}, and the model has {list(wanted)}"
    covered = {name for tie in subject.ties if not entries.keys().isdisjoint(tie) for name in tie}
    missing = [name for name in state if name not in entries and name not in covered]
    extra = [name for name in entries if name not in state]
    if "frozen" in state.notes.values() and set(state.trainable()) == covered:
        missing = []
    if (missing or extra) and all(isinstance(name, str) for name in extra):
        specs = {k: as_source(v).spec if is_array(v) else v for k, v in entries.items()}
        adapted = subject.live.adapts(missing, specs, versions)
        missing, extra = ([n for n in found if n not in adapted] for found in (missing, extra))
    if missing or extra or misshapen:
        head = f"This {what} does not fit the {subject.kind} that came with it."
        if not covered:
            head = f"Found a dict of {_some(entries)}, which is no state of this {subject.kind}."
        raise mismatch(head, missing, extra, misshapen)


def tied(subject: Subject, entries: Mapping[Any, Any]) -> dict[Any, Any]:
    """`entries` in the model's order, with one array under all names of a tied weight."""
    found = dict(entries)
    for tie in subject.ties:
        given = [name for name in tie if name in entries]
        for name in given[1:]:
            if not _equal(entries[given[0]], entries[name]):
                why = f"is tied to {given[0]} in the model, but the two have different values"
                raise mismatch(f"This state does not fit the {subject.kind}.", [], [], {name: why})
        found |= {name: entries[given[0]] for name in tie if given}
    return {name: found[name] for name in subject.state if name in found} | found


def _equal(a: Any, b: Any) -> bool:
    if not (is_dense(a) and is_dense(b)) or identity(a) == identity(b):
        return True
    first, second = as_source(a), as_source(b)
    boxes = [Box.whole(first.spec.shape)] if isinstance(a, Source) else dict(as_local(a).boxes())
    return same_values(first, second, boxes)


def read_versions(subject: Subject, sd: Any) -> dict[str, Any]:
    """The versions of the modules, by canonical name: the dict's, or else the model's."""
    metadata = getattr(sd, "_metadata", None) or getattr(sd, "meta", {}).get("versions", {})
    saved = {names.canonical(subject.model, path): dict(facts) for path, facts in metadata.items()}
    versions: dict[str, Any] = subject.state.meta["versions"]
    return versions | dict(match_versions(saved, versions))


def with_versions(subject: Subject, entries: Mapping[str, Any], saved: Mapping[str, Any]) -> Any:
    versions = dict(subject.state.meta["versions"]) | dict(saved)
    metadata = {
        raw[:-1]: {"version": module._version}
        if names.wrapped_name(module) or name[:-1] not in versions
        else dict(versions[name[:-1]])
        for name, raw, module in names.walk(subject.model)
    }
    return versioned(entries, metadata)


def is_local(sd: Mapping[Any, Any]) -> bool:
    return any(str(key).rpartition(".")[2] == FLAT_PARAM for key in sd)


def _flat_keys(subject: Subject) -> dict[str, Unit]:
    """FSDP1's sharded units, by their keys in a local dict."""
    paths = {id(module): raw for _, raw, module in names.walk(subject.model)}
    return {
        without_wrappers(paths[id(unit.wrapper)] + FLAT_PARAM, _HIDDEN): unit
        for unit in subject.units
        if unit.mesh and not flat_units.is_fairscale(unit.wrapper)
    }


def _flat_names(subject: Subject, units: Mapping[str, Unit]) -> dict[str, Part]:
    ours = set(units.values())
    return {n: part for n in subject.state if (part := subject.part(n)) and part.unit in ours}


def from_local(subject: Subject, sd: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a local dict, with its flat shards cut into the model's parameters."""
    units, shards = _flat_keys(subject), {}
    found = [key for key in sd if is_local({key: None})]
    missing, extra = [k for k in units if k not in sd], [k for k in found if k not in units]
    misshapen = {}
    for key, unit in units.items():
        if key not in sd or not unit.mesh:
            continue
        if not sharded.is_sharded_tensor(sd[key]):
            misshapen[key] = f"found {describe(sd[key])}, not a ShardedTensor"
            continue
        data = sharded.from_sharded_tensor(sd[key], unit.mesh, "local", sd.values()).data
        if (size := sd[key].size()[0]) != (wanted := flat_units.unsharded_size(unit)):
            misshapen[key] = f"found {size:,} elements, and the model has {wanted:,}"
        shards[unit] = data
    if missing or extra or misshapen:
        head = f"This local state dict does not fit the {subject.kind} that came with it."
        advice = "A local dict needs the model wrapped as it was, with the same use_orig_params."
        raise mismatch(head, missing, extra, misshapen, advice)
    entries = {name: sd[key] for key, name in subject.names_of(sd).items() if key not in units}
    for name, part in _flat_names(subject, units).items():
        entries[name] = part.unit.leaf(part.piece, shards[part.unit][part.unit.span(part.piece)])
    return entries


def to_local(subject: Subject, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `from_local`, for `entries` that are sharded as the model is."""
    units = _flat_keys(subject)
    parts = _flat_names(subject, units)
    if missing := [name for name in parts if name not in entries]:
        raise mismatch("A local dict holds every member of a flat parameter.", missing, [], {})
    # The copy of the live shard brings the padding that FSDP1 uses.
    shards = {unit: unit.shard.clone() for unit in units.values()}
    values = {subject.live.keys.get(name, name): value for name, value in entries.items()}
    for name, part in parts.items():
        data = shards[part.unit][part.unit.span(part.piece)].copy_(data_of(entries[name]))
        values[subject.live.keys[name]] = data
    with unwrapped(subject.model) as bare:
        keys = list(bare.state_dict())
    for key, unit in units.items():
        size = flat_units.unsharded_size(unit)
        data = shards[unit][: max(size - unit.first, 0)].detach()
        data.requires_grad_(unit.parameter.requires_grad)
        values[key] = sharded.to_sharded_tensor(data, (size,), unit)
    for key in [key for key in units if key not in keys][::-1]:  # with use_orig_params
        inside = [i for i, other in enumerate(keys) if other.startswith(key[: -len(FLAT_PARAM)])]
        keys.insert(inside[-1] + 1, key)
    flattened = {subject.live.keys[name] for name in parts}
    keys += [key for key in values if key not in flattened]
    return {key: values[key] for key in keys if key in values}


def original_dtypes(subject: Subject) -> dict[str, Any]:
    """Mixed precision casts buffers for good, but FSDP1's dicts have them as they were built."""
    dtypes = flat_units.buffer_dtypes(subject.model) if subject.units else {}
    found = ((name, dtypes.get(id(m.leaf))) for name, m in subject.state.members.items())
    return {name: dtype for name, dtype in found if dtype and dtype.is_floating_point}
