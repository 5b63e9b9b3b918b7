"""Matches a live optimizer with saved state: by parameter name, and without running a step."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..arrays.local import as_local, as_source, empty_like, is_array, writable
from ..arrays.source import Source
from ..live.protocol import LiveOptimizer, Slot, shard_rule
from ..sharding.box import Box
from ..sharding.ranks import ByRank
from ..sharding.spec import DType, Spec, can_cast, dtype_name
from ..tree.nodes import children, walk
from ..tree.paths import Path, shown, text
from ..tree.states import Group, OptimizerState
from .match_arrays import fitting
from .match_groups import Pairing, Saved, match_options, pair, read
from .match_ranks import own
from .matching import ABSENT, Build, Matching, built, given

# Where no role was recorded, torch.optim's own names tell it.
_MOMENTS = ("exp_avg", "exp_inf", "max_exp_avg", "momentum_buffer", "square_avg", "acc_delta")
_SCALARS = ("step", "mu_product", "eta", "mu")
# Keys of a group that do not tell one algorithm from another.
_COMMON = {
    *("params", "param_names", "lr", "weight_decay", "decoupled_weight_decay", "amsgrad"),
    *("foreach", "fused", "capturable", "differentiable", "maximize"),
}


def match_optimizer(
    m: Matching, target: Any, live: LiveOptimizer, source: Any, path: Path
) -> Build:
    if not any(
        [m.selected(source, path), m.selected(live.state, path), _names_selected(m, live, path)]
    ):
        return given(target)
    saved = read(m, source, live, path)
    if saved is None:
        return m.other_sort(target, source, path, 'an optimizer\'s "state" and "param_groups"')
    why = _other_algorithm(saved.meta, live.state.meta)
    pairing = Pairing(refusal=why) if why else pair(m, live, saved, path)
    if pairing.refusal:
        m.report.misshapen[shown(path)] = pairing.refusal
        return given(target)
    entries = _match_entries(m, live, saved, pairing, (*path, "state"))
    groups = match_options(m, live, [] if pairing.moved else saved.groups, path)
    rest = _match_rest(m, live, saved, path)

    def put() -> Any:
        parts = {"state": Group(built(entries)), "param_groups": [built(g) for g in groups]}
        state = OptimizerState(parts | built(rest), saved.meta)
        if m.pure:
            state._elsewhere = live.state._elsewhere
            return state
        live.put(state)
        return target

    return put


def _names_selected(m: Matching, live: LiveOptimizer, path: Path) -> bool:
    """A parameter has a path even while it has no state."""
    slots = (slot for slots in live.groups for slot in slots)
    return m.selection.everything or any(
        [(*path, "state", s.names[0]) in m.selection for s in slots]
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
    m: Matching, live: LiveOptimizer, saved: Saved, pairing: Pairing, path: Path
) -> dict[Hashable, Build]:
    """The state of each parameter, under its live name."""
    current = live.state["state"]
    found = {
        slot.names[0]: own(m, saved.entries.get(name, {}), (*path, name))
        for slot, name in pairing.pairs
    }
    entries = {name: children(entry) or {} for name, entry in found.items()}
    chosen = [s.names[0] for s, n in pairing.pairs if m.selected(entries[s.names[0]], (*path, n))]
    refused = dict(live.refuses({name: entries[name] for name in chosen}))
    builds: dict[Hashable, Build] = {name: given(entry) for name, entry in current.items()}
    for slot, name in pairing.pairs:
        mine, inner = slot.names[0], (*path, name)
        if found[mine] is ABSENT or not m.selected(entries[mine], inner):
            continue
        parameter = _Parameter(m, live, slot, saved.notes.get(name), inner)
        if not isinstance(found[mine], Mapping):
            m.other_sort(None, found[mine], inner, "a dict")
        elif name in saved.elsewhere and mine not in live.state._elsewhere:
            m.misfit(inner, "is held by other ranks in the source; go through a checkpoint")
        elif why := refused.get(mine) or parameter.misfit(entries[mine]):
            m.report.misshapen[shown(inner)] = why
        elif not entries[mine]:
            builds.pop(mine, None)
        elif slot.holds or saved.meta.get("everywhere"):
            old = current.get(mine, ABSENT)
            builds[mine] = m.replace(old, entries[mine], inner, parameter.allocate)
    return builds


def _match_rest(
    m: Matching, live: LiveOptimizer, saved: Saved, path: Path
) -> dict[Hashable, Build]:
    """State under keys that are not parameters ("other"), and the keys that a subclass adds."""
    builds: dict[Hashable, Build] = {}
    for key, old in live.state.items():
        if key in ("state", "param_groups") or key in saved.rest:
            continue
        if key != "other":
            builds[key] = m.missing(old, (*path, key))
        elif not m.selected(old, (*path, key)):
            builds[key] = given(old)
    for key, value in saved.rest.items():
        if key == "other" or key in live.state:
            builds[key] = m.replace(live.state.get(key, ABSENT), value, (*path, key))
        else:
            m.extra(value, (*path, key))
    return builds


@dataclass
class _Parameter:
    """A live parameter and its saved state at `path`. Another library's file has no `note`."""

    m: Matching
    live: LiveOptimizer
    slot: Slot
    note: Mapping[str, Any] | None
    path: Path

    def misfit(self, entry: Mapping[Any, Any]) -> str | None:
        """Why the saved state does not fit the parameter, if it does not."""
        wanted, note, shape_checked = self.slot.spec, self.note or {}, False
        for key, leaf in walk(entry, lambda node: type(node) is ByRank or is_array(node)):
            if (*self.path, *key) not in self.m.selection:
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

    def allocate(self, source: Any, path: Path) -> Build | None:
        m, saved, key = self.m, as_source(source, path), path[len(self.path) :]
        role = self._role(key, saved.spec)
        dtype = self._dtype(saved) if role == "elementwise" else saved.spec.dtype
        spec, kind = Spec(saved.spec.shape, dtype), self._kind(key, saved)
        target = self.live.make(self.slot, key, spec, role, kind)
        if target is None:
            return None
        held = as_local(target, path)
        if fitting(m, held, source, path) is None:
            return given(ABSENT)
        if role == "elementwise" and not m.pure and self.slot.names[0] in self.live.state["state"]:
            return m.fills.into(target, m.fills.tie(target), source, saved, path).result
        # Arrays that were one stay one. But a flat parameter has one `step` for all its members,
        # which an optimizer that counts for each of them would then raise many times a step.
        apart = role == "elementwise" or self._is_stock or key == ("step",)
        like = id(self.live), held.spec, path if apart else None
        make = partial(empty_like if m.pure else writable, target)
        return m.fills.new(source, saved, path, make, like).result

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
