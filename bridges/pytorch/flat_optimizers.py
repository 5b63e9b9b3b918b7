"""Optimizers over flat parameters, or over the 1-D views that FSDP1 makes of the original ones."""

import warnings
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer as TorchOptimizer

from statetree.extend import ModelState, Owners, Path, Slot, Spec, is_array, walk

from . import flat_state, flat_units, lowbit
from .flat import Part
from .flat_state import Entry
from .optimizers import Optimizer
from .parameters import Named
from .tensors import is_plain, torch_dtype


def is_flat_optimizer(obj: Any) -> bool:
    return (
        isinstance(obj, TorchOptimizer)
        and flat_units.in_use()
        and any(flat_units.is_flattened(p) for group in obj.param_groups for p in group["params"])
    )


def part_of(named: Named) -> Part | None:
    """How the member lies in its optimizer's parameter; None if it is that, in its true shape."""
    part = named.member.part
    if not isinstance(part, Part) or (part.unit.mesh is None and part.piece.own is not None):
        return None
    return part


class FlatOptimizer(Optimizer):
    def __init__(
        self, optimizer: TorchOptimizer, owners: Owners, extra: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(optimizer, owners, extra)
        self._require_models()
        self._made: dict[tuple[int, Path], torch.Tensor] = {}
        if any(optimizer.state.get(p) for p, part in self._parts.items() if not part.is_held):
            self.state.meta["everywhere"] = True
        parts = {name: part_of(named) for name, (_, named, _) in self.places.items()}
        self.state._elsewhere = frozenset(n for n, p in parts.items() if p and not p.is_held)
        # State that was saved by position follows the bare model's order, not that of its units.
        models = [owner for _, owner in owners() if isinstance(owner, ModelState)]
        members = [id(member) for model in models for member in model.members.values()]
        place = {member: i for i, member in reversed(list(enumerate(members)))}
        for slots, group in zip(self.groups, self.state["param_groups"], strict=True):
            named = {slot.names[0]: self.places[slot.names[0]][1] for slot in slots}
            if any((part := part_of(one)) and part.piece.own is None for one in named.values()):
                slots.sort(key=lambda s: place.get(id(named[s.names[0]].member), len(members)))
                group["params"] = [slot.names[0] for slot in slots]

    def _require_models(self) -> None:
        lost = [
            parameter
            for parameter, named, _ in self.places.values()
            if flat_units.is_flattened(parameter) and named.member.part is None
        ]
        if lost and all(parameter.ndim == 1 for parameter in lost):
            raise ValueError(
                f"This {type(self.optimizer).__name__} holds parameters that FSDP has flattened, "
                "and only their model knows their names and shapes. Put the wrapped model in the "
                'same tree; to leave its weights alone, restore with skip="model".'
            )

    @cached_property
    def _parts(self) -> dict[Any, Part]:
        """The first part of each flattened parameter."""
        parameters = (p for group in self.optimizer.param_groups for p in group["params"])
        return {p: part for p in parameters if (part := part_of(self.named[id(p)][0]))}

    @cached_property
    def _cut(self) -> set[Path]:
        """Judged over all parameters, since a shard may by chance be as long as another entry."""
        entries = [(p.shape, self.optimizer.state.get(p) or {}) for p in self._parts]
        for _, leaf in walk([entry for _, entry in entries]):
            if torch.is_tensor(leaf) and not is_plain(leaf):
                raise self._unsupported(f"state of the type {type(leaf).__name__}")
        return flat_state.elementwise(entries)

    def _unsupported(self, what: str) -> TypeError:
        return TypeError(
            f"{type(self.optimizer).__name__} keeps {what}, which statetree cannot cut out of "
            "FSDP1's flat parameters. It can under FSDP2 (fully_shard)."
        )

    def holds(self, parameter: Any, named: Named) -> bool:
        part = part_of(named)
        return part is None or part.is_held or bool(self.optimizer.state.get(parameter))

    def entry(self, parameter: Any, named: Named) -> dict[Any, Any]:
        part, entry = part_of(named), super().entry(parameter, named)
        if part is None:
            return entry
        # State for a parameter that lies on other ranks is not stepped here, so theirs stands.
        return flat_state.split(entry, part, self._cut) if part.is_held else {}

    def refuses(self, entries: Mapping[Hashable, Entry]) -> list[tuple[Hashable, str]]:
        refused = list(super().refuses(entries))
        for members in self._members(entries).values():
            if why := flat_state.clash(members) or _factored(members):
                refused += [(name, why) for name in members if name in entries]
        return refused

    def _members(
        self, entries: Mapping[Hashable, Entry]
    ) -> dict[Any, dict[Hashable, tuple[Part, Entry]]]:
        """Each flattened parameter's members, with their entries."""
        found: dict[Any, dict[Hashable, tuple[Part, Entry]]] = {}
        for name, (parameter, named, _) in self.places.items():
            if part := part_of(named):
                found.setdefault(parameter, {})[name] = part, entries.get(name, {})
        return found

    def make(self, slot: Slot, key: Path, spec: Spec, role: str, kind: str) -> Any:
        parameter, named, _ = self.places[slot.names[0]]
        part = part_of(named)
        if part is None:
            return super().make(slot, key, spec, role, kind)
        if role != "elementwise" or key in flat_state.SCALARS:
            return super().make(slot, key, spec, "replicated", kind)
        if lowbit.is_low_bit_optimizer(self.optimizer):
            raise self._unsupported("low-bit state")
        return part(self._tensor(parameter, key, torch_dtype(spec.dtype)))

    def _tensor(self, parameter: Any, key: Path, dtype: torch.dtype) -> torch.Tensor:
        """The tensor that all members of `parameter` fill for `key`: the live one, if it can."""
        tensor = self._made.get((id(parameter), key))
        if tensor is None:
            leaves = dict(walk(dict(self.optimizer.state.get(parameter) or {})))
            tensor = leaves.get(key)
            memory = [t.data_ptr() for t in (parameter, *leaves.values()) if torch.is_tensor(t)]
            if not (
                key in self._cut
                and torch.is_tensor(tensor)
                and tensor.dtype == dtype
                and memory.count(tensor.data_ptr()) == 1
            ):
                tensor = flat_state.blank(self._parts[parameter], dtype)
            self._made[id(parameter), key] = tensor
        return tensor

    def by_parameter(self, entries: Mapping[Hashable, dict[Any, Any]]) -> dict[Any, dict[Any, Any]]:
        flattened, old = self._members(entries), self.state["state"]
        plain = {n: entry for n, entry in entries.items() if self.places[n][0] not in flattened}
        found, zeroed = super().by_parameter(plain), []
        for parameter, members in flattened.items():
            # What was restored goes before what was kept.
            order = sorted(members, key=lambda name: members[name][1] is old.get(name))
            entry = flat_state.join(
                [members[name] for name in order],
                lambda key, dtype, p=parameter: self._tensor(p, key, dtype),  # type: ignore[misc]
            )
            if entry:
                zeroed += [str(name) for name in members if not members[name][1]]
            elif not self._parts[parameter].is_held:
                entry = self.optimizer.state.get(parameter, {})
            if entry:
                found[parameter] = entry
        if zeroed:
            warnings.warn(
                "These got no optimizer state, but share a flat parameter with others that did, so "
                f"they have zeros and the others' step: {', '.join(zeroed)}.",
                stacklevel=2,
            )
        return found


def _factored(members: Mapping[Hashable, tuple[Part, Entry]]) -> str | None:
    """Row and column statistics, such as Adafactor's, mean nothing for a flattened parameter."""
    for name, (part, entry) in members.items():
        shape = part.piece.shape
        for key, leaf in entry.items():
            mine = tuple(leaf.shape) if is_array(leaf) else ()
            if len(mine) == len(shape) > 1 and mine != shape:
                if all(n in (1, full) for n, full in zip(mine, shape, strict=True)):
                    return f"is flattened here, but the {key} of {name} is factored over its axes"
    return None
