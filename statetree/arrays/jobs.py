"""Runs jobs on a few threads, under one limit on the bytes that they hold."""

import gc
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import chain, islice
from queue import Empty, SimpleQueue
from typing import Protocol

from ..errors import StateTreeError
from ..interrupts import Undo, get_within, join_thread, start_thread

MEMORY = 192 << 20  # the default limit
BLOCK = 16 << 20  # the most that one job stages
# For storage that makes them wait. On a rank with one core, four cost a tenth to a quarter more.
THREADS = 4

_BATCH = 4 << 20
_OPEN_BATCHES = 64
IO_TIMEOUT: ContextVar[float | None] = ContextVar("io_timeout", default=None)
_inside = threading.local()


class Job:
    """Work that holds `cost` bytes while it runs.

    Jobs of one `group` are offered to each other's `absorb`, so that neighbours run as one.
    `threads` is how many such jobs are worth running at once.
    """

    __slots__ = ("cost", "threads", "work")
    group: Hashable = None
    size = 0

    def __init__(self, cost: int, work: Callable[[], object], threads: int = THREADS) -> None:
        self.cost, self.work, self.threads = cost, work, threads

    def run(self) -> None:
        self.work()

    def absorb(self, other: "Job") -> bool:
        return False


class Watch(Protocol):
    """Follows a run of jobs on behalf of a collective call."""

    timeout: float
    is_stuck: bool  # set if a job is still waiting for storage when the others have stopped

    def progress(self) -> None:
        """A job has ended."""

    def check(self) -> None:
        """Raise if the work has become pointless."""


def merged(jobs: Iterable[Job]) -> Iterator[Job]:
    """`jobs`, with those that can run as one joined."""
    waiting: dict[Hashable, Job] = {}
    for job in jobs:
        if job.group is None:
            yield job
            continue
        batch = waiting.pop(job.group, None)
        if batch is None or not batch.absorb(job):
            if batch is not None:
                yield batch
            batch = job
        if batch.size >= _BATCH:
            yield batch
            continue
        waiting[job.group] = batch
        if len(waiting) > _OPEN_BATCHES:
            yield waiting.pop(next(iter(waiting)))
    yield from waiting.values()


def run_jobs(jobs: Iterable[Job], memory: int = MEMORY, watch: Watch | None = None) -> None:
    """Run every job, or raise the first error once those under way have ended.

    A job that costs more than `memory` runs alone. Jobs that a job starts run on its thread.
    """
    jobs = merged(jobs)
    nested = getattr(_inside, "pool", None)
    first = [] if watch or nested else list(islice(jobs, 2))
    if nested or (watch is None and len(first) < 2):
        for job in chain(first, jobs):
            job.run()
    else:
        pool = _Pool(chain(first, jobs), memory, watch)
        try:
            pool.run()
        except BaseException as error:
            pool.stop(error)
            raise


def memory_limit() -> int:
    """The limit of the call whose job this thread is making or running."""
    pool: _Pool | None = getattr(_inside, "pool", None)
    return pool.memory if pool else MEMORY


def call_timeout() -> float | None:
    """The `timeout` of the call that this thread works for, if that has one."""
    pool: _Pool | None = getattr(_inside, "pool", None)
    return pool.watch.timeout if pool and pool.watch else IO_TIMEOUT.get()


def pause(seconds: float) -> None:
    """Sleep, but raise as soon as the call that this thread works for has failed."""
    end, pool = time.monotonic() + seconds, getattr(_inside, "pool", None)
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
        require_wanted()
        if pool and pool.watch:
            pool.watch.check()


def require_wanted() -> None:
    """A job calls this before it changes a target, since it may have been stuck past its call."""
    if (pool := getattr(_inside, "pool", None)) and pool.error:
        raise StateTreeError("The call that wanted this has ended.")


class _Pool:
    # Threads of its own, because ThreadPoolExecutor takes no work once the interpreter starts to
    # exit, which is just when a last background save must finish. The caller's thread takes none
    # of their locks, which Ctrl-C could leave held.

    def __init__(self, jobs: Iterator[Job], memory: int, watch: Watch | None) -> None:
        self.jobs, self.memory, self.watch = jobs, memory, watch
        self.io_timeout = None if watch else IO_TIMEOUT.get()  # a watch times all jobs together
        self.taking = threading.Lock()
        self.room = threading.Condition()
        self.held = 0
        self.threads: list[threading.Thread] = []
        self.begun: set[object] = set()
        self.ended: set[object] = set()
        self.wake: SimpleQueue[None] = SimpleQueue()
        self.error: BaseException | None = None
        self.last_progress = time.monotonic()

    def run(self) -> None:
        if not self._spawn():
            self._work(None)
        if not self._wait(lambda: len(self.ended) >= len(self.threads)) and self.watch:
            raise TimeoutError(f"Storage made no progress for {self.watch.timeout} s.")
        self._join()
        if self.error:
            raise self.error

    def stop(self, error: BaseException) -> None:
        """Take no more jobs, and wait for those under way, unless storage is stuck."""
        self.error = self.error or error
        try:
            self._wait(lambda: self.begun <= self.ended)
            self._join()
        finally:  # a second Ctrl-C ends the wait too
            if self.watch and not self.begun <= self.ended:
                self.watch.is_stuck = True

    def _wait(self, is_done: Callable[[], bool]) -> bool:
        while not is_done():
            if self.watch and time.monotonic() - self.last_progress > self.watch.timeout:
                return False
            with suppress(Empty):
                get_within(self.wake, 0.2)
        return True

    def _join(self) -> None:
        for thread in list(self.threads):
            if thread not in self.begun or thread in self.ended:
                join_thread(thread)

    def _spawn(self) -> bool:
        thread = threading.Thread(name="statetree-io", daemon=True)
        thread.run = partial(self._work, thread)  # type: ignore[method-assign]
        self.threads.append(thread)
        try:
            start_thread(thread)
        except RuntimeError:  # no more threads are to be had
            self.threads.remove(thread)
            return False
        return True

    def _take(self) -> Job | None:
        with self.taking:
            if self.watch:
                self.watch.check()
            job = None if self.error else next(self.jobs, None)
            if job is None:
                return None
            with self.room:
                while self.held and self.held + job.cost > self.memory and not self.error:
                    self.room.wait(0.2)
                self.held += job.cost
            return None if self.error else job

    def _work(self, thread: threading.Thread | None) -> None:
        """`thread` is None if this is the caller's own."""
        try:
            self.begun |= {thread} - {None}
            _inside.pool = self
            if thread:
                IO_TIMEOUT.set(self.io_timeout)
            while job := self._take():
                cost = job.cost
                try:
                    if 0 < len(self.threads) < job.threads:
                        self._spawn()
                    job.run()
                finally:
                    del job
                    with self.room:
                        self.held -= cost
                        self.room.notify_all()
                self.last_progress = time.monotonic()
                if self.watch:
                    self.watch.progress()
        except BaseException as error:
            self.error = self.error or error
        finally:
            _inside.pool = None
            self.ended |= {thread} - {None}
            self.wake.put(None)


def io_timeout(seconds: float) -> Undo:
    """Within this block, a storage request of this thread that takes longer is a TimeoutError."""
    undo = Undo()
    undo.callback(IO_TIMEOUT.set, IO_TIMEOUT.get())
    IO_TIMEOUT.set(seconds)
    return undo


def check_memory(memory: int) -> int:
    if not isinstance(memory, int) or memory < 1 << 20:
        raise ValueError(f"memory is a number of bytes, at least 1 MiB; got {memory!r}.")
    return memory


def without_gc() -> Undo:
    """Around a loop over leaves, whose short-lived records would set off full collections.

    With torch imported, one of those takes as long as planning ten thousand leaves.
    """
    undo = Undo()
    if gc.isenabled():
        undo.callback(gc.enable)
        gc.disable()
    return undo
