"""Matches a live optimizer with saved state: by parameter name, and without running a step."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

from ..arrays.held import as_source, empty_like, hold, is_array, writable
from ..live import LiveOptimizer, Slot
from ..sharding.dtypes import DType, dtype_name, is_float
from ..sharding.ranks import ByRank
from ..sharding.spec import Spec
from ..tree.nodes import Children, children, is_keyed, walk
from ..tree.paths import Path, shown, text
from ..tree.states import Group, OptimizerState
from .match import ABSENT, Build, Matcher, built, given

# Where no role was recorded, these keys are known to have their parameter's shape.
_MOMENTS = (
    "exp_avg",
    "exp_inf",
    "max_exp_avg",
    "momentum_buffer",
    "square_avg",
    "acc_delta",
    "sum",
)
_AS_BUILT = ("params", "param_names")


def match_optimizer(m: Matcher, target: Any, live: LiveOptimizer, source: Any, path: Path) -> Build:
    saved = children(source) or {}
    states, listed = saved.get("state", {}), saved.get("param_groups")
    groups = (
        [children(m.own(g, path)) or {} for g in listed]
        if isinstance(listed, list | tuple)
        else None
    )
    if (
        not is_keyed(states)
        or groups is None
        or not all(isinstance(g.get("params"), list | tuple) for g in groups)
    ):
        if not m.selected(source, path):
            return given(target)
        return m.misfit(path, 'wanted an optimizer\'s "state" and "param_groups"', target)
    meta = getattr(source, "meta", {})
    if why := _other_algorithm(meta, live.state.meta):
        return m.misfit(path, why, target) if m.selected(source, path) else given(target)
    pairs, moved = _pair(m, live, groups, path)
    if moved is None:
        return given(target)
    current, notes = live.state["state"], getattr(states, "notes", {})
    entries: dict[Hashable, Mapping[Any, Any]] = {}
    for slot, name in pairs:
        entry = m.own(states[name], (*path, "state", name)) if name in states else {}
        entries[slot.names[0]] = children(entry) or {}
    refused = dict(live.refuses(entries))
    builds: dict[Hashable, Build] = {name: given(entry) for name, entry in current.items()}
    for slot, name in pairs:
        mine, inner = slot.names[0], (*path, "state", name)
        if not m.selected(entries[mine], inner):
            continue
        why = refused.get(mine) or _misfit(m, slot, entries[mine], notes.get(name), inner)
        if why:
            m.report.misshapen[shown(inner)] = why
        elif not entries[mine]:
            builds.pop(mine, None)
        elif slot.holds:
            allocate = partial(_allocate, m, live, slot, notes.get(name), len(inner))
            builds[mine] = m.replace(
                current.get(mine, ABSENT), dict(entries[mine]), inner, allocate
            )
    options = [
        _options(
            m, old, groups[i] if i < len(groups) and not moved else {}, (*path, "param_groups", i)
        )
        for i, old in enumerate(live.state["param_groups"])
    ]
    rest = {key: given(value) for key, value in live.state.items()}
    for key in saved.keys() - {"state", "param_groups"}:
        if key == "other" or key in live.state:
            rest[key] = m.replace(live.state.get(key, ABSENT), saved[key], (*path, key))
        else:
            m.extra(saved[key], (*path, key))
    for key in live.state.keys() - saved.keys():
        if key != "other":
            m.missing(live.state[key], (*path, key))
        elif m.selected(live.state[key], (*path, key)):
            del rest[key]

    def put() -> Any:
        parts = {"state": Group(built(builds)), "param_groups": [built(group) for group in options]}
        state = OptimizerState(built(rest) | parts, meta)
        return state if m.pure else live.put(state)

    return put


def _other_algorithm(saved: Mapping[str, Any], mine: Mapping[str, Any]) -> str | None:
    """Optimizers of two classes share their state if one's options are all among the other's."""
    theirs, ours = set(saved.get("options", ())), set(mine.get("options", ()))
    if saved.get("class") == mine.get("class") or theirs <= ours or ours <= theirs:
        return None
    return f"saved from {saved.get('class')}, whose state {mine.get('class')} cannot use"


def _pair(
    m: Matcher, live: LiveOptimizer, groups: list[Children], path: Path
) -> tuple[list[tuple[Slot, Hashable]], bool | None]:
    """Each live parameter with its saved name, and whether any has moved to another group.

    The second is None if the optimizer can take none of the state.
    """
    where = {name: i for i, group in enumerate(groups) for name in group["params"]}
    named = {
        name
        for slots in live.groups
        for slot in slots
        for name in slot.names
        if isinstance(name, str)
    }
    pairs, moved = [], False
    for i, slots in enumerate(live.groups):
        listed = groups[i]["params"] if i < len(groups) else ()
        for position, slot in enumerate(slots):
            name = next((n for n in slot.names if isinstance(n, str) and n in where), None)
            there = listed[position] if position < len(listed) else None
            if name is None and there not in named and int in (type(there), type(slot.names[0])):
                name = there
            inner = (*path, "state", slot.names[0] if name is None else name)
            if name is None:
                if m.selected(live.state["state"].get(slot.names[0]), inner):
                    m.report.missing[shown(inner)] = (
                        "a parameter of the optimizer, but not of the saved one"
                    )
                continue
            if live.state.meta.get("ordered") and name != there:
                m.misfit(
                    path,
                    f"keeps one state for all its parameters, and {name} has changed its place",
                )
                return [], None
            if where[name] != i and inner in m.selection:
                m.report.misshapen[shown(inner)] = (
                    f"saved in parameter group {where[name]}, and now in group {i}"
                )
                moved = True
            pairs.append((slot, name))
    if not m.pure:
        paired = {name for _, name in pairs}
        for name in where:
            if name not in paired and (inner := (*path, "state", name)) in m.selection:
                m.report.extra[shown(inner)] = (
                    "a parameter of the saved optimizer, but not of this one"
                )
    for i in range(min(len(groups), len(live.groups)), max(len(groups), len(live.groups))):
        if (inner := (*path, "param_groups", i)) in m.selection and (
            i >= len(groups) or not m.pure
        ):
            side = m.report.missing if i >= len(groups) else m.report.extra
            side[shown(inner)] = f"saved {len(groups)} parameter groups, wanted {len(live.groups)}"
    return pairs, moved


def _options(
    m: Matcher, old: Mapping[Any, Any], saved: Children, path: Path
) -> dict[Hashable, Build]:
    """A group's saved options come back; any others keep the values that they were built with."""
    builds = {key: given(value) for key, value in old.items()}
    for key, value in saved.items():
        if key not in _AS_BUILT:
            builds[key] = m.replace(old.get(key, ABSENT), value, (*path, key))
    return builds


def _role(slot: Slot, note: Mapping[str, Any] | None, key: Path, spec: Spec) -> str:
    role = note and note.get("roles", {}).get(text(key))
    if role:
        return str(role)
    if key == ("step",):
        return "replicated"
    return (
        "elementwise"
        if spec.shape == slot.spec.shape or str(key[0]).startswith(_MOMENTS)
        else "replicated"
    )


def _misfit(
    m: Matcher, slot: Slot, entry: Mapping[Any, Any], note: Mapping[str, Any] | None, path: Path
) -> str | None:
    """Why the saved state of a parameter does not fit it, if it does not."""
    shapes_checked = False
    for key, leaf in walk(entry, lambda node: isinstance(node, ByRank)):
        if (*path, *key) not in m.selection:
            continue
        role = leaf.policy if isinstance(leaf, ByRank) else None
        if is_array(leaf):
            spec = as_source(leaf, (*path, *key)).spec
            role = _role(slot, note, key, spec)
            if role == "elementwise" and spec.shape != slot.spec.shape:
                return f"its {text(key)} was saved as {spec}, and the parameter is {slot.spec}"
            shapes_checked |= role == "elementwise"
        sharding = slot.spec.sharding and slot.spec.sharding.to_json()
        if role == "local" and (note or {}).get("sharding") != sharding:
            return f"its {text(key)} belongs to one shard, and the parameter is sharded in another way now"
    if note and not shapes_checked and note.get("shape") != list(slot.spec.shape):
        return f"saved for a parameter of shape {note.get('shape')}, and this one is {slot.spec}"
    return None


def _dtype(slot: Slot, note: Mapping[str, Any] | None, saved: DType) -> DType:
    """A moment that had its parameter's dtype follows the parameter; any other keeps its own."""
    wanted = slot.spec.dtype
    if not (is_float(saved) and is_float(wanted)):
        return saved
    followed = note.get("dtype") == dtype_name(saved) if note else saved.itemsize < wanted.itemsize
    return wanted if followed else saved


def _allocate(
    m: Matcher,
    live: LiveOptimizer,
    slot: Slot,
    note: Mapping[str, Any] | None,
    depth: int,
    source: Any,
    path: Path,
) -> Build | None:
    saved, key = as_source(source, path), path[depth:]
    role = _role(slot, note, key, saved.spec)
    dtype = _dtype(slot, note, saved.spec.dtype) if role == "elementwise" else saved.spec.dtype
    target = live.make(slot, key, Spec(saved.spec.shape, dtype), role, saved.kind)
    if target is None:
        return None
    held = hold(target, path)
    if not m.fits(held.spec, held, source, path):
        return given(ABSENT)
    if role != "elementwise" and not m.pure:  # arrays that were one stay one
        return m.fills.new(source, path, partial(writable, target), held.spec).result
    return m.fills.into(target, source, path, empty_like if m.pure else writable).result
