"""Whether a run saves at this step: one answer for all ranks, whatever their clocks and signals."""

import os
import signal
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, Literal, cast

from ..ranks import failures
from ..ranks.world import World

Decision = Literal["skip", "save", "stop"]


class Schedule:
    """The first rank to reach a step decides for all, so no rank waits for another."""

    def __init__(self, every: int | None, seconds: float | None, signals: Sequence[int]) -> None:
        self._every, self._seconds, self._signals = every, seconds, signals
        self._signalled = False
        self._last = time.monotonic()
        self._world, self._id, self._calls = World(0, (0,)), "", 0
        self._handlers: dict[int, tuple[Any, Any]] = {}
        if signals and threading.current_thread() is not threading.main_thread():
            raise ValueError("A Run with signals= must be made on the main thread.")
        for number in signals:
            before = signal.getsignal(number)
            before = signal.SIG_DFL if before is None else before  # None: set outside Python
            ours = partial(_handle, weakref.ref(self), os.getpid(), before)
            signal.signal(number, ours)
            self._handlers[number] = before, ours

    @property
    def votes(self) -> bool:
        """Whether the ranks decide through the store."""
        return len(self._world.ranks) > 1

    def connect(self, world: World, id: str) -> None:
        """From now on, decide together with the ranks that were given the same `id`."""
        if self._seconds or self._signals:  # steps alone need no vote
            self._world, self._id, self._calls = world, id, 0
        if self._signalled:
            self.hear_signal()

    def hear_signal(self) -> None:
        self._signalled = True
        if self.votes and self._world.store:
            with suppress(ConnectionError):  # the next decision says so
                self._world.store.put(f"{self._id}/signalled", b"1")

    def decide(self, step: int) -> Decision:
        due = self._every is None and self._seconds is None
        due |= self._every is not None and step % self._every == 0
        due |= self._seconds is not None and time.monotonic() - self._last >= self._seconds
        mine: Decision = "stop" if self._signalled else "save" if due else "skip"
        try:
            return self._vote(mine) if self.votes else mine
        except ConnectionError as lost:
            raise failures.lost_contact("Run.save", lost) from None

    def _vote(self, mine: Decision) -> Decision:
        store, key = self._world.store, f"{self._id}/{self._calls}"
        assert store is not None
        self._calls += 1
        if self._signals and store.peek(f"{self._id}/signalled"):
            mine = "stop"
        decision = store.claim(key, mine.encode()).decode()
        if store.add(f"{key}/read", 1) == len(self._world.ranks):
            store.delete(key)
            store.delete(f"{key}/read")
        return cast(Decision, decision)

    def saved(self) -> None:
        self._last = time.monotonic()

    def close(self) -> None:
        """Give the signals back to the handlers that had them, and let go of the store."""
        self._world = World(0, (0,))
        while self._handlers and threading.current_thread() is threading.main_thread():
            number, (before, ours) = self._handlers.popitem()
            if signal.getsignal(number) is ours:
                signal.signal(number, before)


def _handle(
    owner: weakref.ref[Schedule], pid: int, before: Any, number: int, frame: FrameType | None
) -> None:
    schedule = owner()
    if schedule and os.getpid() == pid:
        schedule.hear_signal()
        while isinstance(before, partial) and before.func is _handle:  # the process's other runs
            owner, _, before = before.args
            if schedule := owner():
                schedule.hear_signal()
    elif not schedule or number != signal.SIGUSR1:
        # The run is gone, or this is a forked worker, which its parent must be able to terminate.
        signal.signal(number, before)
        signal.raise_signal(number)
