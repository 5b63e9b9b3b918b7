"""Matches models and other live objects with a source. Optimizers have files of their own."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

from ..arrays.local import as_source, has_data, is_array
from ..live.protocol import Live, LiveModel, LiveOptimizer
from ..sharding.ranks import ByRank, PerRank
from ..tree.nodes import Children, children, is_keyed
from ..tree.paths import Path, shown
from ..tree.states import ModelState, ObjectState, State
from ..tree.wrappers import match_keys, match_versions
from .match_arrays import match_array
from .match_names import keyed_like
from .match_optimizer import match_optimizer
from .match_ranks import own
from .matching import ABSENT, STILL_META, Build, Matching, built, given


def match_live(m: Matching, target: Any, live: Live | None, source: Any, path: Path) -> Build:
    """`target` is a live object that was opened as `live`, or a captured model."""
    if isinstance(live, LiveModel) and not m.pure:
        m.after.append(lambda: _name_unfilled(m, live, path))
    if source is ABSENT:
        return m.missing(target, path)
    if live is not None and isinstance(live.state, ObjectState):
        return _object(m, target, live, source, path)
    is_optimizer = isinstance(live, LiveOptimizer)
    if not is_keyed(source):
        return m.other_sort(target, source, path, "an optimizer" if is_optimizer else "a model")
    if isinstance(live, LiveOptimizer):
        return match_optimizer(m, target, live, source, path)
    if isinstance(live, LiveModel) and not m.pure:
        return _live_model(m, target, live, source, path)
    return _captured_model(m, target if live is None else live.state, source, path)


def _name_unfilled(m: Matching, live: LiveModel, path: Path) -> None:
    for name in live.unfilled():
        m.warn(STILL_META, (*path, name))


def _captured_model(m: Matching, state: Any, source: Any, path: Path) -> Build:
    saved, _ = _saved_model(source, state)
    builds = _entries(m, state, saved, set(), path)
    if m.pure:
        return lambda: ModelState(built(builds), state.meta, state.notes)
    for name in state if state.members else ():
        if state.notes.get(name) == "extra" and name in saved and (*path, name) in m.selection:
            text = (
                "A captured model cannot hand extra state to its module; it is in the result only"
            )
            m.warn(text, (*path, name))
    m.after.append(lambda: _after_captured(m, state, path))
    return lambda: ModelState(built(builds), state.meta, state.notes, state.members)


def _after_captured(m: Matching, state: ModelState, path: Path) -> None:
    for changed in {member.changed for member in state.members.values() if member.changed}:
        changed()
    for name, leaf in state.items():
        leaf = state.members[name].leaf if name in state.members else leaf
        if is_array(leaf) and not has_data(leaf):
            m.warn(STILL_META, (*path, name))


def _live_model(m: Matching, target: Any, live: LiveModel, source: Any, path: Path) -> Build:
    state = live.state
    saved, versions = _saved_model(source, state)
    adapted = _adapted(m, live, saved, versions or {}, path)
    if versions is None:  # as good as new, but for the modules that had to upgrade their entries
        old = {name.rpartition(".")[0] for name in adapted}
        versions = {k: v for k, v in state.meta.get("versions", {}).items() if k not in old}
    builds = _entries(m, state, saved, adapted, path)
    restored: list[str] = []

    def prepare() -> None:
        # Only now is it known which ties are in conflict, and stay as they are.
        refused = m.report.misshapen.keys() | m.fills.dropped
        for name in builds:
            inner = (*path, name)
            if name in saved and m.selected(saved[name], inner):
                if not refused or shown(inner) not in refused:
                    restored.append(str(name))
        live.prepare(restored)

    def put() -> Any:
        if restored:
            entries = built({name: builds[name] for name in restored})
            _put(live, ModelState(entries, {"versions": versions}), path)
        return target

    m.before.append(prepare)
    return put


def _saved_model(source: Any, state: ModelState) -> tuple[Children, Mapping[str, Any] | None]:
    """The entries of `source` by canonical name, and its modules' versions if it has them."""
    saved, versions = children(source) or {}, _versions(source)
    if isinstance(source, ModelState):
        return saved, versions
    versions = versions and match_versions(versions, state.meta.get("versions", {}))
    names = match_keys(saved, state)
    return {names[key]: entry for key, entry in saved.items()}, versions


def _versions(source: Any) -> Mapping[str, Any] | None:
    found = source.meta.get("versions") if isinstance(source, State) else None
    return found or (getattr(source, "_metadata", None) if type(source) is OrderedDict else None)


def _entries(
    m: Matching, state: ModelState, saved: Children, adapted: set[str], path: Path
) -> dict[Hashable, Build]:
    builds: dict[Hashable, Build] = {}
    for name, leaf in state.items():
        if name in adapted:
            continue
        inner, entry = (*path, name), saved.get(name, ABSENT)
        if state.notes.get(name) == "extra":  # its module decides what fits
            builds[name] = (
                m.missing(leaf, inner) if entry is ABSENT else m.replace(leaf, entry, inner)
            )
            continue
        if name in state.members and not m.pure:
            leaf = state.members[name].leaf
        if not is_array(leaf):
            builds[name] = m.match(leaf, entry, inner)
        elif type(entry) in (ByRank, PerRank) and (entry := own(m, entry, inner)) is ABSENT:
            builds[name] = given(leaf)
        else:
            builds[name] = match_array(m, leaf, entry, inner, in_model=True)
    for name, entry in saved.items():
        if name in adapted:
            builds[name] = m.replace(ABSENT, entry, (*path, name))
        elif name not in state:
            m.extra(entry, (*path, name))
    return builds


def _adapted(
    m: Matching, live: LiveModel, saved: Children, versions: Mapping[str, Any], path: Path
) -> set[str]:
    """The names that do not fit, but that the model upgrades by itself when it loads them."""
    state = live.state
    odd = [
        name
        for name, leaf in state.items()
        if name not in saved
        or (name in state.members and getattr(saved[name], "shape", leaf.shape) != leaf.shape)
    ]
    if not odd and len(saved) == len(state):
        return set()
    specs = {
        name: as_source(entry).spec if is_array(entry) else entry
        for name, entry in saved.items()
        if isinstance(name, str) and (*path, name) in m.selection
    }
    return live.adapts([name for name in odd if (*path, name) in m.selection], specs, versions)


def _object(m: Matching, target: Any, live: Live, source: Any, path: Path) -> Build:
    """An object is the judge of its own state, unless that was saved from another class."""
    state = live.state
    if not isinstance(source, ObjectState):
        if state.meta.get("boxed"):
            source = ObjectState({"value": source}, {"boxed": True})
        elif is_keyed(source):
            saved = keyed_like(state, dict(state), source, children(source) or {})
            source = ObjectState(saved, {"versions": v} if (v := _versions(source)) else {})
        else:
            return m.other_sort(target, source, path, f"the state of a {state.meta['class']}")
    if not m.selected(source, path):
        return given(target)
    if why := _other_class(source, state) or live.misfit(source):
        m.report.misshapen[shown(path)] = why
        return given(target)
    meta = {key: value for key, value in source.meta.items() if key != "type"}
    if "type" in state.meta and m.pure:
        return m.replace(state, ObjectState(source, meta | {"type": state.meta["type"]}), path)
    before = len(m.report.misshapen)
    build = m.replace(state, ObjectState(source, meta), path)
    if len(m.report.misshapen) > before:
        return given(target)  # half of an object's state would be worse than none
    return build if m.pure else lambda: _put(live, build(), path)


def _other_class(saved: ObjectState, state: State) -> str | None:
    theirs, ours = saved.meta.get("class"), state.meta["class"]
    if theirs == ours or not saved or not state or saved.keys() == state.keys():
        return None
    if theirs is None and not state.keys().isdisjoint(saved):
        return None  # another library's file names no class
    return f"saved from a {theirs or 'dict'}, whose keys are not those of a {ours}"


def _put(live: Live, state: State, path: Path) -> Any:
    try:
        return live.put(state)
    except Exception as error:
        error.add_note(f"This came from {shown(path)}, as it took its saved state.")
        raise
