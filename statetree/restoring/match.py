"""Matches a tree with a source: chooses the step for each node, and walks plain containers."""

from collections import deque
from typing import Any

from ..arrays.jobs import run_jobs
from ..arrays.local import is_array
from ..sharding.ranks import ByRank, PerRank
from ..sharding.spec import Spec
from ..tree.nodes import Children, children, is_keyed, rebuild, refill, unwrap
from ..tree.paths import Path, Selection, shown
from ..tree.states import ModelState, OptimizerState, State
from ..tree.values import Unstorable, encode_value
from .match_arrays import match_array, new_array
from .match_live import match_live
from .match_names import keyed_like
from .match_ranks import match_per_rank, own, replace_by_rank
from .match_saved import as_saved
from .matching import ABSENT, Allocate, Build, Matching, built, given, has_places


class Matcher(Matching):
    def match(self, target: Any, source: Any, path: Path = ()) -> Build:
        target, source = unwrap(target), unwrap(source)
        if isinstance(target, PerRank):
            return match_per_rank(self, target, source, path)
        if type(source) is ByRank or isinstance(source, PerRank):
            source = own(self, source, path)
            if source is ABSENT:
                return given(target)
        if isinstance(target, Spec) or is_array(target):
            return match_array(self, target, source, path)
        live = self.open_live(target)
        if live is not None or isinstance(target, ModelState):
            return match_live(self, target, live, source, path)
        if isinstance(target, OptimizerState) and not self.pure and self.selected(target, path):
            raise TypeError(
                f"{shown(path)} is a captured optimizer, a record of one moment that cannot be "
                "restored into. Put the optimizer itself in the tree."
            )
        if source is ABSENT:
            return self.missing(target, path)
        below = children(target)
        if below is None and path in self.selection:
            _require_plain(target, path)
        if below is None or self._is_placeholder(target, path):
            build = self.replace(target, source, path)
            return build if self.pure else lambda: _pour(build(), target, self.poured)
        return self._container(target, below, source, path)

    def replace(self, old: Any, source: Any, path: Path, allocate: Allocate | None = None) -> Build:
        source = unwrap(source)
        live = None if old is ABSENT else self.open_live(old)
        # A live object is filled, unless it is of a leaf type: that is a value like any other.
        if isinstance(old, PerRank) or (live is not None and "type" not in live.state.meta):
            return self.match(old, source, path)
        if is_array(source):
            if path not in self.selection:
                return given(old)
            return (allocate and allocate(source, path)) or new_array(self, old, source, path)
        if type(source) is ByRank or isinstance(source, PerRank):
            return replace_by_rank(self, old, source, path, allocate)
        return as_saved(self, old, source, path, allocate)

    def load(self, source: Any) -> Any:
        inner = Matcher(self.open_live, Selection(), self.rank, self.seats, pure=True)
        build = inner.replace(ABSENT, source, ())
        inner.settle().judge("the source", (), strict=True, pure=True)
        run_jobs(inner.fills.jobs())
        inner.fills.finish()
        return build()

    def _is_placeholder(self, target: Any, path: Path) -> bool:
        """Whether the container `target` is replaced whole, rather than matched key by key."""
        if isinstance(target, State):
            return self.pure and not target
        if is_keyed(target):
            # `like` selects at any depth, and the root is always strict.
            return not target if self.pure else bool(path) and not has_places(target, path)
        return type(target) in (list, tuple, deque) and not has_places(target, path)

    def _container(self, target: Any, below: Children, source: Any, path: Path) -> Build:
        saved = children(source)
        if saved is None:
            sort = "dict" if is_keyed(target) else type(target).__name__
            return self.other_sort(target, source, path, f"a {sort}")
        saved = keyed_like(target, below, source, saved)
        with self.inside(target, path):
            builds = {k: self.match(v, saved.get(k, ABSENT), (*path, k)) for k, v in below.items()}
        for key, child in saved.items():
            if key not in below:
                self.extra(child, (*path, key))
        return lambda: (rebuild if self.pure else refill)(target, built(builds))


def _require_plain(target: Any, path: Path) -> None:
    try:
        encode_value(target)
    except Unstorable:
        name = type(target).__name__
        raise TypeError(
            f"{shown(path)} is a {name}, which statetree cannot fill. Give it state_dict and "
            f"load_state_dict, or say how: statetree.register({name}, get=..., set=...)."
        ) from None


def _pour(value: Any, target: Any, poured: set[int]) -> Any:
    """`value`, held by the mutable containers of `target` wherever those are of its sort.

    Whoever keeps a reference to such a container then sees what was restored. Each is used once,
    since one empty list may stand at several paths.
    """
    if value is target or id(target) in poured:
        return value
    if type(value) is type(target) and type(value) in (set, bytearray):
        poured.add(id(target))
        target.clear()
        (target.update if type(target) is set else target.extend)(value)
        return target
    same_sort = type(value) is type(target) or (type(value) is dict and is_keyed(target))
    if not same_sort or (old := children(target)) is None:
        return value
    if any(getattr(value, a, None) != getattr(target, a, None) for a in _facts(target)):
        return value
    poured.add(id(target))
    new = children(value) or {}
    if not (is_keyed(target) or type(target) in (list, deque)) and new.keys() != old.keys():
        return value
    return refill(target, {k: _pour(v, old.get(k), poured) for k, v in new.items()})


def _facts(container: Any) -> tuple[str, ...]:
    """The attributes that a container has beside its children."""
    return {"deque": ("maxlen",), "OrderedDict": ("_metadata",)}.get(type(container).__name__, ())
