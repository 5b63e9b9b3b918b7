"""A restore's plan: the arrays to fill, and a tree of steps that puts everything in its place.

A plan is plain data, and making one changes nothing. `put_back` runs it once its arrays are read.
"""

import copy
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from typing import Any

from ..arrays.kinds import ArrayKind, kind_named
from ..arrays.local import has_data
from ..arrays.source import Source
from ..live.protocol import Live, LiveModel, Upgrades
from ..sharding.box import Box
from ..sharding.spec import Spec
from ..tree.classes import with_attributes
from ..tree.codec import class_name, ungroup
from ..tree.nodes import Children, children, rebuild, refill, takes_any_keys
from ..tree.paths import Path, shown
from ..tree.plain import CONTAINERS, DICTS, SCALARS, copied
from ..tree.states import Group, ModelState, State
from ..tree.values import TorchValue
from .report import Report

ABSENT: Any = type("Absent", (), {"__slots__": (), "__repr__": lambda _: "ABSENT"})()
STILL_META = "Nothing filled these, so they are still on the meta device"

Warnings = dict[str, list[str]]  # each text, with the paths that it is about


class Step(ABC):
    """Gives one subtree of the result."""

    __slots__ = ()

    @abstractmethod
    def run(self, done: "Done") -> Any: ...


Steps = dict[Hashable, Step]


@dataclass(frozen=True)
class NewArray:
    """An array to make: on the device of `like`, and only this rank's `region` if it is sharded."""

    spec: Spec
    kind: ArrayKind
    like: Any = None
    region: Box | None = None


@dataclass(slots=True, eq=False)
class Fill(Step):
    """Reads `source` into `target`: an array or a `NewArray`. With `copy`, into one like it."""

    path: Path
    source: Source
    target: Any = field(repr=False)
    copy: bool = False
    kind: ArrayKind | None = field(default=None, repr=False)  # the target's, if it is known

    def run(self, done: "Done") -> Any:
        return done.arrays.get(self, self.target)


@dataclass(frozen=True)
class RestorePlan:
    root: Step
    fills: list[Fill]
    ties: dict[Hashable, Fill]  # the fill of each array of the tree, by its identity
    in_place: bool  # whether reading writes into memory of the tree
    report: Report
    refused: frozenset[str]  # the paths that do not fit, and stay as they are without `strict`
    models: list["PutModel"]
    loaders: dict[Path, Step]  # the step of each object that takes its state whole
    maybe_meta: list[tuple[Path, Any]]  # the models and arrays that may be left without data
    warnings: Warnings
    classes: dict[str, type[Any]]  # the dataclasses and namedtuples to rebuild


@dataclass(frozen=True)
class Done:
    """What the steps of one run of `plan` share."""

    plan: RestorePlan
    arrays: dict[Fill, Any]
    refilled: set[int] = field(default_factory=set)  # the ids of placeholders that have been used
    loaded: dict[int, Any] = field(default_factory=dict)  # objects, by the id of their step
    shared: dict[str, Any] = field(default_factory=dict)  # plain objects with several paths


def put_back(plan: RestorePlan, arrays: dict[Fill, Any], begun: Done | None = None) -> Any:
    """Give objects their state and containers their values; return the restored tree.

    `begun` is the run in which some objects have had theirs already.
    """
    done = replace(begun, arrays=begun.arrays | arrays) if begun else Done(plan, arrays)
    return plan.root.run(done)


def still_on_meta(plan: RestorePlan) -> Iterator[Path]:
    for path, found in plan.maybe_meta:
        if isinstance(found, LiveModel):
            yield from ((*path, name) for name in found.unfilled())
        elif not has_data(found):
            yield path


def run_all(steps: Mapping[Hashable, Step], done: Done) -> Children:
    values = {key: step.run(done) for key, step in steps.items()}
    return {key: value for key, value in values.items() if value is not ABSENT}


@dataclass(frozen=True, slots=True)
class Keep(Step):
    value: Any

    def run(self, done: Done) -> Any:
        return self.value


@dataclass(frozen=True, slots=True)
class Tied(Step):
    """An array that the source lacks under this name, but that another of its names may fill."""

    tie: Hashable
    array: Any

    def run(self, done: Done) -> Any:
        fill = done.plan.ties.get(self.tie)
        return fill.run(done) if fill else self.array


@dataclass(frozen=True, slots=True)
class Value(Step):
    """A saved plain value, or a long run of them."""

    value: Any

    def run(self, done: Done) -> Any:
        if isinstance(self.value, TorchValue):
            kind_named("torch")  # imports it
            return self.value.resolve()
        return (
            copy.copy(self.value) if isinstance(self.value, set | bytearray) else copied(self.value)
        )


@dataclass(frozen=True)
class Node(Step):
    """A node like `like` over new children; with `in_place`, `like` itself if it is mutable."""

    like: Any = field(repr=False)
    children: Steps
    in_place: bool = False

    def run(self, done: Done) -> Any:
        return (refill if self.in_place else rebuild)(self.like, run_all(self.children, done))


@dataclass(frozen=True)
class SavedNode(Step):
    """A node of the type that `group` was saved from, if that can be had. `old` was there."""

    group: Group = field(repr=False)
    children: Steps
    old: Any = field(repr=False)

    def run(self, done: Done) -> Any:
        old, meta, new = self.old, self.group.meta, run_all(self.children, done)
        if meta.get("text_keys") and type(old) is Counter:
            return Counter(new)
        node = ungroup(self.group, new, done.plan.classes)
        if type(node) is dict and meta.get("class") == class_name(type(old)):
            if takes_any_keys(old) or list(new) == list(children(old) or ()):
                return rebuild(old, new)
        if isinstance(node, defaultdict) and isinstance(old, defaultdict):
            node.default_factory = old.default_factory
        return node


@dataclass(frozen=True)
class MakeObject(Step):
    """An object of a registered leaf type, built from its state."""

    make: Callable[[Any], Any]
    state: Step

    def run(self, done: Done) -> Any:
        return self.make(self.state.run(done).unwrap())


@dataclass(frozen=True)
class NewObject(Step):
    """An instance of a plain class. Those with one `shared` mark were one object."""

    kind: type
    attributes: Step
    shared: str | None

    def run(self, done: Done) -> Any:
        obj = with_attributes(self.kind, self.attributes.run(done))
        return obj if self.shared is None else done.shared.setdefault(str(self.shared), obj)


@dataclass(frozen=True)
class Placeholder(Step):
    """A value, held by the mutable containers of `target` wherever those are of its type.

    Whoever keeps a reference to such a container then sees what was restored. Each is used once,
    since one empty list may stand at several paths.
    """

    value: Step
    target: Any

    def run(self, done: Done) -> Any:
        return _refilled(self.value.run(done), self.target, done.refilled)


def _refilled(value: Any, target: Any, used: set[int]) -> Any:
    if value is target or type(target) in SCALARS or id(target) in used:
        return value
    if type(value) is type(target) and type(value) in (set, bytearray):
        used.add(id(target))
        target.clear()
        (target.update if type(target) is set else target.extend)(value)
        return target
    is_alike = type(value) is type(target) or (type(value) is dict and takes_any_keys(target))
    if not is_alike:
        return value
    attribute = {"deque": "maxlen", "OrderedDict": "_metadata"}.get(type(target).__name__)
    if attribute and getattr(value, attribute, None) != getattr(target, attribute, None):
        return value
    if type(value) is type(target) and type(value) in CONTAINERS:
        used.add(id(target))
        return _refilled_builtin(value, target, used)
    if (old := children(target)) is None:
        return value
    used.add(id(target))
    new = children(value) or {}
    if not takes_any_keys(target) and new.keys() != old.keys():
        return value
    return refill(target, {k: _refilled(v, old.get(k), used) for k, v in new.items()})


def _refilled_builtin(value: Any, target: Any, used: set[int]) -> Any:
    """The same for a built-in container, which may be long: no dict is made of its children."""
    if type(target) in DICTS:
        inner = {
            key: _refilled(value[key], old, used)
            for key, old in target.items()
            if type(old) not in SCALARS and key in value
        }
        target.clear()
        (target.update if type(target) is OrderedDict else partial(dict.update, target))(value)
        for key, child in inner.items():
            target[key] = child
        return target
    if not SCALARS.issuperset(map(type, target)):
        value = list(map(_refilled, value, chain(target, repeat(None)), repeat(used)))
    if type(target) is tuple:
        return tuple(value)
    target.clear()
    target.extend(value)
    return target


@dataclass(frozen=True)
class PutObject(Step):
    """Hands a live object its state."""

    path: Path
    live: Live
    state: Step

    def run(self, done: Done) -> Any:
        if id(self) not in done.loaded:
            done.loaded[id(self)] = _put(self.live, self.state.run(done), self.path)
        return done.loaded[id(self)]


@dataclass(frozen=True)
class PutMatched(PutObject):
    """Hands `target` the state that its own bridge has matched."""

    target: Any = field(repr=False)

    def run(self, done: Done) -> Any:
        super().run(done)
        return self.target  # which may only pass calls on to the object that `live` opened


@dataclass(frozen=True)
class PutModel(Step):
    """Hands a live model those of its `entries` that fit."""

    path: Path
    model: Any = field(repr=False)
    live: LiveModel
    entries: Steps
    versions: Mapping[str, Any] = field(repr=False)
    upgrades: Upgrades = field(repr=False)

    def prepare(self, plan: RestorePlan) -> None:
        renamed, names = self.upgrades.renamed, self.fitting(plan)
        filled = [
            renamed.get(str(k), str(k)) for k, step in names.items() if type(step) is not Keep
        ]
        self.live.prepare(filled, self.upgrades.computed if names else ())

    def fitting(self, plan: RestorePlan) -> Steps:
        if not plan.refused:
            return self.entries
        return {k: v for k, v in self.entries.items() if shown((*self.path, k)) not in plan.refused}

    def run(self, done: Done) -> Any:
        if entries := self.fitting(done.plan):
            state = ModelState(run_all(entries, done), {"versions": self.versions})
            _put(self.live, state, self.path)
        return self.model


@dataclass(frozen=True)
class CapturedModel(Step):
    """A `ModelState` like `state`; with `in_place`, one whose module's own tensors were filled."""

    state: ModelState = field(repr=False)
    entries: Steps
    in_place: bool

    def run(self, done: Done) -> Any:
        members = self.state.members if self.in_place else {}
        for changed in {member.changed for member in members.values() if member.changed}:
            changed()
        return ModelState(run_all(self.entries, done), self.state.meta, self.state.notes, members)


def _put(live: Live, state: State, path: Path) -> Any:
    try:
        return live.put(state)
    except Exception as error:
        error.add_note(f"This came from {shown(path)}, as it took its saved state.")
        raise
