"""A model that is a list of parts, as under interleaved pipelining, restored under another split.

The parts' entries have their names in the whole model. So a name that only one saved part has, and
only one part wants, is found wherever it was saved. The same goes for the parts' optimizers.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..tree.nodes import is_keyed
from ..tree.paths import Path, shown
from ..tree.states import Group, ModelState, OptimizerState
from .match_ranks import same

if TYPE_CHECKING:
    from .match import Matcher

LISTS = list, tuple


class _Saved(NamedTuple):
    part: int
    key: Hashable


# For each name of one part, where it was saved.
_Found = dict[Hashable, _Saved]
# For each name of one part, those that it may have in another.
_Names = dict[Hashable, set[Hashable]]


def split_like(matcher: "Matcher", target: Any, source: Any, path: Path) -> Any:
    """`source` in the parts that `target` has; or itself, if no name has moved."""
    targets = target if type(target) in LISTS else [target]
    saved = source if type(source) in LISTS else [source]
    if not (targets and saved and all(map(is_keyed, saved))):
        return source
    mine: list[Any] = [
        live.state if (live := matcher.open_live(part)) else part for part in targets
    ]
    is_model = all(type(part) is ModelState for part in mine)
    if is_model and (type(source) not in LISTS or all(type(x) is ModelState for x in saved)):
        wanted, held = ([{name: {name} for name in x} for x in side] for side in (mine, saved))
    elif all(map(_is_by_name, (*mine, *saved))):
        wanted = [_parameters(part, is_saved=False) for part in mine]
        held = [_parameters(part, is_saved=True) for part in saved]
    else:
        return source

    found = _find(wanted, held, by_place=(type(target) in LISTS) == (type(source) in LISTS))
    if found is None:
        return source
    taken = {at for part in found for at in part.values()}
    for i, names in enumerate(held):
        start = (*path, i) if type(source) in LISTS else path
        for key in (key for key in names if (i, key) not in taken):
            if is_model:
                matcher.extra(saved[i][key], (*start, key))
            elif matcher.selected(saved[i]["state"].get(key), at := (*start, "state", key)):
                matcher.extra(None, at)
    parts = [
        _model(saved, names) if is_model else _optimizer(matcher, saved, names, part, path)
        for names, part in zip(found, mine, strict=True)
    ]
    return parts if type(target) in LISTS else parts[0]


def _find(wanted: list[_Names], held: list[_Names], by_place: bool) -> list[_Found] | None:
    """None if each name that can be found is where it was."""
    places: dict[Hashable, list[_Saved]] = {}
    for i, names in enumerate(held):
        for key, aliases in names.items():
            for alias in aliases:
                places.setdefault(alias, []).append(_Saved(i, key))
    wants = Counter(alias for names in wanted for aliases in names.values() for alias in aliases)
    found: list[_Found] = [{} for _ in wanted]
    has_moved = False
    for i, names in enumerate(wanted):
        for name, (alias, *_) in names.items():
            if by_place and i < len(held) and name in held[i]:
                found[i][name] = _Saved(i, name)
            elif wants[alias] == len(places.get(alias, ())) == 1:
                found[i][name], has_moved = places[alias][0], True
    return found if has_moved else None


def _model(saved: Sequence[Any], found: _Found) -> Mapping[Hashable, Any]:
    entries = {name: saved[i][key] for name, (i, key) in found.items()}
    if type(saved[0]) is not ModelState:
        return entries
    versions = {k: v for part in saved for k, v in part.meta.get("versions", {}).items()}
    return ModelState(entries, {"versions": versions})


def _is_by_name(node: Any) -> bool:
    """Whether `node` is an optimizer all of whose state belongs to single, named parameters."""
    return (
        type(node) is OptimizerState
        and node.keys() == {"state", "param_groups"}
        and not node.meta.get("ordered")
        and is_keyed(node["state"])
        and all(is_keyed(group) and type(group["params"]) is list for group in node["param_groups"])
        and all(type(name) is str for name in _listed(node))
    )


def _listed(optimizer: OptimizerState) -> Iterable[Any]:
    return (name for group in optimizer["param_groups"] for name in group["params"])


def _parameters(optimizer: OptimizerState, is_saved: bool) -> _Names:
    """An optimizer of several parts puts the part's number before a name, which is no part of it.

    A saved one may have been joined from ranks with several parts and ranks with one.
    """
    owners = optimizer.meta.get("owners", {})
    prefixes = [
        p or f"{key}." for key, p in owners.items() if key.isdigit() and any(owners.values())
    ]
    found: _Names = {}
    for name in _listed(optimizer):
        prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        found[name] = {name.removeprefix(prefix), *[name] * is_saved}
    return found


def _optimizer(
    matcher: "Matcher", saved: Sequence[Any], found: _Found, mine: OptimizerState, path: Path
) -> OptimizerState:
    used = [saved[i] for i in dict.fromkeys(i for i, _ in found.values())] or saved[:1]
    groups: list[dict[Hashable, Any]] = []
    for number in range(max(len(part["param_groups"]) for part in used)):
        sources = {
            i: {*saved[i]["param_groups"][number]["params"]}
            for i in {i for i, _ in found.values()}
            if number < len(saved[i]["param_groups"])
        }
        names = [name for name, (i, key) in found.items() if key in sources.get(i, ())]
        parts = [saved[i] for i in sorted({found[name].part for name in names})]
        parts = parts or [part for part in used if number < len(part["param_groups"])][:1]
        first, *others = ({**part["param_groups"][number], "params": names} for part in parts)
        classes = {part.meta.get("class") for part in parts}
        if len(classes) > 1 or not all(same(first, other) for other in others):
            why = (
                f"one optimizer's group {number} has parameters that were saved with other options"
            )
            matcher.report.misshapen[shown(path)] = why
        groups.append(first)
    entries, notes = {}, {}
    for name, (i, key) in found.items():
        if key in (state := saved[i]["state"]):
            entries[name] = state[key]
            if key in getattr(state, "notes", ()):
                notes[name] = state.notes[key]
    state = Group(entries, getattr(used[0]["state"], "meta", {}), notes)
    meta = used[0].meta | {"owners": mine.meta.get("owners", {})}
    joined = OptimizerState({"state": state, "param_groups": groups}, meta)
    joined._elsewhere = frozenset(n for n, (i, key) in found.items() if key in saved[i]._elsewhere)
    return joined


def may_be_parts(target: Any, source: Any) -> bool:
    """A quick test, before `split_like`."""
    if type(source) is OptimizerState:
        return True
    if type(source) in LISTS:
        return bool(source) and type(source[0]) in (ModelState, OptimizerState)
    return type(target) in LISTS and is_keyed(source)
