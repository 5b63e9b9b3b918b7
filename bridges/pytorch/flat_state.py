"""An optimizer's state for a flat parameter, split among its members and joined again.

An entry that is laid out like the flat parameter is cut up. All members share any other entry.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any

import torch

from statetree.extend import (
    Box,
    Doc,
    Path,
    as_source,
    describe,
    dumps,
    encode,
    identity,
    is_array,
    text,
    transform,
    walk,
)

from .flat import Part
from .permuted import PermutedShard

Entry = Mapping[Any, Any]

# torch.optim's scalars, which a 0-d parameter's shape cannot tell from its moments.
SCALARS = (("step",), ("mu_product",), ("eta",), ("mu",))


def elementwise(entries: Iterable[tuple[Sequence[int], Entry]]) -> set[Path]:
    """The keys whose arrays have the shape that comes with their entry, in all of `entries`."""
    fits: dict[Path, bool] = {}
    for shape, entry in entries:
        for key, leaf in walk(entry):
            if is_array(leaf):
                fits[key] = fits.get(key, True) and tuple(leaf.shape) == tuple(shape)
    return {key for key, fit in fits.items() if fit and key not in SCALARS}


def split(entry: Entry, part: Part, cut: set[Path]) -> dict[Any, Any]:
    """One member's state, given its optimizer parameter's `entry` and the keys to `cut`."""

    def change(key: Path, leaf: Any) -> Any:
        if not torch.is_tensor(leaf):
            return leaf
        # A copy, lest the members be tied: an optimizer that they were restored into would step
        # their one counter once for each.
        return part(leaf) if key in cut else leaf.detach().clone()

    return transform(dict(entry), change)  # type: ignore[no-any-return]


def blank(part: Part, dtype: torch.dtype) -> torch.Tensor:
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
    members: Sequence[tuple[Part, Entry]],
    tensor_for: Callable[[Path, torch.dtype], torch.Tensor],
) -> dict[Any, Any]:
    """The reverse of `split`. The first member with state gives what all share.

    `tensor_for(key, dtype)` gives the tensor to fill. A member without state gets zeros.
    """
    having = [(part, entry) for part, entry in members if entry]
    cut = elementwise((part.piece.shape, entry) for part, entry in having)
    leaves = [(part, dict(walk(entry))) for part, entry in members]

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


def clash(members: Mapping[Hashable, tuple[Part, Entry]]) -> str | None:
    """Why the members of one flat parameter cannot share their state, if they cannot."""
    having = {name: member for name, member in members.items() if member[1]}
    if len(having) < 2:
        return None
    cut = elementwise((part.piece.shape, entry) for part, entry in having.values())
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
                f"shares a flat parameter, which has one {text((key,))}, but that is {said}. Wrap "
                "these apart, or with use_orig_params=True"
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
