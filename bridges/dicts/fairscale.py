"""Names the parameters in what fairscale's `gather_full_optim_state_dict` gives.

That dict numbers them unit by unit, outer units first, and records each one's unit but no name.
"""

import warnings
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any

from torch import nn

from statetree.extend import MismatchError, Shape

from ..pytorch import names
from .models import WrappedModel

OWN_KEYS = "param_id_map", "uncollected_local_ids"

# The open units, each as its module's prefix, its next position and its end; and the first
# position of the next unit.
Cursor = tuple[tuple[tuple[str, int, int], ...], int]


def order(wrapped: WrappedModel, sd: Mapping[str, Any]) -> list[str]:
    """The name for each position."""
    units = [unit for _, unit in sorted(sd["param_id_map"].items())]
    shapes = [_shapes(sd["state"].get(position, {})) for position in range(len(units))]
    state = wrapped.state
    parameters = {
        tie[0]: tuple(state[tie[0]].shape)
        for tie in wrapped.ties
        if state.notes[tie[0]] in ("parameter", "frozen")
    }
    if len(units) != len(parameters):
        raise MismatchError(
            f"This optimizer dict of fairscale's lists {len(units)} parameters, and the "
            f"{wrapped.class_name} has {len(parameters)}."
        )
    by_piece = {part.piece: name for name in parameters if (part := wrapped.part(name))}
    in_units = [by_piece[piece] for unit in wrapped.units for piece in unit.pieces]
    starts = list(accumulate((len(unit.pieces) for unit in wrapped.units), initial=0))
    is_wrapped_alike = starts[-1] == len(units) and all(
        stop in _ends(units, start) for start, stop in pairwise(starts)
    )
    if is_wrapped_alike and all(map(_fits, (parameters[name] for name in in_units), shapes)):
        return in_units
    modules = [(name, module) for name, _, module in names.walk(wrapped.module) if name]
    lists = {name for name, module in modules if isinstance(module, nn.ModuleList | nn.ModuleDict)}
    found = _orders(parameters, units, shapes, never=lists)  # they have no forward pass to wrap
    if len(found) > 1:
        stacks = {name for name, module in modules if _is_stack(module)}
        if len(likely := _orders(parameters, units, shapes, never=lists | stacks)) == 1:
            warnings.warn(
                "This optimizer dict of fairscale's has no names. It is read as if the layers of "
                f"{', '.join(sorted(name[:-1] for name in stacks))} were wrapped one by one. To be "
                "sure, pass the model wrapped as it was.",
                stacklevel=2,
            )
            found = likely
    if len(found) != 1:
        raise MismatchError(
            f"This optimizer dict of fairscale's has no names, and its shapes fit "
            f"{'several ways' if found else 'no way'} of wrapping the {wrapped.class_name}. "
            "Pass the model wrapped as it was when the dict was made."
        )
    return list(found[0])


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a `Sequential` of two or more layers that are all of one class."""
    return isinstance(module, nn.Sequential) and len(module) > 1 == len(set(map(type, module)))


def _shapes(entry: Mapping[Any, Any]) -> set[Shape]:
    return {tuple(value.shape) for value in entry.values() if getattr(value, "ndim", 0)}


def _fits(shape: Shape, found: set[Shape]) -> bool:
    return not found or shape in found


def _orders(
    parameters: Mapping[str, Shape], units: list[Any], shapes: list[set[Shape]], never: set[str]
) -> list[tuple[str, ...]]:
    """The ways of wrapping submodules that give these units: none, the one, or two of many.

    The modules whose prefixes are in `never` are not wrapped.
    """

    def opened(cursor: Cursor, prefixes: list[str]) -> Iterator[Cursor]:
        """Each choice of which of the modules that begin here are units."""
        stack, free = cursor
        if not prefixes:
            yield cursor
            return
        yield from opened(cursor, prefixes[1:])
        for end in () if prefixes[0] in never else _ends(units, free):
            yield from opened(((*stack, (prefixes[0], free, end)), end), prefixes[1:])

    ways: dict[Cursor, set[tuple[int, ...]]] = {((), 0): {()}}
    seen: set[str] = set()
    for name, shape in parameters.items():
        prefixes = ["", *(name[: i + 1] for i, letter in enumerate(name) if letter == ".")]
        new, after = [p for p in prefixes if p not in seen], {}  # type: ignore[var-annotated]
        seen.update(new)
        for (stack, free), positions in ways.items():
            if any(at < end for prefix, at, end in stack if prefix not in prefixes):
                continue  # a unit's module has ended before its parameters did
            cursor = tuple(unit for unit in stack if unit[0] in prefixes), free
            for (*outer, (prefix, at, end)), free in (c for c in opened(cursor, new) if c[0]):
                if at < end and _fits(shape, shapes[at]):
                    kept = after.setdefault(((*outer, (prefix, at + 1, end)), free), set())
                    kept.update([(*taken, at) for taken in positions][: 2 - len(kept)])
        ways = after
    found = {taken for positions in ways.values() for taken in positions}
    return [tuple(name for _, name in sorted(zip(t, parameters, strict=True))) for t in found]


def _ends(units: list[Any], start: int) -> range:
    """Where the unit at `start` can end. Those without state all have the id None."""
    stop = next((i for i in range(start, len(units)) if units[i] != units[start]), len(units))
    return range(stop if stop > start and units[start] is not None else start + 1, stop + 1)
