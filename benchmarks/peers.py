"""Each library's way to save and restore a state, set up as its own docs advise for speed.

The libraries that know nothing of sharding write one file a rank, of that rank's shards.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import statetree as st

from .states import State, buffers, local


@dataclass
class Peer:
    save: Callable[[str], object]
    restore: Callable[[str], object]
    is_durable: bool = False  # otherwise the harness syncs what it wrote, inside the timing


def _mine(path: str) -> str:
    os.makedirs(path, exist_ok=True)
    return f"{path}/{dist.get_rank()}"


def _copy_in(tensors: State, loaded: State) -> None:
    for name, tensor in tensors.items():
        tensor.copy_(loaded[name])


def statetree(state: Any, **options: Any) -> Peer:
    return Peer(lambda p: st.save(state, p, **options), lambda p: st.restore(state, p), True)


def raw(state: State) -> Peer:
    """The limit: one file a rank, no names and no checksums."""
    parts = list(buffers([local(tensor) for tensor in state.values()]))

    def write(path: str) -> None:
        if path.startswith("s3:"):
            return _raw_s3(parts, path, write=True)
        with open(_mine(path), "wb", buffering=0) as file:
            for part in parts:
                file.write(part)

    def read(path: str) -> None:
        if path.startswith("s3:"):
            return _raw_s3(parts, path, write=False)
        with open(_mine(path), "rb", buffering=0) as file:
            for part in parts:
                file.readinto(part)

    return Peer(write, read)


def _raw_s3(parts: list[Any], path: str, write: bool, size: int = 16 << 20) -> None:
    """The same bytes as 16 MiB objects, 8 at a time."""
    import tensorstore

    bucket, _, prefix = path.removeprefix("s3://").partition("/")
    spec = {"driver": "s3", "bucket": bucket, "path": f"{prefix}/{dist.get_rank()}/"}
    spec |= {"endpoint": os.environ["AWS_ENDPOINT_URL"], "aws_region": os.environ["AWS_REGION"]}
    context = tensorstore.Context({"aws_credentials": {"type": "environment"}})
    store = tensorstore.KvStore.open(spec, context=context).result()
    objects: list[list[Any]] = [[]]
    used = 0
    for piece in (part[at : at + size] for part in parts for at in range(0, len(part), size)):
        if used + len(piece) > size:
            objects.append([])
            used = 0
        objects[-1].append(piece)
        used += len(piece)

    def move(number: int) -> None:
        if write:
            store.write(str(number), b"".join(objects[number])).result()
            return
        data = memoryview(store.read(str(number)).result().value)
        for piece in objects[number]:
            memoryview(piece)[:], data = data[: len(piece)], data[len(piece) :]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(move, range(len(objects))))


def distributed_checkpoint(state: Any, threads: int = 1) -> Peer:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    def save(path: str) -> None:
        if path.startswith("s3:"):
            writer: Any = FsspecWriter(path, thread_count=threads, sync_files=False)
        else:
            writer = dcp.FileSystemWriter(path, thread_count=threads)
        dcp.save(state, storage_writer=writer)

    def restore(path: str) -> None:
        reader = FsspecReader(path) if path.startswith("s3:") else dcp.FileSystemReader(path)
        dcp.load(state, storage_reader=reader)

    return Peer(save, restore)


def torch_save(state: State) -> Peer:
    tensors = {name: local(tensor) for name, tensor in state.items()}
    return Peer(
        lambda path: torch.save(tensors, _mine(path)),
        lambda path: _copy_in(tensors, torch.load(_mine(path), mmap=True, weights_only=True)),
    )


def safetensors(state: State) -> Peer:
    from safetensors.torch import load_file, save_file

    tensors = {name: local(tensor) for name, tensor in state.items()}
    return Peer(
        lambda path: save_file(tensors, _mine(path)),
        lambda path: _copy_in(tensors, load_file(_mine(path))),
    )


def torchsnapshot(state: State) -> Peer:
    """Its last release predates DTensor, so it gets each rank's shards as plain tensors."""
    from torchsnapshot import Snapshot, StateDict

    app = {"state": StateDict(**{name: local(tensor) for name, tensor in state.items()})}
    return Peer(lambda path: Snapshot.take(path, app), lambda path: Snapshot(path).restore(app))


def torch_checkpointing(state: State) -> Peer:
    """Its synchronous saver, set up for resharding. On several ranks that needs CUDA."""
    from torch_checkpointing import CheckpointManager, ItemSpec
    from torch_checkpointing.default_resharder import DefaultResharder
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    config = CheckpointManager.Config.with_sync_save()
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)  # EINVAL on ext4
    config.items = {"state": ItemSpec(resharder=DefaultResharder())}
    manager, app = config.build(), {"state": state}
    return Peer(lambda path: manager.save(path, app), lambda path: manager.load(path, into=app))


def orbax(state: State) -> Peer:
    """One process, on CPU JAX arrays. It restores into new arrays, which are checked untimed."""
    import jax
    import orbax.checkpoint as ocp

    arrays = {name: jax.numpy.array(local(tensor).numpy()) for name, tensor in state.items()}
    wanted = jax.tree.map(ocp.utils.to_shape_dtype_struct, arrays)
    handler = ocp.StandardCheckpointHandler()
    checkpointer = ocp.Checkpointer(handler)

    def restore(path: str) -> Callable[[], None]:
        loaded = checkpointer.restore(path, args=ocp.args.StandardRestore(wanted))
        jax.block_until_ready(loaded)
        tensors = {name: local(tensor) for name, tensor in state.items()}
        return lambda: _copy_in(tensors, {k: torch.from_dlpack(v) for k, v in loaded.items()})

    return Peer(lambda path: checkpointer.save(path, args=ocp.args.StandardSave(arrays)), restore)


PEERS: dict[str, Callable[[State], Peer]] = {
    "statetree": statetree,
    "statetree, packed": lambda state: statetree(state, layout="packed"),
    "raw": raw,
    "DCP": distributed_checkpoint,
    "DCP, 4 threads": lambda state: distributed_checkpoint(state, 4),
    "torch.save": torch_save,
    "safetensors": safetensors,
    "TorchSnapshot": torchsnapshot,
    "torch_checkpointing": torch_checkpointing,
    "Orbax": orbax,
}
