"""What belongs to the process rather than to a tree: its ranks, and the store that they share."""

import os
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, wraps
from hashlib import blake2b
from typing import Any, TypeVar

import torch.distributed as dist

from statetree.extend import World

from . import versions

F = TypeVar("F", bound=Callable[..., Any])

_UNSET = b"\0unset"

# A connection to each job's store. It must not keep the store's server, and so its port, alive.
_connections: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_connections.clear)


def _connected(method: F) -> F:
    @wraps(method)
    def call(*args: Any) -> Any:
        try:
            return method(*args)
        except RuntimeError as error:  # torch's DistError, and older versions' plain ones
            raise ConnectionError(str(error).partition("\n")[0]) from None

    return call  # type: ignore[return-value]


class TorchStore:
    """torch's key-value store, under a prefix for one group of ranks."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._job = weakref.ref(dist.group.WORLD)
        # LocalArray so that a background save outlives `destroy_process_group`.
        self._shared = dist.distributed_c10d._get_default_store()

    @cached_property
    def _store(self) -> Any:
        """A connection of our own: torch blocks the shared one while it waits for other ranks."""
        inner, job = self._shared, self._job()
        while isinstance(inner, dist.PrefixStore):
            inner = inner.underlying_store
        if not isinstance(inner, dist.TCPStore):
            return self._shared
        if job is None:
            return versions.scoped_store(self._shared, inner)
        if job not in _connections:
            self._shared.check([self._prefix])  # fails if the host is gone, where connecting waits
            _connections[job] = versions.new_connection(self._shared, inner)
        return _connections[job]

    @_connected
    def put(self, key: str, value: bytes) -> None:
        self._store.set(self._prefix + key, value)

    @_connected
    def peek(self, key: str) -> bytes | None:
        # `get` waits for an absent key. This gives back what was expected, and sets nothing.
        value: bytes = self._store.compare_set(self._prefix + key, _UNSET, _UNSET)
        return None if value == _UNSET else value

    @_connected
    def get(self, keys: Sequence[str]) -> list[bytes]:
        return list(self._store.multi_get([self._prefix + key for key in keys]))

    @_connected
    def set_if_absent(self, key: str, value: bytes) -> bytes:
        return bytes(self._store.compare_set(self._prefix + key, b"", value))

    @_connected
    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(self._prefix + key, amount))

    @_connected
    def delete(self, key: str) -> None:
        self._store.delete_key(self._prefix + key)


def world(group: Any) -> World | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if group is not None and not isinstance(group, dist.ProcessGroup):
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"Rank {dist.get_rank()} is not in the group that it passed.")
        raise TypeError(
            f"group= takes a ProcessGroup, such as mesh.get_group(), not {type(group).__name__}."
        )
    ranks = tuple(
        range(dist.get_world_size()) if group is None else dist.get_process_group_ranks(group)
    )
    return world_of(ranks)


def world_of(ranks: tuple[int, ...]) -> World:
    """These ranks as a world. They need no process group of their own."""
    return World(dist.get_rank(), ranks, TorchStore(_prefix(ranks)))


@lru_cache(maxsize=16)
def _prefix(ranks: tuple[int, ...]) -> str:
    return f"statetree/{blake2b(repr(ranks).encode(), digest_size=8).hexdigest()}/"
