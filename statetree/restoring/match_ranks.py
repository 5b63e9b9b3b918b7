"""Matches state that differs by rank, at the rank count that saved it or at another."""

from typing import Any

from ..arrays.local import as_local, as_source, is_array
from ..sharding.ranks import ByRank, PerRank
from ..tree.nodes import children, rebuild, refill, walk
from ..tree.paths import Path
from .matching import ABSENT, Allocate, Build, Matching, given


def own(m: Matching, source: Any, path: Path) -> Any:
    """This rank's value if `source` differs by rank; ABSENT, and reported, if it has none."""
    if isinstance(source, PerRank):
        return source.value
    if not isinstance(source, ByRank):
        return source
    seat = _seat(m, source)
    if seat is not None:
        return source.values[seat]
    first = next(source.values[i] for i in source.which if i is not None)
    if not m.selected(first, path):
        return first
    saved, now = len(source), m.seats[-1][1]
    if source.policy == "small":
        m.warn(f"These differed between the {saved} ranks that saved; all get rank 0's", path)
        return first
    counts = f"saved for each of {saved} ranks, and there {'is' if now == 1 else 'are'} {now} now"
    if source.policy == "local":
        m.misfit(path, f"belongs to one shard: {counts}")
    else:
        fix = 'wrap it, or its object, in PerRank(..., resize="keep" or a function)'
        m.misfit(path, f"{counts}; {fix}")
    return ABSENT


def _seat(m: Matching, source: ByRank) -> int | None:
    """This rank's place among the saved values, or None at another rank count."""
    return next((source.which[at] for at, size in m.seats if size == len(source)), None)


def replace_by_rank(
    m: Matching, old: Any, source: ByRank | PerRank, path: Path, allocate: Allocate | None
) -> Build:
    """This rank's value. A plain `load` keeps it marked, or gives all at another rank count."""
    policy = source.policy if isinstance(source, ByRank) else "own"
    keep_marked = m.pure and old is ABSENT and policy != "small"
    if keep_marked and isinstance(source, ByRank) and _seat(m, source) is None:
        builds = [m.replace(ABSENT, value, path) for value in source.values]
        return lambda: ByRank((build() for build in builds), source.which, policy)
    mine = own(m, source, path)
    if mine is ABSENT:
        return given(old)
    build = m.replace(old, mine, path, allocate)
    return (lambda: PerRank(build())) if keep_marked and policy == "own" else build


def match_per_rank(m: Matching, target: PerRank, source: Any, path: Path) -> Build:
    if source is ABSENT:
        return m.missing(target, path)
    resize = target.resize
    if resize is not None and m.selected(source, path) and (saved := _at_another_count(m, source)):
        if not callable(resize):
            m.report.loaded = True
            if target.warning:
                m.warn(target.warning.format(len(saved)), path)
            return given(target)
        source = resize([m.load(value) for value in saved])
    source = own(m, source, path)
    if source is ABSENT:
        return given(target)
    value = target.value
    reshaped = is_array(value) and not (
        is_array(source) and as_source(source).spec.shape == as_local(value).spec.shape
    )
    # A rank's own array may have any shape.
    build = (m.replace if reshaped else m.match)(value, source, path)
    return lambda: (rebuild if m.pure else refill)(target, {"value": build()})


def _at_another_count(m: Matching, source: Any) -> list[Any] | None:
    """Every saving rank's value, if `source` or a part of it was saved for another count."""
    parts = walk(source, lambda node: isinstance(node, ByRank))
    found = next((node for _, node in parts if isinstance(node, ByRank)), None)
    if found is None or _seat(m, found) is not None:
        return None
    return [_of_rank(source, rank) for rank in range(len(found))]


def _of_rank(node: Any, rank: int) -> Any:
    if isinstance(node, ByRank):
        return node[rank]
    below = children(node)
    if below is None:
        return node
    return rebuild(node, {key: _of_rank(child, rank) for key, child in below.items()})
