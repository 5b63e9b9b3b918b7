"""One collective call: a few rounds in which each rank sends a letter and the leader rules.

Ranks talk through a key-value store, never a process group, so a call works beside NCCL and from
any thread, and one that times out leaves the job able to go on. The leader opens each call under
a random id, so ranks keep no count of calls that a failure or a restart could put out of step.
A round has one verdict, which the first rank to set it fixes: all ranks return, or all raise.
"""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Self

from ..arrays.jobs import io_timeout
from ..errors import StateTreeError
from ..tree.values import Doc
from . import failures, heartbeat
from .exchange import Exchange, polling
from .heartbeat import Heart, Vigil
from .world import World

Decide = Callable[[list[list[Doc]]], Doc]

_OPEN = "open"  # the id of the call that the leader is waiting to start
_HEAD_START = 4.0  # seconds: the leader knows which rank is at fault, so it gives up first


class _Abandoned(Exception):
    """Another rank has failed, so this one stops working and goes to hear why."""


def check_timeout(timeout: float) -> float:
    if not isinstance(timeout, Real) or not timeout > 0:
        raise ValueError(f"timeout is a number of seconds above 0, got {timeout!r}.")
    return timeout


class Call:
    """A context in which an error on any rank is raised on all of them.

    Entering it waits for every rank, and its last step must end a round. On a failure,
    `on_failure(all_stopped)` runs before this rank raises and, if all ranks have stopped working,
    the leader's runs before any does. Calls of one world must not overlap in time.
    """

    _exchange: Exchange

    def __init__(self, world: World, name: str, timeout: float) -> None:
        self.world, self.name, self.timeout = world, name, check_timeout(timeout)
        self.on_failure: Callable[[bool], None] = lambda all_stopped: None
        self._alone = len(world.ranks) == 1
        self._period = min(heartbeat.BEAT, timeout / 4)
        self._heart: Heart | None = None
        self._joined = self._over = self._broken = False
        self._gathered = False  # on rank 0, between `gather` and `broadcast`

    def __enter__(self) -> Self:
        if not self._alone:
            try:
                self._round(self._open if self.world.is_coordinator else self._join)
                self._heart = Heart(self._exchange, self._period)
            except BaseException as error:
                self.__exit__(None, error, None)
                raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None or self._over:
                return
            with io_timeout(self.timeout):
                if self._alone:
                    self.on_failure(not isinstance(error, TimeoutError))
                elif isinstance(error, Exception):
                    self._share(error)
                else:
                    self._walk_out(error)
        finally:
            if self._heart:
                self._heart.stop()
            if self._joined:
                with suppress(ConnectionError):
                    self._exchange.leave(2 * self._period if self._broken else heartbeat.DEAD)

    def progress(self) -> None:
        """Some work was done: the timeout of the ranks that are waiting starts again."""
        if self._heart:
            self._heart.moves += 1

    def check(self) -> None:
        """Raise if another rank has failed."""
        if self._heart and self._heart.call_failed:
            raise _Abandoned

    def barrier(self) -> None:
        self.all_reduce(())

    def all_reduce(self, message: Sequence[Doc], decide: Decide | None = None) -> Doc:
        """A round. The leader calls `decide` with every rank's message, and all get its answer.

        Parts of messages that are equal on several ranks reach `decide` as one object.
        """
        with io_timeout(self.timeout):
            messages = self.gather(message)
            return self.broadcast(decide(messages) if decide and messages else None)

    def gather(self, message: Sequence[Doc] = ()) -> list[list[Doc]] | None:
        """Every rank's message on rank 0, and None on the others, which go straight to `broadcast`.

        What rank 0 raises before its own `broadcast` comes out of theirs.
        """
        if self._alone:
            return [list(message)]
        letter = {"parts": list(message)}
        messages: list[list[Doc]] | None = self._settle(lambda: self._send(letter))["messages"]
        return messages

    def broadcast(self, answer: Doc = None) -> Doc:
        """Rank 0's `answer`, on every rank. This ends the round that `gather` began."""
        return answer if self._alone else self._round(lambda: self._answer({"answer": answer}))

    def _round(self, meet: Callable[[], Doc]) -> Doc:
        """The answer in the verdict that `meet` gives."""
        verdict = self._settle(meet)
        self._exchange.round += 1
        self.progress()
        return verdict["answer"]

    def _settle(self, meet: Callable[[], Doc]) -> Doc:
        """What `meet` gives. A failure in it ends the call."""
        try:
            verdict = meet()
        except ConnectionError as lost:
            verdict = failures.verdict(failures.lost_contact(self.name, lost))
        except BaseException as interrupt:  # from a signal handler, with a letter perhaps sent
            self._walk_out(interrupt)
            raise
        if "failure" in verdict:
            self._end(orderly="orderly" in verdict)
            raise failures.from_json(verdict["failure"]) from verdict.get("cause")
        return verdict

    def _end(self, orderly: bool) -> None:
        self._over, self._broken = True, not orderly
        if not orderly:
            self.on_failure(False)

    # The first round, which takes attendance.

    def _open(self) -> Doc:
        self._exchange, self._joined = Exchange(self.world, secrets.token_hex(8)), True
        store = self._exchange.store
        store.put(_OPEN, self._exchange.id.encode())
        try:
            verdict = self._wait()
        finally:
            store.delete(_OPEN)
        found = verdict or self._collect({"parts": [self.name]})
        if "failure" in found:
            return found
        try:
            self._require_one_name(found["messages"])
        except StateTreeError as error:
            return self._refuse(error)
        return self._answer({"answer": None})

    def _join(self) -> Doc:
        """Join the call that the leader has open, now or later. One from before a restart is never
        ruled on, and is left when the next one opens.
        """
        world, store = self.world, self.world.store
        assert store is not None
        store.put(f"here/{world.rank}", b"1")
        try:
            for waited in polling(world):
                if self._joined and (verdict := self._exchange.verdict()):
                    return verdict
                id = (store.peek(_OPEN) or b"").decode()
                if id and not (self._joined and id == self._exchange.id):
                    if (exchange := Exchange(world, id)).verdict() is None:
                        self._exchange, self._joined = exchange, True
                        exchange.post({"parts": [self.name]})
                elif waited > self.timeout + self._joined * _HEAD_START:
                    break
            absent = [rank for rank in world.ranks[1:] if store.peek(f"here/{rank}") is None]
            if not (absent and self._joined):
                absent.insert(0, world.ranks[0])
            verdict = failures.verdict(failures.never_came(absent, self.name, self.timeout))
            return self._exchange.rule(verdict) if self._joined else verdict
        finally:
            store.delete(f"here/{world.rank}")

    def _require_one_name(self, messages: list[list[Doc]]) -> None:
        for rank, (name,) in zip(self.world.ranks, messages, strict=True):
            if name != self.name:
                raise StateTreeError(
                    f"Rank {self.world.rank} called {self.name} while rank {rank} called {name}. "
                    "Every rank must make the same calls in the same order, or pass "
                    "collective=False."
                )

    # The later rounds.

    def _send(self, letter: Doc) -> Doc:
        """Gives `{"messages": ...}` or, on rank 0, perhaps the verdict that has ended the call."""
        if "failure" in letter:
            self._exchange.announce(failures.joined({self.world.rank: letter["failure"]}))
        if self.world.is_coordinator:
            return self._wait() or self._collect(letter)
        self._exchange.post(letter)
        return {"messages": None}

    def _collect(self, mine: Doc) -> Doc:
        """On rank 0, now that every letter has come."""
        ranks = self.world.ranks
        letters = dict(zip(ranks, [mine, *self._exchange.letters()], strict=True))
        failed = {rank: x["failure"] for rank, x in letters.items() if "failure" in x}
        if failed:
            return self._answer({"failure": failures.joined(failed, len(ranks))})
        if any("abandoned" in letter for letter in letters.values()):
            return self._answer({"failure": self._exchange.announced()})
        self._gathered = True
        return {"messages": [letter["parts"] for letter in letters.values()]}

    def _answer(self, verdict: Doc) -> Doc:
        """Rank 0 sets the round's verdict, and the others wait for it."""
        if not self.world.is_coordinator:
            return self._wait()
        self._gathered = False
        if "failure" in verdict:
            self.on_failure(True)
            verdict["orderly"] = True
        return self._exchange.rule(verdict)

    def _refuse(self, error: Exception) -> Doc:
        verdict = {"failure": failures.of_leader(error, self.world.rank)}
        return self._answer(verdict) | {"cause": error}

    def _wait(self) -> Doc | None:
        """The round's verdict, or None for the leader once it has every letter."""
        exchange, leads = self._exchange, self.world.is_coordinator
        vigil = Vigil(exchange, self.world.ranks[1:] if leads else self.world.ranks[:1])
        slack = 0 if leads else _HEAD_START
        looked = moved = sound = 0.0
        for now in polling(self.world):
            if verdict := exchange.verdict():
                return verdict
            if leads and exchange.all_posted():
                break
            if now - looked < self._period:
                continue
            looked = now
            if vigil.look():
                moved = now
                self.progress()
            failure = exchange.announced()
            sound = sound if failure else now
            if dead := vigil.dead():
                return self._give_up(failures.died(dead, self.name, heartbeat.DEAD))
            if vigil.late and now - moved > self.timeout + slack:
                late = failures.stuck if exchange.round else failures.never_came
                return self._give_up(late(vigil.late, self.name, self.timeout))
            if now - max(sound, moved) > heartbeat.DEAD + slack:
                # The rest may be in a collective of their own, waiting for the rank that failed.
                return exchange.rule({"failure": failure})
        return None

    # Ways to end badly.

    def _give_up(self, error: Exception) -> Doc:
        """End the call for all with `error`, or with the failure that came before it."""
        failure = self._exchange.announced() or failures.to_json(error)
        verdict = self._exchange.rule({"failure": failure})
        if "failure" in verdict:
            self._exchange.announce(failure)
        return verdict

    def _share(self, error: Exception) -> None:
        """Take this rank's error to the next round, and raise what all ranks will."""
        if self._gathered:  # the others are waiting for rank 0's answer
            self._round(lambda: self._refuse(error))
        if isinstance(error, _Abandoned):
            letter = {"abandoned": True}
        else:
            letter = {"failure": failures.to_json(error)}
        try:
            self._settle(lambda: self._send(letter | {"parts": []}))
            self.broadcast()
        except Exception as shared:
            if "abandoned" in letter:
                raise shared from None
            if str(shared) != str(failures.from_json(letter["failure"])):
                raise shared from error
            # Every rank had this error, so each keeps its own, with its class and its traceback.

    def _walk_out(self, interrupt: BaseException) -> None:
        """End the call at once, as on Ctrl-C, in whichever round the others have reached."""
        with suppress(ConnectionError):
            error = failures.interrupted(self.world.rank, self.name, interrupt)
            while self._joined and "failure" not in self._give_up(error):
                self._exchange.round += 1
        self._end(orderly=False)
