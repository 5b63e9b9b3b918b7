"""Matches models and other live objects with a source. Optimizers have a file of their own."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from ..arrays.held import as_source, is_array
from ..live import Live, LiveModel, LiveOptimizer
from ..tree.nodes import Children, children, is_keyed
from ..tree.outline import describe
from ..tree.paths import Path, shown
from ..tree.states import ModelState, ObjectState, OptimizerState, State
from .match import ABSENT, Build, Matcher, built, given
from .match_optimizer import match_optimizer


def match_live(m: Matcher, target: Any, live: Live | None, source: Any, path: Path) -> Build:
    """`target` is a live object that was opened as `live`, or a captured model or optimizer."""
    state: State = target if live is None else live.state
    if isinstance(state, OptimizerState) and live is None and not m.pure:
        raise TypeError(
            f"{shown(path)} is a captured optimizer, a record of one moment that cannot be restored "
            "into. Put the optimizer itself in the tree."
        )
    if source is ABSENT:
        return m.missing(target, path)
    if isinstance(state, ObjectState) and live is not None:
        return _object(m, target, live, source, path)
    if not is_keyed(source):
        return m.misfit(path, f"saved {describe(source)}, wanted a {state.tag}", target)
    if isinstance(live, LiveOptimizer):
        return match_optimizer(m, target, live, source, path)
    if isinstance(state, ModelState):
        return _model(m, target, state, live if isinstance(live, LiveModel) else None, source, path)
    return m.container(state, dict(state), source, path)


def _model(
    m: Matcher, target: Any, state: ModelState, live: LiveModel | None, source: Any, path: Path
) -> Build:
    saved = children(source) or {}
    versions = (
        source.meta.get("versions")
        if isinstance(source, State)
        else getattr(source, "_metadata", None)
    )
    versions = versions or state.meta.get("versions", {})
    adapted = _adapted(m, state, live, saved, versions, path)
    builds: dict[Hashable, Build] = {}
    restored = []
    for name, leaf in state.items():
        inner, entry = (*path, name), saved.get(name, ABSENT)
        if name in adapted:
            continue
        if is_array(leaf) and state.notes.get(name) != "extra":
            member = state.members.get(name)
            builds[name] = m.match(member.leaf if member and not m.pure else leaf, entry, inner)
        elif entry is ABSENT:
            builds[name] = m.missing(leaf, inner)
        else:
            builds[name] = m.replace(leaf, entry, inner)
            if live is None and state.members and not m.pure:
                m.warn(
                    "A captured model cannot hand extra state to its module; it is in the result only",
                    inner,
                )
        if (
            entry is not ABSENT
            and m.selected(leaf, inner)
            and shown(inner) not in m.report.misshapen
        ):
            restored.append(name)
    for name in saved:
        if name in adapted:
            builds[name] = m.replace(ABSENT, saved[name], (*path, name))
            restored.append(name)
        elif name not in state:
            m.extra(saved[name], (*path, name))
    if m.pure:
        return lambda: ModelState(built(builds), state.meta, state.notes)
    if live is None:
        return lambda: ModelState(built(builds), state.meta, state.notes, state.members)

    def put() -> Any:
        if restored:
            live.put(
                ModelState(built({name: builds[name] for name in restored}), {"versions": versions})
            )
        for name in live.unfilled():
            m.warn("Nothing filled these, so they are still on the meta device", (*path, name))
        return target

    m.before.append(partial(live.prepare, restored))
    return put


def _adapted(
    m: Matcher,
    state: ModelState,
    live: LiveModel | None,
    saved: Children,
    versions: Any,
    path: Path,
) -> set[str]:
    """The names that do not match, but that the model upgrades by itself when it loads them."""
    if live is None or m.pure or state.keys() == saved.keys():
        return set()
    specs = {
        name: as_source(entry).spec if is_array(entry) else entry
        for name, entry in saved.items()
        if isinstance(name, str) and (*path, name) in m.selection
    }
    return live.adapts([name for name in state if name not in saved], specs, versions)


def _object(m: Matcher, target: Any, live: Live, source: Any, path: Path) -> Build:
    """An object is the judge of its own state, unless that was saved from another class."""
    state = live.state
    if not isinstance(source, ObjectState):
        if state.meta.get("boxed"):
            source = ObjectState({"value": source}, {"boxed": True})
        elif not is_keyed(source):
            return m.misfit(
                path,
                f"saved {describe(source)}, wanted the state of a {state.meta['class']}",
                target,
            )
        else:
            versions = getattr(source, "meta", {}).get("versions") or getattr(
                source, "_metadata", None
            )
            source = ObjectState(source, {"versions": versions} if versions else {})
    if not m.selected(source, path):
        return given(target)
    saved_class, keys = source.meta.get("class"), state.keys()
    if keys != source.keys() and saved_class != state.meta["class"] and keys and source:
        if saved_class is not None or keys.isdisjoint(source):
            why = f"saved from a {saved_class or 'dict'}, whose keys are not those of a {state.meta['class']}"
            return m.misfit(path, why, target)
    if "type" in state.meta and m.pure:
        return m.replace(
            ABSENT, ObjectState(source, source.meta | {"type": state.meta["type"]}), path
        )
    before = len(m.report.misshapen)
    meta = {key: value for key, value in source.meta.items() if key != "type"}
    build = m.replace(state, ObjectState(source, meta), path)
    if len(m.report.misshapen) > before:
        return given(target)  # half of an object's state would be worse than none
    return build if m.pure else lambda: live.put(build())
