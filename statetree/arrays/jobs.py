"""Runs jobs on a few threads, under one limit on the bytes that they hold."""

import gc
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, islice
from typing import Protocol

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
    nested = getattr(_inside, "job", False)
    first = [] if watch or nested else list(islice(jobs, 2))
    if nested or (watch is None and len(first) < 2):
        for job in chain(first, jobs):
            job.run()
    else:
        _Pool(chain(first, jobs), memory, watch).supervise()


class _Pool:
    # Threads of its own, because ThreadPoolExecutor takes no work once the interpreter starts to
    # exit, which is just when a last background save must finish.

    def __init__(self, jobs: Iterator[Job], memory: int, watch: Watch | None) -> None:
        self.jobs, self.memory, self.watch = jobs, memory, watch
        self.taking = threading.Lock()
        self.room = threading.Condition()
        self.done = threading.Event()
        self.held = self.started = self.alive = 0
        self.error: BaseException | None = None
        self.moved = time.monotonic()

    def supervise(self) -> None:
        self._spawn()
        try:
            while not self.done.wait(0.2):
                if self.watch and time.monotonic() - self.moved > self.watch.timeout:
                    self._fail(
                        TimeoutError(f"Storage made no progress for {self.watch.timeout} s.")
                    )
                    break
        except BaseException as interrupt:
            self._fail(interrupt)
            self.done.wait(10)
        error, self.error = self.error, TimeoutError()  # a thread that is stuck must not go on
        if error is not None:
            raise error

    def _spawn(self) -> None:
        with self.room:
            self.started += 1
            self.alive += 1
        try:
            threading.Thread(target=self._work, name="statetree-io", daemon=True).start()
        except RuntimeError:  # no more threads are to be had
            if self.started == 1:
                self._work()
            else:
                with self.room:
                    self.alive -= 1

    def _fail(self, error: BaseException) -> None:
        with self.room:
            self.error = self.error or error
            self.room.notify_all()

    def _take(self) -> Job | None:
        with self.taking:
            if self.watch:
                self.watch.check()
            job = None if self.error else next(self.jobs, None)
            if job is None:
                return None
            with self.room:
                while self.held and self.held + job.cost > self.memory and not self.error:
                    self.room.wait()
                self.held += job.cost
            return None if self.error else job

    def _work(self) -> None:
        _inside.job = True
        try:
            while job := self._take():
                cost = job.cost
                try:
                    if self.started < job.threads:
                        self._spawn()
                    job.run()
                finally:
                    del job
                    with self.room:
                        self.held -= cost
                        self.room.notify_all()
                self.moved = time.monotonic()
                if self.watch:
                    self.watch.progress()
        except BaseException as error:
            self._fail(error)
        finally:
            _inside.job = False
            with self.room:
                self.alive -= 1
                if not self.alive:
                    self.done.set()


@contextmanager
def io_timeout(seconds: float) -> Iterator[None]:
    """Within this block, a storage request of this thread that takes longer is a TimeoutError."""
    token = IO_TIMEOUT.set(seconds)
    try:
        yield
    finally:
        IO_TIMEOUT.reset(token)


def check_memory(memory: int) -> int:
    if not isinstance(memory, int) or memory < 1 << 20:
        raise ValueError(f"memory is a number of bytes, at least 1 MiB; got {memory!r}.")
    return memory


@contextmanager
def without_gc() -> Iterator[None]:
    """Around a loop over leaves, whose short-lived records would set off full collections.

    With torch imported, one of those takes as long as planning ten thousand leaves.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
