"""The model of a state dict: its entries checked against it, and flat ones taken apart."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from statetree.extend import (
    WRAPPERS,
    Box,
    Mesh,
    MismatchError,
    Path,
    Source,
    as_local,
    as_source,
    cached_property,
    describe,
    first_few,
    identity,
    is_array,
    match_keys,
    match_versions,
    same_values,
    versioned,
    without_wrappers,
)

from ..layouts import FLAT_PARAM
from ..pytorch import flat, names
from ..pytorch.dtensors import is_dtensor_type
from ..pytorch.flat import FlatSlice, Unit
from ..pytorch.flat_modules import FlatModule, is_flat_model, unwrapped
from ..pytorch.flat_optimizers import data_of
from ..pytorch.modules import Module
from ..pytorch.parameters import NamedParameter, in_model_order, name_parameters
from . import sharded
from .transfer import is_dense, ranks_of, sharding_of

# An optimizer's groups: in each, every parameter as the list of its named members.
Groups = list[list[list[NamedParameter]]]

# The parts of a module's path that the wrappers themselves leave out of keys.
_HIDDEN = WRAPPERS["FullyShardedDataParallel"], WRAPPERS["ActivationWrapper"]


class WrappedModel:
    """The live model that a state dict is about: its names, its shardings and its ranks."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The second argument is the model, not a {type(model).__name__}.")
        self.module, self.class_name = model, type(_innermost(model)).__name__
        self.live = FlatModule(model) if is_flat_model(model) else Module(model)
        self.state = self.live.state
        self.units = self.live.units if isinstance(self.live, FlatModule) else []
        self.shardings = {name: sharding_of(one.leaf) for name, one in self.state.members.items()}
        self.is_sharded = any(self.shardings.values())
        self._names = {key: name for name, key in self.live.keys.items()}

    def part(self, name: Hashable) -> FlatSlice | None:
        """Where the parameter lies in a flat one, if it does."""
        part = getattr(self.state.members.get(name), "part", None)  # type: ignore[call-overload]
        return part if isinstance(part, FlatSlice) else None

    def names_of(self, keys: Iterable[Any]) -> dict[Any, Any]:
        """The canonical name for each key of a dict, which may come from under other wrappers."""

        def name(key: Any) -> Any:
            if not isinstance(key, str):
                return key
            own = self._names.get(key)
            return own or (key if key in self.state else names.canonical(self.module, key))

        found = {key: name(key) for key in keys}
        bare = match_keys(found.values(), self.state)
        return {key: bare[name] for key, name in found.items()}

    @cached_property
    def ties(self) -> list[list[str]]:
        """The names of each tensor."""
        tied: dict[int, list[str]] = {}
        for name, member in self.state.members.items():
            tied.setdefault(id(member.leaf), []).append(name)
        return list(tied.values())

    def groups(self, parameters: Sequence[Sequence[torch.Tensor]]) -> Groups:
        listed = [p for group in parameters for p in group]
        named, _ = name_parameters(listed, [((), self.state)])
        return [[named[id(p)] for p in group] for group in parameters]

    def unflattened(self, group: Iterable[list[NamedParameter]]) -> list[NamedParameter]:
        return in_model_order(group, [self.state])

    @cached_property
    def _process_groups(self) -> "list[dist.ProcessGroup]":
        wrappers = [
            module
            for module in self.module.modules()
            if flat.is_wrapper(module) or isinstance(module, nn.parallel.DistributedDataParallel)
        ]
        leaves = (member.leaf for member in self.state.members.values())
        meshes = {id(t.device_mesh): t.device_mesh for t in leaves if is_dtensor_type(type(t))}
        groups: list[Any] = [wrapper.process_group for wrapper in wrappers]
        groups += [mesh.get_group() for mesh in meshes.values() if mesh.ndim == 1]
        return list({id(group): group for group in groups}.values())

    @cached_property
    def rank_sets(self) -> set[frozenset[int]]:
        """The sets of ranks over which the model's tensors are spread."""
        return {ranks_of(sharding) for sharding in set(self.shardings.values()) if sharding}

    def rows_mesh(self, path: Path) -> Mesh:
        """The ranks over which FSDP1 cuts the rows of the entry at `path` of a sharded dict."""
        parts = map(self.part, self.names_of(path[:2]).values())
        units = [part.unit for part in parts if part] + list(self.units)
        return next((u.mesh for u in units if u.mesh), None) or Mesh(self.ranks(), "shard")

    def ranks(self, leaves: Iterable[Any] = ()) -> tuple[int, ...]:
        """The ranks that hold the model and `leaves`; none if this process holds them alone."""
        sets = self.rank_sets | {ranks_of(s) for s in set(map(sharding_of, leaves)) if s}
        sets |= {frozenset(dist.get_process_group_ranks(g)) for g in self._process_groups}
        widest = max(sets, key=len, default=frozenset())
        if all(ranks <= widest for ranks in sets):
            return tuple(sorted(widest))
        return tuple(range(dist.get_world_size()))

    def process_group(self, ranks: Sequence[int]) -> "dist.ProcessGroup | None":
        """The model's own group if it spans `ranks`; None for the default one."""
        groups = self._process_groups
        return next((g for g in groups if {*ranks} <= {*dist.get_process_group_ranks(g)}), None)


def _innermost(model: nn.Module) -> nn.Module:
    model = flat.layers(model)[-1]
    inner = names.wrapped_name(model)
    return model if inner is None else _innermost(getattr(model, inner))


def mismatch(
    head: str,
    missing: Sequence[Hashable],
    extra: Sequence[Hashable],
    misshapen: Mapping[Any, str],
    advice: str = "",
) -> MismatchError:
    lines = [f"  {name}: {why}" for name, why in list(misshapen.items())[:20]]
    lines += [f"  ... and {len(misshapen) - 20:,} more"] * (len(misshapen) > 20)
    lines += [f"  It lacks {_some(missing)}."] * bool(missing)
    lines += [f"  It has {_some(extra)}, for which there is no place."] * bool(extra)
    text = "\n".join([head, *lines, *[advice] * bool(advice)])
    return MismatchError(text, map(str, missing), map(str, extra), map(str, misshapen))


def _some(keys: Iterable[Hashable]) -> str:
    return first_few(map(repr, keys), 4)


def check(
    wrapped: WrappedModel, entries: Mapping[Any, Any], versions: Mapping[str, Any], what: str
) -> None:
    """Raise unless `entries` are the model's: all of them, or all that it trains."""
    state = wrapped.state
    misshapen = {}
    for name, member in state.members.items():
        wanted, value = tuple(member.leaf.shape), entries.get(name, member.leaf)
        if not hasattr(value, "shape") or tuple(value.shape) != wanted:
            misshapen[name] = f"found {describe(value)}, and the model has {list(wanted)}"
    covered = {name for tie in wrapped.ties if not entries.keys().isdisjoint(tie) for name in tie}
    missing = [name for name in state if name not in entries and name not in covered]
    extra = [name for name in entries if name not in state]
    if "frozen" in state.notes.values() and set(state.trainable()) == covered:
        missing = []
    if (missing or extra) and all(isinstance(name, str) for name in extra):
        specs = {k: as_source(v).spec if is_array(v) else v for k, v in entries.items()}
        adapted = wrapped.live.adapts(missing, specs, versions).names
        missing, extra = ([n for n in found if n not in adapted] for found in (missing, extra))
    if missing or extra or misshapen:
        head = f"This {what} does not fit the {wrapped.class_name} that came with it."
        if not covered:
            head = (
                f"Found a dict of {_some(entries)}, which is no state of this {wrapped.class_name}."
            )
        raise mismatch(head, missing, extra, misshapen)


def tied(wrapped: WrappedModel, entries: Mapping[Any, Any]) -> dict[Any, Any]:
    """`entries` in the model's order, with one array under all names of a tied weight."""
    found = dict(entries)
    for tie in wrapped.ties:
        given = [name for name in tie if name in entries]
        for name in given[1:]:
            if not _equal(entries[given[0]], entries[name]):
                why = f"is tied to {given[0]} in the model, but the two have different values"
                raise mismatch(
                    f"This state does not fit the {wrapped.class_name}.", [], [], {name: why}
                )
        found |= {name: entries[given[0]] for name in tie if given}
    return {name: found[name] for name in wrapped.state if name in found} | found


def _equal(a: Any, b: Any) -> bool:
    if not (is_dense(a) and is_dense(b)) or identity(a) == identity(b):
        return True
    first, second = as_source(a), as_source(b)
    boxes = [Box.whole(first.spec.shape)] if isinstance(a, Source) else dict(as_local(a).boxes())
    return same_values(first, second, boxes)


def read_versions(wrapped: WrappedModel, sd: Any) -> dict[str, Any]:
    """The versions of the modules, by canonical name: the dict's, or else the model's."""
    metadata = getattr(sd, "_metadata", None) or getattr(sd, "meta", {}).get("versions", {})
    saved = {names.canonical(wrapped.module, path): dict(facts) for path, facts in metadata.items()}
    versions: dict[str, Any] = wrapped.state.meta["versions"]
    return versions | dict(match_versions(saved, versions))


def with_versions(
    wrapped: WrappedModel, entries: Mapping[str, Any], saved: Mapping[str, Any]
) -> Any:
    versions = dict(wrapped.state.meta["versions"]) | dict(saved)
    metadata = {
        raw[:-1]: {"version": module._version}
        if names.wrapped_name(module) or name[:-1] not in versions
        else dict(versions[name[:-1]])
        for name, raw, module in names.walk(wrapped.module)
    }
    return versioned(entries, metadata)


def is_local(sd: Mapping[Any, Any]) -> bool:
    return any(str(key).rpartition(".")[2] == FLAT_PARAM for key in sd)


def _flat_keys(wrapped: WrappedModel) -> dict[str, Unit]:
    """FSDP1's sharded units, by their keys in a local dict."""
    paths = {id(module): raw for _, raw, module in names.walk(wrapped.module)}
    return {
        without_wrappers(paths[id(unit.wrapper)] + FLAT_PARAM, _HIDDEN): unit
        for unit in wrapped.units
        if unit.mesh and not flat.is_fairscale(unit.wrapper)
    }


def _flat_names(wrapped: WrappedModel, units: Mapping[str, Unit]) -> dict[str, FlatSlice]:
    ours = set(units.values())
    return {n: part for n in wrapped.state if (part := wrapped.part(n)) and part.unit in ours}


def from_local(wrapped: WrappedModel, sd: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a local dict, with its flat shards cut into the model's parameters."""
    units, shards = _flat_keys(wrapped), {}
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
        if (size := sd[key].size()[0]) != (wanted := flat.unsharded_size(unit)):
            misshapen[key] = f"found {size:,} elements, and the model has {wanted:,}"
        shards[unit] = data
    if missing or extra or misshapen:
        head = f"This local state dict does not fit the {wrapped.class_name} that came with it."
        advice = "A local dict needs the model wrapped as it was, with the same use_orig_params."
        raise mismatch(head, missing, extra, misshapen, advice)
    entries = {name: sd[key] for key, name in wrapped.names_of(sd).items() if key not in units}
    for name, part in _flat_names(wrapped, units).items():
        entries[name] = part.unit.leaf(part.piece, shards[part.unit][part.unit.span(part.piece)])
    return entries


def to_local(wrapped: WrappedModel, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `from_local`, for `entries` that are sharded as the model is."""
    units = _flat_keys(wrapped)
    parts = _flat_names(wrapped, units)
    if missing := [name for name in parts if name not in entries]:
        raise mismatch("A local dict holds every member of a flat parameter.", missing, [], {})
    # The copy of the live shard brings the padding that FSDP1 uses.
    shards = {unit: unit.shard.clone() for unit in units.values()}
    values = {wrapped.live.keys.get(name, name): value for name, value in entries.items()}
    for name, part in parts.items():
        data = shards[part.unit][part.unit.span(part.piece)].copy_(data_of(entries[name]))
        values[wrapped.live.keys[name]] = data
    with unwrapped(wrapped.module) as bare:
        keys = list(bare.state_dict())
    for key, unit in units.items():
        size = flat.unsharded_size(unit)
        data = shards[unit][: max(size - unit.first, 0)].detach()
        data.requires_grad_(unit.parameter.requires_grad)
        values[key] = sharded.to_sharded_tensor(data, (size,), unit)
    for key in [key for key in units if key not in keys][::-1]:  # with use_orig_params
        inside = [i for i, other in enumerate(keys) if other.startswith(key[: -len(FLAT_PARAM)])]
        keys.insert(inside[-1] + 1, key)
    flattened = {wrapped.live.keys[name] for name in parts}
    keys += [key for key in values if key not in flattened]
    return {key: values[key] for key in keys if key in values}


def original_dtypes(wrapped: WrappedModel) -> dict[str, torch.dtype]:
    """Mixed precision casts buffers for good, but FSDP1's dicts have them as they were built."""
    dtypes = flat.buffer_dtypes(wrapped.module) if wrapped.units else {}
    found = ((name, dtypes.get(id(one.leaf))) for name, one in wrapped.state.members.items())
    return {name: dtype for name, dtype in found if dtype and dtype.is_floating_point}
