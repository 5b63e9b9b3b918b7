"""Names an optimizer's parameters after the models in its tree, and pairs them with saved ones."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from os.path import commonprefix
from typing import Any, NamedTuple

import torch

from statetree.extend import (
    Member,
    ModelState,
    Path,
    Spec,
    as_local,
    cached_property,
    is_array,
    text,
)

from .flat import FlatSlice


@dataclass
class NamedParameter:
    """One member of an optimizer's parameter. A flat parameter has several; any other, one.

    `names` has its name and then those tied to it; a parameter that the tree does not name has its
    position instead. State is read only if this rank `holds` some for the parameter.
    """

    names: list[Hashable]
    member: Member
    holds: bool = True

    @property
    def name(self) -> Hashable:
        return self.names[0]

    @property
    def parameter(self) -> torch.Tensor:
        """What the optimizer steps."""
        return self.member.parameter  # type: ignore[no-any-return]

    @cached_property
    def spec(self) -> Spec:
        return spec_of(self.member.leaf, (self.name,))

    @property
    def part(self) -> FlatSlice | None:
        """How it lies in the optimizer's parameter; None if it is that, in its true shape."""
        part = self.member.part
        if not isinstance(part, FlatSlice) or (
            part.unit.mesh is None and part.piece.own is not None
        ):
            return None
        return part


def spec_of(tensor: Any, path: Path = ()) -> Spec:
    return as_local(tensor, path).spec if is_array(tensor) else Spec(tensor.shape, tensor.dtype)


def name_parameters(
    parameters: Sequence[torch.Tensor], owners: Sequence[tuple[Path, Any]]
) -> tuple[dict[int, list[NamedParameter]], dict[str, str]]:
    """Each parameter's members, by its id; and the prefix of each model's names, by its key."""
    wanted = {id(p) for p in parameters}
    found = [
        (path, isinstance(owner, ModelState), _members(path, owner, wanted))
        for path, owner in owners
    ]
    # The owner of most parameters goes first; of two, the one that is not a wrapper of the other.
    found.sort(
        key=lambda f: (
            -len(f[2]),
            not f[1],
            sum(len(str(n.names[0])) for ns in f[2].values() for n in ns),
            text(f[0]),
        )
    )
    used = []
    for path, is_model, members in found:
        if members := {key: named for key, named in members.items() if key in wanted}:
            wanted -= members.keys()
            used.append((path, is_model, members))
    shared = (
        len(commonprefix([tuple(map(repr, path)) for path, _, _ in used]))
        if len(used) > 1
        else None
    )
    named: dict[int, list[NamedParameter]] = {}
    prefixes = {}
    for path, is_model, members in used:
        prefix = "" if shared is None else "".join(f"{key}." for key in path[shared:])
        if is_model and path:
            prefixes[str(path[-1])] = prefix
        for key, listed in members.items():
            for one in listed if prefix else ():
                one.names = [prefix + str(name) if is_model else prefix[:-1] for name in one.names]
            named[key] = listed
    for position, parameter in enumerate(parameters):
        named.setdefault(id(parameter), [NamedParameter([position], Member(parameter, parameter))])
    firsts = [one.names[0] for listed in named.values() for one in listed]
    if len(set(firsts)) < len(firsts):
        twice = next(name for name in firsts if firsts.count(name) > 1)
        raise ValueError(
            f"Two parameters of one optimizer would both be named {twice!r}; give one another key."
        )
    return named, prefixes


def _members(path: Path, owner: Any, wanted: set[int]) -> dict[int, list[NamedParameter]]:
    if not isinstance(owner, ModelState):
        is_named = id(owner) in wanted and path
        return (
            {id(owner): [NamedParameter([str(path[-1])], Member(owner, owner))]} if is_named else {}
        )
    found: dict[int, dict[int, NamedParameter]] = {}
    for name, member in owner.members.items():
        if id(member.parameter) in wanted:
            tied = found.setdefault(id(member.parameter), {})
            tied.setdefault(id(member.leaf), NamedParameter([], member)).names.append(name)
    return {key: list(tied.values()) for key, tied in found.items()}


def in_model_order(
    group: Iterable[Sequence[NamedParameter]], models: Iterable[ModelState]
) -> list[NamedParameter]:
    """The members of a group's parameters, as an optimizer of the bare model would list them.

    State that was saved by position follows that order, and not the order of FSDP1's units.
    """
    listed = [one for members in group for one in members]
    if any(one.part and one.part.piece.own is None for one in listed):
        members = [id(member) for model in models for member in model.members.values()]
        place = {member: i for i, member in reversed(list(enumerate(members)))}
        listed.sort(key=lambda one: place.get(id(one.member), len(members)))
    return listed


class Pair(NamedTuple):
    """A live parameter of group number `group`, and its saved `key`, or None if it has none."""

    live: NamedParameter
    group: int
    key: Hashable
    by_position: bool
    has_moved: bool  # whether the key was saved at another position


def pair_parameters(
    groups: Sequence[Sequence[NamedParameter]], saved: Sequence[Sequence[Hashable]]
) -> Iterator[Pair]:
    """Find each parameter among the `saved` groups: by name or, if either has none, by position."""
    keys = {key for group in saved for key in group}
    named = {name for group in groups for one in group for name in one.names if type(name) is str}
    for i, group in enumerate(groups):
        listed = saved[i] if i < len(saved) else ()
        for one, there in zip(group, chain(listed, repeat(None)), strict=False):
            key: Hashable = next((n for n in one.names if type(n) is str and n in keys), None)
            by_position = (
                key is None and there not in named and int in (type(there), type(one.name))
            )
            key = there if by_position else key
            yield Pair(one, i, key, by_position, key != there)
