"""Pairs an optimizer's parameters with saved ones: by name or, where one has none, by position."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..live.protocol import LiveOptimizer, Slot
from ..tree.nodes import Children, children, is_keyed
from ..tree.paths import Path, shown
from ..tree.states import OptimizerState
from ..tree.wrappers import match_keys
from .match_ranks import own_value
from .steps import ABSENT, Keep, Steps

if TYPE_CHECKING:
    from .match import Matcher


@dataclass
class Saved:
    """A saved optimizer, whatever wrote it. Each of `groups` has its parameters as "params"."""

    groups: list[Children]
    entries: Children
    notes: Children
    rest: Children  # what stands beside "state" and "param_groups"
    meta: dict[str, Any]
    elsewhere: frozenset[Hashable] = frozenset()  # whose state only other ranks of the source hold


@dataclass
class Pairing:
    pairs: list[tuple[Slot, Hashable]] = field(default_factory=list)  # each with its saved name
    moved: bool = False  # whether a parameter is in another group now
    refusal: str | None = None  # why the optimizer can take none of the state


def read(matcher: "Matcher", source: Any, live: LiveOptimizer, path: Path) -> Saved | None:
    """`source` as a saved optimizer; None if it is none."""
    rest = children(source) or {}
    states, listed = rest.pop("state", {}), children(rest.pop("param_groups", None))
    if not is_keyed(states) or listed is None:
        return None
    groups = [
        children(own_value(matcher, g, (*path, "param_groups", i))) or {} for i, g in listed.items()
    ]
    for group in groups:
        names = group.get("params")
        if not isinstance(names, list | tuple) or not all(type(n) in (int, str) for n in names):
            return None
    notes, meta = getattr(states, "notes", {}), getattr(source, "meta", {})
    saved = Saved(groups, children(states) or {}, notes, rest, dict(meta))
    if isinstance(source, OptimizerState):
        saved.elsewhere = source._elsewhere
    else:
        _adopt(saved, {name for slots in live.groups for slot in slots for name in slot.names})
    return saved


def _adopt(saved: Saved, mine: set[Hashable]) -> None:
    """Bring a state dict of PyTorch's own under the names `mine`, where it says enough for that."""
    keys = [key for group in saved.groups for key in group["params"]]
    listed = [name for group in saved.groups for name in group.get("param_names", ())]
    names = match_keys(keys, mine)
    if len(set(listed)) == len(keys) and set((found := match_keys(listed, mine)).values()) <= mine:
        names = {key: found[name] for key, name in zip(keys, listed, strict=True)}
    for group in saved.groups:
        group["params"] = [names[key] for key in group["params"]]
    by_text = {str(key): name for key, name in names.items()}  # DCP turns every key into text
    other = {key: value for key, value in saved.entries.items() if str(key) not in by_text}
    saved.entries = {by_text[str(k)]: v for k, v in saved.entries.items() if str(k) in by_text}
    if other:  # PyTorch lists keys that are not parameters among those that are
        saved.rest["other"] = other
    saved.meta = {"options": [str(key) for group in saved.groups[:1] for key in group]}


def pair(matcher: "Matcher", live: LiveOptimizer, saved: Saved, path: Path) -> Pairing:
    """Each live parameter with its saved name. Those that only one side has are reported."""
    where = {name: i for i, group in enumerate(saved.groups) for name in group["params"]}
    named = {n for slots in live.groups for slot in slots for n in slot.names if type(n) is str}
    found, lacking = Pairing(), []
    for i, slots in enumerate(live.groups):
        listed = saved.groups[i]["params"] if i < len(saved.groups) else []
        for slot, there in zip(slots, [*listed, *[None] * len(slots)], strict=False):
            name = next((n for n in slot.names if type(n) is str and n in where), None)
            if name is None and there not in named and int in (type(there), type(slot.names[0])):
                name = there
                if listed and len(listed) != len(slots):  # any of the positions may have shifted
                    counts = f"had {len(listed)} parameters and now has {len(slots)}"
                    return Pairing(refusal=f"is matched by position, but its group {i} {counts}")
            if name is None:
                lacking.append(slot)
                continue
            if live.state.meta.get("ordered") and name != there:
                why = f"keeps one state for all its parameters, and {name} has changed its place"
                return Pairing(refusal=why)
            found.pairs.append((slot, name))
            if where[name] != i and (inner := (*path, "state", name)) in matcher.selection:
                matcher.misfit(
                    inner, f"saved in parameter group {where[name]}, and now in group {i}"
                )
                found.moved = True
    if live.state.meta.get("ordered") and (lacking or len(found.pairs) != len(where)):
        return Pairing(refusal="keeps one state for all its parameters, and those have changed")
    _report_unpaired(matcher, live, saved, lacking, {name for _, name in found.pairs}, path)
    return found


def _report_unpaired(
    matcher: "Matcher",
    live: LiveOptimizer,
    saved: Saved,
    lacking: list[Slot],
    paired: set[Hashable],
    path: Path,
) -> None:
    for name in (slot.names[0] for slot in lacking):
        if matcher.selected(live.state["state"].get(name), inner := (*path, "state", name)):
            matcher.report.missing[shown(inner)] = (
                "a parameter of the optimizer, but not of the saved one"
            )
    names = [*(name for group in saved.groups for name in group["params"]), *saved.entries]
    for name in () if matcher.pure else names:
        if name not in paired and matcher.selected(
            saved.entries.get(name), inner := (*path, "state", name)
        ):
            matcher.report.extra[shown(inner)] = (
                "a parameter of the saved optimizer, but not of this one"
            )
    theirs, ours = len(saved.groups), len(live.groups)
    for i in range(min(theirs, ours), ours if matcher.pure else max(theirs, ours)):
        if (inner := (*path, "param_groups", i)) in matcher.selection:
            side = matcher.report.missing if i >= theirs else matcher.report.extra
            side[shown(inner)] = f"saved {theirs} parameter groups, wanted {ours}"


def match_options(
    matcher: "Matcher", live: LiveOptimizer, groups: list[Children], path: Path
) -> list[Steps]:
    """The options in `groups` come back; any others keep the values that they were built with."""
    result = []
    for i, old in enumerate(live.state["param_groups"]):
        steps: Steps = {key: Keep(value) for key, value in old.items()}
        for key, value in groups[i].items() if i < len(groups) else ():
            if key not in ("params", "param_names"):
                steps[key] = matcher.replace(
                    old.get(key, ABSENT), value, (*path, "param_groups", i, key)
                )
        result.append(steps)
    return result
