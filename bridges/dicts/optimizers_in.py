"""Optimizer dicts on their way in: which parameter each entry belongs to, and in what form."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from statetree.extend import (
    MismatchError,
    Path,
    ceil_div,
    describe,
    identity,
    is_array,
    text,
    transform,
    walk,
)

from ..pytorch import flat_state
from ..pytorch.flat import Part, span
from ..pytorch.flat_optimizers import part_of
from ..pytorch.parameters import Named
from . import fairscale, sharded
from .models import mismatch
from .subject import Groups, Subject, parameters_of
from .transfer import Items

# In torch.optim, these always have their parameter's shape.
MOMENTS: set[Path] = {
    (k,) for k in "exp_avg exp_avg_sq exp_inf momentum_buffer square_avg sum ax".split()
}
_MOST_RANKS = 1 << 14


def is_optimizer_dict(sd: Mapping[Any, Any]) -> bool:
    groups = sd.get("param_groups")
    return (
        isinstance(sd.get("state"), Mapping)
        and isinstance(groups, list | tuple)
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
    )


@dataclass(frozen=True)
class Reading:
    """One way to read `sd`: `members` has the named members for each of its keys."""

    sd: Mapping[str, Any]
    members: dict[Hashable, list[Named]]
    is_local: bool = False

    def shapes(self) -> dict[Hashable, tuple[int, ...]]:
        """The shape of an elementwise entry, for each key that has state."""
        return {
            key: tuple(member.parameter.shape if self.is_local else member.leaf.shape)
            for key, named in self.members.items()
            if self.sd["state"].get(key) and (member := named[0].member)
        }

    def elementwise(self) -> set[Path]:
        state = self.sd["state"]
        return flat_state.elementwise((shape, state[key]) for key, shape in self.shapes().items())

    def misshapen(self, keys: set[Path]) -> dict[Hashable, str]:
        """The parameters with an array under one of `keys` that has not their shape."""
        return {
            self.members[key][0].names[
                0
            ]: f"its {text(path)} is {describe(leaf)}, not {list(shape)}"
            for key, shape in self.shapes().items()
            for path, leaf in walk(self.sd["state"][key])
            if path in keys and is_array(leaf) and tuple(leaf.shape) != shape
        }

    def items(self, subject: Subject) -> Items:
        state = self.sd["state"]
        items: Items = {}
        parts = {k: part for k, named in self.members.items() if (part := part_of(named[0]))}
        flat = [(part.parameter.shape, state.get(key, {})) for key, part in parts.items()]
        cut = flat_state.elementwise(flat) if self.is_local else set()
        for key, entry in state.items():
            if key not in self.members:
                items["other", key] = entry
            for one in self.members.get(key, ()) if entry else ():
                part, path = part_of(one), ("state", one.names[0])
                if not (self.is_local and part):
                    items[path] = _untied(entry, one.names[0])
                elif part.is_held:
                    items[path] = flat_state.split(entry, part, cut)
                else:
                    items[None, "everywhere"] = True
        groups = []
        for group in self.sd["param_groups"]:
            named = [self.members[key] for key in group["params"]]
            members = subject.unflattened(named) if self.is_local else [n[0] for n in named]
            options = {key: value for key, value in group.items() if key != "param_names"}
            groups.append(options | {"params": list(dict.fromkeys(m.names[0] for m in members))})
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


def readings(subject: Subject, sd: Mapping[str, Any], optimizer: Any) -> dict[str, Reading]:
    """The readings that fit, as "whole" or "local". One rank's dict may fit both."""
    keys = [list(group["params"]) for group in sd["param_groups"]]
    listed = [key for group in keys for key in group]
    if odd := [key for key in listed if not isinstance(sd["state"].get(key, {}), Mapping)]:
        raise MismatchError(f"The optimizer state of {odd[0]!r} is not a dict.")
    if "param_id_map" in sd:
        names = dict(enumerate(fairscale.order(subject, sd)))
        found = {"whole": _by_name(subject, sd, names)}
    elif any(isinstance(key, str) for key in listed):
        found = {"whole": _by_name(subject, sd, {key: key for key in listed})}
    else:
        found = _by_position(subject, sd, keys, optimizer)
    wanted = MOMENTS.union(*(r.elementwise() for r in found.values() if "local" in found))
    if "local" in found:
        wanted |= _ragged(found["local"])
    misfits = {kind: reading.misshapen(wanted) for kind, reading in found.items()}
    if fitting := {kind: found[kind] for kind in found if not misfits[kind]}:
        return fitting
    if "local" in found:
        _refuse_other_count(found["local"], wanted)
    head = f"This optimizer dict does not fit the {subject.kind} that came with it."
    raise mismatch(head, [], [], min(misfits.values(), key=len))


def _by_name(subject: Subject, sd: Mapping[str, Any], names: Mapping[Any, Any]) -> Reading:
    canonical, state = subject.names_of(names.values()), subject.state
    ties = {name: tie for tie in subject.ties for name in tie if state.notes[name] != "buffer"}
    if extra := [name for name in names.values() if canonical[name] not in ties]:
        head = f"This optimizer dict names parameters that the {subject.kind} does not have."
        raise mismatch(head, [], extra, {})
    found = {key: ties[canonical[name]] for key, name in names.items()}
    return Reading(sd, {k: [Named([*tie], state.members[tie[0]])] for k, tie in found.items()})


def _by_position(
    subject: Subject, sd: Mapping[str, Any], keys: list[list[int]], optimizer: Any
) -> dict[str, Reading]:
    listed, sizes = [key for group in keys for key in group], [len(group) for group in keys]
    found = {}
    names = [name for group in sd["param_groups"] for name in group.get("param_names", ())]
    if names and all(name in subject.state for name in subject.names_of(names).values()):
        found["whole"] = _by_name(subject, sd, dict(zip(listed, names, strict=True)))
    candidates = _candidates(subject, optimizer, len(keys))
    for groups in candidates:
        members = [subject.unflattened(group) for group in groups]
        if list(map(len, members)) == sizes:
            whole = [[one] for group in members for one in group]
            found.setdefault("whole", Reading(sd, dict(zip(listed, whole, strict=True))))
        own = [named for group in groups for named in group]
        if list(map(len, groups)) == sizes and any(part_of(named[0]) for named in own):
            found.setdefault("local", Reading(sd, dict(zip(listed, own, strict=True)), True))
    if found:
        return found
    if optimizer is None:
        raise MismatchError(
            f"This optimizer dict lists {_sizes(sizes)} by position, which are not simply those of "
            f"the {subject.kind}. Pass its optimizer too: only that knows their order."
        )
    mine = [len(subject.unflattened(group)) for group in candidates[0]]
    raise MismatchError(
        f"This optimizer dict lists {_sizes(sizes)} by position, and the optimizer has "
        f"{_sizes(mine)}. If it is a local dict of FSDP1, it needs the model wrapped as it was."
    )


def _candidates(subject: Subject, optimizer: Any, count: int) -> list[Groups]:
    """The optimizer's parameters or, without one, the two usual ways to list a model's."""
    if optimizer is not None:
        return [subject.groups(parameters_of(optimizer))]
    every = list(subject.model.parameters())
    usual = every, [parameter for parameter in every if parameter.requires_grad]
    return [subject.groups([parameters]) for parameters in usual if count == 1]


def _sizes(sizes: Sequence[int]) -> str:
    return f"{' + '.join(map(str, sizes)) or 0} parameters"


def _ragged(reading: Reading) -> set[Path]:
    """Keys of 1-D arrays whose length varies by parameter: shards, though of another rank count."""
    shapes: dict[Path, set[tuple[int, ...]]] = {}
    for key in reading.shapes():
        for path, leaf in walk(reading.sd["state"][key]):
            if is_array(leaf) and part_of(reading.members[key][0]):
                shapes.setdefault(path, set()).add(tuple(leaf.shape))
    return {k for k, found in shapes.items() if len(found) > 1 and {*map(len, found)} == {1}}


def _refuse_other_count(reading: Reading, keys: set[Path]) -> None:
    """A local dict does not say how many ranks made it, but the lengths of its shards do."""
    lengths = [
        (part, prod(leaf.shape))
        for key in reading.shapes()
        if (part := part_of(reading.members[key][0]))
        for path, leaf in walk(reading.sd["state"][key])
        if path in keys and is_array(leaf)
    ]
    if not lengths:
        return
    unit = lengths[0][0].unit
    now, mine = unit.mesh.ranks.shape[-1] if unit.mesh else 1, unit.first // unit.shard.numel()
    if any(all(_length(p, now, rank) == n for p, n in lengths) for rank in range(now)):
        raise sharded.other_rank("local")
    for count in range(1, _MOST_RANKS):
        for rank in {0, mine % count}:
            if all(_length(part, count, rank) == n for part, n in lengths):
                raise sharded.other_count("local", count, now)


def _length(part: Part, count: int, rank: int) -> int:
    length = ceil_div(part.unit.pieces[-1].stop, count)
    here = span(part.piece, rank * length, length)
    return length if part.piece.own is None else int(here.stop - here.start)
