"""The keys through which the ranks of one call talk. Their number does not depend on the ranks'.

open                     the call that ranks are joining   <call>/count    messages sent so far
machine/<name>           the ranks' processes on it        <call>/pulse    grows with any progress
<call>/<round>/messages  every rank appends its own        <call>/failed   the first failure
<call>/<round>/parts     their large parts, once each      <call>/left     how many ranks have left
<call>/<round>/ready     wakes rank 0                      <call>/gone     wakes rank 0 at the end
<call>/<round>/result    set once, by any rank             <call>/<round>/rest   of a long result

A round costs a rank an append, an add and a wait. No request carries more than `_PIECE` bytes.
"""

import json
import secrets
import struct
import zlib
from collections import defaultdict
from collections.abc import Mapping
from hashlib import blake2b
from typing import NamedTuple

from ..arrays.jobs import without_gc
from ..tree.values import Doc, dumps
from . import failures
from .failures import Failure
from .processes import Process
from .world import World

_OPEN = "open"
_EARLY = "early-"  # starts the id under which the others wait until rank 0 calls
_INLINE = 1024  # larger parts of messages are stored once, under their hash
_PIECE = 4 << 20  # a request of over 8 MiB makes torch's TCPStore drop the connection
_HEADER = struct.Struct("<32sI")  # before a piece of a large part: its name, and the piece's size
_FAILED = 1 << 40  # added to the pulse, so that one request tells of progress and of failure


class Message(NamedTuple):
    parts: list[Doc]
    failure: Failure | None = None
    cancelled: bool = False  # the rank has stopped because another one failed


class Result(NamedTuple):
    value: Doc = None
    failure: Failure | None = None
    orderly: bool = False  # rank 0 set this after every rank had stopped working
    moved_to: str = ""  # rank 0 has opened the call under this id, and ranks must join it there

    @staticmethod
    def of(error: BaseException) -> "Result":
        return Result(failure=failures.to_json(error))


class Exchange:
    """One rank's view of the keys of a call. No method waits for another rank."""

    def __init__(self, world: World) -> None:
        assert world.store is not None
        self.world, self.store = world, world.store
        self.id = _EARLY * (not world.is_coordinator) + secrets.token_hex(8)
        self.round = 0
        self._others = len(world.ranks) - 1
        self._replaced = ""  # on rank 0, the id that was open before its own
        self._own_keys: list[str] = []  # beyond those that every call has

    def _key(self, name: str) -> str:
        return f"{self.id}/{self.round}/{name}"

    # Ranks find each other.

    def join(self) -> None:
        """Take the id that is open. If there is none, open one for all who come before rank 0."""
        self.id = self.store.compare_set(_OPEN, b"", self.id.encode()).decode()

    @property
    def is_early(self) -> bool:
        return self.id.startswith(_EARLY)

    def open(self) -> Failure | None:
        """Open rank 0's id, and call over the ranks that wait under another, unless they gave up.

        That one is never used for the call: it may hold messages from before a restart.
        """
        mine = self.id.encode()
        while (found := self.store.compare_set(_OPEN, self._replaced.encode(), mine)) != mine:
            self._replaced = found.decode()
        return self._call_over()

    def _call_over(self) -> Failure | None:
        if not self._replaced:
            return None
        return self._set_result(self._replaced, 0, Result(moved_to=self.id)).failure

    def go_on(self, result: Result) -> None:
        """Move to what follows the round that ended in `result`."""
        if result.moved_to:
            self.id = result.moved_to
        else:
            self.round += 1

    def list_processes(self, processes: Mapping[int, Process]) -> None:
        """Tell each machine which ranks it has. The next call overwrites these keys."""
        machines: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for rank, (machine, pid) in processes.items():
            machines[machine].append((rank, pid))
        shared = {name: ranks for name, ranks in machines.items() if name and len(ranks) > 1}
        if shared:
            self.store.put({f"machine/{name}": dumps([self.id, x]) for name, x in shared.items()})

    def pids_on(self, machine: str) -> dict[int, int]:
        """The process of each rank on `machine`, once the first round has ended."""
        id, pids = json.loads(self.store.peek(f"machine/{machine}") or b'["", []]')
        return dict(pids) if id == self.id else {}

    # A round.

    def send(self, message: Message) -> None:
        parts = [self._pack(part) for part in message.parts]
        packed = [self.world.rank, parts, self._pack(message.failure), message.cancelled]
        self.store.append(self._key("messages"), dumps(packed) + b",")
        if self.is_early:  # the message only shows who is missing, should rank 0 never come
            return
        if self.store.add(f"{self.id}/count", 1) == (self.round + 1) * self._others:
            self.wake_coordinator()

    def wake_coordinator(self) -> None:
        """Tell rank 0 that every message of the round has arrived."""
        self.store.append(self._key("ready"), b"+")

    @property
    def awaited(self) -> str:
        """The key for which this rank waits in a round. Setting the result sets both kinds."""
        return self._key("ready" if self.world.is_coordinator else "result")

    def result_from(self, awaited: bytes) -> Result | None:
        """The round's result, given the value of `awaited`. None if rank 0 is to decide it."""
        if not self.world.is_coordinator:
            return self._decode(awaited)
        return self._decode(self._read("result")) if b"!" in awaited else None

    def receive(self) -> dict[int, Message]:
        """The other ranks' messages, on rank 0. Large parts that are equal become one object."""
        large: dict[str, Doc] = {}

        def unpack(packed: Doc) -> Doc:
            if not isinstance(packed, str):
                return packed[0]
            if not large:
                large.update(self._large_parts())
            return large[packed]

        with without_gc():
            found = {
                rank: Message(list(map(unpack, parts)), unpack(failure), cancelled)
                for rank, parts, failure, cancelled in self._sent()
            }
        return {rank: found[rank] for rank in self.world.ranks[1:]}

    def missing(self) -> list[int]:
        """The ranks, other than rank 0, that have sent no message in this round."""
        sent = {rank for rank, *_ in self._sent()}
        return [rank for rank in self.world.ranks[1:] if rank not in sent]

    def set_result(self, result: Result) -> Result:
        """Set the round's result unless it has one already, and return the one that it has now."""
        if not (self.round or result.orderly):
            self._call_over()  # an interrupt may have cut `open` short
        result = self._set_result(self.id, self.round, result)
        if result.failure and not result.orderly:
            self.store.append(self._key("ready"), b"!")
        return result

    def _set_result(self, id: str, round: int, result: Result) -> Result:
        if round == 0:  # first, or a quick rank's next call would join this one
            self.store.compare_set(_OPEN, id.encode(), b"")
        first, *rest = _pieces(dumps(result))
        if rest:  # only rank 0's results can be this long
            self._own_keys.append(self._key("rest"))
        for piece in rest:
            self.store.append(self._key("rest"), piece)
        stored = self.store.compare_set(key := f"{id}/{round}/result", b"", first)
        self.store.append(key, b"")  # without libuv, a TCPStore wakes nobody on `compare_set`
        return result if stored == first else self._decode(stored)

    def _decode(self, first: bytes) -> Result:
        stream = zlib.decompressobj()
        text = stream.decompress(first)
        if not stream.eof:
            text += stream.decompress(self._read("rest"))
        return Result(*json.loads(text))

    def _read(self, name: str) -> bytes:
        return self.store.peek(self._key(name)) or b""

    def _sent(self) -> list[Doc]:
        sent: list[Doc] = json.loads(b"[%b]" % self._read("messages")[:-1])
        return sent

    def _pack(self, doc: Doc) -> Doc:
        """Return `[doc]` if it is small, and otherwise the name of its one copy in the store."""
        data = dumps(doc) if doc else b""
        if len(data) <= _INLINE:
            return [doc]
        name = blake2b(data, digest_size=16).hexdigest()
        if self.store.add(self._key(name), 1) == 1:
            self._own_keys.append(self._key(name))
            for piece in _pieces(data):
                header = _HEADER.pack(name.encode(), len(piece))
                self.store.append(self._key("parts"), header + piece)
        return name

    def _large_parts(self) -> dict[str, Doc]:
        self._own_keys.append(self._key("parts"))
        data, at = self._read("parts"), 0
        pieces: dict[bytes, list[bytes]] = defaultdict(list)
        while at < len(data):
            name, size = _HEADER.unpack_from(data, at)
            at += _HEADER.size + size
            pieces[name].append(data[at - size : at])
        return {k.decode(): json.loads(zlib.decompress(b"".join(v))) for k, v in pieces.items()}

    # Progress and failure, between the ends of rounds.

    def pulse(self, has_progressed: bool) -> tuple[int, bool]:
        """A number that changes when any rank makes progress, and whether the call has failed."""
        pulse = self.store.add(f"{self.id}/pulse", int(has_progressed))
        return pulse, pulse >= _FAILED

    def announce_failure(self, failure: Failure) -> None:
        """Tell the ranks that are still working that the call has failed."""
        self.store.compare_set(f"{self.id}/failed", b"", dumps(failures.brief(failure)))
        self.store.add(f"{self.id}/pulse", _FAILED)

    def first_failure(self) -> Failure | None:
        data = self.store.peek(f"{self.id}/failed")
        return json.loads(data) if data else None

    # The end of the call.

    @property
    def gone(self) -> str:
        """The key that is set once all the others have left."""
        return f"{self.id}/gone"

    def release(self, key: str) -> None:
        """Set a key for which this rank's thread still waits, since nothing else ends a wait."""
        if key == self.gone:
            self.store.append(key, b"!")
        elif key == self.awaited:
            self.set_result(Result.of(failures.left(self.world.rank)))

    def delete_own_keys(self) -> None:
        while self._own_keys:
            self.store.delete(self._own_keys.pop())

    def leave(self) -> None:
        if self.store.add(f"{self.id}/left", 1) == self._others:
            self.store.append(self.gone, b"+")

    def delete_all_keys(self) -> None:
        """On rank 0, once all the others have left."""
        self.delete_own_keys()
        ends = ("messages", "ready", "result")
        names = [f"{round}/{name}" for round in range(self.round + 1) for name in ends]
        for name in (*names, "count", "pulse", "failed", "left", "gone"):
            self.store.delete(f"{self.id}/{name}")
        for name in (*names[:3], "count", "pulse") if self._replaced else ():
            self.store.delete(f"{self._replaced}/{name}")


def _pieces(data: bytes) -> list[bytes]:
    data = zlib.compress(data, 1)
    return [data[at : at + _PIECE] for at in range(0, len(data), _PIECE)]
