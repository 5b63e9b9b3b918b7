"""Loads nodes and plain values as they were saved: here the source decides the structure."""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from ..arrays.kinds import kind_named
from ..arrays.local import is_array
from ..live.registry import maker
from ..tree.codec import class_name, ungroup
from ..tree.nodes import Children, children, is_keyed, rebuild
from ..tree.opaque import Opaque
from ..tree.paths import Path
from ..tree.states import Group, ObjectState
from ..tree.values import TorchValue
from .match_names import keyed_like
from .matching import ABSENT, Allocate, Build, Matching, built, given


def as_saved(m: Matching, old: Any, source: Any, path: Path, allocate: Allocate | None) -> Build:
    """`Matching.replace` for a `source` that is no array, and is the same on every rank."""
    saved = children(source)
    below = (None if old is ABSENT or is_array(old) else children(old)) or {}
    if not any([m.selected(source, path), *(m.selected(v, (*path, k)) for k, v in below.items())]):
        return given(old)
    if saved is None:
        return _leaf(m, old, source, path)
    m.report.loaded |= not saved
    for node in (old, *below.values()):
        if is_dataclass(type(node)) or (isinstance(node, tuple) and hasattr(node, "_fields")):
            m.classes.setdefault(class_name(type(node)), type(node))
    if isinstance(source, Group):
        saved = keyed_like(old, below, source, saved)
    with m.inside(source, path):
        builds = {
            key: m.replace(below.get(key, ABSENT), child, (*path, key), allocate)
            for key, child in saved.items()
        }
    for key, child in below.items():
        if key not in saved and not m.selected(child, (*path, key)):
            builds[key] = given(child)
    if isinstance(source, ObjectState) and "type" in source.meta:
        return _leaf_type(m, source, builds, path)
    return lambda: _node(old, source, built(builds), m.classes)


def _leaf(m: Matching, old: Any, source: Any, path: Path) -> Build:
    if isinstance(source, Opaque):
        if not (m.pure and source.loadable):
            return m.misfit(path, f"saved as {source}", old)
        m.warn("statetree does not read these pickled objects, so they are placeholders", path)
    m.report.loaded = True
    return partial(_plain, source)


def _plain(value: Any) -> Any:
    if isinstance(value, TorchValue):
        kind_named("torch")
        return value.resolve()
    return copy.copy(value) if isinstance(value, set | bytearray) else value


def _node(old: Any, source: Any, new: Children, classes: Mapping[str, type[Any]]) -> Any:
    """A node over `new`, of the type that `source` was saved from if that can be had."""
    if not isinstance(source, Group):
        return rebuild(source, new)
    if source.meta.get("text_keys") and type(old) is Counter:
        return Counter(new)
    node = ungroup(source, new, classes)
    if type(node) is dict and source.meta.get("class") == class_name(type(old)):
        if is_keyed(old) or list(new) == list(children(old) or ()):
            return rebuild(old, new)
    if isinstance(node, defaultdict) and isinstance(old, defaultdict):
        node.default_factory = old.default_factory
    return node


def _leaf_type(
    m: Matching, source: ObjectState, builds: Mapping[Hashable, Build], path: Path
) -> Build:
    make = maker(source.meta["type"])
    if make is None:
        m.warn("Their types are not registered, so these are loaded as their state", path)
        return lambda: source.with_children(built(builds))
    return lambda: make(source.with_children(built(builds)).unwrap())
