"""Optimizer dicts on their way out: keyed by name or by position, and flat where FSDP1 is."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from statetree.extend import Path, transform

from ..pytorch import flat_state
from ..pytorch.flat_optimizers import part_of
from ..pytorch.parameters import Named
from .models import mismatch
from .optimizers_in import MOMENTS, Reading
from .subject import Groups, Subject, parameters_of


def fitted(subject: Subject, state: Mapping[str, Any], optimizer: Any) -> tuple[Groups, Any]:
    """The optimizer's parameters, and `state`'s entries under the first of their names."""
    listed = [list(group["params"]) for group in state["param_groups"]]
    groups = subject.groups(
        _listed_parameters(subject, listed) if optimizer is None else parameters_of(optimizer)
    )
    found: dict[Hashable, list[Named]] = {}
    missing = []
    for i, group in enumerate(groups):
        theirs = listed[i] if i < len(listed) else []
        known = set(theirs)
        for position, one in enumerate(subject.unflattened(group)):
            name = next((n for n in one.names if isinstance(n, str) and n in known), None)
            if name is None and position < len(theirs) and isinstance(theirs[position], int):
                name = theirs[position]
            if name is None:
                missing.append(one.names[0])
            else:
                found[name] = [one]
    extra = [name for names in listed for name in names if name not in found]
    extra += [name for name in state["state"] if name not in found and name not in extra]
    extra += [f"param_groups/{i}" for i in range(len(groups), len(listed))]
    missing += [f"param_groups/{i}" for i in range(len(listed), len(groups))]
    misshapen = Reading(state, found).misshapen(MOMENTS)
    if missing or extra or misshapen:
        head = f"This optimizer state does not fit the parameter groups of this {subject.kind}."
        raise mismatch(head, missing, extra, misshapen)
    return groups, {found[name][0].names[0]: entry for name, entry in state["state"].items()}


def _listed_parameters(subject: Subject, listed: list[list[Any]]) -> list[list[Any]]:
    """Without an optimizer, the parameters that the state lists, in its order."""
    members = subject.state.members
    if any(isinstance(name, int) for names in listed for name in names):
        raise TypeError("This state keys parameters by position: pass the optimizer too.")
    groups = [
        list(
            {
                id(p): p
                for n in names
                if (p := getattr(members.get(n), "parameter", None)) is not None
            }.values()
        )
        for names in listed
    ]
    if any(piece.own is None for unit in subject.units for piece in unit.pieces):
        place = {id(p): i for i, p in enumerate(subject.model.parameters())}
        return [sorted(group, key=lambda p: place[id(p)]) for group in groups]
    return groups


def share(groups: Groups, state: dict[Any, Any], zeros: Callable[[Path, Any], Any]) -> None:
    """Check that the members of each flat parameter can share their state, and give it to all.

    `zeros(path, like)` makes an elementwise entry for a member that has no state.
    """
    misshapen: dict[Any, str] = {}
    for named in (named for group in groups for named in group):
        parts = {one.names[0]: part for one in named if (part := part_of(one))}
        members = {name: (part, state.get(name, {})) for name, part in parts.items()}
        if why := flat_state.clash(members):
            misshapen |= dict.fromkeys(members, why)
        having = [(part.piece.shape, entry) for part, entry in members.values() if entry]
        cut = flat_state.elementwise(having)
        for name in (name for name in members if having and not state.get(name)):
            state[name] = transform(
                having[0][1],
                lambda key, leaf, name=name, cut=cut: (  # type: ignore[misc]
                    zeros(("state", name, *key), leaf) if key in cut else copy.deepcopy(leaf)
                ),
            )
    if misshapen:
        raise mismatch("This optimizer state does not fit the model's wrapping.", [], [], misshapen)


def by_name(groups: Groups, state: Mapping[Any, Any], keys: Mapping[Any, Any]) -> tuple[Any, Any]:
    """The "state" and each group's "params", under `keys` for the names that it has."""
    names = [[one.names[0] for named in group for one in named] for group in groups]
    entries = {keys.get(n, n): state[n] for group in names for n in group if state.get(n)}
    return entries, [[keys.get(name, name) for name in group] for group in names]


def by_position(groups: Groups, entry: Callable[[list[Named]], Any]) -> tuple[Any, Any]:
    """The same for positions, given the `entry` of each of the optimizer's parameters."""
    entries: dict[int, Any] = {}
    params, position = [], 0
    for group in groups:
        params.append(list(range(position, position + len(group))))
        entries |= {i: found for i, named in enumerate(group, position) if (found := entry(named))}
        position += len(group)
    return entries, params


def local_entry(state: Mapping[Any, Any], everywhere: bool, named: list[Named]) -> Any:
    """What this rank's optimizer keeps for a parameter, given state that is sharded as it is."""
    members = [(part, state.get(one.names[0], {})) for one in named if (part := part_of(one))]
    if not members:
        return state.get(named[0].names[0])
    first = members[0][0]
    if not (first.is_held or everywhere):
        return None
    return flat_state.join(members, lambda _, dtype: flat_state.blank(first, dtype))
