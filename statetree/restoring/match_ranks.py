"""Matches state that differs by rank, at the world size that saved it or at another."""

import re
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

from ..arrays.local import as_local, as_source, is_array
from ..arrays.source import same_values
from ..sharding.box import Box
from ..sharding.ranks import ByRank, PerRank
from ..tree.nodes import children, rebuild, walk
from ..tree.paths import Path, shown
from ..tree.plain import is_long
from ..tree.states import Group, ObjectState
from .report import UNCLAIMED
from .steps import ABSENT, Keep, Node, Step

if TYPE_CHECKING:
    from .match import Allocate, Matcher

FIRST_DP_KEY = "dp_rank_0"
_DP_KEY = re.compile(r"dp_rank_\d+")
_PEERS_DIFFERED = (
    "These differed between ranks with the same data-parallel rank; all get the first one's"
)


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
    counts += " in its group" * matcher.in_group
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
    if (part := dp_part(matcher, old, source, path)) is not source:
        return Keep(old) if part is ABSENT else matcher.replace(old, part, path, allocate)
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
    if isinstance(source, ByRank) and source.places:
        source = _by_place(matcher, source, target._place, path)
    outer = matcher.positions, matcher.in_group, matcher.chosen_by
    if target._place:
        matcher.positions, matcher.in_group = [target._place], True
    step = _match_value(matcher, target, source, path)
    matcher.positions, matcher.in_group, matcher.chosen_by = outer
    return step


def _match_value(matcher: "Matcher", target: PerRank, source: Any, path: Path) -> Step:
    resize = target.resize
    if isinstance(source, ByRank | PerRank):
        matcher.chosen_by = "rank"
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
        source, matcher.chosen_by = resize([matcher.load(value) for value in saved]), "resize"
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


def _by_place(
    matcher: "Matcher", source: ByRank, place: tuple[int, int] | None, path: Path
) -> ByRank | PerRank:
    """This rank's own value if it stands where it did; else a value for each place in the group."""
    assert source.places
    size, places = source.places
    for at, count in matcher.positions:
        if count == len(source) and place in (None, (places[at], size)):
            if source.which[at] is not None:
                return PerRank(source[at])
    holders: dict[int | None, list[int]] = {}
    for saved_at, index in zip(places, source.which, strict=True):
        if index is not None:
            holders.setdefault(saved_at, []).append(index)
    mine, now = place or matcher.positions[-1]
    if now == size and mine in holders:
        _warn_if_different(matcher, [source.values[index] for index in holders[mine]], path)
    which = [holders[at][0] if at in holders else None for at in range(size)]
    return ByRank(source.values, which, "own")


def _warn_if_different(matcher: "Matcher", values: list[Any], path: Path) -> None:
    if matcher.selected(values[0], path) and not all(same(values[0], x) for x in values[1:]):
        matcher.warn(_PEERS_DIFFERED, path)


def same(a: Any, b: Any) -> bool:
    """Whether two saved trees hold the same values. Their arrays are read."""
    if a is b:
        return True
    if is_array(a) and is_array(b):
        x, y = as_source(a), as_source(b)
        return x.spec.shape == y.spec.shape and same_values(x, y, [Box.whole(x.spec.shape)])
    left, right = children(a), children(b)
    if left is None or right is None:
        return type(a) is type(b) and (a == b or repr(a) == repr(b) == "nan")
    return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)


def _at_another_world_size(matcher: "Matcher", source: Any) -> list[Any] | None:
    """Every saving rank's value, if `source` or a part of it was saved for another count."""
    if isinstance(source, PerRank):
        return None
    parts = walk(source, lambda node: isinstance(node, ByRank) or is_long(node))
    found = next((node for _, node in parts if isinstance(node, ByRank)), None)
    if found is not None:
        count = len(found) if own_index(matcher, found) is None else 0
    else:  # a loader's state is equal on all ranks, and yet belongs to their number
        parts = walk(source, lambda node: _may_be_loader(node) or is_long(node))
        counts = [node.meta.get("world_size") for _, node in parts if _may_be_loader(node)]
        count = next((n for n in counts if type(n) is int and not matcher.is_world_size(n)), 0)
    return [_of_rank(source, rank) for rank in range(count)] or None


def _may_be_loader(node: Any) -> bool:
    return isinstance(node, ObjectState) or (type(node) is Group and "world_size" in node.meta)


def dp_keys(node: Any) -> list[Hashable]:
    """The keys under which torchtitan and others keep each data-parallel rank's state."""
    keys = node if isinstance(node, dict) else ()
    return [key for key in keys if type(key) is str and _DP_KEY.fullmatch(key)]


def dp_part(matcher: "Matcher", state: Any, source: Any, path: Path) -> Any:
    """What `source` has for the one `dp_rank_<i>` key of `state`, whichever rank saved that.

    ABSENT, and reported, if it has other such keys only. Otherwise `source` itself.
    """
    by_rank = source if type(source) is ByRank and source.policy != "own" else None
    saved = by_rank.values if by_rank else [source]
    if not isinstance(state, dict) or not all(map(dp_keys, saved)) or len(dp_keys(state)) != 1:
        return source
    (key,) = dp_keys(state)
    if not matcher.selected(state, path):
        return source
    others = {other: None for value in saved for other in dp_keys(value) if other != key}
    holders = [value for value in saved if key in value]
    if not holders:
        why = f"saved for a data-parallel size of {len(others)}, without {key}"
        matcher.report.misshapen[shown(path)] = why
        return ABSENT
    # Each key is extra unless some rank takes it, which only the ranks together can tell.
    for other in () if matcher.pure or matcher.is_alone else others:
        if (*path, other) in matcher.selection:
            matcher.report.extra[shown((*path, other))] = UNCLAIMED
    index = own_index(matcher, by_rank) if by_rank else None
    if index is not None and key in saved[index]:
        holders = [saved[index]]
    _warn_if_different(matcher, holders, path)
    mine: Mapping[Any, Any] = holders[0]
    if others.keys().isdisjoint(mine):
        return mine
    return rebuild(mine, {name: value for name, value in mine.items() if name not in others})


def _of_rank(node: Any, rank: int) -> Any:
    if isinstance(node, ByRank):
        return node[rank]
    below = None if is_long(node) else children(node)
    if below is None:
        return node
    return rebuild(node, {key: _of_rank(child, rank) for key, child in below.items()})
