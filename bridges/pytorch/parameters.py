"""Names an optimizer's parameters, by identity, after the models and parameters of its tree."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from statetree.extend import Member, ModelState, Path, text


@dataclass
class Named:
    """One member of an optimizer's parameter. A flat parameter has several; any other, one."""

    names: list[Hashable]
    member: Member


def name_parameters(
    parameters: Sequence[Any], owners: Sequence[tuple[Path, Any]]
) -> tuple[dict[int, list[Named]], dict[str, str]]:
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
    named: dict[int, list[Named]] = {}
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
        named.setdefault(id(parameter), [Named([position], Member(parameter, parameter))])
    firsts = [one.names[0] for listed in named.values() for one in listed]
    if len(set(firsts)) < len(firsts):
        twice = next(name for name in firsts if firsts.count(name) > 1)
        raise ValueError(
            f"Two parameters of one optimizer would both be named {twice!r}; give one another key."
        )
    return named, prefixes


def _members(path: Path, owner: Any, wanted: set[int]) -> dict[int, list[Named]]:
    if not isinstance(owner, ModelState):
        is_named = id(owner) in wanted and path
        return {id(owner): [Named([str(path[-1])], Member(owner, owner))]} if is_named else {}
    found: dict[int, dict[int, Named]] = {}
    for name, member in owner.members.items():
        if id(member.parameter) in wanted:
            tied = found.setdefault(id(member.parameter), {})
            tied.setdefault(id(member.leaf), Named([], member)).names.append(name)
    return {key: list(tied.values()) for key, tied in found.items()}
