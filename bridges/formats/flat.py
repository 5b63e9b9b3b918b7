"""Flat arrays that ranks saved in slices, as named parameters.

A local dict of FSDP1 holds one flat array for each wrapped module (a unit): its parameters end to
end, in the model's order. So a model of the same architecture names them, however it is wrapped
now. DeepSpeed's files have the names, and `deepspeed.py` cuts them up with the functions here.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from statetree.extend import (
    Box,
    ByRank,
    Group,
    Live,
    MismatchError,
    ModelState,
    Opaque,
    OptimizerState,
    Path,
    Shape,
    Source,
    Spec,
    ceil_div,
    children,
    identity,
    is_array,
    rebuild,
    shown,
    unwrap,
    without_wrappers,
)

from ..layouts import FLAT_PARAM, memory_order
from .arrays import Pieces, Reshaped

if TYPE_CHECKING:
    from ..pytorch.optimizers import Optimizer
    from ..pytorch.parameters import NamedParameter


class Position(NamedTuple):
    """Where a parameter lies in a flat array: the arguments of `Reshaped`."""

    shape: Shape
    start: int = 0
    axes: Shape = ()


Unit = dict[Hashable, Position]
# Gives the parameters of a unit, from every rank's slice of an array that is laid out like it.
Cut = Callable[[Sequence[Any]], dict[Hashable, Source]]
OpenLive = Callable[[Any], Live | None]


class Unnamed(Opaque):
    """A part of a local dict: `parts` are what was saved by `ranks` ranks.

    An optimizer's state that is all vectors may also be DDP's. If so, `replica` gives it.
    """

    loadable = False

    def __init__(
        self, name: str, parts: Sequence[Any], ranks: int, replica: Callable[[], Any] = lambda: None
    ) -> None:
        super().__init__(
            name,
            "FSDP1's local state dicts need the model to name their parts: pass it, with its "
            "optimizer, to statetree.restore",
        )
        self.parts, self.ranks, self.replica = parts, ranks, replica


def name_parts(source: Any, target: Any, open_live: OpenLive) -> Any:
    """`source`, with the local dicts named for which `target` has a model or an optimizer."""
    layouts: list[list[Unit]] = []
    axes: dict[Hashable, Shape] = {}

    def model(saved: Any, target: Any, path: Path) -> Any:
        live = open_live(target)
        state = target if live is None else live.state
        if isinstance(state, ModelState):
            axes.update({name: _axes(leaf) for name, leaf in state.items()})
        is_local = any(isinstance(v, Unnamed) for v in (children(saved) or {}).values())
        if not (is_local and isinstance(state, ModelState) and isinstance(saved, Group)):
            return None
        named, units = _name_model(saved, state, path)
        layouts.append(units)
        return named

    def optimizer(saved: Any, target: Any, path: Path) -> Any:
        live, below = open_live(target), children(saved) or {}
        is_optimizer = live and isinstance(live.state, OptimizerState)
        if not (is_optimizer and isinstance(below.get("state"), Unnamed)):
            return None
        groups = cast("Optimizer", live).groups
        try:
            named = _name_optimizer(below, groups, layouts, axes, path)
        except MismatchError:
            if layouts or (replica := below["state"].replica()) is None:
                raise
            named = {"state": replica}
        return rebuild(saved, below | named)

    return _replace(optimizer, _replace(model, source, target, ()), target, ())


def _replace(name: Callable[[Any, Any, Path], Any], saved: Any, target: Any, path: Path) -> Any:
    saved = unwrap(saved)
    if (named := name(saved, target, path)) is not None:
        return named
    below, wanted = children(saved), children(target)
    if not below or not wanted or isinstance(saved, ByRank):
        return saved
    return rebuild(
        saved,
        {
            key: _replace(name, child, wanted[key], (*path, key)) if key in wanted else child
            for key, child in below.items()
        },
    )


def _name_model(saved: Group, model: ModelState, path: Path) -> tuple[Group, list[Unit]]:
    entries = {without_wrappers(key): value for key, value in saved.items()}
    flats = {
        k.removesuffix(FLAT_PARAM): entries.pop(k) for k in list(entries) if k.endswith(FLAT_PARAM)
    }
    ranks = next(iter(flats.values())).ranks
    ties: dict[Hashable, list[str]] = {}
    for name, leaf in model.items():
        if is_array(leaf) and model.notes.get(name) not in ("buffer", "extra"):
            ties.setdefault(identity(leaf), []).append(name)
    units: dict[str, Unit] = {}
    ends = dict.fromkeys(flats, 0)
    has_slices = False
    for names in ties.values():
        shape, axes = tuple(model[names[0]].shape), _axes(model[names[0]])
        around = [prefix for prefix in flats if all(name.startswith(prefix) for name in names)]
        if names[0] in entries:
            # With `use_orig_params=True` each rank also saves its slice under the name.
            value = entries[names[0]]
            if not (isinstance(value, Source) and value.spec.shape == shape):
                parts = list(value) if isinstance(value, ByRank) else [value]
                parts *= 1 if _size(parts) == prod(shape) else ranks // len(parts)  # equal slices
                value = Reshaped(_joined(parts, prod(shape), (*path, names[0])), shape, 0, axes)
            entries |= dict.fromkeys(names, value)
            has_slices = True
        elif around:
            prefix = max(around, key=len)
            part = units.setdefault(prefix, {})[names[0]] = Position(shape, ends[prefix], axes)
            entries |= dict.fromkeys(names, Reshaped(flats[prefix].parts[0], *part))
            ends[prefix] += prod(shape)
    for prefix, flat in flats.items():
        if ends[prefix] != flat.parts[0].size and (ends[prefix] or not has_slices):
            raise _misfit((*path, prefix + FLAT_PARAM), flat.parts[0].size, ends[prefix])
    # The order of `model.parameters()` under FSDP1: a unit comes before those inside it.
    order = [_module_order(model, prefix) for prefix in units]
    in_order = [unit for _, unit in sorted(zip(order, units.values(), strict=True))]
    return Group(entries, {k: v for k, v in saved.meta.items() if k != "versions"}), in_order


def _axes(leaf: Any) -> Shape:
    if hasattr(leaf, "stride") and not leaf.is_contiguous():
        return memory_order(leaf.shape, leaf.stride())
    return tuple(getattr(leaf, "order", None) or ())  # the model may itself be under FSDP1


def _module_order(model: ModelState, prefix: str) -> tuple[int, int]:
    return next(i for i, name in enumerate(model) if name.startswith(prefix)), len(prefix)


def _name_optimizer(
    saved: Mapping[Any, Any],
    live: "Sequence[Sequence[NamedParameter]]",
    layouts: list[list[Unit]],
    axes: Mapping[Hashable, Shape],
    path: Path,
) -> dict[str, Any]:
    """Positions stand for units or, with `use_orig_params=True`, for the parameters themselves."""
    states, groups = saved["state"].parts, saved["param_groups"]
    counts = [len(group["params"]) for group in groups]
    parameters = [one for group in live for one in group]
    names = {name for one in parameters for name in one.names}
    mine = ([unit for unit in units if unit.keys() <= names] for units in layouts)
    if units := next((units for units in mine if counts == [len(units)]), None):
        listed = [name for unit in units for name in unit]
        groups = [{**groups[0], "params": listed}]
    elif counts == list(map(len, live)):
        units = [
            {at: Position(one.spec.shape, 0, axes.get(one.name, ()))}
            for at, one in enumerate(parameters)
        ]
    else:
        raise MismatchError(
            f"{shown(path)} was saved by rank under FSDP1, with groups of {counts} parameters, and "
            "cannot be named. Flat parameters can be if they are in one group, and the model is "
            "restored in the same call from its local state dict.",
            misshapen=[shown(path)],
        )
    named: dict[Hashable, Any] = {}
    for position, unit in enumerate(units):
        if entries := [state[position] for state in states if state.get(position)]:
            named |= _split(entries, unit, (*path, "state", position))
    return {"state": Group(named), "param_groups": groups}


def _split(entries: list[Mapping[Any, Any]], unit: Unit, path: Path) -> dict[Hashable, Any]:
    size = sum(prod(part.shape) for part in unit.values())
    padded = len(entries) * ceil_div(size, len(entries))  # a flat parameter's shards are equal

    def cut(parts: Sequence[Any]) -> dict[Hashable, Source]:
        return cut_up(_joined(parts, padded if _size(parts) == padded else size, path), unit)

    return split_state(entries, unit, cut)


def split_state(
    entries: Sequence[Mapping[Any, Any]], names: Iterable[Hashable], cut: Cut
) -> dict[Hashable, Any]:
    """The optimizer's state for each parameter of a unit, from every rank's entry for the unit."""
    named: dict[Hashable, dict[Any, Any]] = {name: {} for name in names}
    for key, value in entries[0].items():
        if not isinstance(value, Source):
            values = dict.fromkeys(named, value)
        elif value.spec.shape:
            values = cut([entry[key] for entry in entries])
        else:  # a step that the parameters shared becomes a leaf of each, or it would stay shared
            values = {name: Reshaped(value, ()) for name in named}
        for name, entry in named.items():
            entry[key] = values[name]
    return named


def cut_up(flat: Source, unit: Unit) -> dict[Hashable, Source]:
    return {name: Reshaped(flat, *position) for name, position in unit.items()}


def end_to_end(parts: Sequence[Source]) -> Source:
    """The ranks' slices as one flat array."""
    *starts, size = accumulate((part.spec.size for part in parts), initial=0)
    pieces = [
        (
            Box((start,), (part.spec.size,)),
            part if len(part.spec.shape) == 1 else Reshaped(part, (part.spec.size,)),
        )
        for start, part in zip(starts, parts, strict=True)
    ]
    return Pieces(Spec((size,), parts[0].spec.dtype), pieces)


def _size(parts: Sequence[Any]) -> int:
    return sum(part.spec.size for part in parts if isinstance(part, Source))


def _joined(parts: Sequence[Any], size: int, path: Path) -> Source:
    parts = [part for part in parts if isinstance(part, Source)]
    if _size(parts) != size or not parts:
        raise _misfit(path, _size(parts), size)
    return end_to_end(parts)


def _misfit(path: Path, saved: int, wanted: int) -> MismatchError:
    return MismatchError(
        f"{shown(path)} of FSDP1's local state dict has {saved:,} elements, and the model has "
        f"{wanted:,} for it; nothing was changed. Only a model of the saved architecture, with the "
        "same ties, can name the parts.",
        misshapen=[shown(path)],
    )
