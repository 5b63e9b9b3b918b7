"""Matches a tree with a source, changing neither.

Each method gives a `Build`: a function to call once the arrays are filled, which puts the values
in their places and returns the restored subtree. What does not fit goes into the report.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from .. import registry
from ..arrays import pump
from ..arrays.held import as_source, empty_like, has_data, hold, is_array, writable
from ..arrays.kinds import NUMPY
from ..arrays.lazy import LARGE
from ..arrays.source import Source
from ..live import Live
from ..sharding.box import Box
from ..sharding.dtypes import can_cast
from ..sharding.ranks import ByRank, PerRank
from ..sharding.spec import Shard, Spec
from ..tree.codec import class_name, ungroup
from ..tree.nodes import Children, children, descend, is_keyed, rebuild, refill, unwrap, walk
from ..tree.outline import describe
from ..tree.paths import Path, Selection, shown
from ..tree.states import Group, ModelState, ObjectState, OptimizerState, State
from ..tree.values import TorchValue, Unstorable, encode_value
from .fills import Fills, boxes_of
from .report import Report

Build = Callable[[], Any]
# Takes a saved array and its path; gives its Build, or None to have it loaded whole.
Allocate = Callable[[Any, Path], Build | None]

ABSENT: Any = type("Absent", (), {"__slots__": ()})()


def given(value: Any) -> Build:
    return lambda: value


def built(builds: dict[Hashable, Build]) -> Children:
    values = ((key, build()) for key, build in builds.items())
    return {key: value for key, value in values if value is not ABSENT}


class Matcher:
    """`seats` are the `(position, rank count)` pairs that this process may stand for.

    `open_live` gives the `Live` of a live object and None for anything else, and `match_live`
    matches one. If `pure`, the tree is only a model for a new one.
    """

    def __init__(
        self,
        open_live: Callable[[Any], Live | None],
        match_live: Callable[["Matcher", Any, Live | None, Any, Path], Build],
        selection: Selection,
        rank: int,
        seats: Sequence[tuple[int, int]],
        pure: bool,
    ) -> None:
        self.open_live, self._match_live = open_live, match_live
        self.selection, self.rank, self.seats, self.pure = selection, rank, seats, pure
        self.report, self.fills = Report(), Fills()
        self.before: list[Callable[[], None]] = []  # run once everything fits, before any fill
        self.after: list[Callable[[], None]] = []  # run once everything is in place
        self.warnings: dict[str, list[str]] = {}  # each text, with the paths that it is about
        self.classes = dict(registry.CLASSES)
        self._unfilled: list[tuple[Any, Path]] = []
        self._refilled: set[int] = set()
        self._above: tuple[int, ...] = ()

    def warn(self, text: str, path: Path) -> None:
        self.warnings.setdefault(text, []).append(shown(path))

    def misfit(self, path: Path, why: str, kept: Any = ABSENT) -> Build:
        if path in self.selection:
            self.report.misshapen[shown(path)] = why
        return given(kept)

    def settle(self) -> Report:
        """Finish the report with what only the whole tree can tell: which ties are filled."""
        for path, first in list(self.fills.conflicts()):
            why = f"is tied to {shown(first)} in the tree, but the two were saved with different values"
            self.report.misshapen[shown(path)] = why
            self.fills.drop(first)
        for target, path in self._unfilled:
            if self.fills.of(target) is None:
                self.report.missing[shown(path)] = "wanted, but not in the checkpoint"
        self.report.used = sorted(self.selection.used)
        return self.report

    # The target decides the shape of the result.

    def match(self, target: Any, source: Any, path: Path = ()) -> Build:
        target, source = unwrap(target), unwrap(source)
        if isinstance(target, PerRank):
            return self._per_rank(target, source, path)
        if isinstance(source, ByRank | PerRank):
            source = self.own(source, path)
            if source is ABSENT:
                return given(target)
        if isinstance(target, Spec) or is_array(target):
            return self.array(target, source, path)
        live = self.open_live(target)
        if live is not None or isinstance(target, ModelState | OptimizerState):
            return self._match_live(self, target, live, source, path)
        if source is ABSENT:
            return self.missing(target, path)
        below = children(target)
        if below is None:
            self._require_plain(target, path)
            return self.replace(target, source, path)
        if self._is_placeholder(target, below, path):
            return self._placeholder(target, source, path)
        return self.container(target, below, source, path)

    def container(self, target: Any, below: Children, source: Any, path: Path) -> Build:
        saved = children(source)
        if saved is None:
            if not self.selection.everything and not self.selected(target, path):
                return given(target)
            why = f"saved {describe(source)}, wanted a {type(target).__name__}"
            self.report.misshapen[shown(path)] = why
            return given(target)
        if isinstance(source, list | tuple) and hasattr(target, "_fields"):
            saved = dict(zip(target._fields, source, strict=False)) | dict(
                list(saved.items())[len(below) :]
            )
        outer, self._above = self._above, descend(target, path, self._above)
        builds = {
            key: self.match(child, saved.get(key, ABSENT), (*path, key))
            for key, child in below.items()
        }
        self._above = outer
        for key in saved:
            if key not in below:
                self.extra(saved[key], (*path, key))
        return lambda: (rebuild if self.pure else refill)(target, built(builds))

    def _is_placeholder(self, target: Any, below: Children, path: Path) -> bool:
        if not (is_keyed(target) or type(target) in (list, tuple, deque)) or isinstance(
            target, State
        ):
            return False
        if self.pure and is_keyed(target):
            return not below  # `like` selects at any depth
        if not path and is_keyed(target):
            return False
        return not any(self.is_place(leaf) for _, leaf in walk(target, self.is_place, path))

    def is_place(self, node: Any) -> bool:
        """Whether `node` is filled, rather than replaced."""
        if type(node) in (int, float, str, bool, dict, list, tuple):
            return False
        return (
            isinstance(node, Spec | PerRank | State)
            or is_array(node)
            or bool(registry.bridge_of(node))
        )

    def _placeholder(self, target: Any, source: Any, path: Path) -> Build:
        build = self.replace(target, source, path)

        def put() -> Any:
            value = build()
            same_sort = type(value) is type(target) or (type(value) is dict and is_keyed(target))
            if self.pure or value is target or not same_sort or id(target) in self._refilled:
                return value
            if any(
                getattr(value, a, None) != getattr(target, a, None) for a in ("maxlen", "_metadata")
            ):
                return value
            self._refilled.add(id(target))  # one empty list may stand at several paths
            return refill(target, children(value) or {})

        return put

    def _require_plain(self, target: Any, path: Path) -> None:
        try:
            encode_value(target)
        except Unstorable:
            if path in self.selection:
                name = type(target).__name__
                raise TypeError(
                    f"{shown(path)} is a {name}, which statetree cannot fill. Give it state_dict and "
                    f"load_state_dict, or say how: statetree.register({name}, get=..., set=...)."
                ) from None

    def array(self, target: Any, source: Any, path: Path) -> Build:
        is_model = isinstance(target, Spec | Source)  # has no memory of its own
        if source is ABSENT or path not in self.selection:
            if is_model:
                return self.missing(target, path) if source is ABSENT else given(target)
            if path in self.selection:
                self._unfilled.append((target, path))
            return partial(self._result, target)
        if is_model:
            spec = (
                target if isinstance(target, Spec) else Spec(target.spec.shape, target.spec.dtype)
            )
            if not self.fits(spec, None, source, path):
                return given(target)
            return self.fills.new(
                source, path, self._maker(spec, as_source(source, path)), spec
            ).result
        held = hold(target, path)
        if not self.fits(held.spec, held, source, path):
            return given(target)
        self.fills.into(target, source, path, empty_like if self.pure else writable)
        return partial(self._result, target, self.fills.of(target))

    def _result(self, target: Any, fill: Any = None) -> Any:
        fill = fill or self.fills.of(target)
        return target if fill is None or fill.array is None else fill.array

    def fits(self, wanted: Spec, held: Any, source: Any, path: Path) -> bool:
        """Whether `source` can fill an array of `wanted`, of which `held` is this rank's part."""
        if not is_array(source):
            self.misfit(path, f"saved {describe(source)}, wanted {wanted}")
            return False
        saved = as_source(source, path)
        if saved.spec.shape != wanted.shape or not can_cast(saved.spec.dtype, wanted.dtype):
            self.misfit(path, f"saved {saved.spec}, wanted {wanted}")
            return False
        if not isinstance(source, Source):
            if not has_data(source):
                raise ValueError(
                    f"{shown(path)} is on the meta device in the source, so it has no data."
                )
            for box in boxes_of(held) if held else self._boxes(wanted):
                if saved.lacks(box):
                    why = f"needs {box}, which this rank does not hold in the source; go through a checkpoint"
                    self.misfit(path, why)
                    return False
        self.report.loaded = True
        return True

    def _boxes(self, spec: Spec) -> list[Box]:
        return (
            spec.sharding.boxes(spec.shape, self.rank) if spec.sharding else [Box.whole(spec.shape)]
        )

    def _maker(self, spec: Spec, source: Source, like: Any = None) -> Callable[[], Any]:
        """Makes an array of `spec`: of the kind and on the device of `like`, else as it was saved."""
        kind = registry.require_kind(like) if like is not None else registry.kind_named(source.kind)
        if kind is None:
            self.warn(f"{source.kind} is not installed, so these are NumPy arrays", ())
        if spec.nbytes >= LARGE and spec.sharding is None:
            source.probe()
        empty = (kind or NUMPY).empty
        if spec.sharding is None:
            return partial(empty, spec, like)
        space = spec.sharding.space(spec.shape)
        regions = spec.sharding.regions(spec.shape, self.rank) or [Box.whole((0,) * len(space))]
        if len(regions) > 1:
            raise ValueError(
                f"{spec!r} gives rank {self.rank} several boxes, and a Shard holds one."
            )
        offset, shape = regions[0]
        place = offset[0] if spec.sharding.flat else offset
        return lambda: Shard(
            empty(Spec(shape, spec.dtype), like), spec.shape, place, sharding=spec.sharding
        )

    # The source decides the shape of the result.

    def replace(self, old: Any, source: Any, path: Path, allocate: Allocate | None = None) -> Build:
        """Load `source` as it was saved, in place of `old`, which may be ABSENT.

        `old` lends its devices, shardings and classes, and stays wherever a path is not selected.
        """
        source = unwrap(source)
        if isinstance(old, PerRank) or (old is not ABSENT and self._is_filled_in_place(old)):
            return self.match(old, source, path)
        if isinstance(source, ByRank | PerRank):
            return self._replace_by_rank(old, source, path, allocate)
        if is_array(source):
            if path not in self.selection:
                return given(old)
            return (allocate and allocate(source, path)) or self._new_array(old, source, path)
        saved = children(source)
        if not saved:
            if path not in self.selection:
                return given(old)
            self.report.loaded = True
            if saved is None:
                return partial(_plain, source)
        below = children(old) if old is not ABSENT and not is_array(old) else None
        if below is not None:
            self._learn(old)
        builds: dict[Hashable, Build] = {}
        outer, self._above = self._above, descend(source, path, self._above)
        for key, child in saved.items():
            builds[key] = self.replace(
                (below or {}).get(key, ABSENT), child, (*path, key), allocate
            )
        self._above = outer
        for key, child in (below or {}).items():
            if key not in saved and not self.selected(child, (*path, key)):
                builds[key] = given(child)
        if saved and not self.selection.everything and not self.selected(source, path):
            return given(old)
        if isinstance(source, ObjectState) and "type" in source.meta:
            return self._leaf_type(source, builds, path)
        return partial(self._node, old, source, builds)

    def _is_filled_in_place(self, old: Any) -> bool:
        """Live objects are, but for leaf types: those are values, and the saved one stands."""
        live = self.open_live(old)
        return live is not None and "type" not in live.state.meta

    def _learn(self, old: Any) -> None:
        for node in (old, *(children(old) or {}).values()):
            if is_dataclass(node) or hasattr(node, "_fields"):
                self.classes.setdefault(class_name(type(node)), type(node))

    def _node(self, old: Any, source: Any, builds: dict[Hashable, Build]) -> Any:
        new = built(builds)
        if not isinstance(source, Group):
            return rebuild(source, new)
        if source.meta.get("class") == class_name(type(old)) and not is_keyed(old):
            if list(new) == list(children(old) or ()):
                return rebuild(old, new)
        node = ungroup(source, new, self.classes)
        if isinstance(node, defaultdict) and isinstance(old, defaultdict):
            node.default_factory = old.default_factory
        return node

    def _leaf_type(self, source: ObjectState, builds: dict[Hashable, Build], path: Path) -> Build:
        if source.meta["type"] == "torch.sparse":
            registry.kind_named("torch")
        make = registry.maker(source.meta["type"])
        if make is None:
            self.warn("Their types are not registered, so these are loaded as their state", path)
            return lambda: source.with_children(built(builds))
        return lambda: make(source.with_children(built(builds)).unwrap())

    def _new_array(self, old: Any, source: Any, path: Path) -> Build:
        saved = as_source(source, path)
        like = old if is_array(old) and not isinstance(old, Source) else None
        sharded = like is not None and (isinstance(like, Shard) or hold(like, path).spec.sharding)
        if like is None and not isinstance(source, Source):
            like, sharded = source, True  # a copy of an array in memory lives where it does
        if sharded:
            held = hold(like, path)
            if not self.fits(held.spec, held, source, path):
                return given(old)
            return self.fills.new(source, path, partial(empty_like, like), held.spec).result
        spec = Spec(saved.spec.shape, saved.spec.dtype)
        if not self.fits(spec, None, source, path):
            return given(old)
        if like is not None and registry.require_kind(like).name != saved.kind:
            like = None
        return self.fills.new(source, path, self._maker(spec, saved, like), spec).result

    # State that differs by rank.

    def _seat(self, source: ByRank) -> int | None:
        """This rank's place among the saved values, or None at another rank count."""
        return next((source.which[at] for at, size in self.seats if size == len(source)), None)

    def own(self, source: Any, path: Path) -> Any:
        """This rank's value if `source` differs by rank; ABSENT, and reported, if it has none."""
        if isinstance(source, PerRank):
            return source.value
        if not isinstance(source, ByRank):
            return source
        seat = self._seat(source)
        if seat is not None:
            return source.values[seat]
        first = next(source.values[i] for i in source.which if i is not None)
        if not self.selected(first, path):
            return first
        counts = f"saved for each of {len(source)} ranks, and there {_are(self.seats[-1][1])} now"
        if source.policy == "small":
            self.warn(
                f"These differed between the {len(source)} ranks that saved; all get rank 0's", path
            )
            return first
        if source.policy == "local":
            self.misfit(path, f"belongs to one shard: {counts}")
        else:
            self.misfit(
                path,
                f'{counts}; wrap it, or its object, in PerRank(..., resize="keep" or a function)',
            )
        return ABSENT

    def _replace_by_rank(
        self, old: Any, source: Any, path: Path, allocate: Allocate | None
    ) -> Build:
        policy = source.policy if isinstance(source, ByRank) else "own"
        as_saved = self.pure and old is ABSENT and policy != "small"
        if as_saved and isinstance(source, ByRank) and self._seat(source) is None:
            builds = [self.replace(ABSENT, value, path) for value in source.values]
            return lambda: ByRank((build() for build in builds), source.which, policy)
        mine = self.own(source, path)
        if mine is ABSENT:
            return given(old)
        build = self.replace(old, mine, path, allocate)
        return (lambda: PerRank(build())) if as_saved and policy == "own" else build

    def _per_rank(self, target: PerRank, source: Any, path: Path) -> Build:
        if source is ABSENT:
            return self.missing(target, path)
        if target.resize is not None and self.selected(source, path):
            saved = self._at_another_count(source)
            if saved is not None and not callable(target.resize):
                self.report.loaded = True
                if target.warning:
                    self.warn(target.warning.format(len(saved)), path)
                return given(target)
            if saved is not None:
                source = target.resize([self.load(value) for value in saved])  # type: ignore[operator]
        source = self.own(source, path)
        if source is ABSENT:
            return given(target)
        value = target.value
        if is_array(value) and not (
            is_array(source) and as_source(source).spec.shape == hold(value).spec.shape
        ):
            build = self.replace(value, source, path)  # a rank's own array may have any shape
        else:
            build = self.match(value, source, path)
        return lambda: (rebuild if self.pure else refill)(target, {"value": build()})

    def _at_another_count(self, source: Any) -> list[Any] | None:
        """Every saving rank's value, if `source` or a part of it was saved for another count."""
        is_by_rank = lambda node: isinstance(node, ByRank)  # noqa: E731
        found = next((node for _, node in walk(source, is_by_rank) if is_by_rank(node)), None)
        if found is None or self._seat(found) is not None:
            return None

        def of(node: Any, rank: int) -> Any:
            below = None if isinstance(node, ByRank) else children(node)
            if below is None:
                return node[rank] if isinstance(node, ByRank) else node
            return rebuild(node, {key: of(child, rank) for key, child in below.items()})

        return [of(source, rank) for rank in range(len(found))]

    def load(self, source: Any) -> Any:
        """`source`, read now and as it was saved."""
        inner = Matcher(self.open_live, self._match_live, Selection(), self.rank, self.seats, True)
        build = inner.replace(ABSENT, source, ())
        pump.run(inner.fills.jobs())
        inner.fills.finish()
        return build()

    # What only one side has.

    def selected(self, tree: Any, path: Path) -> bool:
        """Whether any path in `tree` is selected. Every path is looked at, so globs count as used."""
        if self.selection.everything:
            return True
        live = self.open_live(tree)
        if isinstance(tree, PerRank | ByRank):
            return any([self.selected(value, path) for value in (children(tree) or {}).values()])
        below = children(tree if live is None else live.state)
        if not below:
            return path in self.selection
        return any([self.selected(child, (*path, key)) for key, child in below.items()])

    def _units(
        self, tree: Any, path: Path, above: tuple[int, ...] = ()
    ) -> Iterator[tuple[Path, Any]]:
        """The parts of `tree` that an error names: arrays, objects and plain containers."""
        live = self.open_live(tree)
        node = tree if live is None else live.state
        below = None if isinstance(node, ObjectState | ByRank | PerRank) else children(node)
        if below and any(
            self.is_place(leaf)
            for _, leaf in walk(node, lambda n: n is not node and self.is_place(n), path)
        ):
            for key, child in below.items():
                yield from self._units(child, (*path, key), descend(node, path, above))
        elif self.selected(node, path):
            yield path, node

    def missing(self, target: Any, path: Path) -> Build:
        for inner, unit in self._units(target, path):
            if is_array(unit) and not isinstance(unit, Source):
                self._unfilled.append((unit, inner))
            else:
                self.report.missing[shown(inner)] = "wanted, but not in the checkpoint"
        return given(target)

    def extra(self, source: Any, path: Path) -> None:
        for inner, _ in () if self.pure else self._units(source, path):
            self.report.extra[shown(inner)] = "in the checkpoint, but not in the tree"


def _plain(value: Any) -> Any:
    if isinstance(value, TorchValue):
        registry.kind_named("torch")
        return value.resolve()
    return copy.copy(value) if isinstance(value, set | bytearray) else value


def _are(count: int) -> str:
    return "is 1" if count == 1 else f"are {count}"
