"""Tells a rank that is slow from one that is stuck, and both from one that is dead."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from .exchange import Exchange

BEAT = 0.5  # seconds between heartbeats
DEAD = 20.0  # seconds without one after which a rank is taken for dead


class Heart:
    """A thread that shows the other ranks that this one lives, and how far it has got."""

    def __init__(self, exchange: Exchange, period: float) -> None:
        self.moves = 0
        self.call_failed = False
        self._exchange, self._period = exchange, period
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="statetree-beat", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        exchange, beats = self._exchange, 0
        key = exchange.beat_key(exchange.world.rank)
        with suppress(ConnectionError):
            while not self._stopped.wait(self._period):
                beats += 1
                exchange.store.put(key, b"%d %d" % (self.moves, beats))
                self.call_failed = exchange.announced() is not None
            if beats:
                exchange.store.delete(key)
        self.call_failed = True

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()


class Vigil:
    """Follows the ranks that one is waiting for. Only this rank's own clock is used."""

    def __init__(self, exchange: Exchange, ranks: Iterable[int]) -> None:
        self._exchange = exchange
        self.late = list(ranks)
        self._beats = dict.fromkeys(self.late, (b"", time.monotonic()))

    def look(self) -> bool:
        """Whether any rank has arrived or made progress since the last look."""
        exchange, before = self._exchange, len(self.late)
        self.late = [rank for rank in self.late if not exchange.has_posted(rank)]
        moved = len(self.late) < before
        for rank in self.late if exchange.round else ():
            beat, last = exchange.store.peek(exchange.beat_key(rank)) or b"", self._beats[rank][0]
            if beat != last:
                moved |= beat.partition(b" ")[0] != last.partition(b" ")[0]
                self._beats[rank] = beat, time.monotonic()
        return moved

    def dead(self) -> list[int]:
        """Hearts beat from the second round on: until then a rank may just not have called yet."""
        since = time.monotonic() - DEAD
        return [rank for rank in self.late if self._exchange.round and self._beats[rank][1] < since]
