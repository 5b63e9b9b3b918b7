"""Walks a tree beside a source, changing neither, and gives the plan of a restore.

Each node gets a `Step`, and what does not fit goes into the report. This file has the walk and the
plain containers; each `match_*.py` has one other type of node.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any, Literal

from ..arrays.jobs import run_jobs
from ..arrays.kinds import kind_of
from ..arrays.local import is_array
from ..arrays.source import Source
from ..live.objects import Suppliers, is_plain_object, mark_shared, object_state
from ..live.protocol import Live
from ..live.registry import CLASSES, bridge_of, maker
from ..sharding.ranks import ByRank, PerRank
from ..sharding.spec import Spec
from ..tree.classes import EnumValue, as_member_of
from ..tree.nodes import (
    Children,
    children,
    descend,
    is_keyed,
    keyed_like,
    takes_any_keys,
    unwrap,
    walk,
)
from ..tree.opaque import Opaque
from ..tree.outline import describe
from ..tree.paths import Path, Selection, shown
from ..tree.plain import CONTAINERS, SCALARS, count_values, is_long
from ..tree.states import Group, ModelState, ObjectState, OptimizerState, State
from ..tree.values import Unstorable, encode_value
from .borrow import Borrowed, settle
from .match_arrays import Fills, match_array, new_array
from .match_live import match_live
from .match_objects import NOT_REGISTERED, lend_classes, members_fit, replace_object, unpickled
from .match_parts import may_be_parts, split_like
from .match_ranks import (
    FIRST_DP_KEY,
    dp_part,
    match_per_rank,
    own_index,
    own_value,
    replace_by_rank,
)
from .reads import allocate, finish, jobs_of, plan_reads
from .report import Report
from .steps import (
    ABSENT,
    Keep,
    MakeObject,
    Node,
    Placeholder,
    PutModel,
    RestorePlan,
    SavedNode,
    Step,
    Value,
    Warnings,
    put_back,
)

# Takes a saved array and its path; gives its step, or None to have it loaded whole.
Allocate = Callable[[Any, Path], Step | None]
MISSING = "wanted, but not in the checkpoint"


class Matcher:
    """`open_live` gives the `Live` of a live object, and None for anything else.

    `positions` are the `(rank in its group, world size)` pairs that this process may stand for. If
    `pure`, the tree is only a pattern for a new one.
    """

    def __init__(
        self,
        open_live: Callable[[Any], Live | None],
        selection: Selection,
        rank: int,
        positions: Sequence[tuple[int, int]],
        pure: bool,
    ) -> None:
        self.open_live, self.selection = open_live, selection
        self.rank, self.positions, self.pure = rank, positions, pure
        self.is_alone, self.world_size = len(positions) > 1, positions[-1][1]
        self.saved_world_size: int | None = None  # if the source says
        # Inside a `PerRank`: whether `positions` are in its group, and what chose the saved value.
        self.in_group = False
        self.chosen_by: Literal["rank", "resize"] | None = None
        self.report, self.fills = Report(), Fills()
        self.models: list[PutModel] = []
        self.objects: list[Live] = []
        self.renamed: dict[Hashable, str] = {}  # the saved names that models have upgraded so far
        self.loaders: dict[Path, Step] = {}
        self.borrowed: list[Borrowed] = []
        self.maybe_meta: list[tuple[Path, Any]] = []
        self.lacking: list[tuple[Hashable, Path]] = []  # arrays that only a tie can still fill
        self.suppliers = Suppliers()
        self._warnings: Warnings = {}
        self._classes = dict(CLASSES)
        self._long: dict[tuple[int, Path], tuple[Any, bool | None]] = {}
        self._above: tuple[int, ...] = ()

    def plan(self, tree: Any, source: Any) -> RestorePlan:
        """Fill `tree` from `source`; if it is ABSENT, load `source` as it was saved."""
        root = (self.replace if tree is ABSENT else self.match)(tree, source, ())
        # Only the whole tree can tell which ties are filled.
        report, fills, filled = self.report, self.fills, set(self.fills.by_target)
        for path, first in fills.drop_conflicts():
            report.misshapen[shown(path)] = (
                f"is tied to {shown(first)} in the tree, but the two were saved with "
                "different values"
            )
        if self.borrowed:
            settle(self.borrowed, fills)
        report.missing |= {shown(path): MISSING for tie, path in self.lacking if tie not in filled}
        report.used = sorted(self.selection.used)
        return RestorePlan(
            root,
            fills.all,
            fills.by_target,
            fills.in_place,
            report,
            frozenset(report.misshapen.keys() | fills.dropped),
            self.models,
            self.loaders,
            self.maybe_meta,
            self._warnings,
            self._classes,
            self.objects,
        )

    def match(self, target: Any, source: Any, path: Path) -> Step:
        """Fill `target`, which decides the structure of the result. `source` may be ABSENT."""
        if isinstance(source, Source) and (kind := kind_of(target)):  # by far the most usual
            return match_array(self, target, source, path, kind=kind)
        target, source = unwrap(target), unwrap(source)
        if isinstance(target, PerRank):
            return match_per_rank(self, target, source, path)
        if type(target) is ByRank and self.pure and source is not ABSENT:  # from `abstract`
            return self.replace(ABSENT, source, path)
        if type(source) is ByRank or isinstance(source, PerRank):
            source = own_value(self, dp_part(self, self._state_of(target), source, path), path)
            if source is ABSENT:
                return Keep(target)
        if isinstance(target, Spec) or is_array(target):
            return match_array(self, target, source, path)
        if may_be_parts(target, source):
            source = split_like(self, target, source, path)
        live = self.open_live(target)
        if live is not None or isinstance(target, ModelState):
            self.suppliers.stack.append(target)
            step = match_live(self, target, live, source, path)
            self.suppliers.stack.pop()
            return step
        if isinstance(target, OptimizerState) and not self.pure and self.selected(target, path):
            raise TypeError(
                f"{shown(path)} is a captured optimizer, a record of one moment that cannot be "
                "restored into. Put the optimizer itself in the tree."
            )
        if source is ABSENT:
            return self.missing(target, path)
        if not self._is_placeholder(target, path):
            if (below := children(target)) is not None:
                return self._match_container(target, below, source, path)
            if path in self.selection and not _has_attributes(source):
                _require_plain(target, path)
        step = self.replace(target, source, path)
        if self.pure:
            return step
        for lost in self._lost(target, source, path):
            self.warn("The checkpoint lacks these, and their containers were replaced", lost)
        return Placeholder(step, target)

    def _lost(self, old: Any, source: Any, path: Path) -> Iterator[Path]:
        """The keys, at any depth, that the placeholder `old` has and `source` has not."""
        if type(source) is ByRank and (index := own_index(self, source)) is not None:
            source = source.values[index]
        if type(old) in SCALARS or not is_keyed(source):
            return
        below = old if isinstance(old, dict) else children(old) or {}
        saved = keyed_like(old, below, source, source if isinstance(source, dict) else dict(source))
        for key, child in below.items():
            if key not in saved and self.selected(child, (*path, key)):
                yield (*path, key)
            elif key in saved and type(child) not in SCALARS:
                yield from self._lost(child, saved[key], (*path, key))

    def _is_placeholder(self, target: Any, path: Path) -> bool:
        """Whether the container `target` is replaced whole, rather than matched key by key."""
        if isinstance(target, State):
            return self.pure and not target
        if is_keyed(target) and self.pure:  # `like` selects at any depth
            return not target
        if takes_any_keys(target):
            if self.pure:
                return not children(target)
            return (bool(path) or not is_keyed(target)) and not _has_targets(target, path)
        return type(target) in (list, tuple, deque) and not _has_targets(target, path)

    def _match_container(self, target: Any, below: Children, source: Any, path: Path) -> Step:
        # Orbax saves an empty namedtuple, such as Optax's `EmptyState`, as None.
        is_empty = source is None and isinstance(target, tuple) and not below
        saved = {} if is_empty else children(source)
        if saved is None:
            wanted = "dict" if is_keyed(target) else type(target).__name__
            return self.other_type(target, source, path, f"a {wanted}")
        saved = keyed_like(target, below, source, saved)
        if not isinstance(target, dict):
            lend_classes([target], self._classes)
        with self._inside(target, path):
            steps = {k: self.match(v, saved.get(k, ABSENT), (*path, k)) for k, v in below.items()}
        for key, child in saved.items():
            if key not in below:
                self.extra(child, (*path, key))
        node = Node(target, steps, in_place=not self.pure)
        make = self.pure and isinstance(target, ObjectState) and maker(target.meta.get("type"))
        return MakeObject(make, node) if make else node

    def replace(self, old: Any, source: Any, path: Path, allocate: Allocate | None = None) -> Step:
        """Load `source` as it was saved, in place of `old`, which may be ABSENT.

        `old` lends its devices, shardings and classes, and stays wherever a path is not selected.
        """
        source = unwrap(source)
        if type(source) is Opaque:
            source = unpickled(self, old, source)
        live = None if old is ABSENT else self.open_live(old)
        # A live object is filled, unless it is of a leaf type: that is a value like any other.
        if isinstance(old, PerRank) or (live is not None and "type" not in live.state.meta):
            return self.match(old, source, path)
        if is_array(source):
            if path not in self.selection:
                return Keep(old)
            return (allocate and allocate(source, path)) or new_array(self, old, source, path)
        if type(source) is ByRank or isinstance(source, PerRank):
            return replace_by_rank(self, old, source, path, allocate)
        if isinstance(source, dict) and FIRST_DP_KEY in source:
            if (source := dp_part(self, old, source, path)) is ABSENT:
                return Keep(old)
        if _has_attributes(source):
            return replace_object(self, old, source, path, allocate)
        if type(source) in CONTAINERS and (step := self._replace_long(old, source, path)):
            return step
        saved = children(source)
        if saved is None and self.suppliers.stack and is_plain_object(source):  # one in memory
            state = mark_shared(object_state(source), source)
            return replace_object(self, old, state, path, allocate, type(source))
        return self.replace_children(old, source, saved, path, allocate)

    def _replace_long(self, old: Any, source: Any, path: Path) -> Step | None:
        """The one step for a long run of plain values, unless its parts have different fates."""
        if (is_selected := self._selected_whole(source, path)) is None:
            return None
        if type(old) in CONTAINERS:
            if not count_values(old) or self.selection.of_values(old, path) != is_selected:
                return None
        elif old is not ABSENT and children(old) is not None:
            return None
        self.report.loaded |= is_selected
        return Value(source) if is_selected else Keep(old)

    def _selected_whole(self, node: Any, path: Path) -> bool | None:
        """Whether `node` is selected, if it is a long run of plain values that no glob divides."""
        if type(node) not in CONTAINERS or not is_long(node):
            return None
        if (id(node), path) not in self._long:  # holding the node keeps its id its own
            self._long[id(node), path] = node, self.selection.of_values(node, path)
        return self._long[id(node), path][1]

    def replace_children(
        self, old: Any, source: Any, saved: Children | None, path: Path, allocate: Allocate | None
    ) -> Step:
        """`replace`, for a plain value or for a node whose children are `saved`."""
        below = (None if old is ABSENT or is_array(old) else children(old)) or {}
        kept = [key for key, child in below.items() if not self.selected(child, (*path, key))]
        if not self.selected(source, path) and len(kept) == len(below):
            return Keep(old)
        if saved is None:
            return self._replace_value(old, source, path)

        self.report.loaded |= not saved
        lend_classes((old, *below.values()), self._classes)
        if isinstance(source, dict):
            saved = keyed_like(old, below, source, saved)
            if not members_fit(self, saved, path):
                return Keep(old)
        with self._inside(source, path):
            steps = {
                key: self.replace(below.get(key, ABSENT), child, (*path, key), allocate)
                for key, child in saved.items()
            }
        steps |= {key: Keep(below[key]) for key in kept if key not in saved}
        if isinstance(source, Group):
            name = source.meta.get("class")
            if (
                name
                and name not in self._classes
                and (kind := self.suppliers.find(name, None, name))
            ):
                self._classes[name] = kind
            return SavedNode(source, steps, old)
        if isinstance(source, ObjectState) and "type" in source.meta:
            is_member = isinstance(old, Enum) and type(old).__name__ == source.meta["type"]
            if make := maker(source.meta["type"]) or (type(old) if is_member else None):
                return MakeObject(make, Node(source, steps))
            self.warn(NOT_REGISTERED, path)
        return Node(source, steps)

    def _replace_value(self, old: Any, source: Any, path: Path) -> Step:
        if isinstance(source, Opaque):
            if not (self.pure and source.loadable):
                return self.misfit(path, f"saved as {source}", old)
            text = "statetree does not read these pickled objects, so they are placeholders"
            self.warn(text, path)
        if isinstance(source, Enum | EnumValue | set | frozenset):
            source = as_member_of(type(old), source)
            if not members_fit(self, [source], path):
                return Keep(old)
        self.report.loaded = True
        return Value(source)

    def load(self, source: Any) -> Any:
        """`source`, read now and as it was saved."""
        inner = Matcher(self.open_live, Selection(), self.rank, self.positions, pure=True)
        plan = inner.plan(ABSENT, source)
        plan.report.judge("the source", (), strict=True, pure=True)
        destinations = allocate(plan)
        run_jobs(jobs_of(plan_reads(destinations), set()))
        return put_back(plan, finish(destinations))

    def is_world_size(self, count: int) -> bool:
        """Whether `count` is the number of ranks here, or in the group of the `PerRank` around."""
        return count in (self.world_size, self.positions[-1][1])

    def selected(self, tree: Any, path: Path) -> bool:
        """Whether any path in `tree` is selected. All are looked at, so globs count as used."""
        if self.selection.everything:
            return True
        node = self._state_of(tree)
        if (whole := self._selected_whole(node, path)) is not None:
            return whole
        below = children(node)
        if not below:
            return path in self.selection
        shared = isinstance(node, PerRank | ByRank)  # their values stand at their own path
        with self._inside(node, path):
            return any([self.selected(v, path if shared else (*path, k)) for k, v in below.items()])

    def _state_of(self, node: Any) -> Any:
        live = self.open_live(node)
        return node if live is None else live.state

    @contextmanager
    def _inside(self, node: Any, path: Path) -> Iterator[None]:
        """Around the matching of a node's children; refuses a cycle."""
        outer, self._above = self._above, descend(node, path, self._above)
        yield
        self._above = outer

    # What does not fit. Each of these gives the step that leaves the tree as it is.

    def warn(self, text: str, path: Path) -> None:
        self._warnings.setdefault(text, []).append(shown(path))

    def misfit(self, path: Path, why: str, kept: Any = ABSENT) -> Step:
        if path in self.selection:
            self.report.misshapen[shown(path)] = why
        return Keep(kept)

    def other_type(self, target: Any, source: Any, path: Path, wanted: object) -> Step:
        """Report a `source` that is not at all what `target` takes, such as a list for an array."""
        if self.selected(target, path):
            self.report.misshapen[shown(path)] = f"saved {_type_text(source)}, wanted {wanted}"
        return Keep(target)

    def missing(self, target: Any, path: Path) -> Step:
        for inner, part in self._parts(target, path):
            if is_array(part) and not self.pure and (tie := self.fills.tie(part)):
                self.lacking.append((tie, inner))
            else:
                self.report.missing[shown(inner)] = MISSING
        return Keep(target)

    def extra(self, source: Any, path: Path) -> None:
        for inner, part in () if self.pure else self._parts(source, path):
            how = f" as {part}" if isinstance(part, Opaque) else ""
            self.report.extra[shown(inner)] = f"in the checkpoint{how}, but not in the tree"

    def _parts(self, tree: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        """The selected parts of `tree` that an error names: arrays, objects, plain containers."""
        node = self._state_of(tree)
        is_whole = isinstance(node, ObjectState | ByRank | PerRank) or is_long(node)
        below = None if is_whole else children(node)
        if below and _has_targets(node, path):
            with self._inside(node, path):
                for key, child in below.items():
                    yield from self._parts(child, (*path, key))
        elif self.selected(node, path):
            yield path, node


def _is_target(node: Any) -> bool:
    """Whether `node` is filled, rather than replaced."""
    if type(node) in (int, float, str, bool, dict, list, tuple):
        return False
    return is_array(node) or isinstance(node, Spec | PerRank | State) or bool(bridge_of(node))


def _has_attributes(source: Any) -> bool:
    """Whether `source` was saved from a plain object."""
    return type(source) is ObjectState and "module" in source.meta


def _has_targets(node: Any, path: Path) -> bool:
    leaves = walk(node, lambda x: (x is not node and _is_target(x)) or is_long(x), path)
    return any(_is_target(leaf) for _, leaf in leaves)


def _require_plain(target: Any, path: Path) -> None:
    try:
        encode_value(target)
    except Unstorable:
        name = type(target).__name__
        raise TypeError(
            f"{shown(path)} is a {name}, which statetree cannot fill. Give it state_dict and "
            f"load_state_dict, or say how: statetree.register({name}, get=..., set=...)."
        ) from None


def _type_text(source: Any) -> str:
    if isinstance(source, Opaque):
        return str(source)
    if isinstance(source, ObjectState):
        return f"the state of a {source.meta.get('class', 'live object')}"
    if isinstance(source, State) and source.tag != "group":
        return f"{'an' if source.tag == 'optimizer' else 'a'} {source.tag}"
    if (below := children(source)) is not None:
        return f"a {'dict' if isinstance(source, Mapping) else 'list'} of {len(below)}"
    return describe(source)
