"""Matches arrays: checks shapes and dtypes, and notes which memory is filled from where."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from ..arrays.indexing import LARGE
from ..arrays.kinds import NUMPY, ArrayKind, kind_named, require_kind
from ..arrays.local import LocalArray, as_local, as_source, has_data, identity, is_array, local
from ..arrays.source import Source, same_values
from ..sharding.box import Box
from ..sharding.spec import Shard, Spec, can_cast
from ..tree.paths import Path, shown
from .steps import ABSENT, Fill, Keep, NewArray, Step, Tied

if TYPE_CHECKING:
    from .match import Matcher


class Fills:
    """The arrays that a restore will fill: each once, however many names it has."""

    def __init__(self) -> None:
        self.all: list[Fill] = []
        self.by_target: dict[Hashable, Fill] = {}
        self.in_place = False
        self.dropped: set[str] = set()  # the paths of ties that stay as they are
        self._new: dict[Hashable, Fill] = {}
        self._ties: list[tuple[Hashable, Path, Source, Any]] = []
        self.targets: list[Any] = []  # all that were seen: identities hold only while they live

    def tie(self, target: Any, kind: ArrayKind | None = None) -> Hashable:
        """What `by_target` knows `target` by; None if it cannot be written to."""
        if isinstance(target, Source) or not (kind := kind or require_kind(local(target))).mutable:
            return None
        self.targets.append(target)
        return identity(target) if type(target) is Shard else kind.identity(target)

    def into(self, fill: Fill, tie: Hashable) -> Fill:
        """Fill a target in place. Of tied targets the first is filled, and the rest must agree."""
        first = self.by_target.setdefault(tie, fill)
        if first is fill:
            self.all.append(fill)
            self.in_place = True
        else:
            self._ties.append((tie, fill.path, fill.source, fill.target))
        return first

    def new(self, fill: Fill, like: Hashable, tie: Hashable = None) -> Fill:
        """Fill a new array: one for each `like` of a tied source. It stands for the tie `tie`."""
        first = self._new.setdefault((saved_identity(fill.source), like), fill)
        if first is fill:
            self.all.append(fill)
        if tie is not None:
            self.by_target.setdefault(tie, first)
        return first

    def drop_conflicts(self) -> list[tuple[Path, Path]]:
        """Leave unfilled each array that has two names in the tree, and two values in the source.

        Gives those pairs of names.
        """
        differ = [
            saved_identity(source) != saved_identity(first := self.by_target[tie].source)
            and not same_values(first, source, as_local(target).held_boxes())
            for tie, _, source, target in self._ties
        ]
        gone = {each[0] for each, differs in zip(self._ties, differ, strict=True) if differs}
        self.dropped = {shown(path) for tie, path, *_ in self._ties if tie in gone}
        self.dropped |= {shown(self.by_target[tie].path) for tie in gone}
        pairs = [
            (path, self.by_target[tie].path)
            for (tie, path, *_), differs in zip(self._ties, differ, strict=True)
            if differs
        ]
        if unfilled := {self.by_target.pop(tie) for tie in gone}:
            self.all = [fill for fill in self.all if fill not in unfilled]
        return pairs


def saved_identity(source: Source) -> Hashable:
    return identity(source.array) if isinstance(source, LocalArray) else id(source)


def match_array(
    matcher: "Matcher",
    target: Any,
    source: Any,
    path: Path,
    in_model: bool = False,
    kind: ArrayKind | None = None,
) -> Step:
    """Fill the array `target`, or a new one like it.

    One array at two paths is a tie, and any one name fills it. But where `target` itself is not
    written to, it is only a pattern, and may stand for two values unless it is `in_model`.
    """
    if isinstance(target, Spec | Source):
        return _from_spec(matcher, target, source, path)
    fills, is_selected = matcher.fills, path in matcher.selection
    tie = fills.tie(target, kind) if in_model or not matcher.pure else None
    is_unfilled = source is ABSENT or not is_selected
    if is_unfilled and tie is None:
        return matcher.missing(target, path)
    saved = None if is_unfilled else check_fit(matcher, as_local(target, path, kind), source, path)
    if saved is None:
        if not in_model and not has_data(target):  # a live model names its own
            matcher.maybe_meta.append((path, target))
        if is_unfilled and is_selected:
            matcher.lacking.append((tie, path))
        return Tied(tie, target) if is_unfilled else Keep(target)
    if tie is None or matcher.pure:
        return fills.new(Fill(path, saved, target, copy=matcher.pure), tie or id(target), tie)
    return fills.into(Fill(path, saved, target, kind=kind), tie)


def _from_spec(matcher: "Matcher", target: Spec | Source, source: Any, path: Path) -> Step:
    if isinstance(target, Source) and not matcher.pure:
        raise TypeError(
            f"{shown(path)} is a lazy array, which is read-only. restore takes the tree first and "
            "the checkpoint second."
        )
    if source is ABSENT or path not in matcher.selection:
        return matcher.missing(target, path)
    spec = target if isinstance(target, Spec) else Spec(target.spec.shape, target.spec.dtype)
    saved = check_fit(matcher, spec, source, path)
    return Keep(target) if saved is None else _fill_new(matcher, spec, saved, None, path)


def new_array(matcher: "Matcher", old: Any, source: Any, path: Path) -> Step:
    """A new array with the saved shape and dtype, on the device of `old` and sharded as it is."""
    saved = as_source(source, path)
    like, held = old, _local_or_none(old)
    if held is None and saved is not source and isinstance(saved, LocalArray):
        like, held = source, saved  # a copy of an array in memory lives where that does
    if held is not None and (like is source or isinstance(like, Shard) or held.spec.sharding):
        if check_fit(matcher, held, source, path) is None:
            return Keep(old)
        return matcher.fills.new(Fill(path, saved, like, copy=True), held.spec)
    spec = Spec(saved.spec.shape, saved.spec.dtype)
    if check_fit(matcher, spec, source, path) is None:
        return Keep(old)
    like = like if held is not None and held.kind == saved.kind else None
    return _fill_new(matcher, spec, saved, like, path)


def fill_made(
    matcher: "Matcher", target: Any, source: Any, path: Path, in_place: bool, scope: Hashable
) -> Step:
    """Fill an array that a bridge has handed out, which with `in_place` may be a live one.

    Other targets that have one spec, one `scope` and a tied source become one array.
    """
    held = as_local(target, path)
    saved = check_fit(matcher, held, source, path)
    if saved is None:
        return Keep(ABSENT)
    if in_place and not matcher.pure:
        return matcher.fills.into(Fill(path, saved, target), matcher.fills.tie(target))
    return matcher.fills.new(Fill(path, saved, target, copy=matcher.pure), (scope, held.spec))


def _local_or_none(old: Any) -> LocalArray | None:
    if not is_array(old) or isinstance(old, Source):
        return None
    try:
        return as_local(old)
    except TypeError:  # such as the parameter of a lazy module, which has no shape yet
        if isinstance(old, Shard) or hasattr(local(old), "placements"):
            raise
        return None


def check_fit(
    matcher: "Matcher", wanted: LocalArray | Spec, source: Any, path: Path
) -> Source | None:
    """`source` as a `Source`, if it can fill this rank's part of `wanted`; else it is reported."""
    spec = wanted if isinstance(wanted, Spec) else wanted.spec
    is_lazy = isinstance(source, Source)
    if not (is_lazy or is_array(source)):
        matcher.other_type(None, source, path, spec)
        return None
    saved: Source = source if is_lazy else as_local(source, path)
    dtype = saved.spec.dtype
    if saved.spec.shape != spec.shape or not (dtype == spec.dtype or can_cast(dtype, spec.dtype)):
        matcher.misfit(path, f"saved {saved.spec}, wanted {spec}")
        return None
    if not is_lazy:
        if not has_data(source):
            raise ValueError(f"{shown(path)} of the source is on the meta device, and has no data.")
        if isinstance(wanted, LocalArray):
            boxes = list(wanted.held_boxes())
        else:
            whole = [Box.whole(spec.shape)]
            boxes = spec.sharding.boxes(spec.shape, matcher.rank) if spec.sharding else whole
        if box := next((box for box in boxes if saved.lacks(box)), None):
            why = "which this rank does not hold in the source; go through a checkpoint"
            matcher.misfit(path, f"needs {box}, {why}")
            return None
    matcher.report.loaded = True
    return saved


def _fill_new(matcher: "Matcher", spec: Spec, saved: Source, like: Any, path: Path) -> Fill:
    """An array of `spec`: of the kind and on the device of `like`, else as it was saved."""
    kind = kind_named(saved.kind) if like is None else require_kind(like)
    if kind is None:
        matcher.warn(f"{saved.kind} is not installed, so these are NumPy arrays", path)
    region = None
    if spec.sharding is not None:
        nothing = Box.whole((0,) * len(spec.sharding.space(spec.shape)))
        region, *others = spec.sharding.regions(spec.shape, matcher.rank) or [nothing]
        if others:
            raise ValueError(
                f"{shown(path)}: {spec!r} gives rank {matcher.rank} several boxes, and a Shard "
                "holds one."
            )
    elif spec.nbytes >= LARGE:
        saved.probe()
    return matcher.fills.new(Fill(path, saved, NewArray(spec, kind or NUMPY, like, region)), spec)
