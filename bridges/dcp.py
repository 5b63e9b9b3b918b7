"""`torch.distributed.checkpoint`'s `save`, `async_save` and `load`, on statetree checkpoints.

    import statetree.bridges.dcp as dcp

They write statetree's format, and read that or DCP's.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch.distributed.checkpoint as torch_dcp

from statetree.extend import (
    MANIFEST,
    MEMORY,
    TIMEOUT,
    Call,
    Excerpt,
    Folder,
    MismatchError,
    PathLike,
    Request,
    Transaction,
    World,
    begin,
    find_world,
    guarded,
    locate,
    restore,
    save_later,
    save_now,
)

from .dicts.stateful import Targets, expand, to_save
from .formats.dcp import METADATA

__all__ = ["save", "async_save", "load"]

# What a program may go on reaching through this module. None of it writes a checkpoint.
_TORCHS = {
    *("FileSystemReader", "FileSystemWriter", "DefaultLoadPlanner", "DefaultSavePlanner"),
    *("CheckpointException", "stateful", "state_dict"),
}
_ADVICE = (
    "Take them out of the state dict. To pass over missing keys, use "
    "planner=DefaultLoadPlanner(allow_partial_load=True)."
)


def __getattr__(name: str) -> Any:
    if name in _TORCHS:
        return getattr(__import__(torch_dcp.__name__, fromlist=[name]), name)
    raise AttributeError(
        f"{__name__} has no {name!r}. It stands in for save, async_save and load; import anything "
        f"else from {torch_dcp.__name__}."
    )


@guarded
def save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: PathLike | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> None:
    """Save `state_dict`, whose values may be `Stateful`, to the folder `checkpoint_id`.

    The checkpoint has the keys of all ranks, and atomically replaces an earlier one. Other files
    in the folder stay. Unlike DCP's, this returns no `Metadata`.

    `storage_writer` may be a plain `FileSystemWriter`, and `planner` a `DefaultSavePlanner`. Any
    other is refused, as is `use_collectives=False`.
    """
    request = _request(checkpoint_id, storage_writer, planner, use_collectives)
    tree = to_save(_checked(state_dict))  # outside the call, since objects may talk to other ranks
    with _own_advice(), begin(_world(process_group, no_dist), "save", TIMEOUT) as call:
        save_now(call, tree, request)


@guarded
def async_save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: PathLike | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    async_checkpointer_type: Any = None,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Future[None]:
    """`save` in the background. When this returns the state may be changed again.

    `process_group` only says which ranks take part, so it may have any backend. An `async_stager`
    and `AsyncCheckpointerType.PROCESS` are refused.
    """
    if async_stager is not None:
        raise _refusal("async_stager=", "it copies the state to host memory itself")
    if getattr(async_checkpointer_type, "value", async_checkpointer_type) not in (None, "thread"):
        raise _refusal(f"async_checkpointer_type={async_checkpointer_type}", "it uses a thread")
    request = _request(checkpoint_id, storage_writer, planner, use_collectives)
    tree = to_save(_checked(state_dict))
    world = _world(process_group, no_dist)
    with _own_advice():
        return save_later(world, "async_save", TIMEOUT, tree, lambda _: request)


@guarded
def load(
    state_dict: MutableMapping[str, Any],
    *,
    checkpoint_id: PathLike | None = None,
    storage_reader: Any = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """Fill `state_dict` in place from the checkpoint `checkpoint_id`, statetree's or DCP's.

    Saved keys that it does not have are ignored. One `MismatchError` lists those that it has and
    that are missing or misshapen, before anything changes.

    `storage_reader` may be a plain `FileSystemReader`, and `planner` a `DefaultLoadPlanner`, whose
    `allow_partial_load` is honoured. Any other is refused.
    """
    path = _path(checkpoint_id, "storage_reader", storage_reader, torch_dcp.FileSystemReader)
    _require_stock("planner", planner, torch_dcp.DefaultLoadPlanner)
    # In DCP's order, which is the same on all ranks: objects may talk to other ranks.
    objects = dict(sorted(_checked(state_dict).items(), key=lambda item: str(item[0])))
    states = expand(objects)
    expanded = [key for key in states if states[key] is not objects[key]]
    targets = Targets(states)
    source = Excerpt(path, targets.pick, getattr(planner, "allow_partial_load", False))
    group = None if no_dist else process_group
    with _own_advice():
        targets.put_back(restore(targets.tree, source, group=group, collective=not no_dist))
    for key in states.keys() - expanded:
        if states[key] is not objects[key]:
            state_dict[key] = states[key]
    with Call(_world(process_group, no_dist), "load", TIMEOUT) as call:
        if call.world.is_coordinator and _holds_both(locate(path)):
            warnings.warn(
                f"{path} holds a checkpoint of statetree's, which was loaded, and one of DCP's. "
                "Remove the files of the older one.",
                stacklevel=3,
            )
        for key in expanded:
            try:
                objects[key].load_state_dict(states[key])
            except Exception as error:
                error.add_note(f"This came from {key}, as it took its saved state.")
                raise
        call.barrier()


@contextmanager
def _own_advice() -> Iterator[None]:
    """The core's errors end in arguments to pass, which these functions do not have."""
    try:
        yield
    except MismatchError as error:
        if error.missing or error.misshapen:
            error.args = (str(error).rpartition("\n")[0] + "\n" + _ADVICE,)
        raise
    except TypeError as error:
        if skip := re.search(r"\sTo leave \w+ out, pass skip=", str(error)):
            error.args = (str(error)[: skip.start()],)
        raise


def _holds_both(folder: Folder) -> bool:
    return all(folder.version(name) is not None for name in (METADATA, MANIFEST))


def _checked(state_dict: Any) -> Mapping[str, Any]:
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict is a dict, got {type(state_dict).__name__}. Put it in one, under a name."
        )
    return state_dict


def _world(group: Any, no_dist: bool) -> World:
    return find_world(None if no_dist else group, not no_dist)


def _request(checkpoint_id: Any, writer: Any, planner: Any, use_collectives: bool) -> Request:
    path = _path(checkpoint_id, "storage_writer", writer, torch_dcp.FileSystemWriter)
    _require_stock("planner", planner, torch_dcp.DefaultSavePlanner)
    if getattr(getattr(writer, "transforms", None), "extensions", None):
        raise _refusal("a FileSystemWriter's extensions", "it writes its own format")
    if getattr(getattr(writer, "serialization_format", None), "name", "TORCH_SAVE") != "TORCH_SAVE":
        raise _refusal("a FileSystemWriter's serialization_format", "it writes its own format")
    if not use_collectives:
        raise _refusal("use_collectives=False", "all ranks commit a checkpoint together")
    overwrite = getattr(writer, "overwrite", True)
    request = Request.of(locate(path), overwrite, None, "auto", MEMORY, "first")
    return replace(request, transaction=_transaction)


def _transaction(folder: Folder, overwrite: bool, progress: Callable[[], None]) -> Transaction:
    """DCP saves into any folder, such as the one that a program has just resumed from."""
    if folder.version(METADATA) is not None:
        if not overwrite:
            raise FileExistsError(f"{folder} already holds a checkpoint, and overwrite is False.")
        warnings.warn(
            f"{folder} holds an older checkpoint of DCP's, which statetree leaves there and reads "
            f"no more. DCP itself would still load it: remove {METADATA} and *.distcp.",
            stacklevel=2,
        )
    return Transaction(folder, overwrite, progress, shares_folder=True)


def _path(checkpoint_id: Any, name: str, storage: Any, stock: type) -> PathLike:
    _require_stock(name, storage, stock)
    path: PathLike | None = checkpoint_id or getattr(storage, "path", None)
    if not path:
        raise ValueError("Pass the checkpoint's folder as checkpoint_id=.")
    return path


def _require_stock(name: str, value: Any, stock: type) -> None:
    if value is not None and type(value) is not stock:
        why = f"it runs none of its code, and so takes only a plain {stock.__name__}"
        raise _refusal(f"a {type(value).__name__} as {name}=", why)


def _refusal(what: str, why: str) -> ValueError:
    return ValueError(
        f"statetree cannot honour {what}: {why}. Leave it out, or call {torch_dcp.__name__}."
    )
