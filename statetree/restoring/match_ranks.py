"""Matches state that differs by rank, at the world size that saved it or at another."""

from typing import TYPE_CHECKING, Any

from ..arrays.local import as_local, as_source, is_array
from ..sharding.ranks import ByRank, PerRank
from ..tree.nodes import children, rebuild, walk
from ..tree.paths import Path
from ..tree.plain import is_long
from .steps import ABSENT, Keep, Node, Step

if TYPE_CHECKING:
    from .match import Allocate, Matcher


def own_value(matcher: "Matcher", source: Any, path: Path) -> Any:
    """This rank's value if `source` differs by rank; ABSENT, and reported, if it has none."""
    if isinstance(source, PerRank):
        return source.value
    if not isinstance(source, ByRank):
        return source
    index = own_index(matcher, source)
    if index is not None:
        return source.values[index]
    first = next(source.values[i] for i in source.which if i is not None)
    if not matcher.selected(first, path):
        return first
    saved, now = len(source), matcher.positions[-1][1]
    if source.policy == "small":
        matcher.warn(f"These differed between the {saved} ranks that saved; all get rank 0's", path)
        return first
    counts = f"saved for each of {saved} ranks, and there {'is' if now == 1 else 'are'} {now} now"
    if source.policy == "local":
        matcher.misfit(path, f"belongs to one shard: {counts}")
    else:
        fix = 'wrap it, or its object, in PerRank(..., resize="keep" or a function)'
        matcher.misfit(path, f"{counts}; {fix}")
    return ABSENT


def own_index(matcher: "Matcher", source: ByRank) -> int | None:
    """This rank's place among the saved values, or None at another world size."""
    return next((source.which[at] for at, size in matcher.positions if size == len(source)), None)


def replace_by_rank(
    matcher: "Matcher", old: Any, source: ByRank | PerRank, path: Path, allocate: "Allocate | None"
) -> Step:
    """This rank's value. A plain `load` keeps it marked, or gives all at another world size."""
    policy = source.policy if isinstance(source, ByRank) else "own"
    keep_marked = matcher.pure and old is ABSENT and policy != "small"
    if keep_marked and isinstance(source, ByRank) and own_index(matcher, source) is None:
        values = enumerate(source.values)
        return Node(source, {i: matcher.replace(ABSENT, value, path) for i, value in values})
    mine = own_value(matcher, source, path)
    if mine is ABSENT:
        return Keep(old)
    step = matcher.replace(old, mine, path, allocate)
    return Node(PerRank(None), {"value": step}) if keep_marked and policy == "own" else step


def match_per_rank(matcher: "Matcher", target: PerRank, source: Any, path: Path) -> Step:
    if source is ABSENT:
        return matcher.missing(target, path)
    resize = target.resize
    if (
        resize is not None
        and matcher.selected(source, path)
        and (saved := _at_another_world_size(matcher, source))
    ):
        if not callable(resize):
            matcher.report.loaded = True
            if target.warning:
                matcher.warn(target.warning.format(len(saved)), path)
            return Keep(target)
        source = resize([matcher.load(value) for value in saved])
    source = own_value(matcher, source, path)
    if source is ABSENT:
        return Keep(target)
    value = target.value
    reshaped = is_array(value) and not (
        is_array(source) and as_source(source).spec.shape == as_local(value).spec.shape
    )
    # A rank's own array may have any shape.
    step = (matcher.replace if reshaped else matcher.match)(value, source, path)
    return Node(target, {"value": step}, in_place=not matcher.pure)


def _at_another_world_size(matcher: "Matcher", source: Any) -> list[Any] | None:
    """Every saving rank's value, if `source` or a part of it was saved for another count."""
    parts = walk(source, lambda node: isinstance(node, ByRank) or is_long(node))
    found = next((node for _, node in parts if isinstance(node, ByRank)), None)
    if found is None or own_index(matcher, found) is not None:
        return None
    return [_of_rank(source, rank) for rank in range(len(found))]


def _of_rank(node: Any, rank: int) -> Any:
    if isinstance(node, ByRank):
        return node[rank]
    below = None if is_long(node) else children(node)
    if below is None:
        return node
    return rebuild(node, {key: _of_rank(child, rank) for key, child in below.items()})
