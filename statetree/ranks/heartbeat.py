"""Heartbeats, which tell a slow rank from one that is stuck, and both from one that is dead."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from ..interrupts import join_thread, start_thread
from .exchange import Exchange

INTERVAL = 0.5  # seconds between heartbeats
DEAD = 20.0  # seconds without a heartbeat after which a rank is considered dead


class Heartbeat:
    """A thread that shows the other ranks that this one is alive, and how far it has got."""

    def __init__(self, exchange: Exchange, interval: float) -> None:
        self.progress = 0
        self.call_failed = False
        self._exchange, self._interval = exchange, interval
        self._stop: SimpleQueue[None] = SimpleQueue()  # Ctrl-C could leave an Event locked
        self._thread = threading.Thread(target=self._beat, name="statetree-beat", daemon=True)

    def start(self) -> None:
        start_thread(self._thread)

    def _is_stopped(self) -> bool:
        try:
            self._stop.get(timeout=self._interval)
        except Empty:
            return False
        return True

    def _beat(self) -> None:
        exchange, beats = self._exchange, 0
        key = exchange.heartbeat_key(exchange.world.rank)
        with suppress(ConnectionError):
            while not self._is_stopped():
                beats += 1
                exchange.store.put(key, b"%d %d" % (self.progress, beats))
                self.call_failed = exchange.first_failure() is not None
            if beats:
                exchange.store.delete(key)
        self.call_failed = True

    def stop(self) -> None:
        self._stop.put(None)
        join_thread(self._thread)


class LivenessMonitor:
    """Watches the ranks that this one is waiting for, using only this rank's own clock."""

    def __init__(self, exchange: Exchange, ranks: Iterable[int]) -> None:
        self._exchange = exchange
        self.pending = list(ranks)
        self._beats = dict.fromkeys(self.pending, (b"", time.monotonic()))

    def poll(self) -> bool:
        """Return whether any rank has sent its message or made progress since the last poll."""
        exchange, before = self._exchange, len(self.pending)
        self.pending = [rank for rank in self.pending if not exchange.has_sent(rank)]
        progressed = len(self.pending) < before
        for rank in self.pending if exchange.round else ():
            beat = exchange.store.peek(exchange.heartbeat_key(rank)) or b""
            if beat != (last := self._beats[rank][0]):
                progressed |= beat.partition(b" ")[0] != last.partition(b" ")[0]
                self._beats[rank] = beat, time.monotonic()
        return progressed

    def dead(self) -> list[int]:
        """Heartbeats start after the first round, because a rank yet to call is not dead."""
        since = time.monotonic() - DEAD
        return [r for r in self.pending if self._exchange.round and self._beats[r][1] < since]
