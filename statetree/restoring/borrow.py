"""Fills the arrays that an object's `state_dict` gives where they lie, which spares a second copy.

The object's loader still has the last word: it is passed its own arrays, now full.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any

from ..arrays.local import LocalArray, as_local, as_source, has_data, identity, is_array, local
from ..arrays.source import Source
from ..sharding.ranks import ByRank
from ..tree.nodes import children, walk
from ..tree.paths import Path
from ..tree.plain import is_long
from .match_arrays import Fills, check_fit, saved_identity
from .match_ranks import own_index
from .steps import Done, Fill, Keep, PutModel, RestorePlan, Step, Tied

if TYPE_CHECKING:
    from .match import Allocate, Matcher


@dataclass(eq=False)
class Borrowed(Step):
    """An array of an object's state. `settle` decides whether it is filled, or a new one is."""

    fill: Fill

    def run(self, done: Done) -> Any:
        return self.fill.run(done)


def borrower(matcher: "Matcher", state: Any, path: Path, first: "Allocate | None") -> "Allocate":
    """Gives the step of each saved array that `state` has in its shape and dtype.

    `first` is asked before.
    """
    held = {at: leaf for at, leaf in walk(state, is_long, path) if is_array(leaf)}

    def allocate(source: Any, at: Path) -> Step | None:
        if first and (step := first(source, at)):
            return step
        if (mine := _fillable(held.get(at))) is None:
            return None
        saved = as_source(source, at)
        if (saved.spec.shape, saved.spec.dtype) != (mine.spec.shape, mine.spec.dtype):
            return None
        if saved.kind != mine.kind:
            return None
        if check_fit(matcher, mine, source, at) is None:
            return Keep(held[at])
        matcher.borrowed.append(Borrowed(Fill(at, saved, held[at])))
        return matcher.borrowed[-1]

    return allocate


def _fillable(array: Any) -> LocalArray | None:
    if array is None or isinstance(array, Source) or not has_data(array):
        return None
    if getattr(local(array), "grad_fn", None) is not None:  # it would keep its old history
        return None
    try:
        found = as_local(array)
    except TypeError:
        return None
    return found if found.array_kind.mutable else None


def settle(borrowed: list[Borrowed], fills: Fills) -> None:
    """Add the fills of `borrowed`, in place only where that overwrites no other value.

    A new object often holds one tensor twice, or the model's own as its "best weights" so far.
    """
    sources = [fill.source for fill in (*fills.all, *(each.fill for each in borrowed))]
    taken = {identity(array)[0] for array in fills.targets}
    taken |= {identity(source.array)[0] for source in sources if type(source) is LocalArray}
    filled: dict[Hashable, list[Fill]] = {}
    by_target = dict(fills.by_target)
    for each in borrowed:
        fill, tie = each.fill, identity(each.fill.target)
        first = by_target.get(tie)
        if first and not first.copy and saved_identity(first.source) == saved_identity(fill.source):
            each.fill = first
            continue
        fills.all.append(fill)
        if first or tie[0] in taken:
            fill.copy = True
        else:
            by_target[tie] = fill
            filled.setdefault(tie[0], []).append(fill)
    for views in filled.values():
        if len(views) > 1:
            _copy_overlapping(views)
    fills.in_place |= bool(filled)


def _copy_overlapping(views: list[Fill]) -> None:
    """Of views of one memory, leave in place those that are known to lie apart."""
    extents = {fill: extent for fill in views if (extent := _extent(as_local(fill.target)))}
    end = 0
    for fill in sorted(views, key=lambda fill: extents.get(fill, (0, 0))):
        if fill in extents and extents[fill][0] >= end:
            end = extents[fill][1]
        else:
            fill.copy = True


def _extent(array: LocalArray) -> tuple[int, int] | None:
    """The addresses between which an array on the host lies."""
    data = array.parts[0].data if len(array.parts) == 1 else None
    view = array.array_kind.view(data) if is_array(data) else None
    if view is None or not view.size:
        return None
    reach = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
    start = view.ctypes.data + sum(min(0, each) for each in reach)
    return start, start + sum(map(abs, reach)) + view.itemsize


def may_refuse(matcher: "Matcher", state: Any, saved: Any) -> bool:
    """Whether `saved` differs from an object's `state` in a way that its loader may raise for.

    State that is made lazily is empty or `None` so far, which is no such difference.
    """
    if type(saved) is ByRank and (index := own_index(matcher, saved)) is not None:
        saved = saved.values[index]
    if is_array(state):
        return not is_array(saved) or getattr(saved, "shape", None) != _shape(state)
    if is_long(state) or not (mine := children(state)):
        return False
    theirs = children(saved) or {}
    if any(map(is_array, mine.values())) and mine.keys() != theirs.keys():
        return True
    if isinstance(state, Mapping) and mine.keys() - theirs.keys():
        return True
    return any(may_refuse(matcher, mine[key], theirs[key]) for key in mine.keys() & theirs.keys())


def _shape(array: Any) -> tuple[int, ...] | None:
    try:
        return tuple(as_source(array).spec.shape)
    except TypeError:  # such as the parameter of a lazy module
        return None


def split(plan: RestorePlan, first: list[Step]) -> tuple[RestorePlan, RestorePlan]:
    """`plan` as two: one that reads what the steps `first` need, and one that reads the rest."""
    steps = [step for each in first for step in _below(each)]
    needed = {
        plan.ties.get(step.tie) if type(step) is Tied else step
        for step in steps
        if type(step) in (Fill, Tied)
    }
    models = [step for step in steps if type(step) is PutModel]
    return (
        replace(plan, fills=[fill for fill in plan.fills if fill in needed], models=models),
        replace(plan, fills=[fill for fill in plan.fills if fill not in needed]),
    )


def _below(step: Step) -> Iterator[Step]:
    yield step
    is_leaf = type(step) in (Fill, Keep, Tied) or not is_dataclass(step)
    for field in () if is_leaf else fields(step):  # type: ignore[arg-type]
        value = getattr(step, field.name)
        for each in value.values() if type(value) is dict else [value]:
            if isinstance(each, Step):
                yield from _below(each)
