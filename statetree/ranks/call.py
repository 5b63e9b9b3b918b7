"""One collective call, made of rounds: rank 0 gathers a message from each, and broadcasts a result.

Ranks talk through a key-value store, never a process group, so a call works beside NCCL and from
any thread, and the job can go on after one times out. Rank 0 opens each call under a random id, so
there is no count of calls that a failure or a restart could put out of step. A round's result can
be set only once, by whichever rank is first, so either all ranks return or all of them raise.
"""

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
from .exchange import Exchange, Message, Result
from .heartbeat import Heartbeat
from .processes import Process
from .world import World

Reduce = Callable[[list[list[Doc]]], Doc]

STRAGGLERS = 20.0  # seconds for which a call that has failed, or ended, waits for a silent rank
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
    _heartbeat: Heartbeat

    def __init__(
        self, world: World, name: str, timeout: float, phases: Phases | None = None
    ) -> None:
        self.world, self.name, self.timeout = world, name, check_timeout(timeout)
        self.phases, self._round_began = phases or Phases(), time.monotonic()
        self.on_failure: Callable[[bool], None] = lambda all_stopped: None
        self._alone = len(world.ranks) == 1
        self._interval = min(heartbeat.INTERVAL, timeout / 4)
        if not self._alone:
            self._exchange = Exchange(world)
            self._heartbeat = Heartbeat(self._exchange, name, self._interval)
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
                self._heartbeat.start()
                self._joined = True
                self._end_round(self._open if self.world.is_coordinator else self._join)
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
            elif isinstance(error, Exception) and self._joined:
                self._raise_on_all(error)
            else:
                self._interrupt(error)
        except BaseException as interrupt:
            if not (self._alone or self._failed):  # Ctrl-C came before the others were told
                self._interrupt(interrupt)
            raise
        finally:
            if not self._alone:
                with suppress(ConnectionError):
                    self._leave_last() if self.world.is_coordinator else self._leave()
            if self._frame:
                self._frame.talks_to_ranks = False
            self._closed = True

    def _leave(self) -> None:
        self._heartbeat.stop()
        self._exchange.delete_own_keys()
        joined, self._joined = self._joined, False
        if joined:
            self._exchange.leave()

    def _leave_last(self) -> None:
        """Rank 0 waits for the others, because the store may live in its process."""
        joined, self._joined = self._joined, False
        try:
            if not joined:
                return
            self._heartbeat.wait_for(self._exchange.gone)
            gone = self._heartbeat.value(2 * self._interval if self._aborted else STRAGGLERS)
        finally:
            self._heartbeat.stop()
        if gone:  # or else a late rank must still find the result
            self._exchange.delete_all_keys()

    def progress(self) -> None:
        """Report that some work was done, which restarts the timeout of the ranks that wait."""
        if not self._alone:
            self._heartbeat.progress += 1

    def check(self) -> None:
        """Raise if another rank has failed."""
        if not self._alone and self._heartbeat.call_failed:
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
        exchange = self._exchange
        if failure := exchange.open():
            return exchange.set_result(Result(failure=failure))
        if ended := self._wait():
            return ended
        processes = {self.world.rank: self._heartbeat.process}
        for rank, message in exchange.receive().items():
            name, *process = message.parts
            if name != self.name:
                error = failures.different_calls(self.world.rank, self.name, rank, name)
                return self._broadcast(Result.of(error))
            processes[rank] = Process(*process)
        exchange.list_processes(processes)
        return self._broadcast(Result())

    def _join(self) -> Result:
        self._exchange.join()
        while True:
            self._exchange.send(Message([self.name, *self._heartbeat.process]))
            if not (result := self._broadcast(Result())).moved_to:
                return result
            self._exchange.go_on(result)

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
        exchange, heartbeat, began = self._exchange, self._heartbeat, time.monotonic()
        self.progress()  # to have come this far
        heartbeat.wait_for(exchange.awaited)
        while (value := heartbeat.value(self._interval)) is None:
            heartbeat.beat()
            if ended := self._give_up(time.monotonic() - max(began, heartbeat.last_change)):
                return ended
        return exchange.result_from(value)

    def _give_up(self, quiet: float) -> Result | None:
        """End the round if it cannot complete. No rank has made progress for `quiet` seconds."""
        exchange, heartbeat, world = self._exchange, self._heartbeat, self.world
        if not (world.is_coordinator or exchange.is_early):
            quiet -= _GRACE
        # Stragglers may be in a collective of their own, waiting for the rank that failed.
        if heartbeat.failure and (heartbeat.has_seen_death or quiet > STRAGGLERS):
            return exchange.set_result(Result(failure=heartbeat.failure))
        if quiet <= self.timeout:
            return None
        late = exchange.missing() if world.is_coordinator or not exchange.round else []
        if not world.is_coordinator:
            late.insert(0, world.ranks[0])
        if not late:  # a rank has stopped between sending its message and counting it
            exchange.wake_coordinator()
            return None
        timed_out = failures.stuck if exchange.round else failures.never_called
        return self._abort(timed_out(late, self.name, self.timeout))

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
            while self._joined and not (result := self._abort(error)).failure:
                self._exchange.go_on(result)
        self._fail(orderly=False)

    def _fail(self, orderly: bool) -> None:
        self._failed, self._aborted = True, not orderly
        if not orderly:
            self._clean_up(all_stopped=False)

    def _clean_up(self, all_stopped: bool) -> None:
        with io_timeout(self.timeout):
            self.on_failure(all_stopped)
