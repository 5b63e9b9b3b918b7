"""Matches a live optimizer with saved state: by parameter name, and without running a step."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from statetree.extend import (
    ABSENT,
    Allocate,
    Group,
    Keep,
    Matcher,
    Node,
    OptimizerState,
    Path,
    Step,
    Steps,
    cached_property,
    children,
    is_array,
    is_flat_optimizer,
    is_keyed,
    match_keys,
    nest_optimizer,
    own_value,
    shown,
    unwrap,
)

from . import partials
from .holders import allocator
from .match_parameter import ParameterMatch
from .parameters import Pair, pair_parameters
from .placing import Placer

if TYPE_CHECKING:
    from .optimizers import Optimizer

# Keys of a group that do not tell one algorithm from another.
_COMMON = {
    *("params", "param_names", "lr", "weight_decay", "decoupled_weight_decay", "amsgrad"),
    *("foreach", "fused", "capturable", "differentiable", "maximize"),
}

_NOT_SAVED = "The source has no state for these inner optimizers, so they stay as they are"


def match_optimizer(matcher: Matcher, live: "Optimizer", source: Any, path: Path) -> Step | None:
    """The step that gives the optimizer's new state; None if it stays as it is."""
    if not is_keyed(source):
        matcher.other_type(live.state, source, path, "an optimizer")
        return None
    if is_flat_optimizer(source := unwrap(source)):
        source = nest_optimizer(source)
    # A parameter has a path even while it has no state. All are asked, so globs count as used.
    selected = [matcher.selected(source, path), matcher.selected(live.state, path)]
    if not any(selected + [(*path, "state", name) in matcher.selection for name in live.by_name]):
        return None
    saved = _read(matcher, live, source, path)
    if saved is None:
        matcher.other_type(live.state, source, path, 'an optimizer\'s "state" and "param_groups"')
        return None
    listed = [group["params"] for group in saved.groups]
    pairs = list(pair_parameters(live.groups, listed))
    why = _other_algorithm(saved.meta, live.state.meta) or _other_order(live, listed, pairs)
    if why := why or _shuffled(saved, pairs):
        matcher.report.misshapen[shown(path)] = why
        return None
    if not live.is_stock:
        partials.check(matcher, source, path, live.sharded)
    placer = Placer(live.parameters, source, path, is_ours="class" in saved.meta)
    match = Match(matcher, live, saved, path, placer)
    has_moved = match.report_pairs(pairs)
    steps: Steps = {
        "state": match.entries([pair for pair in pairs if pair.key is not None]),
        "param_groups": match.options([] if has_moved else saved.groups),
    }
    like = OptimizerState(meta=saved.meta)
    like._elsewhere = live.state._elsewhere
    return Node(like, steps | match.rest())


@dataclass
class _Saved:
    """A saved optimizer, whatever wrote it. Each of `groups` has its parameters as "params"."""

    groups: list[dict[Hashable, Any]]
    entries: dict[Hashable, Any]
    notes: dict[Hashable, Any]
    rest: dict[Hashable, Any]  # what stands beside "state" and "param_groups"
    meta: dict[str, Any]
    elsewhere: frozenset[Hashable] = frozenset()  # whose state only other ranks of the source hold
    owned: Mapping[str, Any] = field(default_factory=dict)  # the meta of "state"


def _read(matcher: Matcher, live: "Optimizer", source: Any, path: Path) -> _Saved | None:
    """`source` as a saved optimizer; None if it is none."""
    rest = children(source) or {}
    states, listed = rest.pop("state", {}), children(rest.pop("param_groups", None))
    if not is_keyed(states) or listed is None:
        return None
    own = (own_value(matcher, group, (*path, "param_groups", i)) for i, group in listed.items())
    groups = [children(group) or {} for group in own]
    for group in groups:
        names = group.get("params")
        if not isinstance(names, list | tuple) or not all(type(n) in (int, str) for n in names):
            return None
    notes, meta = getattr(states, "notes", {}), getattr(source, "meta", {})
    saved = _Saved(groups, children(states) or {}, notes, rest, dict(meta))
    if isinstance(source, OptimizerState):
        saved.elsewhere, saved.owned = source._elsewhere, getattr(states, "meta", {})
    else:
        _rename(saved, {name for one in live.by_name.values() for name in one.names})
    return saved


def _rename(saved: _Saved, mine: set[Hashable]) -> None:
    """Bring a state dict of PyTorch's own under the names `mine`, where it says enough for that."""
    keys = [key for group in saved.groups for key in group["params"]]
    listed = [name for group in saved.groups for name in group.get("param_names", ())]
    names = match_keys(keys, mine)
    if len(set(listed)) == len(keys) and set((found := match_keys(listed, mine)).values()) <= mine:
        names = {key: found[name] for key, name in zip(keys, listed, strict=True)}
    for group in saved.groups:
        group["params"] = [names[key] for key in group["params"]]
    by_text = {str(key): name for key, name in names.items()}  # DCP turns every key into text
    other = {key: value for key, value in saved.entries.items() if str(key) not in by_text}
    saved.entries = {by_text[str(k)]: v for k, v in saved.entries.items() if str(k) in by_text}
    if other:  # PyTorch lists keys that are not parameters among those that are
        saved.rest["other"] = other
    saved.meta = {"options": [str(key) for group in saved.groups[:1] for key in group]}


def _other_algorithm(saved: Mapping[str, Any], mine: Mapping[str, Any]) -> str | None:
    """Optimizers of two classes share their state if one's options are all among the other's."""
    if saved.get("class") == mine.get("class"):
        return None
    if "algorithm" in saved and "algorithm" in mine:
        fits = saved["algorithm"] == mine["algorithm"]
    else:
        theirs, ours = (set(meta.get("options", ())) - _COMMON for meta in (saved, mine))
        fits = theirs <= ours or ours <= theirs
    what = saved.get("class", "another kind of optimizer")
    return None if fits else f"saved from {what}, whose state {mine.get('class')} cannot use"


def _other_order(live: "Optimizer", listed: list[list[Hashable]], pairs: list[Pair]) -> str | None:
    """Why none of the state can be taken, if it depends on positions that may have shifted."""
    is_ordered = live.state.meta.get("ordered")
    found = [pair for pair in pairs if pair.key is not None]
    for pair in found:
        if pair.by_position and len(listed[pair.group]) != len(live.groups[pair.group]):
            before, now = len(listed[pair.group]), len(live.groups[pair.group])
            counts = f"had {before} parameters and now has {now}"
            return f"is matched by position, but its group {pair.group} {counts}"
        if is_ordered and pair.has_moved:
            return f"keeps one state for all its parameters, and {pair.key} has changed its place"
    if is_ordered and not len(pairs) == len(found) == len({k for keys in listed for k in keys}):
        return "keeps one state for all its parameters, and those have changed"
    return None


def _shuffled(saved: _Saved, pairs: list[Pair]) -> str | None:
    """A file does not say which arrays have their parameter's shape. But where those under one key
    have just the parameters' shapes, and in another order, the positions have changed.
    """
    shapes: dict[Hashable, list[tuple[Any, Any]]] = {}
    for pair in (pair for pair in pairs if pair.by_position and pair.key not in saved.notes):
        entry = saved.entries.get(pair.key)
        for key, leaf in entry.items() if isinstance(entry, Mapping) else ():
            if is_array(leaf):
                shapes.setdefault(key, []).append((tuple(leaf.shape), pair.live.spec.shape))
    for key, found in shapes.items():
        theirs, ours = zip(*found, strict=True)
        # State that is kept transposed may also have the shapes of other parameters.
        if sorted(theirs) == sorted(ours) and any(sorted(a) != sorted(b) for a, b in found):
            return f"is matched by position, but the shapes of its {key} are in another order"
    return None


@dataclass(frozen=True)
class Match:
    """The optimizer at `path`, and saved state that it can take at least in part."""

    matcher: Matcher
    live: "Optimizer"
    saved: _Saved
    path: Path
    placer: Placer

    @cached_property
    def allocate(self) -> Allocate | None:
        """For the arrays that belong to no parameter."""
        live = self.live
        if live.is_stock:
            return None
        rest = {key: value for key, value in live.state.items() if key != "state"}
        return allocator(self.matcher, self.placer, self.saved.meta, rest, self.was_unsharded)

    @cached_property
    def was_unsharded(self) -> bool:
        """Whether the parameters are DTensors, and were not when the state was saved."""
        if not self.live.sharded or any("sharding" in note for note in self.saved.notes.values()):
            return False
        return not self.placer.had_dtensors

    def report_pairs(self, pairs: list[Pair]) -> bool:
        """Report what only one side has. Gives whether a parameter is in another group now."""
        matcher, report, saved, has_moved = self.matcher, self.matcher.report, self.saved, False
        where = {key: i for i, group in enumerate(saved.groups) for key in group["params"]}
        for one, group, key, *_ in pairs:
            path = (*self.path, "state", one.name if key is None else key)
            if key is None and matcher.selected(self.live.state["state"].get(one.name), path):
                why = "a parameter of the optimizer, but not of the saved one"
                report.missing[shown(path)] = why
            elif key is not None and where[key] != group and path in matcher.selection:
                why = f"saved in parameter group {where[key]}, and now in group {group}"
                report.misshapen[shown(path)], has_moved = why, True
        paired = {pair.key for pair in pairs}
        for key in () if matcher.pure else (*where, *saved.entries):
            path = (*self.path, "state", key)
            if key not in paired and matcher.selected(saved.entries.get(key), path):
                why = "a parameter of the saved optimizer, but not of this one"
                report.extra[shown(path)] = why
        theirs, ours = len(saved.groups), len(self.live.groups)
        for i in range(min(theirs, ours), ours if matcher.pure else max(theirs, ours)):
            if (path := (*self.path, "param_groups", i)) in matcher.selection:
                side = report.missing if i >= theirs else report.extra
                side[shown(path)] = f"saved {theirs} parameter groups, wanted {ours}"
        return has_moved

    def entries(self, pairs: list[Pair]) -> Step:
        """The state of each parameter, under its live name."""
        matcher, live, saved = self.matcher, self.live, self.saved
        found, chosen = [], {}
        for one, _, key, *_ in pairs:
            path = (*self.path, "state", key)
            value = own_value(matcher, saved.entries.get(key, {}), path)
            if matcher.selected(entry := children(value) or {}, path):
                chosen[one.name] = entry
                found += [] if value is ABSENT else [(one, path, value)]
        refused, current = live.refuses(chosen), live.state["state"]
        steps: Steps = {name: Keep(entry) for name, entry in current.items()}
        for one, path, value in found:
            name, key, entry = one.name, path[-1], chosen[one.name]
            parameter = ParameterMatch(self, one, saved.notes.get(key), path)
            if not isinstance(value, Mapping):
                matcher.other_type(None, value, path, "a dict")
            elif key in saved.elsewhere and name not in live.state._elsewhere:
                why = "is held by other ranks in the source; go through a checkpoint"
                matcher.misfit(path, why)
            elif misfit := refused.get(name) or parameter.misfit(entry):
                matcher.report.misshapen[shown(path)] = misfit
            elif not (entry := parameter.for_this_rank(entry)):
                steps.pop(name, None)
            elif one.holds or saved.meta.get("everywhere"):
                old = current.get(name, ABSENT)
                steps[name] = matcher.replace(old, entry, path, parameter.allocate)
        return Node(Group(), steps)

    def options(self, saved: list[dict[Hashable, Any]]) -> Step:
        """The `saved` options come back; any others keep the values that they were built with."""
        groups: Steps = {}
        for i, old in enumerate(self.live.state["param_groups"]):
            steps: Steps = {key: Keep(value) for key, value in old.items()}
            for key, value in saved[i].items() if i < len(saved) else ():
                if key not in ("params", "param_names"):
                    path = (*self.path, "param_groups", i, key)
                    steps[key] = self.matcher.replace(
                        old.get(key, ABSENT), value, path, self.allocate
                    )
            groups[i] = Node({}, steps)
        return Node([], groups)

    def rest(self) -> Steps:
        """State under keys that are not parameters ("other"), and the keys that a subclass adds."""
        matcher, state, path = self.matcher, self.live.state, self.path
        steps: Steps = {}
        for key, old in state.items():
            if key in ("state", "param_groups") or key in self.saved.rest:
                continue
            if key == "inner" and key not in self.live.contents.extra:
                steps[key] = Keep(old)  # as in PyTorch, whose state dicts never have them
                if matcher.selected(old, (*path, key)):
                    matcher.warn(_NOT_SAVED, (*path, key))
            elif key != "other":
                steps[key] = matcher.missing(old, (*path, key))
            elif not matcher.selected(old, (*path, key)):
                steps[key] = Keep(old)
        for key, value in self.saved.rest.items():
            # A class's own `state_dict` may have keys that it adds only once it has stepped.
            is_lazy = self.live.loader and self.live.contents.keys is not None and key != "inner"
            if key == "other" or key in state or (is_lazy and self._is_same_class):
                old = state.get(key, ABSENT)
                steps[key] = matcher.replace(old, value, (*path, key), self.allocate)
            else:
                matcher.extra(value, (*path, key))
        return steps

    @property
    def _is_same_class(self) -> bool:
        """As far as is known: a file names none."""
        return self.saved.meta.get("class") in (None, type(self.live.optimizer).__name__)
