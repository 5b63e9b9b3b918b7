"""A `Run` as a table of its steps, with their times, sizes and metrics. No array is read."""

import os
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING

from ..arrays.local import identity
from ..arrays.source import Source
from ..errors import StateTreeError
from ..progress import size_text
from ..restoring.open import Checkpoint
from ..run.steps import Step, resumable
from ..tree.nodes import walk
from ..tree.outline import printable
from .logged import best_step, logged_at
from .table import Record, Table

if TYPE_CHECKING:
    from ..run.run import Run

_SHOWN = 30  # each takes the opening of a checkpoint
_LOGGED = "loss", "eval_loss"
_COLUMNS = "step", "name", "time", "size", "metric", *_LOGGED, "note"


class _Steps(Table):
    def __init__(self, caption: str, rows: list[Record]) -> None:
        super().__init__(_COLUMNS, rows)
        self._title = printable(caption)

    def _caption(self) -> str:
        return self._title


def run_text(run: "Run") -> str:
    return repr(_table(run))


def run_html(run: "Run") -> str:
    return _table(run)._repr_html_()


def _table(run: "Run") -> Table:
    """The highest steps, the latest and the best. It does not wait for a background save."""
    title = f"Run({run.dir!r})"
    try:
        steps = run._peek()
    except (OSError, StateTreeError) as error:
        return _Steps(f"{title} cannot be listed: {error}", [])
    whole = [step for step in resumable(steps) if step.state == "whole"]
    marks = {"latest": whole[-1] if whole else None}
    marks["best"] = run._retention.pick_best(whole) if run._retention.best else None
    if whole and not marks["best"]:
        with suppress(OSError, StateTreeError):
            best = best_step(whole[-1].open(run._folder.address))
            marks["best"] = next((step for step in whole if step.number == best), None)
    steps = sorted(steps, key=lambda step: step.number)
    shown = [step for step in steps[:-_SHOWN] if step in marks.values()] + steps[-_SHOWN:]
    rows = [_row(run, step, [mark for mark in marks if marks[mark] == step]) for step in shown]
    count = sum(step.state == "whole" for step in steps)
    title += f": {count or 'no'} step{'s' * (count != 1)}"
    if hidden := len(steps) - len(shown):
        title += f", of which {hidden:,} earlier ones are not shown"
    return _Steps(title, rows)


def _row(run: "Run", step: Step, notes: list[str]) -> Record:
    row: Record = dict.fromkeys(_COLUMNS) | {"step": step.number, "metric": step.metric}
    where = run._folder.address
    time = written_at(step, where)
    if step.state != "whole":
        notes = [step.state]
    else:
        try:
            checkpoint = step.open(where)
            logged = logged_at(checkpoint, step.number)
            row |= {"size": size_text(_size(checkpoint)), **{k: logged.get(k) for k in _LOGGED}}
        except (OSError, StateTreeError):
            notes = [*notes, "cannot be opened"]
    row["name"] = ", ".join(step.names) or None
    with suppress(OverflowError, OSError, ValueError):
        row["time"] = datetime.fromtimestamp(time).isoformat(" ", "seconds") if time else None
    return row | {"note": ", ".join(notes) or None}


def written_at(step: Step, run: str) -> float:
    """When the step was saved; 0 if that is not known, as for another tool's in a bucket."""
    with suppress(OSError):
        return step.time or (os.path.getmtime(f"{run}/{step.names[0]}") if step.names else 0.0)
    return 0.0


def _size(checkpoint: Checkpoint) -> int:
    arrays = {identity(leaf): leaf for _, leaf in walk(checkpoint) if isinstance(leaf, Source)}
    return sum(array.spec.nbytes for array in arrays.values())
