"""The ranks of a collective call, and the key-value store through which they talk."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from .. import late

TIMEOUT = 600.0


class KeyValue(Protocol):
    """Each method is one request. All raise ConnectionError if the store is gone."""

    def wait(self, key: str) -> bytes:
        """Return the value of `key` once it has one. Other threads can use the store meanwhile.

        Nobody may `peek` at such a key before it is set: a TCPStore would end the wait.
        """

    def peek(self, key: str) -> bytes | None: ...

    def put(self, values: Mapping[str, bytes]) -> None: ...

    def append(self, key: str, value: bytes) -> None: ...

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        """Set `key` if it holds `expected`, and return what it holds now. Absent counts as b""."""

    def add(self, key: str, amount: int) -> int: ...

    def delete(self, key: str) -> None: ...


@dataclass(frozen=True)
class World:
    """The ranks of a call, by their global numbers. The first is the coordinator, or "rank 0"."""

    rank: int
    ranks: tuple[int, ...]
    store: KeyValue | None = None

    @property
    def position(self) -> int:
        return self.ranks.index(self.rank)

    @property
    def is_coordinator(self) -> bool:
        return self.rank == self.ranks[0]


def find_world(group: object = None, collective: bool = True) -> World:
    if group is not None and not collective:
        raise ValueError("group= makes no sense with collective=False.")
    world = distributed(group) or World(0, (0,))
    return world if collective else World(world.rank, (world.rank,))


def distributed(group: object = None) -> World | None:
    """Return the ranks of torch.distributed's `group`, or None if there is no process group."""
    bridge = late.torch_bridge()
    world: World | None = bridge.world(group) if bridge else None
    if world is None and group is not None:
        raise ValueError("group= was given, but torch.distributed is not initialized.")
    return world
