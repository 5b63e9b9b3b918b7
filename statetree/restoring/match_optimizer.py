"""Matches a live optimizer with saved state: by parameter name, and without running a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..arrays.local import as_local, as_source, is_array
from ..arrays.source import Source
from ..live.protocol import LiveOptimizer, Slot, shard_rule
from ..sharding.box import Box
from ..sharding.ranks import ByRank
from ..sharding.spec import DType, Spec, can_cast, dtype_name
from ..tree.nodes import children, walk
from ..tree.paths import Path, shown, text
from ..tree.states import Group, OptimizerState
from .match_arrays import check_fit
from .match_groups import Pairing, Saved, match_options, pair, read
from .match_ranks import own_value
from .steps import ABSENT, Done, Fill, Keep, Node, Step, Steps

if TYPE_CHECKING:
    from .match import Matcher

# Where no role was recorded, torch.optim's own names tell it.
_MOMENTS = ("exp_avg", "exp_inf", "max_exp_avg", "momentum_buffer", "square_avg", "acc_delta")
_SCALARS = ("step", "mu_product", "eta", "mu")
# Keys of a group that do not tell one algorithm from another.
_COMMON = {
    *("params", "param_names", "lr", "weight_decay", "decoupled_weight_decay", "amsgrad"),
    *("foreach", "fused", "capturable", "differentiable", "maximize"),
}


def match_optimizer(
    matcher: "Matcher", target: Any, live: LiveOptimizer, source: Any, path: Path
) -> Step:
    if not any(
        [
            matcher.selected(source, path),
            matcher.selected(live.state, path),
            _names_selected(matcher, live, path),
        ]
    ):
        return Keep(target)
    saved = read(matcher, source, live, path)
    if saved is None:
        return matcher.other_type(
            target, source, path, 'an optimizer\'s "state" and "param_groups"'
        )
    why = _other_algorithm(saved.meta, live.state.meta)
    pairing = Pairing(refusal=why) if why else pair(matcher, live, saved, path)
    if pairing.refusal:
        matcher.report.misshapen[shown(path)] = pairing.refusal
        return Keep(target)
    entries = _match_entries(matcher, live, saved, pairing, (*path, "state"))
    groups = match_options(matcher, live, [] if pairing.moved else saved.groups, path)
    rest = _match_rest(matcher, live, saved, path)

    listed = Node([], {i: Node({}, options) for i, options in enumerate(groups)})
    like = OptimizerState(meta=saved.meta)
    like._elsewhere = live.state._elsewhere
    state = Node(like, {"state": Node(Group(), entries), "param_groups": listed} | rest)
    return state if matcher.pure else PutOptimizer(target, live, state)


@dataclass(frozen=True)
class PutOptimizer(Step):
    optimizer: Any = field(repr=False)
    live: LiveOptimizer
    state: Step

    def run(self, done: Done) -> Any:
        self.live.put(self.state.run(done))
        return self.optimizer


def _names_selected(matcher: "Matcher", live: LiveOptimizer, path: Path) -> bool:
    """A parameter has a path even while it has no state."""
    slots = (slot for slots in live.groups for slot in slots)
    return matcher.selection.everything or any(
        [(*path, "state", s.names[0]) in matcher.selection for s in slots]
    )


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


def _match_entries(
    matcher: "Matcher", live: LiveOptimizer, saved: Saved, pairing: Pairing, path: Path
) -> Steps:
    """The state of each parameter, under its live name."""
    current = live.state["state"]
    found = {
        slot.names[0]: own_value(matcher, saved.entries.get(name, {}), (*path, name))
        for slot, name in pairing.pairs
    }
    entries = {name: children(entry) or {} for name, entry in found.items()}
    chosen = [
        s.names[0] for s, n in pairing.pairs if matcher.selected(entries[s.names[0]], (*path, n))
    ]
    refused = dict(live.refuses({name: entries[name] for name in chosen}))
    steps: Steps = {name: Keep(entry) for name, entry in current.items()}
    for slot, name in pairing.pairs:
        mine, inner = slot.names[0], (*path, name)
        if found[mine] is ABSENT or not matcher.selected(entries[mine], inner):
            continue
        parameter = _Parameter(matcher, live, slot, saved.notes.get(name), inner)
        if not isinstance(found[mine], Mapping):
            matcher.other_type(None, found[mine], inner, "a dict")
        elif name in saved.elsewhere and mine not in live.state._elsewhere:
            matcher.misfit(inner, "is held by other ranks in the source; go through a checkpoint")
        elif why := refused.get(mine) or parameter.misfit(entries[mine]):
            matcher.report.misshapen[shown(inner)] = why
        elif not entries[mine]:
            steps.pop(mine, None)
        elif slot.holds or saved.meta.get("everywhere"):
            old = current.get(mine, ABSENT)
            steps[mine] = matcher.replace(old, entries[mine], inner, parameter.allocate)
    return steps


def _match_rest(matcher: "Matcher", live: LiveOptimizer, saved: Saved, path: Path) -> Steps:
    """State under keys that are not parameters ("other"), and the keys that a subclass adds."""
    steps: Steps = {}
    for key, old in live.state.items():
        if key in ("state", "param_groups") or key in saved.rest:
            continue
        if key != "other":
            steps[key] = matcher.missing(old, (*path, key))
        elif not matcher.selected(old, (*path, key)):
            steps[key] = Keep(old)
    for key, value in saved.rest.items():
        if key == "other" or key in live.state:
            steps[key] = matcher.replace(live.state.get(key, ABSENT), value, (*path, key))
        else:
            matcher.extra(value, (*path, key))
    return steps


@dataclass
class _Parameter:
    """A live parameter and its saved state at `path`. Another library's file has no `note`."""

    matcher: "Matcher"
    live: LiveOptimizer
    slot: Slot
    note: Mapping[str, Any] | None
    path: Path

    def misfit(self, entry: Mapping[Any, Any]) -> str | None:
        """Why the saved state does not fit the parameter, if it does not."""
        wanted, note, shape_checked = self.slot.spec, self.note or {}, False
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
        matcher, saved, key = self.matcher, as_source(source, path), path[len(self.path) :]
        role = self._role(key, saved.spec)
        dtype = self._dtype(saved) if role == "elementwise" else saved.spec.dtype
        spec, kind = Spec(saved.spec.shape, dtype), self._kind(key, saved)
        target = self.live.make(self.slot, key, spec, role, kind)
        if target is None:
            return None
        held = as_local(target, path)
        if check_fit(matcher, held, source, path) is None:
            return Keep(ABSENT)
        if (
            role == "elementwise"
            and not matcher.pure
            and self.slot.names[0] in self.live.state["state"]
        ):
            return matcher.fills.into(target, matcher.fills.tie(target), saved, path)
        # Arrays that were one stay one. But a flat parameter has one `step` for all its members,
        # which an optimizer that counts for each of them would then raise many times a step.
        apart = role == "elementwise" or self._is_stock or key == ("step",)
        like = id(self.live), held.spec, path if apart else None
        return matcher.fills.new(Fill(path, saved, target, copy=matcher.pure), like)

    @property
    def _is_stock(self) -> bool:
        return "algorithm" in self.live.state.meta

    def _role(self, key: Path, spec: Spec) -> str:
        if role := self.note and self.note.get("roles", {}).get(text(key)):
            return str(role)
        if key == ("step",) or (not spec.shape and key[0] in _SCALARS):
            return "replicated"
        is_moment = len(key) == 1 and str(key[0]).startswith(_MOMENTS) and self._is_stock
        is_moment |= key in (("exp_avg",), ("exp_avg_sq",), ("sum",))
        return "elementwise" if is_moment or spec.shape == self.slot.spec.shape else "replicated"

    def _kind(self, key: Path, saved: Source) -> str:
        """The kind that the optimizer kept; surgery may have put a NumPy array in its place."""
        if self.note and text(key) in self.note.get("roles", ()):
            return str(self.note.get("kinds", {}).get(text(key), "torch"))
        return "torch" if self._is_stock else saved.kind

    def _dtype(self, saved: Source) -> DType:
        """A moment that had its parameter's dtype follows the parameter; others keep their own."""
        dtype, wanted = saved.spec.dtype, self.slot.spec.dtype
        if dtype == wanted or dtype.kind in "iu" or not can_cast(dtype, wanted):
            return dtype
        if self.note is None:  # torch.optim's own moments always have their parameter's dtype
            return wanted if self._is_stock else dtype
        is_coded = saved.spec.size and next(saved.coded(Box.whole(saved.spec.shape)), None)
        return wanted if is_coded or self.note.get("dtype") == dtype_name(dtype) else dtype
