"""`Run.history`: chosen leaves, followed across a run's steps."""

import math
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays.local import is_array
from ..arrays.source import widened
from ..errors import StateTreeError
from ..progress import Progress
from ..tree.paths import Globs, Path, Selection, shown, text
from .logged import logged_at
from .stats import STATISTICS, leaves_by_rank, measure
from .table import Record, Table

if TYPE_CHECKING:
    from ..run.run import Run

Statistic = str | Callable[[Any], Any] | None
Leaves = list[tuple[Path, Any]]


def history(
    run: "Run",
    only: Globs,
    stat: Statistic = None,
    *,
    index: Any = None,
    skip: Globs = None,
    steps: Iterable[int] | None = None,
) -> Table:
    """See `Run.history`. Unless `steps` names it, a step that cannot be read is left out."""
    if not (stat is None or callable(stat) or stat in STATISTICS):
        raise ValueError(f"stat is a function or one of {', '.join(STATISTICS)}; got {stat!r}.")
    if stat == "update" and index is not None:
        raise ValueError('"update" is of a whole weight, so it takes no index.')
    return _read_steps(run, Selection(only, skip), steps, partial(_values, stat, index))


def statistic_history(run: "Run", only: Globs, stat: str, skip: Globs) -> Table:
    """The history of a statistic, as NaN wherever the array is not all finite."""
    if stat not in STATISTICS:
        raise ValueError(f"stat is one of {', '.join(STATISTICS)}; got {stat!r}.")

    def values(tree: Any, chosen: Leaves) -> dict[Path, Any]:
        arrays = [(path, leaf) for path, leaf in chosen if is_array(leaf)]
        return {
            path: math.nan if row["nans"] or row["infs"] else row[stat]
            for path, row in _measure(arrays, tree, stat).items()
            if row[stat] is not None
        }

    return _read_steps(run, Selection(only, skip), None, values)


def _read_steps(
    run: "Run",
    selection: Selection,
    steps: Iterable[int] | None,
    read: Callable[[Any, Leaves], dict[Path, Any]],
) -> Table:
    numbers, rows, opened = list(run.steps() if steps is None else steps), [], False
    if steps is None and not numbers:
        raise run._no_steps()
    with Progress("Reading steps", len(numbers), unit="step") as progress:
        for step in numbers:
            try:
                tree, opened = run.open(step), True
                logs = [((k,), v) for k, v in logged_at(tree, step).items() if k not in tree]
                leaves = chain(leaves_by_rank(tree), logs)
                values = read(tree, [pair for pair in leaves if pair[0] in selection])
                rows += [{"step": step, "path": text(p), "value": v} for p, v in values.items()]
            except (StateTreeError, FileNotFoundError) as error:
                if steps is not None:
                    raise
                # The job that writes the run may remove an old step at any moment.
                warnings.warn(f"Step {step} is left out: {error}", stacklevel=4)
            progress.advance(1)
    if opened:
        selection.require_used()
    return Table(("step", "path", "value"), rows)


def _measure(arrays: Leaves, tree: Any, stat: str) -> dict[Path, Record]:
    rows = measure(arrays, tree if stat == "update" else None)
    return {path: row for (path, _), row in zip(arrays, rows, strict=True)}


def _values(stat: Statistic, index: Any, tree: Any, chosen: Leaves) -> dict[Path, Any]:
    """A plain value, or a 0-d array, is its own history unless a statistic is asked for."""
    values: dict[Path, Any] = {}
    whole = []
    for path, leaf in chosen:
        if not is_array(leaf):
            if stat is None:
                values[path] = leaf
        elif not leaf.shape and stat is None:
            values[path] = leaf.item()
        elif index is None and not callable(stat):
            values[path] = None  # keeps its place among the rows
            whole.append((path, leaf))
        else:
            values[path] = _value_at(path, leaf, stat, ... if index is None else index)
    name = str(stat or "norm")
    return values | {path: row[name] for path, row in _measure(whole, tree, name).items()}


def _value_at(path: Path, leaf: Any, stat: Statistic, index: Any) -> Any:
    try:
        value = leaf[index]
    except IndexError as error:
        raise IndexError(f"{shown(path)} is {leaf.spec}: {error}") from None
    if isinstance(stat, str):
        return measure([(path, np.asarray(value))])[0][stat]
    value = value if stat is None else stat(widened(value))
    return value.item() if isinstance(value, np.ndarray | np.generic) and not value.shape else value
