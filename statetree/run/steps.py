"""What a run folder holds: a checkpoint for each step, in the order of their commits."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Literal

from ..arrays.jobs import Job, run_jobs
from ..errors import CorruptError, StateTreeError
from ..format.manifest import MANIFEST, Header, generation_of
from ..restoring.open import Checkpoint, open
from ..storage import commit
from ..storage.folder import Folder, read_header
from ..tree.values import Doc
from .foreign import Foreign, find_foreign, open_foreign

_NUMBER = re.compile(r"0|[1-9]\d*", re.ASCII)
_RESERVED = 64  # steps, at most, in a manifest's record of reserved generations

# For some steps, the first generation that no revoked save can still be writing to.
Reserved = dict[int, int]


@dataclass(frozen=True)
class Step:
    """A step's folder. "whole" means that its manifest is valid; its arrays have not been read.

    `order` is the time of the save, increased if need be so that it follows every earlier commit.
    `source` is "run" if a `Run` wrote the step or may have, and "save" for any other checkpoint of
    ours. It is "other" for another tool's, which lies at `names`, and whose files are not read.
    """

    number: int
    state: Literal["whole", "damaged", "unfinished"]
    order: float = 0.0
    time: float = 0.0
    metric: float | None = None
    id: str = ""
    error: str = ""
    source: Literal["run", "save", "other"] = "run"
    names: Sequence[str] = ()
    reserved: Sequence[tuple[int, int]] = ()
    last_generation: int | None = None  # of arrays that have no manifest
    shared: int | None = None  # the bytes that an incremental save did not write again
    is_gone: bool = False  # listed, but removed since; some stores list an emptied folder for long

    def path(self, run: str) -> str:
        if self.names[1:]:
            raise StateTreeError(
                f"The run {run} has step {self.number} more than once: {', '.join(self.names)}. "
                "Move all but one away, or pass the path of one to statetree.open or restore."
            )
        return f"{run.rstrip('/')}/{self.names[0] if self.names else self.number}"

    def open(self, run: str) -> Checkpoint:
        return (open_foreign if self.source == "other" else open)(self.path(run))


StepCache = dict[int, tuple[object, Step]]  # whole steps, each with the version of its manifest


def run_record(number: int, order: float, metric: float | None, reserved: Reserved) -> Doc:
    """Return the `run` field of a step's manifest."""
    metric = metric if metric is None or math.isfinite(metric) else None
    pairs = [list(pair) for pair in reserved.items()][-_RESERVED:]
    record = {"order": order, "metric": metric, "step": number}
    return record | ({"reserved": pairs} if pairs else {})


def reserved_by(steps: Iterable[Step]) -> Reserved:
    """Merge the records of `steps`, with what the last of them reserved last."""
    merged: Reserved = {}
    for number, first in (pair for step in steps for pair in step.reserved):
        merged[number] = max(merged.pop(number, 0), first)
    return merged


def list_steps(folder: Folder, cache: StepCache | None = None) -> list[Step]:
    """List the steps in `folder`, the newest last. `cache` avoids reading a manifest twice."""
    cache, before = {} if cache is None else cache, None
    while True:
        names = folder.names() or []
        ours = scan(folder, step_numbers(names), cache)
        # A writer may have committed one step and removed another while we were reading the two.
        # Then look again, until nothing has changed or a newer step has come.
        newest = _newest(ours)
        is_clean = newest is not None and all(step.state != "unfinished" for step in ours)
        if is_clean or ours == before or (before and newest and newest not in before):
            break
        before = ours
    gone = {str(step.number) for step in ours if step.is_gone}
    names, ours = list(set(names) - gone), [step for step in ours if not step.is_gone]
    taken = {step.number for step in ours if step.state != "unfinished"}
    found = find_foreign(folder, set(names) - {str(step.number) for step in ours})
    by_number = groupby(found, lambda one: one.number)
    others = [_foreign_step(list(alike)) for number, alike in by_number if number not in taken]
    if not others:
        return ours
    ours = [step for step in ours if step.number not in {other.number for other in others}]
    if _has_own(ours):
        return others + ours
    return sorted(others + ours, key=lambda step: step.number)


def resumable(steps: list[Step]) -> list[Step]:
    """Leave out other tools' steps once a `Run` has committed one, even if that is damaged."""
    return [step for step in steps if step.source != "other"] if _has_own(steps) else steps


def _has_own(steps: list[Step]) -> bool:
    return any(step.source == "run" and step.state != "unfinished" for step in steps)


def _newest(steps: list[Step]) -> Step | None:
    return next((step for step in reversed(steps) if step.state == "whole"), None)


def _foreign_step(alike: list[Foreign]) -> Step:
    sound = [one.name for one in alike if not one.fault]
    number, name, fault = alike[0]
    if sound:
        return Step(number, "whole", source="other", names=sound)
    return Step(number, "damaged", error=fault, source="other", names=[name])


def step_numbers(names: Iterable[str]) -> set[int]:
    return {int(name) for name in names if _NUMBER.fullmatch(name)}


def scan(folder: Folder, numbers: set[int], cache: StepCache) -> list[Step]:
    """Read each of the steps `numbers` once, and return those that are ours in commit order."""
    for number in set(cache) - numbers:  # a background save may be using the cache too
        cache.pop(number, None)
    found: list[Step | None] = []

    def read(numbers: list[int]) -> None:
        found.extend([_read_step(folder, number, cache) for number in numbers])

    listed, threads = list(numbers), min(folder.threads, len(numbers))
    run_jobs(Job(0, partial(read, listed[i::threads]), threads) for i in range(threads))
    steps = _in_order(filter(None, found))
    reserved = reserved_by(steps)

    def is_left_over(step: Step) -> bool:
        """A revoked save may write on after its marker has gone."""
        last = step.last_generation
        return last is not None and last < reserved.get(step.number, 0)

    return [Step(step.number, "unfinished") if is_left_over(step) else step for step in steps]


def _in_order(steps: Iterable[Step]) -> list[Step]:
    """A step that no `Run` wrote goes before every step with a higher number, however new it is."""
    placed, first = [], math.inf
    for step in sorted(steps, key=lambda step: -step.number):
        placed.append(
            replace(step, order=min(step.order, first)) if step.source == "save" else step
        )
        if step.state == "whole":
            first = min(first, step.order)
    return sorted(placed, key=lambda step: (step.order, step.number))


def _read_step(run: Folder, number: int, cache: StepCache) -> Step | None:
    folder = run.child(str(number))
    version = folder.version(MANIFEST)
    if (last := cache.get(number)) and last[0] == version:
        return last[1]
    try:
        saved = read_header(folder) if version else None
    except CorruptError as error:
        return Step(number, "damaged", error=str(error))
    if saved is None:
        return _without_manifest(run, folder, number)
    cache[number] = version, (step := _whole_step(number, saved))
    return step


def _whole_step(number: int, saved: Header) -> Step:
    record = saved.run if isinstance(saved.run, dict) else {}
    order, metric = (
        v if isinstance(v := record.get(k), float) else None for k in ("order", "metric")
    )
    step = Step(number, "whole", saved.time, saved.time, metric, saved.id, source="save")
    step = replace(step, shared=saved.shared)
    if order is None or record.get("step", number) != number:  # the latter was copied here
        return step
    pairs = record["reserved"] if isinstance(record.get("reserved"), list) else []
    sound = [p for p in pairs if isinstance(p, list) and list(map(type, p)) == [int, int]]
    return replace(step, order=order, source="run", reserved=[(n, g) for n, g in sound])


def _without_manifest(run: Folder, folder: Folder, number: int) -> Step | None:
    try:
        names = folder.names()
    except NotADirectoryError:
        return None
    if names is None and is_link(run, number):
        return Step(number, "damaged", error=f"{folder} is a broken link.", source="save")
    if names is None and folder.is_file():
        return None
    if not names or commit.find_markers(names) or MANIFEST in names:
        # A manifest here was committed just now.
        return Step(number, "unfinished", is_gone=names is None)
    if commit.has_arrays(folder, names):
        # A save that died would have left its marker, so this was a checkpoint once.
        last = max(n for n in map(generation_of, names) if n is not None)
        error = f"{folder} has arrays, but no {MANIFEST}."
        return Step(number, "damaged", error=error, last_generation=last)
    return None


def is_link(run: Folder, number: int) -> bool:
    return run.child(str(number)).address != f"{run.address}/{number}"
