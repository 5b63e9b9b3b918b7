"""One collective call: a few rounds in which each rank speaks and the leader answers.

Ranks talk through a key-value store, never a process group, so a call works beside NCCL and from
any thread, and one that times out leaves the job able to go on. The leader opens each call under
a random id, and ranks keep no count of calls that a failed one could put out of step.
"""

import json
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from hashlib import blake2b
from numbers import Real
from types import TracebackType
from typing import Any, Self

from ..errors import StateTreeError
from ..plan.merge import rank_text
from ..tree.values import Doc, dumps
from . import failures
from .world import KeyValue, World

DEAD = 20.0  # seconds without a heartbeat after which a rank is taken for dead

_BEAT = 0.5
_INLINE = 512  # larger messages are stored once, under their hash
_PART = 4 << 20  # torch's TCPStore takes 8 MiB a value

Decide = Callable[[list[list[Doc]]], Doc]


class _Abandoned(Exception):
    """Another rank has failed, so this one stops working and goes to hear why."""


class Call:
    """A context in which an error on any rank is raised on all of them.

    Its last step must be a round. Calls in different `lane`s may overlap in time. On failure the
    leader runs `on_failure(all_stopped)` before any rank raises.
    """

    def __init__(self, world: World, name: str, timeout: float, lane: str = "") -> None:
        if not isinstance(timeout, Real) or not timeout > 0:
            raise ValueError(f"timeout is a number of seconds above 0, got {timeout!r}.")
        self.world, self.name, self.timeout, self._lane = world, name, timeout, lane
        self.on_failure: Callable[[bool], None] = lambda all_stopped: None
        self._alone = len(world.ranks) == 1
        self._id: str | None = None
        self._round = self._moves = 0
        self._over = self._failed = False
        self._orderly = True
        self._keys: list[str] = []
        self._stop = threading.Event()
        self._heart: threading.Thread | None = None

    @property
    def _store(self) -> KeyValue:
        assert self.world.store is not None
        return self.world.store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if error is not None and self._alone:
                self.on_failure(not isinstance(error, TimeoutError))
            elif isinstance(error, Exception) and not self._over:
                try:
                    self._meet([], None, error)
                except Exception as shared:
                    if isinstance(error, _Abandoned):
                        raise shared from None
                    if isinstance(shared, TimeoutError) or str(shared) == str(error):
                        return  # this rank's own error says more
                    raise shared from error
            elif error is not None and not self._over and self._id:
                with suppress(ConnectionError):
                    self._give_up(
                        StateTreeError(
                            f"Rank {self.world.rank} was stopped by {type(error).__name__}."
                        )
                    )
                self._ended_badly()
        finally:
            self._leave()

    def progress(self) -> None:
        self._moves += 1

    def check(self) -> None:
        if self._failed:
            raise _Abandoned

    def agree(self, message: Sequence[Doc] = (), decide: Decide | None = None) -> Doc:
        """A round. The leader calls `decide` with every rank's message, and all get its answer.

        Parts of messages that are equal on several ranks reach `decide` as one object.
        """
        if self._alone:
            return decide([list(message)]) if decide else None
        return self._meet(message, decide, None)

    def _meet(self, message: Sequence[Doc], decide: Decide | None, error: Exception | None) -> Doc:
        failure = (
            None if error is None or isinstance(error, _Abandoned) else failures.to_json(error)
        )
        letter = {"call": self.name, "failure": failure, "parts": list(message)}
        try:
            if self._id and failure:
                self._store.put(f"{self._id}/failed", b"1")
            verdict = self._lead(letter, decide) if self.world.leads else self._follow(letter)
        except ConnectionError as lost:
            self._ended_badly()
            raise StateTreeError(
                f"{self.name} lost contact with the other ranks: the process that hosts torch's "
                f"store, usually rank 0, has ended. ({lost})"
            ) from None
        self._round += 1
        self.progress()
        if "failure" not in verdict:
            return verdict["answer"]
        if not verdict.get("orderly"):
            self._ended_badly()
        self._over = True
        raise failures.from_json(verdict["failure"]) from verdict.get("cause")

    def _ended_badly(self) -> None:
        self._over, self._orderly = True, False
        self.on_failure(False)

    def _key(self, name: object) -> str:
        return f"{self._id}/{self._round}/{name}"

    def _lead(self, letter: Doc, decide: Decide | None) -> Doc:
        store, others = self._store, self.world.ranks[1:]
        if self._id is None:
            self._start(secrets.token_hex(8))
            store.put(f"{self._lane}/open", str(self._id).encode())
        try:
            verdict = self._wait_for(
                others, lambda: store.add(self._key("count"), 0) == len(others)
            )
        finally:
            if not self._round:
                store.delete(f"{self._lane}/open")
        if verdict is not None:
            return verdict
        keys = [self._key(rank) for rank in others]
        self._keys += [*keys, self._key("count"), self._key("verdict")]
        letters, known = [letter], {}  # type: ignore[var-annotated]
        for data in store.get(keys):
            other = json.loads(data)
            letters.append(
                other | {"parts": [self._unpack(part, known) for part in other["parts"]]}
            )
        verdict, cause = self._decide(letters, decide)
        if "failure" in verdict:
            self.on_failure(True)
        posted = dumps(self._pack(verdict))
        stands = store.claim(self._key("verdict"), posted)
        return (
            verdict | {"cause": cause} if stands == posted else self._unpack(json.loads(stands), {})
        )

    def _decide(self, letters: list[Doc], decide: Decide | None) -> tuple[Doc, Exception | None]:
        ranks = self.world.ranks
        failed = {r: x["failure"] for r, x in zip(ranks, letters, strict=True) if x["failure"]}
        if failed:
            return {"failure": failures.joined(failed, len(ranks)), "orderly": True}, None
        try:
            for rank, letter in zip(ranks, letters, strict=True):
                if letter["call"] != self.name:
                    raise StateTreeError(
                        f"Rank {ranks[0]} called {self.name} while rank {rank} called {letter['call']}. "
                        "Every rank must make the same calls in the same order, or pass collective=False."
                    )
            return {
                "answer": decide([letter["parts"] for letter in letters]) if decide else None
            }, None
        except Exception as error:
            failure = failures.to_json(error)
            if not isinstance(error, StateTreeError | FileExistsError):
                failure = failures.joined({ranks[0]: failure}, len(ranks))
            return {"failure": failure, "orderly": True}, error

    def _follow(self, letter: Doc) -> Doc:
        if self._round:
            self._post(letter)
            return self._wait_for(self.world.ranks[:1], lambda: False)
        # The first round: join whichever call the leader has open, now or later.
        store, here, started = self._store, f"{self._lane}/here/{self.world.rank}", time.monotonic()
        store.put(here, b"1")
        try:
            for _ in self._polling():
                if self._id and (verdict := self._verdict()):
                    return verdict
                call = (store.peek(f"{self._lane}/open") or b"").decode()
                if call and call != self._id and store.peek(f"{call}/0/verdict") is None:
                    self._start(call)
                    self._post(letter)
                if time.monotonic() - started > self.timeout:
                    absent = [
                        r for r in self.world.ranks if store.peek(f"{self._lane}/here/{r}") is None
                    ]
                    if not self._id:
                        return {"failure": failures.to_json(self._never_came(absent))}
                    if absent[1:] or time.monotonic() - started > 2 * self.timeout:
                        return self._give_up(self._never_came(absent[1:] or absent))
        finally:
            store.delete(here)

    def _post(self, letter: Doc) -> None:
        self._store.put(
            self._key(self.world.rank),
            dumps(letter | {"parts": list(map(self._pack, letter["parts"]))}),
        )
        self._store.add(self._key("count"), 1)

    def _verdict(self) -> Doc:
        data = self._store.peek(self._key("verdict"))
        return data and self._unpack(json.loads(data), {})

    def _give_up(self, error: Exception) -> Doc:
        """End the call for everyone, unless a verdict stands already; give the one that does."""
        stands = self._store.claim(
            self._key("verdict"), dumps([{"failure": failures.to_json(error)}])
        )
        self._store.put(f"{self._id}/failed", b"1")
        return self._unpack(json.loads(stands), {})

    def _never_came(self, absent: Sequence[int]) -> TimeoutError:
        return TimeoutError(
            f"{rank_text(sum(1 << r for r in absent)).capitalize()} did not call {self.name} within "
            f"{self.timeout:g} s. Every rank must call it; to act on one rank alone, pass collective=False."
        )

    def _wait_for(self, ranks: Sequence[int], arrived: Callable[[], bool]) -> Doc:
        """None once `arrived`; a verdict if there is one, or if one of `ranks` is lost."""
        store, late = self._store, list(ranks)
        looked = moved = time.monotonic()
        beats: dict[int, tuple[bytes, float]] = {}
        # The leader knows which rank is at fault, so the others give it time to say so.
        patience = self.timeout + (0 if self.world.leads else 2 + 4 * _BEAT)
        for _ in self._polling():
            if arrived():
                return None
            if verdict := self._verdict():
                return verdict
            if (now := time.monotonic()) - looked < min(_BEAT, self.timeout / 4):
                continue
            looked, before = now, len(late)
            late = [rank for rank in late if store.peek(self._key(rank)) is None]
            moves = before > len(late)
            for rank in late if self._round else ():
                beat, (last, since) = (
                    store.peek(f"{self._id}/beat/{rank}") or b"",
                    beats.get(rank, (b"", now)),
                )
                moves |= beat.partition(b" ")[0] != last.partition(b" ")[0]
                beats[rank] = beat, since if beat == last else now
            if moves:
                moved = now
                self.progress()
            if dead := [rank for rank in late if now - beats.get(rank, (b"", now))[1] > DEAD]:
                who = rank_text(sum(1 << rank for rank in dead)).capitalize()
                return self._give_up(
                    StateTreeError(
                        f"{who} gave no sign of life for {DEAD:g} s during {self.name}, and has likely died."
                    )
                )
            if late and now - moved > patience:
                if not self._round:
                    return self._give_up(self._never_came(late))
                who = rank_text(sum(1 << rank for rank in late)).capitalize()
                return self._give_up(
                    TimeoutError(
                        f"{who} made no progress in {self.name} for {self.timeout:g} s, and may have died."
                    )
                )

    def _polling(self) -> Iterator[None]:
        # The store's own `wait` would block every other user of its connection, and logs timeouts.
        started = time.monotonic()
        while True:
            yield
            waited = time.monotonic() - started
            time.sleep(min(max(waited / 50, 1e-4, len(self.world.ranks) * 1e-5), 0.1))

    def _pack(self, doc: Doc) -> Doc:
        """`[doc]` if it is small, else a reference to the one copy of it in the store."""
        data = dumps(doc)
        if len(data) <= _INLINE:
            return [doc]
        key = self._key(blake2b(data, digest_size=16).hexdigest())
        if self._store.add(key, 1) == 1:
            data = zlib.compress(data, 1)
            parts = range(0, len(data), _PART)
            for at in parts:
                self._store.put(f"{key}/{at}", data[at : at + _PART])
            self._store.put(f"{key}/size", b"%d" % len(data))
            self._keys += [key, f"{key}/size", *(f"{key}/{at}" for at in parts)] * self.world.leads
        return key

    def _unpack(self, packed: Doc, known: dict[str, Doc]) -> Doc:
        if not isinstance(packed, str):
            return packed[0]
        if packed not in known:
            size = int(self._store.get([f"{packed}/size"])[0])
            keys = [f"{packed}/{at}" for at in range(0, size, _PART)]
            known[packed] = json.loads(zlib.decompress(b"".join(self._store.get(keys))))
            self._keys += [packed, f"{packed}/size", *keys] * self.world.leads
        return known[packed]

    def _start(self, call: str) -> None:
        self._id = call
        if self._heart is None:
            self._heart = threading.Thread(target=self._beat, name="statetree-beat", daemon=True)
            self._heart.start()

    def _beat(self) -> None:
        beats = 0
        with suppress(ConnectionError):
            while not self._stop.wait(min(_BEAT, self.timeout / 4)):
                beats += 1
                self._store.put(
                    f"{self._id}/beat/{self.world.rank}", b"%d %d" % (self._moves, beats)
                )
                self._failed = self._store.peek(f"{self._id}/failed") is not None
            if beats:
                self._store.delete(f"{self._id}/beat/{self.world.rank}")
            return
        self._failed = True

    def _leave(self) -> None:
        """The leader goes last, since the store may live in its process, and clears the keys."""
        if self._heart is None:
            return
        self._stop.set()
        self._heart.join()
        with suppress(ConnectionError):
            left = f"{self._id}/left"
            if not self.world.leads:
                self._store.add(left, 1)
                return
            deadline = time.monotonic() + (DEAD if self._orderly else 1)
            for _ in self._polling():
                if self._store.add(left, 0) == len(self.world.ranks) - 1:
                    for key in (*self._keys, left, f"{self._id}/failed"):
                        self._store.delete(key)
                    return
                if time.monotonic() > deadline:
                    return
