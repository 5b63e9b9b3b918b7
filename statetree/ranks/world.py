"""The ranks of a collective call, and the key-value store through which they talk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .. import late

TIMEOUT = 600.0


class KeyValue(Protocol):
    """No method waits for another rank. All raise ConnectionError if the store is gone."""

    def put(self, key: str, value: bytes) -> None: ...

    def peek(self, key: str) -> bytes | None: ...

    def get(self, keys: Sequence[str]) -> list[bytes]:
        """The values of keys that are known to exist."""

    def claim(self, key: str, value: bytes) -> bytes:
        """Set `key` unless it is set, and give the value that it has now."""

    def add(self, key: str, amount: int) -> int: ...

    def delete(self, key: str) -> None: ...


@dataclass(frozen=True)
class World:
    """`rank` and `ranks` are global, as in a mesh. The first of `ranks` leads."""

    rank: int
    ranks: tuple[int, ...]
    store: KeyValue | None = None

    @property
    def position(self) -> int:
        return self.ranks.index(self.rank)

    @property
    def is_coordinator(self) -> bool:
        return self.rank == self.ranks[0]


def find_world(group: Any = None, collective: bool = True) -> World:
    if group is not None and not collective:
        raise ValueError("group= makes no sense with collective=False.")
    world = distributed(group) or World(0, (0,))
    return world if collective else World(world.rank, (world.rank,))


def distributed(group: Any = None) -> World | None:
    """The ranks of torch.distributed's `group`, or None if there is no process group."""
    bridge = late.torch_bridge()
    world = bridge and bridge.world(group)
    if world is None and group is not None:
        raise ValueError("group= was given, but torch.distributed is not initialized.")
    return world  # type: ignore[no-any-return]
