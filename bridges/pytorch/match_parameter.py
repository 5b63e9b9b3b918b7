"""Checks the saved state of one parameter, and makes the arrays that it is read into."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from statetree.extend import (
    Box,
    ByRank,
    DType,
    Path,
    Source,
    Spec,
    Step,
    as_source,
    can_cast,
    dtype_name,
    fill_made,
    is_array,
    text,
    walk,
)

from ..layouts import PARTIAL
from . import lowbit, ownership
from .dtensors import device_of, is_dtensor_type, local_tensor
from .parameters import NamedParameter
from .placing import Layout, is_factor, is_placed_apart, saved_sharding
from .roles import MOMENTS, STEP, Entry, Role, is_elementwise, shard_rule

if TYPE_CHECKING:
    from .match_optimizer import Match


@dataclass
class ParameterMatch:
    """A live parameter and its saved state at `path`. Another library's file has no `note`."""

    match: "Match"
    named: NamedParameter
    note: Mapping[str, Any] | None
    path: Path

    def __post_init__(self) -> None:
        self.matcher, self.live = self.match.matcher, self.match.live
        self.statuses: dict[Hashable, str] = {}

    def for_this_rank(self, entry: dict[Hashable, Any]) -> dict[Hashable, Any]:
        """Without what this rank did not have, because another rank owns the parameter."""
        live, owned = self.live, self.match.saved.owned
        if not live.setup:
            return entry
        for key in entry:
            self.statuses[key] = ownership.saved_status(owned, live.setup, self.note or {}, key)
            if (*self.path, key) in self.matcher.selection:
                live.restored[id(self.named.parameter), key] = self.statuses[key]
        return {key: value for key, value in entry.items() if self.statuses[key] != "none"}

    def misfit(self, entry: Entry) -> str | None:
        """Why the saved state does not fit the parameter, if it does not."""
        wanted, note, shape_checked = self.named.spec, self.note or {}, False
        for key, leaf in walk(entry, lambda node: type(node) is ByRank or is_array(node)):
            if (*self.path, *key) not in self.matcher.selection:
                continue
            if PARTIAL in key:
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
        if PARTIAL in key:
            return None
        role = self._role(key, saved.spec)
        dtype = self._dtype(saved) if role == "elementwise" else saved.spec.dtype
        spec, kind = Spec(saved.spec.shape, dtype), self._kind(key, saved)
        in_place = role == "elementwise" and self.named.name in self.live.state["state"]
        target = self._unusual(source, key, spec, role) if kind == "torch" else None
        if target is not None:
            in_place = False
        elif (target := self.live.make(self.named, key, spec, role, kind)) is None:
            return None
        # Arrays that were one stay one. But a flat parameter has one `step` for all its members,
        # which an optimizer that counts for each of them would then raise many times a step.
        apart = role == "elementwise" or self._is_stock or key == STEP
        scope = id(self.live), path if apart else None
        step = fill_made(self.matcher, target, source, path, in_place, scope)
        return ownership.Zeroed(step) if self.statuses.get(key[0]) == "zeros" else step

    def _unusual(self, source: Any, key: Path, spec: Spec, role: Role) -> Any:
        """A new tensor, for state that does not lie as its parameter or a plain tensor does."""
        live, placer, parameter = self.live, self.match.placer, self.named.parameter
        is_moment = role == "elementwise"
        if self.named.part or key == STEP or role == "local":
            return None
        if (is_moment or not live.sharded) and live.is_stock:
            return None
        if is_moment and lowbit.is_low_bit_optimizer(live.core):
            return None
        layout = {} if live.is_stock else placer.layout(source, self.note or {}, key)
        with torch.inference_mode(False):
            if is_dtensor_type(type(parameter)):
                return self._beside_dtensor(as_source(source), key, spec, is_moment, layout)
            return placer.plain(spec, layout, device_of(parameter)) if layout else None

    def _beside_dtensor(
        self, saved: Source, key: Path, spec: Spec, is_moment: bool, layout: Layout
    ) -> Any:
        placer, parameter = self.match.placer, self.named.parameter
        sharding, is_file = saved_sharding(saved), self.note is None
        if is_moment and (sharding or not (is_file and placer.had_dtensors)):
            is_placed = layout.get("placed") or (is_file and is_placed_apart(sharding, parameter))
            if not (is_placed or layout):
                return None
            return placer.dtensor(spec, layout, parameter, sharding if is_placed else None, True)
        current = dict(walk(self.live.contents.entries.get(parameter, {}))).get(key)
        if torch.is_tensor(current) and tuple(current.shape) == spec.shape and not sharding:
            is_dtensor = is_dtensor_type(type(current))
            if is_dtensor and not layout and local_tensor(current).is_contiguous():
                return None  # like the one that the optimizer has
        else:
            # Statistics over rows or columns are DTensors, or the next step could not use them.
            is_derived = self.match.was_unsharded and not placer.differs_by_rank
            is_dtensor = bool(sharding) or (is_derived and is_factor(spec.shape, parameter))
        if is_dtensor:
            return placer.dtensor(spec, layout, parameter, sharding, True)
        return placer.plain(spec, layout, device_of(parameter))

    @property
    def _is_stock(self) -> bool:
        return "algorithm" in self.live.state.meta

    def _role(self, key: Path, spec: Spec) -> Role:
        if role := self.note and self.note.get("roles", {}).get(text(key)):
            return role  # type: ignore[no-any-return]
        # A moment of another shape is still one, so that it is reported. Only in torch.optim does
        # a name say that: NovoGrad's `exp_avg_sq` is 0-d, and GaLore's has a low rank.
        is_moment = self._is_stock and key in MOMENTS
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
