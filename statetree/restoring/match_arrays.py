"""Matches arrays: checks shapes and dtypes, and notes which memory is filled from where."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..arrays.indexing import LARGE
from ..arrays.kinds import NUMPY, kind_named, require_kind
from ..arrays.local import (
    LocalArray,
    as_local,
    as_source,
    empty_like,
    has_data,
    is_array,
    local,
    writable,
)
from ..arrays.source import Source
from ..sharding.box import Box
from ..sharding.spec import Shard, Spec, can_cast
from ..tree.paths import Path, shown
from .fills import boxes_of
from .matching import ABSENT, STILL_META, Build, Matching, given


def match_array(m: Matching, target: Any, source: Any, path: Path, in_model: bool = False) -> Build:
    """Fill the array `target`, or a new one like it.

    One array at two paths is a tie, and any one name fills it. But where `target` itself is not
    written to, it is only a pattern, and may stand for two values unless it is `in_model`.
    """
    if isinstance(target, Spec | Source):
        return _from_spec(m, target, source, path)
    tie = m.fills.tie(target) if in_model or not m.pure else None
    if source is ABSENT or path not in m.selection:
        return _unfilled(m, target, tie, path, in_model)
    saved = fitting(m, as_local(target, path), source, path)
    if saved is None:
        return _kept(m, target, path, in_model)
    if tie is None or m.pure:
        make = partial(empty_like if m.pure else writable, target)
        return m.fills.new(source, saved, path, make, tie or id(target), tie).result
    return m.fills.into(target, tie, source, saved, path).result


def _unfilled(m: Matching, target: Any, tie: Any, path: Path, in_model: bool) -> Build:
    if tie is None:
        return m.missing(target, path)
    if path in m.selection:
        m.lacking.append((tie, path))
    kept = _kept(m, target, path, in_model)
    return lambda: fill.array if (fill := m.fills.by_target.get(tie)) else kept()


def _kept(m: Matching, target: Any, path: Path, in_model: bool) -> Build:
    if not in_model and not has_data(target):  # a live model names its own
        m.after.append(lambda: None if has_data(target) else m.warn(STILL_META, path))
    return given(target)


def _from_spec(m: Matching, target: Spec | Source, source: Any, path: Path) -> Build:
    if isinstance(target, Source) and not m.pure:
        raise TypeError(
            f"{shown(path)} is a lazy array, which is read-only. restore takes the tree first and "
            "the checkpoint second."
        )
    if source is ABSENT or path not in m.selection:
        return m.missing(target, path)
    spec = target if isinstance(target, Spec) else Spec(target.spec.shape, target.spec.dtype)
    saved = fitting(m, spec, source, path)
    if saved is None:
        return given(target)
    return m.fills.new(source, saved, path, _maker(m, spec, saved, None, path), spec).result


def new_array(m: Matching, old: Any, source: Any, path: Path) -> Build:
    """A new array with the saved shape and dtype, on the device of `old` and sharded as it is."""
    saved = as_source(source, path)
    like, held = old, _held(old)
    if held is None and saved is not source and isinstance(saved, LocalArray):
        like, held = source, saved  # a copy of an array in memory lives where that does
    if held is not None and (like is source or isinstance(like, Shard) or held.spec.sharding):
        if fitting(m, held, source, path) is None:
            return given(old)
        return m.fills.new(source, saved, path, partial(empty_like, like), held.spec).result
    spec = Spec(saved.spec.shape, saved.spec.dtype)
    if fitting(m, spec, source, path) is None:
        return given(old)
    like = like if held is not None and held.kind == saved.kind else None
    return m.fills.new(source, saved, path, _maker(m, spec, saved, like, path), spec).result


def _held(old: Any) -> LocalArray | None:
    if not is_array(old) or isinstance(old, Source):
        return None
    try:
        return as_local(old)
    except TypeError:  # such as the parameter of a lazy module, which has no shape yet
        if isinstance(old, Shard) or hasattr(local(old), "placements"):
            raise
        return None


def fitting(m: Matching, wanted: LocalArray | Spec, source: Any, path: Path) -> Source | None:
    """`source` as a `Source`, if it can fill this rank's part of `wanted`; else it is reported."""
    spec = wanted if isinstance(wanted, Spec) else wanted.spec
    if not is_array(source):
        m.other_sort(None, source, path, spec)
        return None
    saved = as_source(source, path)
    if saved.spec.shape != spec.shape or not can_cast(saved.spec.dtype, spec.dtype):
        m.misfit(path, f"saved {saved.spec}, wanted {spec}")
        return None
    if saved is not source:
        if not has_data(source):
            raise ValueError(f"{shown(path)} of the source is on the meta device, and has no data.")
        boxes = _boxes(wanted, m.rank) if isinstance(wanted, Spec) else boxes_of(wanted)
        if box := next((box for box in boxes if saved.lacks(box)), None):
            why = "which this rank does not hold in the source; go through a checkpoint"
            m.misfit(path, f"needs {box}, {why}")
            return None
    m.report.loaded = True
    return saved


def _boxes(spec: Spec, rank: int) -> list[Box]:
    return spec.sharding.boxes(spec.shape, rank) if spec.sharding else [Box.whole(spec.shape)]


def _maker(m: Matching, spec: Spec, saved: Source, like: Any, path: Path) -> Callable[[], Any]:
    """Makes an array of `spec`: of the kind and on the device of `like`, else as it was saved."""
    kind = kind_named(saved.kind) if like is None else require_kind(like)
    if kind is None:
        m.warn(f"{saved.kind} is not installed, so these are NumPy arrays", path)
    empty = (kind or NUMPY).empty
    if spec.sharding is None:
        if spec.nbytes >= LARGE:
            saved.probe()
        return partial(empty, spec, like)
    space = spec.sharding.space(spec.shape)
    regions = spec.sharding.regions(spec.shape, m.rank) or [Box.whole((0,) * len(space))]
    if len(regions) > 1:
        raise ValueError(
            f"{shown(path)}: {spec!r} gives rank {m.rank} several boxes, and a Shard holds one."
        )
    offset, shape = regions[0]
    place = offset[0] if spec.sharding.flat else offset
    part = Spec(shape, spec.dtype)
    return lambda: Shard(empty(part, like), spec.shape, place, sharding=spec.sharding)
