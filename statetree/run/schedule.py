"""Decides whether a run saves at a step. All ranks agree, whatever their clocks and signals."""

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Literal, cast

from ..ranks import failures
from ..ranks.world import World

Decision = Literal["skip", "save", "stop"]
Handler = Callable[[int, FrameType | None], object] | int

_REQUESTS_A_STEP = 512  # of all ranks together; a larger job may decide several steps at once,
_SECONDS_AHEAD = 0.5  # as many as take this long


class Schedule:
    """The first rank to reach a step decides for all, so no rank waits for another.

    One key holds the newest decision, such as `12 save`, so a step costs a rank one request at
    most. `12 skip` says that up to the twelfth call, only `every` makes a save due. A rank that is
    behind needs no older decision, since no rank gets past a save without the others. A rank that
    is signalled appends `!`.
    """

    def __init__(self, every: int | None, seconds: float | None, signals: Sequence[int]) -> None:
        self._every, self._seconds, self._signals = every, seconds, signals
        self._signalled = False
        self._last = time.monotonic()
        self._world, self._id, self._calls = World(0, (0,)), "", 0
        self._newest = b""  # what this rank last found in the store
        self._last_call = self._last
        self._handlers: dict[int, tuple[Handler, Handler]] = {}
        if signals and threading.current_thread() is not threading.main_thread():
            raise ValueError("A Run with signals= must be made on the main thread.")
        for number in signals:
            previous = signal.getsignal(number)
            previous = signal.SIG_DFL if previous is None else previous  # None if it was set in C
            ours = partial(_handle, weakref.ref(self), os.getpid(), previous)
            signal.signal(number, ours)
            self._handlers[number] = previous, ours

    @property
    def uses_store(self) -> bool:
        """Whether the ranks decide through the store."""
        return len(self._world.ranks) > 1

    def connect(self, world: World, id: str) -> None:
        """From now on, decide together with the ranks that were given the same `id`."""
        if self._seconds or self._signals:  # step numbers alone are the same on all ranks
            self._world, self._id, self._calls, self._newest = world, id, 0, b""
        if self._signalled:
            self.on_signal()

    def on_signal(self) -> None:
        self._signalled = True
        if self.uses_store and (store := self._world.store):
            with suppress(ConnectionError):  # the next decision reports it
                # Each change of the key makes the ranks that are deciding try again.
                if not (store.peek(self._id) or b"").endswith(b"!"):
                    store.append(self._id, b"!")

    def decide(self, step: int) -> Decision:
        due = self._every is None and self._seconds is None
        due |= self._every is not None and step % self._every == 0
        late = self._seconds is not None and time.monotonic() - self._last >= self._seconds
        decision: Decision = "stop" if self._signalled else "save" if late else "skip"
        try:
            decision = self._first_decision(decision) if self.uses_store else decision
        except ConnectionError as lost:
            raise failures.lost_contact("Run.save", lost) from None
        return "save" if due and decision == "skip" else decision

    def _first_decision(self, mine: Decision) -> Decision:
        store = self._world.store
        assert store is not None
        self._calls += 1
        ahead = self._calls_ahead()
        while True:
            number, _, decision = self._newest.rstrip(b"!").decode().partition(" ")
            if int(number or 0) >= self._calls:
                return cast(Decision, decision) if int(number) == self._calls else "skip"
            if mine == "stop" or self._newest.endswith(b"!"):
                proposal = f"{self._calls} stop!"
            else:
                proposal = f"{self._calls + (ahead if mine == 'skip' else 0)} {mine}"
            self._newest = store.compare_set(self._id, self._newest, proposal.encode())

    def _calls_ahead(self) -> int:
        """How many more calls a skip may cover. Few, since a signal waits until they are over."""
        before, self._last_call = self._last_call, time.monotonic()
        most = (len(self._world.ranks) - 1) // _REQUESTS_A_STEP
        return min(most, int(_SECONDS_AHEAD / max(self._last_call - before, 1e-6)))

    def saved(self) -> None:
        self._last = time.monotonic()

    def close(self) -> None:
        """Restore the previous signal handlers, and stop using the store."""
        self._world = World(0, (0,))
        while self._handlers and threading.current_thread() is threading.main_thread():
            number, (previous, ours) = self._handlers.popitem()
            if signal.getsignal(number) is ours:
                signal.signal(number, previous)


def _handle(
    owner: weakref.ref[Schedule], pid: int, previous: Handler, number: int, frame: FrameType | None
) -> None:
    schedule = owner()
    if schedule and os.getpid() == pid:
        schedule.on_signal()
        while isinstance(previous, partial) and previous.func is _handle:  # other runs' handlers
            owner, _, previous = previous.args
            if schedule := owner():
                schedule.on_signal()
    elif not schedule or number != signal.SIGUSR1:
        # The run is gone, or this is a forked worker, which its parent must be able to terminate.
        signal.signal(number, previous)
        signal.raise_signal(number)
