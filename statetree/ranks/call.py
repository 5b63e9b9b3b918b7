"""One collective call, made of rounds: rank 0 gathers a message from each, and broadcasts a result.

Ranks talk through a key-value store, never a process group, so a call works beside NCCL and from
any thread, and the job can go on after one times out. Rank 0 opens each call under a random id, so
there is no count of calls that a failure or a restart could put out of step. A round's result can
be set only once, by whichever rank is first, so either all ranks return or all of them raise.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Self

from ..arrays.jobs import io_timeout
from ..interrupts import Frame, current_frame, on_error, outer_frames
from ..progress import Phases
from ..tree.values import Doc
from . import failures, heartbeat
from .exchange import Exchange, Message, Result, polling
from .heartbeat import Heartbeat, LivenessMonitor
from .world import World

Reduce = Callable[[list[list[Doc]]], Doc]

_OPEN = "open"  # this key holds the id of the call that rank 0 is waiting to start
_GRACE = 4.0  # the others wait these seconds longer than rank 0, which knows who is at fault


class _Cancelled(Exception):
    """Another rank has failed, so this one stops its work and receives that rank's error."""


def check_timeout(timeout: float) -> float:
    if not isinstance(timeout, Real) or not timeout > 0:
        raise ValueError(f"timeout is a number of seconds above 0, got {timeout!r}.")
    return timeout


class Call:
    """A context in which an error on any rank is raised on all of them.

    Entering it waits for every rank, and its last step must end a round. After a failure, each rank
    runs `on_failure(all_stopped)` before it raises, unless all have stopped in order: then only
    rank 0 runs it, before any rank raises. Calls among the same ranks must not overlap in time.
    """

    _exchange: Exchange

    def __init__(
        self, world: World, name: str, timeout: float, phases: Phases | None = None
    ) -> None:
        self.world, self.name, self.timeout = world, name, check_timeout(timeout)
        self.phases, self._round_began = phases or Phases(), time.monotonic()
        self.on_failure: Callable[[bool], None] = lambda all_stopped: None
        self._alone = len(world.ranks) == 1
        self._interval = min(heartbeat.INTERVAL, timeout / 4)
        self._heartbeat: Heartbeat | None = None
        self._joined = self._failed = self._aborted = False
        self._gathered = False  # true between a round's `gather` and its `broadcast`
        self.is_stuck = False  # whether a request to storage may still be under way
        self._closing = self._closed = False
        self._frame: Frame | None = None

    def __enter__(self) -> Self:
        if self._frame:  # entered already
            return self
        self._frame = current_frame()
        on_error(self.close)
        if not self._alone:
            if outer := next((f for f in outer_frames() if f.talks_to_ranks), None):
                self._closed = True
                raise failures.nested(self.name, outer.name)
            self._frame.talks_to_ranks = True
            try:
                self._end_round(self._open if self.world.is_coordinator else self._join)
                self._heartbeat = Heartbeat(self._exchange, self._interval)
                self._heartbeat.start()
            except BaseException as error:
                self.close(error)
                raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close(error)

    def close(self, error: BaseException | None) -> None:
        """End the call. If an interrupt cuts this short, calling it again does the rest."""
        if self._closed:
            return
        is_first, self._closing = not self._closing, True
        try:
            if error is None or self._failed or not is_first:
                return
            if self._alone:
                self._clean_up(not (self.is_stuck or isinstance(error, TimeoutError)))
            elif isinstance(error, Exception):
                self._raise_on_all(error)
            else:
                self._interrupt(error)
        finally:
            if self._heartbeat:
                self._heartbeat.stop()
            joined, self._joined = self._joined, False
            if joined:
                with suppress(ConnectionError):
                    self._exchange.leave(2 * self._interval if self._aborted else heartbeat.DEAD)
            if self._frame:
                self._frame.talks_to_ranks = False
            self._closed = True

    def progress(self) -> None:
        """Report that some work was done, which restarts the timeout of the ranks that wait."""
        if self._heartbeat:
            self._heartbeat.progress += 1

    def check(self) -> None:
        """Raise if another rank has failed."""
        if self._heartbeat and self._heartbeat.call_failed:
            raise _Cancelled

    def gather(self, message: Sequence[Doc] = ()) -> list[list[Doc]] | None:
        """Begin a round. Returns every rank's message on rank 0, and at once None on the others.

        Parts of messages that are equal on several ranks arrive as one object. If rank 0 raises
        before its `broadcast`, the error comes out of the others' `broadcast`.
        """
        if self._alone:
            return [list(message)]
        self._round_began = time.monotonic()
        messages: list[list[Doc]] | None = self._run(lambda: self._gather(Message(list(message))))
        return messages

    def broadcast(self, value: Doc = None) -> Doc:
        """End the round, and return rank 0's `value` on every rank. `gather` may be left out."""
        if self._alone:
            return value
        if not self._gathered:
            self.gather()
        return self._end_round(lambda: self._broadcast(Result(value)))

    def all_reduce(self, message: Sequence[Doc], reduce: Reduce | None = None) -> Doc:
        """A whole round: rank 0 calls `reduce` on the messages, and every rank gets its value."""
        with io_timeout(self.timeout):
            messages = self.gather(message)
            return self.broadcast(reduce(messages) if reduce and messages else None)

    def barrier(self) -> None:
        self.broadcast()

    def _run(self, step: Callable[[], Result], cause: Exception | None = None) -> Doc:
        """Return the value of the step's result, or end the call and raise its failure."""
        try:
            result = step()
        except ConnectionError as lost:
            result = Result.of(failures.lost_contact(self.name, lost))
        except BaseException as interrupt:  # a signal handler raised, perhaps after a send
            self._interrupt(interrupt)
            raise
        if result.failure:
            self._fail(result.orderly)
            raise failures.from_json(result.failure) from cause
        return result.value

    def _end_round(self, step: Callable[[], Result], cause: Exception | None = None) -> Doc:
        value = self._run(step, cause)
        self._exchange.round, self._gathered = self._exchange.round + 1, False
        self.phases.waited += time.monotonic() - self._round_began
        self.progress()
        return value

    # The first round checks that every rank has made the same call.

    def _open(self) -> Result:
        self._exchange, self._joined = Exchange(self.world, secrets.token_hex(8)), True
        store = self._exchange.store
        store.put(_OPEN, self._exchange.id.encode())
        try:
            ended = self._wait()
        finally:
            store.delete(_OPEN)
        if ended:
            return ended
        for rank, message in self._exchange.receive().items():
            if message.parts != [self.name]:
                error = failures.different_calls(self.world.rank, self.name, rank, *message.parts)
                return self._broadcast(Result.of(error))
        return self._broadcast(Result())

    def _join(self) -> Result:
        """Join the call that rank 0 has opened, or will open.

        A call from before a restart never gets a result, so this leaves it when the next one opens.
        """
        world, store = self.world, self.world.store
        assert store is not None
        store.put(f"here/{world.rank}", b"1")
        try:
            for waited in polling(world):
                if self._joined and (result := self._exchange.result()):
                    return result
                id = (store.peek(_OPEN) or b"").decode()
                if id and not (self._joined and id == self._exchange.id):
                    if (exchange := Exchange(world, id)).result() is None:
                        self._exchange, self._joined = exchange, True
                        exchange.send(Message([self.name]))
                elif waited > self.timeout + self._joined * _GRACE:
                    break
            absent = [rank for rank in world.ranks[1:] if store.peek(f"here/{rank}") is None]
            if not (absent and self._joined):
                absent.insert(0, world.ranks[0])
            result = Result.of(failures.never_called(absent, self.name, self.timeout))
            return self._exchange.set_result(result) if self._joined else result
        finally:
            store.delete(f"here/{world.rank}")

    # The two halves of every later round.

    def _gather(self, mine: Message) -> Result:
        """On rank 0, the result holds all the messages, or the failure that has ended the call."""
        exchange, self._gathered = self._exchange, True
        if mine.failure:
            exchange.announce_failure(failures.combine({self.world.rank: mine.failure}))
        if not self.world.is_coordinator:
            exchange.send(mine)
            return Result()
        if ended := self._wait():
            return ended
        messages = {self.world.rank: mine} | exchange.receive()
        if failed := {rank: x.failure for rank, x in messages.items() if x.failure}:
            return self._broadcast(Result(failure=failures.combine(failed, len(messages))))
        if any(message.cancelled for message in messages.values()):
            failure = exchange.first_failure()
            assert failure, "a rank is cancelled only by an announced failure"
            return self._broadcast(Result(failure=failure))
        return Result([message.parts for message in messages.values()])

    def _broadcast(self, result: Result) -> Result:
        """Rank 0 sets the round's result, and the other ranks wait for it."""
        if not self.world.is_coordinator:
            return self._wait() or result
        if result.failure:
            self._clean_up(all_stopped=True)
        return self._exchange.set_result(result._replace(orderly=True))

    def _wait(self) -> Result | None:
        """Wait for the round's result. On rank 0, return None once every message has arrived."""
        exchange, is_coordinator = self._exchange, self.world.is_coordinator
        ranks = self.world.ranks
        monitor = LivenessMonitor(exchange, ranks[1:] if is_coordinator else ranks[:1])
        grace = 0 if is_coordinator else _GRACE
        last_poll = last_progress = last_healthy = 0.0
        for now in polling(self.world):
            if result := exchange.result():
                return result
            if is_coordinator and exchange.all_sent():
                break
            if now - last_poll < self._interval:
                continue
            last_poll = now
            if monitor.poll():
                last_progress = now
                self.progress()
            if not (failure := exchange.first_failure()):
                last_healthy = now
            if dead := monitor.dead():
                return self._abort(failures.died(dead, self.name, heartbeat.DEAD))
            if monitor.pending and now - last_progress > self.timeout + grace:
                timed_out = failures.stuck if exchange.round else failures.never_called
                return self._abort(timed_out(monitor.pending, self.name, self.timeout))
            if now - max(last_healthy, last_progress) > heartbeat.DEAD + grace:
                # The rest may be in a collective of their own, waiting for the rank that failed.
                return exchange.set_result(Result(failure=failure))
        return None

    # The ways in which a call fails.

    def _raise_on_all(self, error: Exception) -> None:
        """Send this rank's error to the others, and raise what they will all raise."""
        if self._gathered:  # the round that has begun must end first; on rank 0 it ends in failure
            refusal = Result(failure=failures.of_coordinator(error, self.world.rank))
            self._end_round(lambda: self._broadcast(refusal), cause=error)
        cancelled = isinstance(error, _Cancelled)
        failure = None if cancelled else failures.to_json(error)
        try:
            self._run(lambda: self._gather(Message([], failure, cancelled)))
            self.broadcast()
        except Exception as shared:
            if failure is None:
                raise shared from None
            if str(shared) != str(failures.from_json(failure)):
                raise shared from error
            # Every rank had this error, so each keeps its own, with its class and its traceback.

    def _abort(self, error: Exception) -> Result:
        """End the call on all ranks without waiting, with `error` or with an earlier failure."""
        failure = self._exchange.first_failure() or failures.to_json(error)
        result = self._exchange.set_result(Result(failure=failure))
        if result.failure:
            self._exchange.announce_failure(failure)
        return result

    def _interrupt(self, interrupt: BaseException) -> None:
        """Abort the call, as on Ctrl-C, in whichever round the other ranks have reached."""
        with suppress(ConnectionError):
            error = failures.interrupted(self.world.rank, self.name, interrupt)
            while self._joined and not self._abort(error).failure:
                self._exchange.round += 1
        self._fail(orderly=False)

    def _fail(self, orderly: bool) -> None:
        self._failed, self._aborted = True, not orderly
        if not orderly:
            self._clean_up(all_stopped=False)

    def _clean_up(self, all_stopped: bool) -> None:
        with io_timeout(self.timeout):
            self.on_failure(all_stopped)
