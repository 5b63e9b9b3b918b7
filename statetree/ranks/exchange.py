"""The keys of one call in the store: the ranks' letters and the leader's verdict, round by round.

<call>/<round>/<rank>     a rank's letter         <call>/failed        the first failure
<call>/<round>/count      how many have come      <call>/beat/<rank>   a rank's heartbeat
<call>/<round>/verdict    set once, by any rank   <call>/left          how many have left
"""

import json
import time
import zlib
from collections.abc import Iterator
from hashlib import blake2b

from ..tree.values import Doc, dumps
from .world import World

_INLINE = 512  # larger messages are stored once, under their hash
_PART = 4 << 20  # torch's TCPStore takes 8 MiB a value


def polling(world: World) -> Iterator[float]:
    """The seconds waited so far, for ever: often at first, and less often with many ranks."""
    # The store's own `wait` watches one outcome only, and logs every timeout.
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
        self._used: set[str] = set()  # the leader reads every key, so it knows what to clear

    def _key(self, name: object) -> str:
        self._used.add(key := f"{self.id}/{self.round}/{name}")
        return key

    def post(self, letter: Doc) -> None:
        packed = letter | {"parts": [self._pack(part) for part in letter["parts"]]}
        self.store.put(self._key(self.world.rank), dumps(packed))
        self.store.add(self._key("count"), 1)

    def has_posted(self, rank: int) -> bool:
        return self.store.peek(self._key(rank)) is not None

    def all_posted(self) -> bool:
        return int(self.store.peek(self._key("count")) or 0) == len(self.world.ranks) - 1

    def letters(self) -> list[Doc]:
        """The letters of all but the leader. Parts that are equal come as one object."""
        known: dict[str, Doc] = {}
        found = map(json.loads, self.store.get([self._key(rank) for rank in self.world.ranks[1:]]))
        return [x | {"parts": [self._unpack(part, known) for part in x["parts"]]} for x in found]

    def verdict(self) -> Doc | None:
        data = self.store.peek(self._key("verdict"))
        return data and self._unpack(json.loads(data), {})

    def rule(self, verdict: Doc) -> Doc:
        """End the round with `verdict`, unless another stands already. Gives the one that does."""
        data = dumps(self._pack(verdict))
        stands = self.store.claim(self._key("verdict"), data)
        return verdict if stands == data else self._unpack(json.loads(stands), {})

    def announce(self, failure: Doc) -> None:
        """Tell ranks that are still at work that the call has failed."""
        self.store.claim(f"{self.id}/failed", dumps(failure))

    def announced(self) -> Doc | None:
        data = self.store.peek(f"{self.id}/failed")
        return data and json.loads(data)

    def beat_key(self, rank: int) -> str:
        return f"{self.id}/beat/{rank}"

    def leave(self, patience: float) -> None:
        """The leader goes last, since the store may live in its process, and clears the keys."""
        left = f"{self.id}/left"
        if not self.world.is_coordinator:
            self.store.add(left, 1)
            return
        for waited in polling(self.world):
            if int(self.store.peek(left) or 0) == len(self.world.ranks) - 1:
                break
            if waited > patience:
                return  # a late rank must still find the verdict
        for key in (*self._used, left, f"{self.id}/failed"):
            self.store.delete(key)

    def _pack(self, doc: Doc) -> Doc:
        """`[doc]` if it is small, else the key of the one copy of it in the store."""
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
