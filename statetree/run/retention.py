"""Rank 0's work on a run folder: the writer's lock, the order of commits, and retention."""

import logging
import math
import os
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ..errors import StateTreeError
from ..format.manifest import MANIFEST
from ..storage import commit
from ..storage.folder import Folder
from ..storage.local import LocalFolder
from .steps import Step, StepCache, scan, step_numbers

log = logging.getLogger("statetree")

_MARKER_PREFIX = ".writer-"
Best = Literal["min", "max"] | None


@dataclass(frozen=True)
class Retention:
    last: int | None = None
    every: int | None = None
    best: Best = None

    def pick_best(self, steps: Sequence[Step]) -> Step | None:
        """Return the step with the best metric. In a tie, the earlier one wins."""
        scored = [step for step in steps if step.metric is not None]
        sign = -1 if self.best == "max" else 1
        return min(scored, key=lambda step: sign * (step.metric or 0), default=None)

    def expired(self, whole: Sequence[Step], damaged: Sequence[Step], saves: int) -> list[Step]:
        """Return the steps to delete. `whole` is in commit order; the last `saves` are ours.

        A damaged step does not count towards `last`. Its age is unknown, so it is deleted only once
        this job's own checkpoints fill all the places.
        """
        if self.last is None:
            return []
        best = self.pick_best(whole) if self.best else None
        old = [*whole[: -self.last], *(damaged if min(saves, len(whole)) >= self.last else ())]
        return [s for s in old if s is not best and not (self.every and s.number % self.every == 0)]


class WriterLock:
    """A marker file that says which process writes to a run folder, locked where files can be.

    A job that finds a locked marker is refused. A marker whose job may be dead is taken over, and
    if that job turns out to be alive, it is refused at its next save.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._marker = folder, _MARKER_PREFIX + secrets.token_hex(8)
        self._held = False
        weakref.finalize(self, folder.unlock_marker, self._marker)

    def acquire(self) -> None:
        """Raise FileExistsError unless this process is the folder's writer."""
        folder = self._folder
        if self._held and folder.version(self._marker) is not None:
            return
        if self._held and self._other_markers():
            raise self._conflict()
        folder.unlock_marker(self._marker)
        folder.create_marker(self._marker)
        others = self._other_markers()
        if any(folder.marker_owner(marker) == "alive" for marker in others):
            self.release()
            raise self._conflict()
        folder.delete(others)
        self._held = True

    def release(self) -> None:
        self._held = False
        self._folder.unlock_marker(self._marker)
        self._folder.delete([self._marker])

    def _other_markers(self) -> list[str]:
        names = self._folder.names() or ()
        return [name for name in names if name.startswith(_MARKER_PREFIX) and name != self._marker]

    def _conflict(self) -> FileExistsError:
        return FileExistsError(
            f"Another job is writing to the run {self._folder}. A run takes one writing job: stop "
            "the other, or use another folder. If the processes are ranks of one job, initialize "
            "torch.distributed first."
        )


# The runs of one process are one job, so they share a lock.
_locks: weakref.WeakValueDictionary[str, WriterLock] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_locks.clear)


class RunWriter:
    """Locks the folder for this job, or raises FileExistsError, and deletes its old steps."""

    def __init__(self, folder: Folder, retention: Retention, damaged: set[str]) -> None:
        if folder.version(MANIFEST) is not None:
            raise FileExistsError(f"{folder} is a checkpoint; a run is a folder of checkpoints.")
        self._folder, self._retention, self._damaged = folder, retention, damaged
        self._cache: StepCache = {}
        self._swept: set[int] = set()
        self._saves = 0
        self.lock = _locks.setdefault(folder.address, WriterLock(folder))
        self.lock.acquire()
        self._numbers = step_numbers(folder)

    def _steps(self) -> list[Step]:
        # Listing a bucket's folder lists every object of every step, so that is done just once.
        if isinstance(self._folder, LocalFolder):
            self._numbers = step_numbers(self._folder)
        return scan(self._folder, self._numbers, self._cache)

    def before_save(self, number: int, progress: Callable[[], None]) -> float:
        """Delete what dead saves left, which may be filling the disk. Returns the next `order`."""
        self.lock.acquire()
        steps = self._steps()
        for step in steps:
            if step.state == "unfinished":
                self._remove(step, progress)
            elif step.state == "whole" and step.number not in self._swept:
                self._sweep(step, progress)
        self._swept.discard(number)
        self._numbers.add(number)
        return max(time.time(), math.nextafter(steps[-1].order if steps else 0, math.inf))

    def after_commit(self, number: int, progress: Callable[[], None]) -> None:
        """After the commit of the step `number`, remove the checkpoints that are not kept."""
        self._saves += 1
        self._swept.add(number)
        if self._retention.last is None:
            return
        try:
            self.lock.acquire()
            steps = [s for s in self._steps() if s.state != "unfinished"]
        except (OSError, StateTreeError) as error:
            log.warning("Could not remove the old checkpoints of %s: %s", self._folder, error)
            return
        whole = [s for s in steps if s.state == "whole" and s.id not in self._damaged]
        damaged = [s for s in steps if s.state != "whole" or s.id in self._damaged]
        for step in self._retention.expired(whole, damaged, self._saves):
            if step.number != number:
                self._remove(step, progress)

    def _child(self, step: Step) -> Folder | None:
        """Return the step's folder, unless it is a link to a checkpoint that lives elsewhere."""
        child = self._folder.child(str(step.number))
        return child if child.address == f"{self._folder.address}/{step.number}" else None

    def _remove(self, step: Step, progress: Callable[[], None]) -> None:
        if child := self._child(step):
            try:
                # An unfinished save that has been committed since must stay.
                commit.Transaction(child, step.state != "unfinished", progress).remove()
                self._numbers.discard(step.number)
            except OSError as error:
                log.warning("Could not remove %s: %s", child, error)
            self._swept.discard(step.number)

    def _sweep(self, step: Step, progress: Callable[[], None]) -> None:
        self._swept.add(step.number)
        with suppress(OSError):
            if (child := self._child(step)) and commit.find_markers(child.names() or ()):
                commit.Transaction(child, True, progress).sweep()
