"""What belongs to the process rather than to a tree: its ranks, its devices and its generators."""

from collections.abc import Callable, Sequence
from functools import wraps
from hashlib import blake2b
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from statetree.checkpoint.world import World

F = TypeVar("F", bound=Callable[..., Any])

_UNSET = b"\0unset"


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

    def __init__(self, store: Any, prefix: str) -> None:
        self._store, self._prefix = store, prefix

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
    def claim(self, key: str, value: bytes) -> bytes:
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
    name = blake2b(repr(ranks).encode(), digest_size=8).hexdigest()
    store = dist.distributed_c10d._get_default_store()
    return World(dist.get_rank(), ranks, TorchStore(store, f"statetree/{name}/"))


def _accelerator() -> Any:
    """The module of the accelerator in use, such as `torch.cuda`. This never initializes one."""
    for name in ("cuda", "xpu"):
        module = getattr(torch, name, None)
        if module is not None and module.is_initialized():
            return module
    return None


def synchronize() -> None:
    """Finish the work queued by this thread: the threads that stage tensors use other streams."""
    if module := _accelerator():
        module.current_stream().synchronize()


def get_rng() -> dict[str, Any]:
    module = _accelerator()
    on_device = {module.__name__.removeprefix("torch."): module.get_rng_state()} if module else {}
    return {"torch": torch.get_rng_state(), **on_device}


def set_rng(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    for name in ("cuda", "xpu"):
        if name in state and getattr(torch, name).is_available():
            getattr(torch, name).set_rng_state(state[name])
