"""Matches a live optimizer with saved state: by parameter name, and without running a step."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from statetree.extend import (
    ABSENT,
    Box,
    ByRank,
    DType,
    Group,
    Keep,
    Matcher,
    Node,
    OptimizerState,
    Path,
    Source,
    Spec,
    Step,
    Steps,
    as_source,
    can_cast,
    children,
    dtype_name,
    fill_made,
    is_array,
    is_keyed,
    match_keys,
    own_value,
    shown,
    text,
    walk,
)

from .parameters import NamedParameter, Pair, pair_parameters
from .roles import COMMON_MOMENTS, MOMENTS, STEP, Entry, Role, is_elementwise, shard_rule

if TYPE_CHECKING:
    from .optimizers import Optimizer

# Keys of a group that do not tell one algorithm from another.
_COMMON = {
    *("params", "param_names", "lr", "weight_decay", "decoupled_weight_decay", "amsgrad"),
    *("foreach", "fused", "capturable", "differentiable", "maximize"),
}


def match_optimizer(matcher: Matcher, live: "Optimizer", source: Any, path: Path) -> Step | None:
    """The step that gives the optimizer's new state; None if it stays as it is."""
    if not is_keyed(source):
        matcher.other_type(live.state, source, path, "an optimizer")
        return None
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
    if why := _other_algorithm(saved.meta, live.state.meta) or _other_order(live, listed, pairs):
        matcher.report.misshapen[shown(path)] = why
        return None
    match = _Match(matcher, live, saved, path)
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
        saved.elsewhere = source._elsewhere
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


@dataclass(frozen=True)
class _Match:
    """The optimizer at `path`, and saved state that it can take at least in part."""

    matcher: Matcher
    live: "Optimizer"
    saved: _Saved
    path: Path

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
            parameter = _Parameter(matcher, live, one, saved.notes.get(key), path)
            if not isinstance(value, Mapping):
                matcher.other_type(None, value, path, "a dict")
            elif key in saved.elsewhere and name not in live.state._elsewhere:
                why = "is held by other ranks in the source; go through a checkpoint"
                matcher.misfit(path, why)
            elif misfit := refused.get(name) or parameter.misfit(entry):
                matcher.report.misshapen[shown(path)] = misfit
            elif not entry:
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
                    steps[key] = self.matcher.replace(old.get(key, ABSENT), value, path)
            groups[i] = Node({}, steps)
        return Node([], groups)

    def rest(self) -> Steps:
        """State under keys that are not parameters ("other"), and the keys that a subclass adds."""
        matcher, state, path = self.matcher, self.live.state, self.path
        steps: Steps = {}
        for key, old in state.items():
            if key in ("state", "param_groups") or key in self.saved.rest:
                continue
            if key != "other":
                steps[key] = matcher.missing(old, (*path, key))
            elif not matcher.selected(old, (*path, key)):
                steps[key] = Keep(old)
        for key, value in self.saved.rest.items():
            if key == "other" or key in state:
                steps[key] = matcher.replace(state.get(key, ABSENT), value, (*path, key))
            else:
                matcher.extra(value, (*path, key))
        return steps


@dataclass
class _Parameter:
    """A live parameter and its saved state at `path`. Another library's file has no `note`."""

    matcher: Matcher
    live: "Optimizer"
    named: NamedParameter
    note: Mapping[str, Any] | None
    path: Path

    def misfit(self, entry: Entry) -> str | None:
        """Why the saved state does not fit the parameter, if it does not."""
        wanted, note, shape_checked = self.named.spec, self.note or {}, False
        for key, leaf in walk(entry, lambda node: type(node) is ByRank or is_array(node)):
            if (*self.path, *key) not in self.matcher.selection:
                continue
            role: str | None = leaf.policy if type(leaf) is ByRank else None
            if is_array(leaf):
                spec = as_source(leaf, (*self.path, *key)).spec
                role = self._role(key, spec)
                if role == "elementwise" and spec.shape != wanted.shape:
                    return f"its {text(key)} was saved as {spec}, and the parameter is {wanted}"
                shape_checked |= role == "elementwise"
            if role == "local" and note.get("sharding") != shard_rule(wanted):
                return (
                    f"its {text(key)} belongs to one shard, and the parameter is sharded in "
                    "another way now"
                )
        if "shape" in note and not shape_checked and note["shape"] != list(wanted.shape):
            return f"saved for a parameter of shape {note['shape']}, and this one is {wanted}"
        return None

    def allocate(self, source: Any, path: Path) -> Step | None:
        saved, key = as_source(source, path), path[len(self.path) :]
        role = self._role(key, saved.spec)
        dtype = self._dtype(saved) if role == "elementwise" else saved.spec.dtype
        spec, kind = Spec(saved.spec.shape, dtype), self._kind(key, saved)
        target = self.live.make(self.named, key, spec, role, kind)
        if target is None:
            return None
        in_place = role == "elementwise" and self.named.name in self.live.state["state"]
        # Arrays that were one stay one. But a flat parameter has one `step` for all its members,
        # which an optimizer that counts for each of them would then raise many times a step.
        apart = role == "elementwise" or self._is_stock or key == STEP
        scope = id(self.live), path if apart else None
        return fill_made(self.matcher, target, source, path, in_place, scope)

    @property
    def _is_stock(self) -> bool:
        return "algorithm" in self.live.state.meta

    def _role(self, key: Path, spec: Spec) -> Role:
        if role := self.note and self.note.get("roles", {}).get(text(key)):
            return role  # type: ignore[no-any-return]
        # A moment of another shape is still one, so that it is reported.
        is_moment = key in (MOMENTS if self._is_stock else COMMON_MOMENTS)
        fits = is_elementwise(key, spec.shape, self.named.spec.shape)
        return "elementwise" if is_moment or fits else "replicated"

    def _kind(self, key: Path, saved: Source) -> str:
        """The kind that the optimizer kept; surgery may have put a NumPy array in its place."""
        if self.note and text(key) in self.note.get("roles", ()):
            return str(self.note.get("kinds", {}).get(text(key), "torch"))
        return "torch" if self._is_stock else saved.kind

    def _dtype(self, saved: Source) -> DType:
        """A moment that had its parameter's dtype follows the parameter; others keep their own."""
        dtype, wanted = saved.spec.dtype, self.named.spec.dtype
        if dtype == wanted or dtype.kind in "iu" or not can_cast(dtype, wanted):
            return dtype
        if self.note is None:  # torch.optim's own moments always have their parameter's dtype
            return wanted if self._is_stock else dtype
        is_coded = saved.spec.size and next(saved.coded(Box.whole(saved.spec.shape)), None)
        return wanted if is_coded or self.note.get("dtype") == dtype_name(dtype) else dtype
