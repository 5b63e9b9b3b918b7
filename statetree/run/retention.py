"""Rank 0's work on a run folder: the writer's lock, the order of commits, and retention."""

import logging
import math
import os
import secrets
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from ..arrays.jobs import Job, run_jobs
from ..errors import CorruptError, Damaged, StateTreeError
from ..format.manifest import MANIFEST
from ..storage.commit import Transaction
from ..storage.folder import Folder, read_header, read_save_id
from ..storage.local import LocalFolder
from ..storage.markers import Markers, find_markers, marker_exists, owner_of
from ..tree.values import Doc
from .pins import is_pinned
from .steps import Reserved, Step, StepCache, is_link, reserved_by, run_record, scan, step_numbers

log = logging.getLogger("statetree")

_MARKER_PREFIX = ".writer-"
Best = Literal["min", "max"] | None
Progress = Callable[[], None]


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


@dataclass(eq=False)
class Seen:
    """The saves that a `Run` knows of, by id. It removes and replaces no others.

    They are those that it saw when it restored, and its own. A run that never restores has those
    that it listed before its first save, or else those that are there at that save.
    """

    ids: set[str] = field(default_factory=set)
    damaged: set[str] = field(default_factory=set)  # those that could not be restored
    has_looked: bool = False
    has_started: bool = False

    def listed(self, steps: Iterable[Step]) -> None:
        if not self.has_started:
            self.ids.update(step.id for step in steps)
            self.has_looked = True

    def started_from(self, steps: Iterable[Step]) -> None:
        self.ids.update(step.id for step in steps)
        self.has_looked = self.has_started = True


class WriterLock:
    """A marker file that says which process writes to a run folder, locked where files can be.

    A job that finds a locked marker is refused. A marker whose job may be dead is taken over, and
    if that job turns out to be alive, it is refused at its next save.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._marker = folder, _MARKER_PREFIX + secrets.token_hex(8)
        self.was_acquired = False
        self.users: weakref.WeakSet[Seen] = weakref.WeakSet()  # they know of each other's saves
        weakref.finalize(self, folder.unlock_marker, self._marker)

    def is_held(self) -> bool:
        return self.was_acquired and marker_exists(self._folder, self._marker)

    def require(self) -> None:
        if self.was_acquired and not self.is_held():
            raise self._conflict()

    def acquire(self) -> None:
        """Raise FileExistsError unless this process is the folder's writer."""
        folder = self._folder
        if self.is_held():
            return
        if self.was_acquired and self._other_markers():
            raise self._conflict()
        folder.unlock_marker(self._marker)
        folder.create_marker(self._marker)
        others = self._other_markers()
        if any(folder.marker_owner(marker) == "alive" for marker in others):
            self.release()
            raise self._conflict()
        folder.delete(others)
        self.was_acquired = True

    def release(self) -> None:
        self.was_acquired = False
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
    """Locks the folder for this job, or raises FileExistsError, and deletes its old steps.

    A job may be paused between any two requests, and another may come and go meanwhile. So what a
    listing showed is checked again inside the transaction that acts on it.
    """

    def __init__(self, folder: Folder, retention: Retention, seen: Seen, cache: StepCache) -> None:
        if folder.version(MANIFEST) is not None:
            raise FileExistsError(f"{folder} is a checkpoint; a run is a folder of checkpoints.")
        self._folder, self._retention, self._seen = folder, retention, seen
        self._cache = cache
        self._swept: set[int] = set()
        self._reserved: Reserved = {}
        self._revoked: list[Step] = []  # their markers stay until a manifest has `_reserved`
        self._reported: set[str] = set()
        self._saves = 0
        self.lock = _locks.setdefault(folder.address, WriterLock(folder))
        self.lock.acquire()
        self.lock.users.add(seen)
        self._numbers = step_numbers(folder.names() or ())
        seen.started_from(() if seen.has_looked else self._steps())

    def _steps(self, relist: bool = False) -> list[Step]:
        # While this job has the run, it knows the steps, and listing a bucket may be slow.
        if relist or isinstance(self._folder, LocalFolder):
            self._numbers = step_numbers(self._folder.names() or ())
        steps = scan(self._folder, self._numbers, self._cache)
        self._numbers -= {step.number for step in steps if step.is_gone}
        return [step for step in steps if not step.is_gone]

    def close(self) -> None:
        self.lock.users.discard(self._seen)
        self.lock.release()

    def _unseen(self, steps: Iterable[Step]) -> list[Step]:
        """The steps that another job committed after this one had looked."""
        whole = (step for step in steps if step.state == "whole" and step.source == "run")
        return [step for step in whole if step.id not in self._seen.ids]

    def _take_turn(self) -> list[Step]:
        """Hold the lock, and return the steps. A job that took over may have ended since."""
        if self.lock.is_held():
            return self._steps()
        if self.lock.was_acquired and (unseen := self._unseen(self._steps(relist=True))):
            raise self._overtaken(unseen[-1].number)
        self.lock.acquire()
        return self._steps(relist=True)

    def _overtaken(self, number: int) -> FileExistsError:
        return FileExistsError(
            f"Another job is writing to the run {self._folder}, or has been: it saved step "
            f"{number} after this job had started, so this save is refused. Stop this job, or call "
            "run.restore to continue from the newest step."
        )

    def before_save(self, number: int, metric: float | None, progress: Progress) -> Doc:
        """Delete what dead saves left, which may be filling the disk. Returns the `run` record."""
        steps, self._revoked = self._take_turn(), []
        inherited = reserved_by(steps)
        self._reserved = inherited | {
            n: first for n, first in self._reserved.items() if first > inherited.get(n, 0)
        }
        untidy = [s for s in steps if s.state == "unfinished" or s.number not in self._swept]
        for step in self._with_remains(untidy):
            self._tidy(step, progress)
        if untidy:  # a rival's save may have been committed just before it would have been revoked
            steps = self._steps()
        self._swept.discard(number)
        self._numbers.add(number)
        return run_record(number, self._next_order(number, steps), metric, self._reserved)

    def _next_order(self, number: int, steps: list[Step]) -> float:
        """Follow all that this job has seen, but not a job that has got further meanwhile."""
        order = max(time.time(), math.nextafter(steps[-1].order if steps else 0, math.inf))
        last = max((step.order for step in steps if step.id in self._seen.ids), default=0)
        ahead = [s for s in self._unseen(steps) if s.number > number and s.order >= last]
        if ahead and ahead[-1].id not in self._reported:
            self._reported.add(ahead[-1].id)
            text = (
                f"Another job saved step {ahead[-1].number} of {self._folder} after this one had "
                "started. That step is kept, and stays the latest until this job passes it. Call "
                "run.restore to continue from it."
            )
            log.warning("%s", text)  # logged too, as training scripts often silence warnings
            warnings.warn(text, stacklevel=2)
        return ahead[0].order if ahead else order  # steps of equal order go by their numbers

    def begin(
        self, number: int, folder: Folder, overwrite: bool, progress: Progress
    ) -> Transaction:
        """Begin the save of the step `number`, unless that would replace another job's."""
        first = self._reserved.get(number, 0)
        transaction = Transaction(folder, overwrite, progress, self.lock.require, first)
        try:
            if self._unseen(scan(self._folder, {number}, {})):
                raise self._overtaken(number)
        except BaseException:
            transaction.abort()
            raise
        for seen in list(self.lock.users):
            seen.ids.add(transaction.id)
        return transaction

    def after_commit(self, number: int, progress: Progress) -> None:
        """After the commit of the step `number`, remove the checkpoints that are not kept."""
        self._saves += 1
        self._swept.add(number)
        for step in self._revoked:
            if step.number != number:
                self._clear(step, progress, is_kept=step.state != "unfinished")
        if self._retention.last is None:
            return
        try:
            self.lock.require()
            steps = self._steps()
        except (OSError, StateTreeError) as error:
            log.warning("Could not remove the old checkpoints of %s: %s", self._folder, error)
            return
        seen = [s for s in steps if s.state == "whole" and s.id in self._seen.ids]
        whole = [s for s in seen if s.id not in self._seen.damaged]
        damaged = [s for s in steps if s.state == "damaged" or s.id in self._seen.damaged]
        for step in self._retention.expired(whole, damaged, self._saves):
            if step.number != number and not is_pinned(self._folder, step.number):
                self._clear(step, progress)

    def _with_remains(self, steps: list[Step]) -> list[Step]:
        """Look into all of `steps` at once, and leave out those that no dead save has touched."""

        def look(step: Step) -> None:
            if not _markers_in(self._folder.child(str(step.number))):
                self._swept.add(step.number)

        saved = [step for step in steps if step.state != "unfinished"]
        run_jobs(Job(0, partial(look, step), self._folder.threads) for step in saved)
        return [s for s in steps if s.state == "unfinished" or s.number not in self._swept]

    def _tidy(self, step: Step, progress: Progress) -> None:
        """Clear the unfinished saves of a step, and reserve what they may still be writing to."""
        self._swept.add(step.number)
        markers = _markers_in(child := self._folder.child(str(step.number)))
        if may_write := any(owner_of(child, marker) == "unknown" for marker in markers):
            first = 1 + max(map(max, markers.values()))
            self._reserved[step.number] = max(self._reserved.pop(step.number, 0), first)
            self._revoked.append(step)
        if step.state == "unfinished" or (markers and step.state == "whole"):
            self._clear(step, progress, step.state == "whole", keep_revoked=may_write)
        if may_write:
            self._swept.discard(step.number)

    def _clear(
        self, step: Step, progress: Progress, is_kept: bool = False, keep_revoked: bool = False
    ) -> None:
        """Remove a step, or only what dead saves left in it, if it is still what it was."""
        if is_link(self._folder, step.number):  # to a checkpoint that lives elsewhere
            return
        child, first = self._folder.child(str(step.number)), self._reserved.get(step.number, 0)
        overwrite = step.state != "unfinished"
        try:
            transaction = Transaction(child, overwrite, progress, self.lock.require, first)
            try:
                if _save_id(child, step) != step.id:
                    transaction.abort()
                elif is_kept:
                    transaction.sweep(keep_revoked)
                    self._swept.add(step.number)
                elif overwrite and is_pinned(self._folder, step.number):  # since the last look
                    transaction.abort()
                else:
                    transaction.remove(keep_revoked)
                    self._numbers -= set() if keep_revoked else {step.number}
                    self._swept.discard(step.number)
            except BaseException:
                transaction.abort()
                raise
        except OSError as error:
            log.warning("Could not remove old files from %s: %s", child, error)


def _markers_in(folder: Folder) -> Markers:
    with suppress(NotADirectoryError, PermissionError):
        return find_markers(folder.names() or ())
    return {}


def _save_id(folder: Folder, step: Step) -> str:
    """The id of the save that is in the step's folder now, or "" if none is whole."""
    try:
        if step.state == "whole":
            return read_save_id(folder) or ""
        header = read_header(folder)
    except (CorruptError, Damaged):
        return ""
    return header.id if header else ""
