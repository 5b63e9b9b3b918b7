"""The leader's care of a run folder: its one writer, the order of commits, and what is kept."""

import logging
import math
import os
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..errors import StateTreeError
from ..format.manifest import MANIFEST
from ..storage import commit
from ..storage.folder import Folder
from ..storage.local import LocalFolder
from .steps import Known, Step, numbers_in, scan

log = logging.getLogger("statetree")

_WRITER = ".writer-"


@dataclass(frozen=True)
class Retention:
    last: int | None = None
    every: int | None = None
    best: str | None = None

    def pick_best(self, steps: Sequence[Step]) -> Step | None:
        """Of equals, the one that got there first."""
        scored = [step for step in steps if step.metric is not None]
        sign = -1 if self.best == "max" else 1
        return min(scored, key=lambda step: sign * (step.metric or 0), default=None)

    def spare(self, whole: Sequence[Step], damaged: Sequence[Step], saves: int) -> list[Step]:
        """The steps that may go. `whole` is in the order of commits, the last `saves` by this job.

        A damaged step takes no place, and its age is unknown: it goes once this job's own
        checkpoints fill them all.
        """
        if self.last is None:
            return []
        best = self.pick_best(whole) if self.best else None
        old = [*whole[: -self.last], *(damaged if min(saves, len(whole)) >= self.last else ())]
        return [s for s in old if s is not best and not (self.every and s.number % self.every == 0)]


class Lease:
    """A process's mark in a run folder, locked where files can be.

    A job that finds a locked mark is refused. A mark whose job may be dead is taken over, and if
    that job lives after all, it is the one that is refused.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._mark = folder, _WRITER + secrets.token_hex(8)
        self._taken = False
        weakref.finalize(self, folder.release, self._mark)

    def hold(self) -> None:
        """Raise FileExistsError unless this process is the folder's writer."""
        folder = self._folder
        if self._taken and folder.version(self._mark) is not None:
            return
        if self._taken and self._rivals():
            raise self._refusal()
        folder.release(self._mark)
        folder.mark(self._mark)
        rivals = self._rivals()
        if any(folder.holder(mark) == "alive" for mark in rivals):
            self.end()
            raise self._refusal()
        folder.delete(rivals)
        self._taken = True

    def end(self) -> None:
        self._taken = False
        self._folder.release(self._mark)
        self._folder.delete([self._mark])

    def _rivals(self) -> list[str]:
        names = self._folder.names() or ()
        return [name for name in names if name.startswith(_WRITER) and name != self._mark]

    def _refusal(self) -> FileExistsError:
        return FileExistsError(
            f"Another job is writing to the run {self._folder}. A run takes one writing job: stop "
            "the other, or use another folder. If the processes are ranks of one job, initialize "
            "torch.distributed first."
        )


# The runs of one process are one job, so they share a lease.
_leases: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_leases.clear)


class Keeper:
    """Takes the folder for this job, or raises FileExistsError."""

    def __init__(self, folder: Folder, retention: Retention, damaged: set[str]) -> None:
        if folder.version(MANIFEST) is not None:
            raise FileExistsError(f"{folder} is a checkpoint; a run is a folder of checkpoints.")
        self._folder, self._retention, self._damaged = folder, retention, damaged
        self._known: Known = {}
        self._swept: set[int] = set()
        self._saves = 0
        self.lease = _leases.setdefault(folder.address, Lease(folder))
        self.lease.hold()
        self._numbers = numbers_in(folder)

    def _steps(self) -> list[Step]:
        # Listing a bucket's folder lists every object of every step, so that is done just once.
        if isinstance(self._folder, LocalFolder):
            self._numbers = numbers_in(self._folder)
        return scan(self._folder, self._numbers, self._known)

    def prepare(self, number: int, progress: Callable[[], None]) -> float:
        """Clear what dead saves left, which may be filling the disk, and give the next order."""
        self.lease.hold()
        steps = self._steps()
        for step in steps:
            if step.state == "unfinished":
                self._remove(step, progress)
            elif step.state == "whole" and step.number not in self._swept:
                self._sweep(step, progress)
        self._swept.discard(number)
        self._numbers.add(number)
        return max(time.time(), math.nextafter(steps[-1].order if steps else 0, math.inf))

    def tidy(self, number: int, progress: Callable[[], None]) -> None:
        """After the commit of the step `number`, remove the checkpoints that are not kept."""
        self._saves += 1
        self._swept.add(number)
        if self._retention.last is None:
            return
        try:
            self.lease.hold()
            steps = [s for s in self._steps() if s.state != "unfinished"]
        except (OSError, StateTreeError) as error:
            log.warning("Could not remove the old checkpoints of %s: %s", self._folder, error)
            return
        whole = [s for s in steps if s.state == "whole" and s.id not in self._damaged]
        damaged = [s for s in steps if s.state != "whole" or s.id in self._damaged]
        for step in self._retention.spare(whole, damaged, self._saves):
            if step.number != number:
                self._remove(step, progress)

    def _child(self, step: Step) -> Folder | None:
        """The step's folder, unless it is a link to a checkpoint that lives elsewhere."""
        child = self._folder.child(str(step.number))
        return child if child.address == f"{self._folder.address}/{step.number}" else None

    def _remove(self, step: Step, progress: Callable[[], None]) -> None:
        if child := self._child(step):
            try:
                # An unfinished save that has been committed since must stay.
                commit.Claim(child, step.state != "unfinished", progress).remove()
                self._numbers.discard(step.number)
            except OSError as error:
                log.warning("Could not remove %s: %s", child, error)
            self._swept.discard(step.number)

    def _sweep(self, step: Step, progress: Callable[[], None]) -> None:
        self._swept.add(step.number)
        with suppress(OSError):
            if (child := self._child(step)) and commit.marks(child.names() or ()):
                commit.Claim(child, True, progress).sweep()
