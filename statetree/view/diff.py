"""`diff`: what differs between two trees."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..arrays.local import identity, is_array
from ..arrays.source import Array, Source, widened
from ..ranks.world import find_world
from ..sharding.box import Box
from ..sharding.ranks import ByRank, PerRank
from ..storage.reader import StoredArray
from ..tree.models import model_leaves
from ..tree.nodes import Children, Root, children, fold, unwrap
from ..tree.opaque import Opaque
from ..tree.outline import describe
from ..tree.paths import Globs, Path, Selection, shown, text
from ..tree.values import Unstorable, dumps, encode_value
from .logged import LOG
from .scan import Pass, as_real, as_tree, ratio, regions, require_source, scan, strips, sum_squares
from .table import Record, Table

_Pair = tuple[Path, Any, Any]

_ABSENT: Any = object()
_CHANGES = ("removed", "added", "reshaped", "changed", "unreadable")


class Diff(Table):
    """A row for each leaf that differs, worst first; falsy if there is none.

    When it is shown, the rows whose paths are in `model` come first, in a group of their own.
    """

    def __init__(
        self, columns: Iterable[str], rows: Iterable[Record], model: Collection[str] = ()
    ) -> None:
        super().__init__(columns, rows)
        self._model = model

    @property
    def added(self) -> list[str]:
        """The paths that only the second tree has."""
        return self._paths_with("added")

    @property
    def removed(self) -> list[str]:
        """The paths that only the first tree has."""
        return self._paths_with("removed")

    @property
    def reshaped(self) -> list[str]:
        """The paths of arrays whose shape differs, or that are an array on one side only."""
        return self._paths_with("reshaped")

    @property
    def changed(self) -> list[str]:
        """The paths whose values or dtype differ."""
        return self._paths_with("changed")

    def _paths_with(self, change: str) -> list[str]:
        return [row["path"] for row in self if row["change"] == change]

    def _caption(self) -> str:
        return _counted(self)

    def _with_rows(self, rows: Iterable[Record]) -> "Diff":
        return Diff(self.columns, rows, self._model)

    def _groups(self) -> dict[str, list[Record]]:
        model = [row for row in self if row["path"] in self._model]
        rest = [row for row in self if row["path"] not in self._model]
        rest.sort(key=lambda row: row["path"].startswith(LOG))  # it grows at every step
        if not (model and rest):
            return super()._groups()
        return {f"Model: {_counted(model)}": model, f"Outside the model: {_counted(rest)}": rest}


def _counted(rows: Iterable[Record]) -> str:
    counts = Counter(row["change"] for row in rows)
    return ", ".join(f"{counts[c]:,} {c}" for c in _CHANGES if counts[c]) or "No differences"


class _Difference(NamedTuple):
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
    `relative` is `norm(a - b) / norm(a)`, and `differing` counts elements. Printed, the table has
    the model's rows first, in a group of their own.

    Elements are equal as in `np.isclose(a, b, rtol, atol, equal_nan=True)`. Without a tolerance,
    another dtype is a change too. Of a live, sharded tree, this rank's part is compared.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"Tolerances cannot be negative, got rtol={rtol} and atol={atol}.")
    selection, compare = Selection(only, skip), partial(_compare, rtol, atol)
    trees = as_tree(a), as_tree(b)
    live = not all(isinstance(tree, Root) for tree in trees)
    pairs = [pair for pair in _pairs(*trees, live) if pair[0] in selection]
    selection.require_used()
    rows, values, arrays = [], [], []
    passes: dict[Hashable, list[Pass]] = {}
    for path, old, new in pairs:
        if change := _structural_change(old, new):
            rows.append(_row(path, change, old, new))
        elif is_array(old):
            arrays.append((key := (identity(old), identity(new)), path, old, new))
            passes[key] = _passes(_comparable(path, old, new), compare)
        elif found := _compare_values(path, old, new, rtol, atol):
            values.append(found)
    results = iter(scan("Comparing", [each for some in passes.values() for each in some]))
    deltas = {
        key: _merge_differences([delta for _ in some for delta in next(results)])
        for key, some in passes.items()
    }
    changed = []
    for key, path, old, new in arrays:
        retyped = len({source.spec.dtype for source in passes[key][0].sources}) > 1
        if deltas[key].differing or (retyped and not (rtol or atol)):
            changed.append(_row(path, "changed", old, new, deltas[key]))
    changed.sort(key=lambda row: (-row["relative"], -row["largest"]))
    rows = sorted(rows + changed + values, key=lambda row: _CHANGES.index(row["change"]))
    leaves = {path for tree in trees for path in model_leaves(tree)} if rows else set()
    model = {text(p) for p, *_ in pairs if any(p[:n] in leaves for n in range(len(p), 0, -1))}
    return Diff(("path", "change", "largest", "relative", "differing", "a", "b"), rows, model)


def _pairs(a: Any, b: Any, live: bool) -> list[_Pair]:
    """The leaves of both trees, side by side. An empty container counts as a leaf.

    A `live` tree has only this rank's values, so those are what it is compared with.
    """

    def pair(*sides: Any) -> list[Any]:
        """One node of the walk. Where only one rank counts, its values stand at this path."""
        found = [side.value if isinstance(side, PerRank) else unwrap(side) for side in sides]
        ranks = _ranks(found, live)
        return pair(*(_of_rank(side, ranks[0]) for side in found)) if len(ranks) == 1 else found

    def expand(_: Path, sides: list[Any]) -> Children | None:
        if ranks := _ranks(sides, live):
            return {rank: pair(*(_of_rank(side, rank) for side in sides)) for rank in ranks}
        ours, theirs = (children(side) or {} for side in sides)
        keys = {**ours, **theirs}
        return {key: pair(ours.get(key, _ABSENT), theirs.get(key, _ABSENT)) for key in keys} or None

    def on_leaf(path: Path, sides: list[Any]) -> list[_Pair]:
        return [(path, sides[0], sides[1])] if None in map(children, sides) else []

    def on_node(path: Path, sides: list[Any], below: dict[Hashable, list[_Pair]]) -> list[_Pair]:
        found = [each for pairs in below.values() for each in pairs]
        if _ranks(sides, live):
            return found
        # A leaf on one side, with a node on the other, was removed or added.
        old, new = (side if children(side) is None else _ABSENT for side in sides)
        return found if old is new else [(path, old, new), *found]

    return fold(pair(a, b), on_leaf, on_node, expand)


def _ranks(sides: list[Any], live: bool) -> Sequence[int]:
    """The ranks to compare, if a side differs by rank."""
    counts = [len(side) for side in sides if isinstance(side, ByRank)]
    if counts and live and counts == [len((world := find_world()).ranks)]:
        return [world.position]
    return range(max(counts, default=0))


def _of_rank(side: Any, rank: int) -> Any:
    if not isinstance(side, ByRank):
        return side
    return side[rank] if rank < len(side) and side.which[rank] is not None else _ABSENT


def _structural_change(a: Any, b: Any) -> str | None:
    if a is _ABSENT or b is _ABSENT:
        return None if a is b else "added" if a is _ABSENT else "removed"
    if isinstance(a, Opaque) or isinstance(b, Opaque):
        return "unreadable"
    if is_array(a) != is_array(b) or (is_array(a) and tuple(a.shape) != tuple(b.shape)):
        return "reshaped"
    return None


def _comparable(path: Path, a: Any, b: Any) -> list[Source]:
    sources = [require_source(a, path), require_source(b, path)]
    sizes = [sum(box.size for box in regions(some)) for some in (sources, sources[:1], sources[1:])]
    if any(sizes[0] < size < sources[0].spec.size for size in sizes[1:]):
        raise ValueError(
            f"This rank holds one part of {shown(path)} in the first tree and another in the "
            "second. Save one of them, and compare the other with its path."
        )
    return sources


def _passes(sources: list[Source], compare: Callable[..., _Difference]) -> list[Pass]:
    """Stored objects whose hashes agree are not compared."""
    a, b = sources
    if not (isinstance(a, StoredArray) and isinstance(b, StoredArray)):
        return [Pass(sources, compare)]
    ours, theirs = a.hashes(), b.hashes()
    same = [box for box in ours if ours[box] == theirs.get(box)]
    if not same:
        return [Pass(sources, compare)]
    others = [box for box in ours if ours[box] != theirs.get(box)]
    # If the array has changed, one side of the rest is still read, for the norm in `relative`.
    rest = Pass([a], lambda box, values: compare(box, values, values), same if others else [])
    return [Pass(sources, compare, others), rest]


def _compare_values(path: Path, a: Any, b: Any, rtol: float, atol: float) -> Record | None:
    try:
        if a is b or dumps(encode_value(a)) == dumps(encode_value(b)):
            return None
    except Unstorable:
        if type(a) is type(b) and a == b:
            return None
    scalars = [np.asarray(x) for x in (a, b) if isinstance(x, int | float | complex | np.generic)]
    numbers = [widened(scalar) for scalar in scalars]
    if len(numbers) < 2 or any(number.dtype.kind not in "iufc" for number in numbers):
        return _row(path, "changed", a, b)
    with np.errstate(all="ignore"):
        delta = _compare(rtol, atol, Box((), ()), *numbers)
    is_equal = not delta.differing and (rtol or atol or type(a) is type(b))
    return None if is_equal else _row(path, "changed", a, b, delta)


def _row(path: Path, change: str, a: Any, b: Any, delta: _Difference | None = None) -> Record:
    return {
        "path": text(path),
        "change": change,
        "largest": delta and delta.largest,
        "relative": delta and _relative(delta),
        "differing": delta and delta.differing,
        "a": None if a is _ABSENT else describe(a),
        "b": None if b is _ABSENT else describe(b),
    }


def _relative(delta: _Difference) -> float:
    relative = math.sqrt(ratio(delta.squares, delta.reference))
    return math.inf if math.isnan(relative) else relative


def _merge_differences(deltas: list[_Difference]) -> _Difference:
    return _Difference(
        sum(delta.differing for delta in deltas),
        max((delta.largest for delta in deltas), default=0.0),
        sum(delta.squares for delta in deltas),
        sum(delta.reference for delta in deltas),
    )


def _compare(rtol: float, atol: float, _: Box, a: Array, b: Array) -> _Difference:
    return _merge_differences([_compare_strip(rtol, atol, x, y) for x, y in strips(a, b)])


def _compare_strip(rtol: float, atol: float, a: Array, b: Array) -> _Difference:
    reference = sum_squares(size := as_real(a))
    if not math.isfinite(reference):
        reference = sum_squares(size[np.isfinite(size)])
    same = a == b
    if same.all():
        return _Difference(0, 0.0, 0.0, reference)
    distance = _distance(a, b)
    largest = float(distance.max())
    if not math.isfinite(largest):
        # A NaN or an infinity equals its like, and is infinitely far from anything else.
        distance[np.isnan(distance)] = math.inf
        distance[same | ((a != a) & (b != b))] = 0.0
        largest = float(distance.max())
    close = distance <= (atol + rtol * as_real(b).astype(np.float64) if rtol else atol)
    if rtol:
        close = (close & (distance < math.inf)) | (distance == 0)
    return _Difference(
        close.size - int(np.count_nonzero(close)), largest, sum_squares(distance), reference
    )


def _distance(a: Array, b: Array) -> Array:
    """`abs(a - b)` in float64, with no overflow and no rounding of large integers before it."""
    common = np.result_type(a, b)
    if common.kind in "iu":
        low, high = np.minimum(a, b).astype(np.uint64), np.maximum(a, b).astype(np.uint64)
        return np.subtract(high, low).astype(np.float64)
    are_integers = a.dtype.kind in "iu" and b.dtype.kind in "iu"  # and no dtype holds both
    wide = object if are_integers else np.result_type(common, np.float64)
    return np.asarray(np.abs(np.subtract(a, b, dtype=wide)), np.float64)
