"""The thread of a call, and the one request a second by which a rank follows the others.

A rank that is silent may only be busy, or holding the GIL. So a heartbeat reports progress, not
life, and a rank is dead only if another one on its machine sees that its process has ended.
"""

import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from ..interrupts import get_within, join_thread, start_thread
from . import failures, processes
from .exchange import Exchange
from .failures import Failure

INTERVAL = 1.0  # seconds between heartbeats

Reply = SimpleQueue[bytes | Exception]


class Heartbeat:
    """While the caller works, the thread beats. While the thread waits, the caller beats.

    Waiting in the store costs no requests and ends without delay. But Ctrl-C cannot end it, and
    torch logs a warning for each wait that times out, so the thread waits, without a limit.
    """

    def __init__(self, exchange: Exchange, name: str, interval: float) -> None:
        self.progress = 0
        self.call_failed = False
        self.failure: Failure | None = None  # the first that any rank has announced
        self.has_seen_death = False
        self.last_change = 0.0  # when any rank was last seen to make progress, or to fail
        self.process = processes.this_process()
        self._exchange, self._name, self._interval = exchange, name, interval
        self._reported = self._pulse = 0
        self._pids: dict[int, int] | None = None
        self._awaited: str | None = None
        # Queues, since Ctrl-C could leave an Event locked.
        self._waits: SimpleQueue[tuple[str, Reply] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="statetree-beat", daemon=True)

    def start(self) -> None:
        start_thread(self._thread)

    def wait_for(self, key: str) -> None:
        """Have the thread wait until `key` is set."""
        self._release()
        self._reply: Reply = SimpleQueue()
        self._awaited = key
        self._waits.put((key, self._reply))

    def value(self, timeout: float) -> bytes | None:
        """The value of that key, or None if it has none after `timeout` seconds."""
        try:
            reply = get_within(self._reply, timeout)
        except Empty:
            return None
        self._awaited = None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def beat(self) -> None:
        exchange, progress = self._exchange, self.progress
        if exchange.round and not self.has_seen_death and (dead := self._dead_neighbours()):
            exchange.announce_failure(failures.to_json(failures.died(dead, self._name)))
            self.has_seen_death = True
        pulse, has_failed = exchange.pulse(progress != self._reported)
        self._reported = progress
        if pulse != self._pulse:
            self._pulse, self.last_change = pulse, time.monotonic()
        if has_failed and not self.failure:
            self.failure, self.call_failed = exchange.first_failure(), True

    def _dead_neighbours(self) -> list[int]:
        if self._pids is None:
            self._pids = self._exchange.pids_on(self.process.machine)
        ended = set(filter(processes.has_ended, set(self._pids.values()) - {self.process.pid}))
        return [rank for rank, pid in self._pids.items() if pid in ended]

    def _run(self) -> None:
        while wait := self._beat_until_asked():
            key, reply = wait
            try:
                reply.put(self._exchange.store.wait(key))
            except Exception as error:
                reply.put(error)

    def _beat_until_asked(self) -> tuple[str, Reply] | None:
        while True:
            with suppress(Empty):
                return get_within(self._waits, self._interval)
            try:
                self.beat()
            except ConnectionError:
                self.call_failed = True

    def _release(self) -> None:
        """End a wait whose value the caller has not taken."""
        if self._awaited:
            self._exchange.release(self._awaited)
            self._awaited = None

    def stop(self) -> None:
        self._waits.put(None)
        try:
            self._release()
        except ConnectionError:  # the wait ends too, unless only one of two connections has broken
            self._thread.join(self._interval)
        else:
            join_thread(self._thread)
