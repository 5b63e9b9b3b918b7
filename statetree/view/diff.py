"""`diff`: what differs between two trees."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..arrays.local import identity, is_array
from ..arrays.source import Array, Source
from ..ranks.world import find_world
from ..sharding.box import Box
from ..sharding.ranks import ByRank, PerRank
from ..tree.functions import require_used
from ..tree.nodes import Root, children, descend, unwrap
from ..tree.opaque import Opaque
from ..tree.outline import describe
from ..tree.paths import Globs, Path, Selection, shown, text
from ..tree.values import Unstorable, dumps, encode_value
from .scan import Pass, as_tree, ratio, readable, real, regions, scan, squares, strips
from .table import Record, Table

_ABSENT: Any = object()
_CHANGES = ("removed", "added", "reshaped", "changed", "unreadable")


class Diff(Table):
    """A row for each leaf that differs, worst first; falsy if there is none."""

    @property
    def added(self) -> list[str]:
        """The paths that only the second tree has."""
        return self._that_were("added")

    @property
    def removed(self) -> list[str]:
        """The paths that only the first tree has."""
        return self._that_were("removed")

    @property
    def reshaped(self) -> list[str]:
        """The paths of arrays whose shape differs, or that are an array on one side only."""
        return self._that_were("reshaped")

    @property
    def changed(self) -> list[str]:
        """The paths whose values or dtype differ."""
        return self._that_were("changed")

    def _that_were(self, change: str) -> list[str]:
        return [row["path"] for row in self if row["change"] == change]

    def _caption(self) -> str:
        counts = Counter(self.column("change"))
        return ", ".join(f"{counts[c]:,} {c}" for c in _CHANGES if counts[c]) or "No differences"


class _Gap(NamedTuple):
    """Between some values: how many differ, by how much at most, and two sums of squares."""

    differing: int
    largest: float
    squares: float
    reference: float


def diff(
    a: Any, b: Any, only: Globs = None, *, skip: Globs = None, rtol: float = 0.0, atol: float = 0.0
) -> Diff:
    """What differs from `a` to `b`, each a path or any tree, however they are sharded.

    The table has a row for each leaf that was removed, added, reshaped or changed, in that order.
    Changed arrays come worst first, then changed plain values. `largest` is `max(abs(a - b))`,
    `relative` is `norm(a - b) / norm(a)`, and `differing` counts elements.

    Elements are equal as in `np.isclose(a, b, rtol, atol, equal_nan=True)`. Without a tolerance,
    another dtype is a change too. Of a live, sharded tree, this rank's part is compared.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"Tolerances cannot be negative, got rtol={rtol} and atol={atol}.")
    selection, compare = Selection(only, skip), partial(_gap, rtol, atol)
    trees = as_tree(a), as_tree(b)
    live = not all(isinstance(tree, Root) for tree in trees)
    pairs = [pair for pair in _pairs(*trees, live) if pair[0] in selection]
    require_used(selection)
    rows, values, arrays = [], [], []
    passes: dict[Hashable, Pass] = {}
    for path, old, new in pairs:
        if change := _structural(old, new):
            rows.append(_row(path, change, old, new))
        elif is_array(old):
            arrays.append((key := (identity(old), identity(new)), path, old, new))
            passes[key] = Pass(_comparable(path, old, new), compare)
        elif found := _plain(path, old, new, rtol, atol):
            values.append(found)
    gaps = dict(zip(passes, map(_joined, scan("Comparing", [*passes.values()])), strict=True))
    changed = []
    for key, path, old, new in arrays:
        retyped = len({source.spec.dtype for source in passes[key].sources}) > 1
        if gaps[key].differing or (retyped and not (rtol or atol)):
            changed.append(_row(path, "changed", old, new, gaps[key]))
    changed.sort(key=lambda row: (-row["relative"], -row["largest"]))
    rows = sorted(rows + changed + values, key=lambda row: _CHANGES.index(row["change"]))
    return Diff(("path", "change", "largest", "relative", "differing", "a", "b"), rows)


def _pairs(
    a: Any, b: Any, live: bool, path: Path = (), above: tuple[int, ...] = ()
) -> Iterator[tuple[Path, Any, Any]]:
    """The leaves of both trees, side by side. An empty container counts as a leaf.

    A `live` tree has only this rank's values, so those are what it is compared with.
    """
    a, b = (side.value if isinstance(side, PerRank) else unwrap(side) for side in (a, b))
    if counts := [len(side) for side in (a, b) if isinstance(side, ByRank)]:
        world = find_world()
        ranks = [world.position] if live and counts == [len(world.ranks)] else range(max(counts))
        for rank in ranks:
            inner = (*path, rank) if len(ranks) > 1 else path
            yield from _pairs(_of_rank(a, rank), _of_rank(b, rank), live, inner, above)
        return
    ours, theirs = children(a), children(b)
    if not ours and not theirs:
        if ours is None or theirs is None:
            yield path, a, b
        return
    for side, below, pair in ((a, ours, (a, _ABSENT)), (b, theirs, (_ABSENT, b))):
        if below is None and side is not _ABSENT:  # a leaf on one side, a node on the other
            yield path, *pair
    above = descend(a if ours else b, path, above)
    ours, theirs = ours or {}, theirs or {}
    for key in {**ours, **theirs}:
        sides = ours.get(key, _ABSENT), theirs.get(key, _ABSENT)
        yield from _pairs(*sides, live, (*path, key), above)


def _of_rank(side: Any, rank: int) -> Any:
    if not isinstance(side, ByRank):
        return side
    return side[rank] if rank < len(side) and side.which[rank] is not None else _ABSENT


def _structural(a: Any, b: Any) -> str | None:
    if a is _ABSENT or b is _ABSENT:
        return None if a is b else "added" if a is _ABSENT else "removed"
    if isinstance(a, Opaque) or isinstance(b, Opaque):
        return "unreadable"
    if is_array(a) != is_array(b) or (is_array(a) and tuple(a.shape) != tuple(b.shape)):
        return "reshaped"
    return None


def _comparable(path: Path, a: Any, b: Any) -> list[Source]:
    sources = [readable(a, path), readable(b, path)]
    sizes = [sum(box.size for box in regions(some)) for some in (sources, sources[:1], sources[1:])]
    if any(sizes[0] < size < sources[0].spec.size for size in sizes[1:]):
        raise ValueError(
            f"This rank holds one part of {shown(path)} in the first tree and another in the "
            "second. Save one of them, and compare the other with its path."
        )
    return sources


def _plain(path: Path, a: Any, b: Any, rtol: float, atol: float) -> Record | None:
    try:
        if a is b or dumps(encode_value(a)) == dumps(encode_value(b)):
            return None
    except Unstorable:
        if type(a) is type(b) and a == b:
            return None
    numbers = [np.asarray(x) for x in (a, b) if isinstance(x, int | float | complex | np.number)]
    if len(numbers) < 2 or any(number.dtype.kind not in "iufc" for number in numbers):
        return _row(path, "changed", a, b)
    with np.errstate(all="ignore"):
        gap = _gap(rtol, atol, Box((), ()), *numbers)
    is_equal = not gap.differing and (rtol or atol or type(a) is type(b))
    return None if is_equal else _row(path, "changed", a, b, gap)


def _row(path: Path, change: str, a: Any, b: Any, gap: _Gap | None = None) -> Record:
    return {
        "path": text(path),
        "change": change,
        "largest": gap and gap.largest,
        "relative": gap and _relative(gap),
        "differing": gap and gap.differing,
        "a": None if a is _ABSENT else describe(a),
        "b": None if b is _ABSENT else describe(b),
    }


def _relative(gap: _Gap) -> float:
    relative = math.sqrt(ratio(gap.squares, gap.reference))
    return math.inf if math.isnan(relative) else relative


def _joined(gaps: list[_Gap]) -> _Gap:
    return _Gap(
        sum(gap.differing for gap in gaps),
        max((gap.largest for gap in gaps), default=0.0),
        sum(gap.squares for gap in gaps),
        sum(gap.reference for gap in gaps),
    )


def _gap(rtol: float, atol: float, _: Box, a: Array, b: Array) -> _Gap:
    return _joined([_strip_gap(rtol, atol, x, y) for x, y in strips(a, b)])


def _strip_gap(rtol: float, atol: float, a: Array, b: Array) -> _Gap:
    reference = squares(size := real(a))
    if not math.isfinite(reference):
        reference = squares(size[np.isfinite(size)])
    same = a == b
    if same.all():
        return _Gap(0, 0.0, 0.0, reference)
    distance = _distance(a, b)
    largest = float(distance.max())
    if not math.isfinite(largest):
        # A NaN or an infinity equals its like, and is infinitely far from anything else.
        distance[np.isnan(distance)] = math.inf
        distance[same | ((a != a) & (b != b))] = 0.0
        largest = float(distance.max())
    close = distance <= (atol + rtol * real(b).astype(np.float64) if rtol else atol)
    if rtol:
        close = (close & (distance < math.inf)) | (distance == 0)
    return _Gap(close.size - int(np.count_nonzero(close)), largest, squares(distance), reference)


def _distance(a: Array, b: Array) -> Array:
    """`abs(a - b)` in float64, with no overflow and no rounding of large integers before it."""
    common = np.result_type(a, b)
    if common.kind in "iu":
        low, high = np.minimum(a, b).astype(np.uint64), np.maximum(a, b).astype(np.uint64)
        return np.subtract(high, low).astype(np.float64)
    are_integers = a.dtype.kind in "iu" and b.dtype.kind in "iu"  # and no dtype holds both
    wide = object if are_integers else np.result_type(common, np.float64)
    return np.asarray(np.abs(np.subtract(a, b, dtype=wide)), np.float64)
