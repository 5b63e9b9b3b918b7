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
from ..storage.folder import Folder, read_manifest
from ..tree.values import Doc

_NUMBER = re.compile(r"0|[1-9]\d*", re.ASCII)


@dataclass(frozen=True)
class Step:
    """A step's folder. "whole" means that its manifest is valid; its arrays have not been read.

    `order` is the time of the save, increased if need be so that it follows every earlier commit.
    """

    number: int
    state: Literal["whole", "damaged", "unfinished"]
    order: float = 0.0
    time: float = 0.0
    metric: float | None = None
    id: str = ""
    error: str = ""


StepCache = dict[int, tuple[object, Step]]  # whole steps, each with the version of its manifest


def run_record(order: float, metric: float | None) -> Doc:
    """Return the `run` field of a step's manifest."""
    return {"order": order, "metric": metric if metric is None or math.isfinite(metric) else None}


def list_steps(folder: Folder, cache: StepCache | None = None) -> list[Step]:
    """List the steps in `folder` in commit order. `cache` avoids reading a manifest twice."""
    cache = {} if cache is None else cache
    steps, before = scan(folder, step_numbers(folder), cache), None
    # A writer may have committed one step and removed another while we were reading the two.
    while not any(step.state == "whole" for step in steps) and steps != before:
        steps, before = scan(folder, step_numbers(folder), cache), steps
    return steps


def step_numbers(folder: Folder) -> set[int]:
    return {int(name) for name in folder.names() or () if _NUMBER.fullmatch(name)}


def scan(folder: Folder, numbers: set[int], cache: StepCache) -> list[Step]:
    """Read each of the steps `numbers` once, and return them in commit order."""
    for number in cache.keys() - numbers:
        cache.pop(number, None)
    found: list[Step | None] = []

    def read(numbers: list[int]) -> None:
        found.extend([_read_step(folder.child(str(number)), number, cache) for number in numbers])

    listed, threads = list(numbers), min(folder.threads, len(numbers))
    run_jobs(Job(0, partial(read, listed[i::threads]), threads) for i in range(threads))
    return sorted(filter(None, found), key=lambda step: (step.order, step.number))


def _read_step(folder: Folder, number: int, cache: StepCache) -> Step | None:
    version = folder.version(MANIFEST)
    if (last := cache.get(number)) and last[0] == version:
        return last[1]
    try:
        saved = read_manifest(folder) if version else None
    except CorruptError as error:
        return Step(number, "damaged", error=str(error))
    if saved is None:
        return _without_manifest(folder, number)
    order, metric = (_float(saved.run, name) for name in ("order", "metric"))
    step = Step(number, "whole", order or saved.time, saved.time, metric, saved.id)
    cache[number] = version, step
    return step


def _float(record: Doc, name: str) -> float | None:
    value = record.get(name) if isinstance(record, dict) else None
    return value if isinstance(value, float) else None


def _without_manifest(folder: Folder, number: int) -> Step | None:
    try:
        names = folder.names() or []
    except NotADirectoryError:
        return None
    if not names or commit.find_markers(names) or MANIFEST in names:
        return Step(number, "unfinished")  # a manifest here was committed just now
    if commit.has_arrays(folder, names):
        # A save that died would have left its marker, so this was a checkpoint once.
        return Step(number, "damaged", error=f"{folder} has arrays, but no {MANIFEST}.")
    return None
