"""Optimizers over flat parameters, or over the 1-D views that FSDP1 makes of the original ones.

An entry of their state that is laid out like the flat parameter is cut up among its members, and
joined again. All members share any other entry.
"""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from hashlib import blake2b
from typing import Any

import torch
from torch.optim import Optimizer as TorchOptimizer

from statetree.extend import (
    Box,
    Doc,
    Owners,
    Path,
    Spec,
    as_source,
    cached_property,
    describe,
    dumps,
    encode,
    identity,
    is_array,
    text,
    transform,
    walk,
)

from . import flat, lowbit
from .contents import Contents
from .flat import FlatSlice
from .optimizers import Optimizer
from .parameters import NamedParameter
from .permuted import PermutedShard
from .roles import SCALARS, Entry, Role, elementwise_keys
from .tensors import is_plain, torch_dtype

# The members of one flat parameter, by name, each with its place in that and its state.
Members = Mapping[Hashable, tuple[FlatSlice, Entry]]

_WRAP_APART = "Wrap these apart, or with use_orig_params=True"


def is_flat_optimizer(obj: object) -> bool:
    return (
        isinstance(obj, TorchOptimizer)
        and flat.in_use()
        and any(flat.is_flattened(p) for g in getattr(obj, "param_groups", ()) for p in g["params"])
    )


class FlatOptimizer(Optimizer):
    has_owners = False
    way_out = _WRAP_APART  # for members whose saved steps differ

    def __init__(self, optimizer: TorchOptimizer, owners: Owners, contents: Contents) -> None:
        super().__init__(optimizer, owners, contents)
        self._require_models()
        self._made: dict[tuple[int, Path], torch.Tensor] = {}
        if any(contents.entries.get(p) for p, part in self._parts.items() if not part.is_held):
            self.state.meta["everywhere"] = True
        parts = {name: one.part for name, one in self.by_name.items()}
        self.state._elsewhere = frozenset(n for n, p in parts.items() if p and not p.is_held)

    def _require_models(self) -> None:
        lost = [
            one.parameter
            for one in self.by_name.values()
            if flat.is_flattened(one.parameter) and one.member.part is None
        ]
        if lost and all(parameter.ndim == 1 for parameter in lost):
            raise ValueError(
                f"This {type(self.optimizer).__name__} holds parameters that FSDP has flattened, "
                "and only their model knows their names and shapes. Put the wrapped model in the "
                'same tree; to leave its weights alone, restore with skip="model".'
            )

    @cached_property
    def _parts(self) -> dict[torch.Tensor, FlatSlice]:
        """Each flattened parameter, with the slice of one of its members."""
        return {one.parameter: one.part for one in self.by_name.values() if one.part}

    @cached_property
    def _cut(self) -> set[Path]:
        """Judged over all parameters, since a shard may by chance be as long as another entry."""
        entries = [(p.shape, self.contents.entries.get(p) or {}) for p in self._parts]
        for _, leaf in walk([entry for _, entry in entries]):
            if torch.is_tensor(leaf) and not is_plain(leaf):
                raise self._unsupported(f"state of the type {type(leaf).__name__}")
        return elementwise_keys(entries)

    def _unsupported(self, what: str) -> TypeError:
        return TypeError(
            f"{type(self.optimizer).__name__} keeps {what}, which statetree cannot cut out of "
            "the flat parameters of FSDP1 or DeepSpeed. It can under FSDP2 (fully_shard)."
        )

    def holds(self, named: NamedParameter) -> bool:
        part = named.part
        return part is None or part.is_held or bool(self.contents.entries.get(named.parameter))

    def entry(self, named: NamedParameter) -> dict[Any, Any]:
        part, entry = named.part, super().entry(named)
        if part is None:
            return entry
        # State for a parameter that lies on other ranks is not stepped here, so theirs stands.
        return split(entry, part, self._cut) if part.is_held else {}

    def refuses(self, entries: Mapping[Hashable, Entry]) -> dict[Hashable, str]:
        refused: dict[Hashable, str] = {}
        for members in self._members(entries).values():
            if why := clash(members, self.way_out) or _factored(members):
                refused |= dict.fromkeys(members, why)
        return refused

    def _members(self, entries: Mapping[Hashable, Entry]) -> dict[torch.Tensor, Members]:
        return {p: members_of(self.named[id(p)], entries) for p in self._parts}

    def make(self, named: NamedParameter, key: Path, spec: Spec, role: Role, kind: str) -> Any:
        part = named.part
        if part is None:
            return super().make(named, key, spec, role, kind)
        if role != "elementwise" or key in SCALARS:
            return super().make(named, key, spec, "replicated", kind)
        if lowbit.is_low_bit_optimizer(self.core):
            raise self._unsupported("low-bit state")
        return part(self._tensor(named.parameter, key, torch_dtype(spec.dtype)))

    def _tensor(self, parameter: torch.Tensor, key: Path, dtype: torch.dtype) -> torch.Tensor:
        """The tensor that all members of `parameter` fill for `key`: the live one, if it can."""
        tensor = self._made.get((id(parameter), key))
        if tensor is None:
            leaves = dict(walk(dict(self.contents.entries.get(parameter) or {})))
            tensor = leaves.get(key)
            memory = [t.data_ptr() for t in (parameter, *leaves.values()) if torch.is_tensor(t)]
            if not (
                key in self._cut
                and self.fills_in_place
                and torch.is_tensor(tensor)
                and tensor.dtype == dtype
                and memory.count(tensor.data_ptr()) == 1
            ):
                tensor = blank(self._parts[parameter], dtype)
            self._made[id(parameter), key] = tensor
        return tensor

    def by_parameter(self, entries: Mapping[Hashable, dict[Any, Any]]) -> dict[Any, dict[Any, Any]]:
        flattened, old = self._members(entries), self.state["state"]
        plain = {n: entry for n, entry in entries.items() if not self.by_name[n].part}
        found, zeroed = super().by_parameter(plain), []
        for parameter, members in flattened.items():
            # What was restored goes before what was kept.
            order = sorted(members, key=lambda name: members[name][1] is old.get(name))
            entry = join({name: members[name] for name in order}, partial(self._tensor, parameter))
            if entry:
                zeroed += [str(name) for name in members if not members[name][1]]
            elif not self._parts[parameter].is_held:
                entry = self.contents.entries.get(parameter, {})
            if entry:
                found[parameter] = entry
        if zeroed:
            warnings.warn(
                "These got no optimizer state, but share a flat parameter with others that did, so "
                f"they have zeros and the others' step: {', '.join(zeroed)}.",
                stacklevel=2,
            )
        return found


def _factored(members: Members) -> str | None:
    """Row and column statistics, such as Adafactor's, mean nothing for a flattened parameter."""
    for name, (part, entry) in members.items():
        shape = part.piece.shape
        for key, leaf in entry.items():
            mine = tuple(leaf.shape) if is_array(leaf) else ()
            if len(mine) == len(shape) > 1 and mine != shape:
                if all(n in (1, full) for n, full in zip(mine, shape, strict=True)):
                    return f"is flattened here, but the {key} of {name} is factored over its axes"
    return None


def members_of(named: Iterable[NamedParameter], entries: Mapping[Hashable, Entry]) -> Members:
    return {one.name: (one.part, entries.get(one.name, {})) for one in named if one.part}


def keys_to_cut(members: Members) -> set[Path]:
    return elementwise_keys((part.piece.shape, entry) for part, entry in members.values())


def split(entry: Entry, part: FlatSlice, cut: set[Path]) -> dict[Any, Any]:
    """One member's state, given its optimizer parameter's `entry` and the keys to `cut`."""

    def change(key: Path, leaf: Any) -> Any:
        if not torch.is_tensor(leaf):
            return leaf
        # A copy, lest the members be tied: an optimizer that they were restored into would step
        # their one counter once for each.
        return part(leaf) if key in cut else leaf.detach().clone()

    return transform(dict(entry), change)  # type: ignore[no-any-return]


def blank(part: FlatSlice, dtype: torch.dtype) -> torch.Tensor:
    """A tensor laid out like the optimizer's parameter, of which only the padding is set."""
    unit = part.unit
    if part.piece.own is not None:
        return torch.empty_like(part.parameter, dtype=dtype, requires_grad=False)
    tensor, done = torch.empty_like(unit.shard, dtype=dtype), 0
    for here in map(unit.span, unit.pieces):
        tensor.view(-1)[done : here.start] = 0
        done = here.stop
    tensor.view(-1)[done:] = 0
    return tensor


@torch.no_grad()
def join(
    members: Members, tensor_for: Callable[[Path, torch.dtype], torch.Tensor]
) -> dict[Any, Any]:
    """The reverse of `split`. The first member with state gives what all share.

    `tensor_for(key, dtype)` gives the tensor to fill. A member without state gets zeros.
    """
    having = [(part, entry) for part, entry in members.values() if entry]
    cut = keys_to_cut(members)
    leaves = [(part, dict(walk(entry))) for part, entry in members.values()]

    def change(key: Path, leaf: Any) -> Any:
        if key not in cut or (torch.is_tensor(leaf) and having[0][0].unit.mesh):
            return leaf
        tensor = tensor_for(key, leaf.dtype)
        for part, found in leaves:
            target = part.data(tensor).detach() if part.unit.mesh else part(tensor)
            value = data_of(found.get(key))
            if not torch.is_tensor(value):
                target.zero_()
            elif identity(value) != identity(target):
                target.copy_(value)
        return tensor

    return transform(dict(having[0][1]), change) if having else {}


def data_of(leaf: Any) -> Any:
    """The tensor in a member's leaf."""
    leaf = leaf.shard if isinstance(leaf, PermutedShard) else leaf
    return leaf if torch.is_tensor(leaf) else getattr(leaf, "data", None)


def clash(members: Members, way_out: str = _WRAP_APART) -> str | None:
    """Why the members of one flat parameter cannot share their state, if they cannot."""
    having = {name: member for name, member in members.items() if member[1]}
    if len(having) < 2:
        return None
    cut = keys_to_cut(having)
    for key in dict.fromkeys(key for _, entry in having.values() for key in entry):
        sides: dict[bytes, list[Hashable]] = {}
        for name, (_, entry) in having.items():
            value = _fingerprint(entry[key], (key,), cut) if key in entry else b""
            sides.setdefault(value, []).append(name)
        if len(sides) > 1:
            said = "; ".join(
                f"{_shown(having[names[0]][1], key)} for {', '.join(map(str, names))}"
                for names in sides.values()
            )
            return (
                f"shares a flat parameter, which has one {text((key,))}, but that is {said}. "
                f"{way_out}"
            )
    return None


def _fingerprint(value: Any, root: Path, cut: set[Path]) -> bytes:
    def array(leaf: Any, key: Path, _: object) -> Doc | None:
        if not is_array(leaf):
            return None
        source = as_source(leaf, key)
        whole = Box.whole(source.spec.shape)
        if key in cut:
            return [str(source.spec.dtype)]
        known = whole.size and not source.lacks(whole)
        return [
            str(source.spec),
            blake2b(source.take(whole).tobytes() if known else b"").hexdigest(),
        ]

    return dumps(encode(value, array, root))


def _shown(entry: Entry, key: Hashable) -> str:
    if key not in entry:
        return "absent"
    value = entry[key]
    if is_array(value) and not value.shape and not as_source(value).lacks(Box.whole(())):
        return str(as_source(value).take(Box.whole(())))
    return describe(value)
