"""What a run folder holds: a checkpoint for each step, in the order of their commits."""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ..arrays.jobs import Job, run_jobs
from ..errors import CorruptError
from ..format.manifest import MANIFEST
from ..storage import commit
from ..storage.commit import read_manifest
from ..storage.folder import Folder
from ..tree.values import Doc

_NUMBER = re.compile(r"0|[1-9]\d*", re.ASCII)


@dataclass(frozen=True)
class Step:
    """A step's folder. "whole" says that its manifest is sound; its arrays have not been read.

    `order` is the time of the save, moved on where needed to lie after every earlier commit's.
    """

    number: int
    state: Literal["whole", "damaged", "unfinished"]
    order: float = 0.0
    time: float = 0.0
    metric: float | None = None
    id: str = ""
    fault: str = ""


Known = dict[int, tuple[object, Step]]  # whole steps, each with the version of its manifest


def record(order: float, metric: float | None) -> Doc:
    """What a run keeps in a manifest."""
    return {"order": order, "metric": metric if metric is None or math.isfinite(metric) else None}


def survey(folder: Folder, known: Known | None = None) -> list[Step]:
    """The steps in `folder`, the last committed last. `known` spares reading a manifest twice."""
    known = {} if known is None else known
    steps, before = scan(folder, numbers_in(folder), known), None
    # A writer may have committed one step and removed another between our looks at the two.
    while not any(step.state == "whole" for step in steps) and steps != before:
        steps, before = scan(folder, numbers_in(folder), known), steps
    return steps


def numbers_in(folder: Folder) -> set[int]:
    return {int(name) for name in folder.names() or () if _NUMBER.fullmatch(name)}


def scan(folder: Folder, numbers: set[int], known: Known) -> list[Step]:
    """One look at each of the steps `numbers`."""
    for number in known.keys() - numbers:
        known.pop(number, None)
    found: list[Step | None] = []

    def look(numbers: list[int]) -> None:
        found.extend([_look(folder.child(str(number)), number, known) for number in numbers])

    listed, threads = list(numbers), min(folder.threads, len(numbers))
    run_jobs(Job(0, partial(look, listed[i::threads]), threads) for i in range(threads))
    return sorted(filter(None, found), key=lambda step: (step.order, step.number))


def _look(folder: Folder, number: int, known: Known) -> Step | None:
    version = folder.version(MANIFEST)
    if (last := known.get(number)) and last[0] == version:
        return last[1]
    try:
        saved = read_manifest(folder) if version else None
    except CorruptError as error:
        return Step(number, "damaged", fault=str(error))
    if saved is None:
        return _without_manifest(folder, number)
    order, metric = (_float(saved.run, name) for name in ("order", "metric"))
    step = Step(number, "whole", order or saved.time, saved.time, metric, saved.id)
    known[number] = version, step
    return step


def _float(record: Doc, name: str) -> float | None:
    value = record.get(name) if isinstance(record, dict) else None
    return value if isinstance(value, float) else None


def _without_manifest(folder: Folder, number: int) -> Step | None:
    try:
        names = folder.names() or []
    except NotADirectoryError:
        return None
    if not names or commit.marks(names) or MANIFEST in names:  # the last: committed just now
        return Step(number, "unfinished")
    if commit.has_arrays(folder, names):
        # A save that died would have left its mark, so this was a checkpoint once.
        return Step(number, "damaged", fault=f"{folder} has arrays, but no {MANIFEST}.")
    return None
