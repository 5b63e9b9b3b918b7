"""The ranks of a collective call, and the key-value store through which they talk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from .. import late

TIMEOUT = 600.0


class KeyValue(Protocol):
    """No method waits for another rank. All raise ConnectionError if the store is gone."""

    def put(self, key: str, value: bytes) -> None: ...

    def peek(self, key: str) -> bytes | None: ...

    def get(self, keys: Sequence[str]) -> list[bytes]:
        """Return the values of keys that are known to exist."""

    def set_if_absent(self, key: str, value: bytes) -> bytes:
        """Set `key` unless it has a value already, and return the value that it has now."""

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
