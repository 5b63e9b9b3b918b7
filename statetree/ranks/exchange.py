"""The keys that one call uses in the store: the ranks' messages and the result of each round.

<call>/<round>/<rank>    a rank's message         <call>/failed        the first failure
<call>/<round>/count     how many have arrived    <call>/beat/<rank>   a rank's heartbeat
<call>/<round>/result    set once, by any rank    <call>/left          how many ranks have left
"""

import json
import time
import zlib
from collections.abc import Iterator
from hashlib import blake2b
from typing import NamedTuple

from ..tree.values import Doc, dumps
from .failures import Failure, to_json
from .world import World

_INLINE = 512  # larger messages are stored once, under their hash
_PART = 4 << 20  # torch's TCPStore limits a value to 8 MiB


class Message(NamedTuple):
    parts: list[Doc]
    failure: Failure | None = None
    cancelled: bool = False  # the rank has stopped because another one failed


class Result(NamedTuple):
    value: Doc = None
    failure: Failure | None = None
    orderly: bool = False  # rank 0 set this after every rank had stopped working

    @staticmethod
    def of(error: BaseException) -> "Result":
        return Result(failure=to_json(error))


def polling(world: World) -> Iterator[float]:
    """Yield the seconds waited so far, for ever: often at first, and less often with many ranks."""
    # We poll because the store's own `wait` watches for one outcome only, and logs every timeout.
    started, load = time.monotonic(), len(world.ranks) * 2e-5
    while True:
        yield (waited := time.monotonic() - started)
        time.sleep(max(min(waited / 50, max(0.05, 5 * load)), load, 1e-4))


class Exchange:
    """One rank's view of the keys of the call `id`. Only `leave` waits."""

    def __init__(self, world: World, id: str) -> None:
        assert world.store is not None
        self.world, self.store, self.id = world, world.store, id
        self.round = 0
        self._used: set[str] = set()  # rank 0 reads every key, so it knows which to delete

    def _key(self, name: object) -> str:
        self._used.add(key := f"{self.id}/{self.round}/{name}")
        return key

    def send(self, message: Message) -> None:
        packed = message._replace(parts=[self._pack(part) for part in message.parts])
        self.store.put(self._key(self.world.rank), dumps(packed))
        self.store.add(self._key("count"), 1)

    def has_sent(self, rank: int) -> bool:
        return self.store.peek(self._key(rank)) is not None

    def all_sent(self) -> bool:
        return int(self.store.peek(self._key("count")) or 0) == len(self.world.ranks) - 1

    def receive(self) -> dict[int, Message]:
        """The other ranks' messages, on rank 0. Large parts that are equal become one object."""
        known: dict[str, Doc] = {}
        ranks = self.world.ranks[1:]
        found = map(json.loads, self.store.get([self._key(rank) for rank in ranks]))
        return {
            rank: Message([self._unpack(part, known) for part in parts], *rest)
            for rank, (parts, *rest) in zip(ranks, found, strict=True)
        }

    def result(self) -> Result | None:
        data = self.store.peek(self._key("result"))
        return Result(*self._unpack(json.loads(data), {})) if data else None

    def set_result(self, result: Result) -> Result:
        """Set the round's result unless it has one already, and return the one that it has now."""
        data = dumps(self._pack(result))
        stored = self.store.set_if_absent(self._key("result"), data)
        return result if stored == data else Result(*self._unpack(json.loads(stored), {}))

    def announce_failure(self, failure: Failure) -> None:
        """Tell the ranks that are still working that the call has failed."""
        self.store.set_if_absent(f"{self.id}/failed", dumps(failure))

    def first_failure(self) -> Failure | None:
        data = self.store.peek(f"{self.id}/failed")
        return json.loads(data) if data else None

    def heartbeat_key(self, rank: int) -> str:
        return f"{self.id}/beat/{rank}"

    def leave(self, timeout: float) -> None:
        """Rank 0 leaves last, because the store may live in its process, and deletes the keys."""
        left = f"{self.id}/left"
        if not self.world.is_coordinator:
            self.store.add(left, 1)
            return
        for waited in polling(self.world):
            if int(self.store.peek(left) or 0) == len(self.world.ranks) - 1:
                break
            if waited > timeout:
                return  # a late rank must still find the result
        for key in (*self._used, left, f"{self.id}/failed"):
            self.store.delete(key)

    def _pack(self, doc: Doc) -> Doc:
        """Return `[doc]` if it is small, and otherwise the key of its one copy in the store."""
        data = dumps(doc)
        if len(data) <= _INLINE:
            return [doc]
        name = blake2b(data, digest_size=16).hexdigest()
        if self.store.add(self._key(name), 1) == 1:
            data = zlib.compress(data, 1)
            for at in range(0, len(data), _PART):
                self.store.put(self._key(f"{name}/{at}"), data[at : at + _PART])
            self.store.put(self._key(f"{name}/size"), b"%d" % len(data))
        return name

    def _unpack(self, packed: Doc, known: dict[str, Doc]) -> Doc:
        if not isinstance(packed, str):
            return packed[0]
        if packed not in known:
            self._key(packed)
            size = int(self.store.get([self._key(f"{packed}/size")])[0])
            parts = self.store.get([self._key(f"{packed}/{at}") for at in range(0, size, _PART)])
            known[packed] = json.loads(zlib.decompress(b"".join(parts)))
        return known[packed]
