"""What belongs to the process rather than to a tree: its ranks, and the store that they share."""

import os
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache, wraps
from hashlib import blake2b
from typing import Any, TypeVar

import torch.distributed as dist

from statetree.extend import World, cached_property

from . import versions

F = TypeVar("F", bound=Callable[..., Any])

_UNSET = b"\0unset"
_FOR_EVER = timedelta(days=20)  # torch counts the milliseconds of a wait in 32 bits


@dataclass
class _Connections:
    """Our own, since torch blocks its connection while it waits for other ranks, and so do we."""

    main: Any
    idle: list[Any] = field(default_factory=list)  # for waits; one, unless threads wait at once


# To each job's store. They must not keep the store's server, and so its port, alive.
_connections: weakref.WeakKeyDictionary[Any, _Connections] = weakref.WeakKeyDictionary()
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
    """torch's key-value store, under a prefix for one group. Connections last as long as `job`."""

    def __init__(self, shared: Any, job: object, prefix: str) -> None:
        # `shared` is held, so that a background save outlives `destroy_process_group`.
        self._shared, self._job, self._prefix = shared, weakref.ref(job), prefix

    @cached_property
    def _server(self) -> Any:
        """The TCPStore under the prefixes, or None for another kind of store."""
        inner = self._shared
        while isinstance(inner, dist.PrefixStore):
            inner = inner.underlying_store
        return inner if isinstance(inner, dist.TCPStore) else None

    @cached_property
    def _own(self) -> _Connections:
        if self._server is None:
            return _Connections(self._shared)
        if (job := self._job()) is None:
            return _Connections(versions.scoped_store(self._shared, self._server))
        if job not in _connections:
            _connections[job] = _Connections(self._connect(self._shared))
        return _connections[job]

    @property
    def _store(self) -> Any:
        return self._own.main

    def _connect(self, existing: Any) -> Any:
        existing.check([self._prefix])  # fails if the host is gone, where connecting waits
        return versions.new_connection(self._shared, self._server)

    @_connected
    def wait(self, key: str) -> bytes:
        key = self._prefix + key
        if self._server is None:  # a FileStore's own wait polls too, and gives up after a while
            started = time.monotonic()
            while not self._store.check([key]):
                time.sleep(min((time.monotonic() - started) / 20 + 1e-4, 0.5))
            return bytes(self._store.get(key))
        try:
            connection = self._own.idle.pop()
        except IndexError:
            connection = self._connect(self._store)
            connection.set_timeout(_FOR_EVER)
        value: bytes = connection.get(key)
        self._own.idle.append(connection)
        return value

    @_connected
    def peek(self, key: str) -> bytes | None:
        # `get` waits for an absent key. This gives back what was expected, and sets nothing.
        value: bytes = self._store.compare_set(self._prefix + key, _UNSET, _UNSET)
        return None if value == _UNSET else value

    @_connected
    def put(self, values: Mapping[str, bytes]) -> None:
        self._store.multi_set([self._prefix + key for key in values], list(values.values()))

    @_connected
    def append(self, key: str, value: bytes) -> None:
        self._store.append(self._prefix + key, value)

    @_connected
    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        return bytes(self._store.compare_set(self._prefix + key, expected, value))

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
    shared = dist.distributed_c10d._get_default_store()
    return World(dist.get_rank(), ranks, TorchStore(shared, dist.group.WORLD, _prefix(ranks)))


@lru_cache(maxsize=16)
def _prefix(ranks: tuple[int, ...]) -> str:
    return f"statetree/{blake2b(repr(ranks).encode(), digest_size=8).hexdigest()}/"
