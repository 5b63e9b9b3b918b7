"""Optimizer dicts: keyed by name or by position, and flat where FSDP1 is."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch.optim import Optimizer

from statetree.extend import (
    MismatchError,
    Path,
    Shape,
    ceil_div,
    describe,
    identity,
    is_array,
    text,
    transform,
    walk,
)

from ..pytorch import flat_optimizers
from ..pytorch.contents import is_stock, layers
from ..pytorch.flat import FlatSlice, span
from ..pytorch.parameters import NamedParameter, pair_parameters
from ..pytorch.roles import MOMENTS, Entry, elementwise_keys
from . import fairscale, sharded
from .models import Groups, WrappedModel, mismatch
from .transfer import Items

Entries = dict[Hashable, Entry]
Keyed = tuple[Entries, Sequence[Sequence[Hashable]]]  # a dict's "state", and each group's "params"

_MOST_RANKS = 1 << 14


def is_optimizer_dict(sd: Mapping[Any, Any]) -> bool:
    groups = sd.get("param_groups")
    return (
        isinstance(sd.get("state"), Mapping)
        and isinstance(groups, list | tuple)
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
    )


@dataclass(frozen=True)
class PairedDict:
    """An optimizer's dict `sd`, with the named members that each of its keys may stand for."""

    sd: Mapping[str, Any]
    members: dict[Hashable, list[NamedParameter]]
    is_local: bool = False

    def entries(self) -> Iterator[tuple[NamedParameter, Shape, Entry]]:
        """Each entry, after its first member and the shape that its elementwise arrays have."""
        for key, (first, *_) in self.members.items():
            if entry := self.sd["state"].get(key):
                like = first.parameter if self.is_local else first.member.leaf
                yield first, tuple(like.shape), entry

    def flat_shapes(self) -> Iterator[tuple[FlatSlice, Path, Shape]]:
        """The shape of each array in the state of flattened parameters."""
        for first, _, entry in self.entries():
            for path, leaf in walk(entry):
                if first.part and is_array(leaf):
                    yield first.part, path, tuple(leaf.shape)

    def elementwise(self) -> set[Path]:
        return elementwise_keys((shape, entry) for _, shape, entry in self.entries())

    def misshapen(self, keys: set[Path]) -> dict[Hashable, str]:
        """The parameters with an array under one of `keys` that has not their shape."""
        return {
            first.name: f"its {text(path)} is {describe(leaf)}, not {list(shape)}"
            for first, shape, entry in self.entries()
            for path, leaf in walk(entry)
            if path in keys and is_array(leaf) and tuple(leaf.shape) != shape
        }

    def items(self, wrapped: WrappedModel) -> Items:
        items: Items = {}
        cut = elementwise_keys((shape, entry) for one, shape, entry in self.entries() if one.part)
        for key, entry in self.sd["state"].items():
            if key not in self.members:
                items["other", key] = entry
            for one in self.members.get(key, ()) if entry else ():
                if not (self.is_local and one.part):
                    items["state", one.name] = _untied(entry, one.name)
                elif one.part.is_held:
                    items["state", one.name] = flat_optimizers.split(entry, one.part, cut)
                else:
                    items[None, "everywhere"] = True
        groups = []
        for group in self.sd["param_groups"]:
            named = [self.members[key] for key in group["params"]]
            members = wrapped.unflattened(named) if self.is_local else [n[0] for n in named]
            options = {key: value for key, value in group.items() if key != "param_names"}
            groups.append(options | {"params": list(dict.fromkeys(one.name for one in members))})
        known = "state", "param_groups", *fairscale.OWN_KEYS
        rest = {(key,): value for key, value in self.sd.items() if key not in known}
        return {**items, ("param_groups",): groups, **rest}  # type: ignore[dict-item]


def _untied(entry: Mapping[Any, Any], name: Hashable) -> dict[Any, Any]:
    """FSDP1 gives all members of a flat parameter one `step`, which each would then count up."""
    first, second = entry.get("exp_avg"), entry.get("exp_avg_sq")
    if type(first) is type(second) is torch.Tensor and first.numel():
        if identity(first) == identity(second):
            raise ValueError(
                f"The exp_avg and exp_avg_sq of {name} are one tensor, so one of them is lost. "
                "FSDP1 does that on a CPU with use_orig_params=True, unless the dict is made with "
                "FullOptimStateDictConfig(offload_to_cpu=False)."
            )

    def own(_: Path, leaf: Any) -> Any:
        return leaf.detach().clone() if type(leaf) is torch.Tensor and not leaf.ndim else leaf

    return transform(dict(entry), own)  # type: ignore[no-any-return]


def pairings(
    wrapped: WrappedModel, sd: Mapping[str, Any], optimizer: Optimizer | None
) -> dict[str, PairedDict]:
    """The pairings that fit, as "whole" or "local". One rank's dict may fit both."""
    keys = [list(group["params"]) for group in sd["param_groups"]]
    listed = [key for group in keys for key in group]
    if odd := [key for key in listed if not isinstance(sd["state"].get(key, {}), Mapping)]:
        raise MismatchError(f"The optimizer state of {odd[0]!r} is not a dict.")
    if "param_id_map" in sd:
        names = dict(enumerate(fairscale.order(wrapped, sd)))
        found = {"whole": _pair_by_name(wrapped, sd, names)}
    elif any(isinstance(key, str) for key in listed):
        found = {"whole": _pair_by_name(wrapped, sd, {key: key for key in listed})}
    else:
        found = _pair_by_position(wrapped, sd, keys, optimizer)
    wanted = _moments(sd, optimizer)
    if "local" in found:
        wanted = MOMENTS.union(_ragged(found["local"]), *(r.elementwise() for r in found.values()))
    misfits = {kind: paired.misshapen(wanted) for kind, paired in found.items()}
    if fitting := {kind: found[kind] for kind in found if not misfits[kind]}:
        return fitting
    if "local" in found:
        _refuse_other_world_size(found["local"], wanted)
    head = f"This optimizer dict does not fit the {wrapped.class_name} that came with it."
    raise mismatch(head, [], [], min(misfits.values(), key=len))


def _moments(sd: Mapping[str, Any], optimizer: Optimizer | None) -> set[Path]:
    """The keys that must have their parameter's shape, which is known only of torch.optim."""
    if optimizer is not None:
        return MOMENTS if is_stock(layers(optimizer)[-1]) else set()
    is_of_torch = all("differentiable" in group for group in sd["param_groups"])  # its own option
    return MOMENTS if is_of_torch else set()


def _pair_by_name(
    wrapped: WrappedModel, sd: Mapping[str, Any], names: Mapping[Any, Any]
) -> PairedDict:
    canonical, state = wrapped.names_of(names.values()), wrapped.state
    ties = {name: tie for tie in wrapped.ties for name in tie if state.notes[name] != "buffer"}
    if extra := [name for name in names.values() if canonical[name] not in ties]:
        head = f"This optimizer dict names parameters that the {wrapped.class_name} does not have."
        raise mismatch(head, [], extra, {})
    found = {key: ties[canonical[name]] for key, name in names.items()}
    return PairedDict(
        sd, {k: [NamedParameter([*tie], state.members[tie[0]])] for k, tie in found.items()}
    )


def _pair_by_position(
    wrapped: WrappedModel, sd: Mapping[str, Any], keys: list[list[int]], optimizer: Optimizer | None
) -> dict[str, PairedDict]:
    listed, sizes = [key for group in keys for key in group], [len(group) for group in keys]
    found = {}
    names = [name for group in sd["param_groups"] for name in group.get("param_names", ())]
    if names and all(name in wrapped.state for name in wrapped.names_of(names).values()):
        found["whole"] = _pair_by_name(wrapped, sd, dict(zip(listed, names, strict=True)))
    candidates = _candidates(wrapped, optimizer, len(keys))
    for groups in candidates:
        members = [wrapped.unflattened(group) for group in groups]
        if list(map(len, members)) == sizes:
            whole = [[one] for group in members for one in group]
            found.setdefault("whole", PairedDict(sd, dict(zip(listed, whole, strict=True))))
        own = [named for group in groups for named in group]
        if list(map(len, groups)) == sizes and any(named[0].part for named in own):
            found.setdefault("local", PairedDict(sd, dict(zip(listed, own, strict=True)), True))
    if found:
        return found
    if optimizer is None:
        raise MismatchError(
            f"This optimizer dict lists {_sizes(sizes)} by position, which are not simply those of "
            f"the {wrapped.class_name}. Pass its optimizer too: only that knows their order."
        )
    mine = [len(wrapped.unflattened(group)) for group in candidates[0]]
    raise MismatchError(
        f"This optimizer dict lists {_sizes(sizes)} by position, and the optimizer has "
        f"{_sizes(mine)}. If it is a local dict of FSDP1, it needs the model wrapped as it was."
    )


def _candidates(wrapped: WrappedModel, optimizer: Optimizer | None, count: int) -> list[Groups]:
    """The optimizer's parameters or, without one, the two usual ways to list a model's."""
    if optimizer is not None:
        return [wrapped.groups(_parameters_of(optimizer))]
    every = list(wrapped.module.parameters())
    usual = every, [parameter for parameter in every if parameter.requires_grad]
    return [wrapped.groups([parameters]) for parameters in usual if count == 1]


def _sizes(sizes: Sequence[int]) -> str:
    return f"{' + '.join(map(str, sizes)) or 0} parameters"


def _ragged(paired: PairedDict) -> set[Path]:
    """Keys of 1-D arrays whose length varies by parameter: shards, though of another world size."""
    shapes: dict[Path, set[Shape]] = {}
    for _, path, shape in paired.flat_shapes():
        shapes.setdefault(path, set()).add(shape)
    return {k for k, found in shapes.items() if len(found) > 1 and {*map(len, found)} == {1}}


def _refuse_other_world_size(paired: PairedDict, keys: set[Path]) -> None:
    """A local dict does not say how many ranks made it, but the lengths of its shards do."""
    lengths = [(part, prod(shape)) for part, path, shape in paired.flat_shapes() if path in keys]
    if not lengths:
        return
    unit = lengths[0][0].unit
    now, mine = unit.mesh.ranks.shape[-1] if unit.mesh else 1, unit.first // unit.shard.numel()
    if any(all(_length(p, now, rank) == n for p, n in lengths) for rank in range(now)):
        raise sharded.other_rank("local")
    for count in range(1, _MOST_RANKS):
        for rank in {0, mine % count}:
            if all(_length(part, count, rank) == n for part, n in lengths):
                raise sharded.other_world_size("local", count, now)


def _length(part: FlatSlice, count: int, rank: int) -> int:
    length = ceil_div(part.unit.pieces[-1].stop, count)
    here = span(part.piece, rank * length, length)
    return length if part.piece.own is None else int(here.stop - here.start)


def _parameters_of(optimizer: Optimizer) -> list[list[torch.Tensor]]:
    if not isinstance(getattr(optimizer, "param_groups", None), list):
        raise TypeError(f"The third argument is the optimizer, not a {type(optimizer).__name__}.")
    return [list(group["params"]) for group in optimizer.param_groups]


def pair_state(
    wrapped: WrappedModel, state: Mapping[str, Any], optimizer: Optimizer | None
) -> tuple[Groups, Entries]:
    """The optimizer's parameters, and `state`'s entries under the first of their names."""
    listed = [list(group["params"]) for group in state["param_groups"]]
    groups = wrapped.groups(
        _listed_parameters(wrapped, listed) if optimizer is None else _parameters_of(optimizer)
    )
    group_of = {key: i for i, keys in enumerate(listed) for key in keys}
    found: dict[Hashable, list[NamedParameter]] = {}
    missing = []
    for pair in pair_parameters(list(map(wrapped.unflattened, groups)), listed):
        # A saved name must be this model's, and a dict cannot move a parameter to another group.
        if group_of.get(pair.key) == pair.group and not (
            pair.by_position and type(pair.key) is str
        ):
            found[pair.key] = [pair.live]
        else:
            missing.append(pair.live.name)
    extra = [name for name in {**group_of, **state["state"]} if name not in found]
    extra += [f"param_groups/{i}" for i in range(len(groups), len(listed))]
    missing += [f"param_groups/{i}" for i in range(len(listed), len(groups))]
    misshapen = PairedDict(state, found).misshapen(_moments(state, optimizer))
    if missing or extra or misshapen:
        head = (
            f"This optimizer state does not fit the parameter groups of this {wrapped.class_name}."
        )
        raise mismatch(head, missing, extra, misshapen)
    return groups, {found[name][0].name: entry for name, entry in state["state"].items()}


def _listed_parameters(
    wrapped: WrappedModel, listed: list[list[Hashable]]
) -> list[list[torch.Tensor]]:
    """Without an optimizer, the parameters that the state lists, in its order."""
    members = wrapped.state.members
    if any(isinstance(name, int) for names in listed for name in names):
        raise TypeError("This state keys parameters by position: pass the optimizer too.")
    found = ((members[name].parameter for name in names if name in members) for names in listed)
    groups = [list({id(p): p for p in group if p is not None}.values()) for group in found]
    if any(piece.own is None for unit in wrapped.units for piece in unit.pieces):
        place = {id(p): i for i, p in enumerate(wrapped.module.parameters())}
        return [sorted(group, key=lambda p: place[id(p)]) for group in groups]
    return groups


def share_flat_state(groups: Groups, state: Entries, zeros: Callable[[Path, Any], Any]) -> None:
    """Check that the members of each flat parameter can share their state, and give it to all.

    `zeros(path, like)` makes an elementwise entry for a member that has no state.
    """
    misshapen: dict[Hashable, str] = {}
    for named in (named for group in groups for named in group):
        members = flat_optimizers.members_of(named, state)
        if why := flat_optimizers.clash(members):
            misshapen |= dict.fromkeys(members, why)
        having = [entry for _, entry in members.values() if entry]
        cut = flat_optimizers.keys_to_cut(members)
        for name in (name for name in members if having and not state.get(name)):
            state[name] = transform(
                having[0],
                lambda key, leaf, name=name, cut=cut: (  # type: ignore[misc]
                    zeros(("state", name, *key), leaf) if key in cut else copy.deepcopy(leaf)
                ),
            )
    if misshapen:
        raise mismatch("This optimizer state does not fit the model's wrapping.", [], [], misshapen)


def by_name(groups: Groups, state: Entries, keys: Mapping[Any, str]) -> Keyed:
    """The state by name, or under `keys` for the names that it has."""
    names = [[one.name for named in group for one in named] for group in groups]
    entries = {keys.get(n, n): state[n] for group in names for n in group if state.get(n)}
    return entries, [[keys.get(name, name) for name in group] for group in names]


def by_position(groups: Groups, entry: Callable[[list[NamedParameter]], Entry | None]) -> Keyed:
    """The state by position, given the `entry` of each of the optimizer's parameters."""
    entries: dict[Hashable, Entry] = {}
    params, position = [], 0
    for group in groups:
        params.append(list(range(position, position + len(group))))
        entries |= {i: found for i, named in enumerate(group, position) if (found := entry(named))}
        position += len(group)
    return entries, params


def local_entry(state: Entries, everywhere: bool, named: list[NamedParameter]) -> Entry | None:
    """What this rank's optimizer keeps for a parameter, given state that is sharded as it is."""
    if (part := named[0].part) is None:
        return state.get(named[0].name)
    if not (part.is_held or everywhere):
        return None
    members = flat_optimizers.members_of(named, state)
    return flat_optimizers.join(members, lambda _, dtype: flat_optimizers.blank(part, dtype))
