"""ShardedTensors and DTensors in PyTorch's dicts: checked against the model's ranks, and built."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from statetree.extend import Box, Mesh, MismatchError, NamedSharding, P, Shape, Shard

from ..pytorch import flat
from ..pytorch.dtensors import is_dtensor_type, mesh_of
from ..pytorch.flat import Unit

if TYPE_CHECKING:
    from torch.distributed._shard.metadata import ShardMetadata
    from torch.distributed._shard.sharded_tensor.api import ShardedTensor
    from torch.distributed.tensor import DTensor


def is_sharded_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and type(value).__name__ == "ShardedTensor"


def is_sharded(value: object) -> bool:
    return is_sharded_tensor(value) or is_dtensor_type(type(value))


def other_world_size(kind: str, saved: int, now: int) -> MismatchError:
    return MismatchError(
        f"This {kind} state dict was made on {_ranks(saved)}, and the model is sharded over {now}. "
        f"To reshard it, convert it on {_ranks(saved)} with from_state_dict and statetree.save the "
        "result, or give statetree.open the files of all those ranks; statetree.restore reads "
        "either at any world size."
    )


def _ranks(count: int) -> str:
    return f"{count} rank" + "s" * (count != 1)


def other_rank(kind: str) -> MismatchError:
    return MismatchError(
        f"This {kind} state dict holds the shards of another rank. Every rank must pass its own."
    )


def rows(mesh: Mesh, shape: Shape) -> tuple[NamedSharding, Box]:
    """FSDP1's sharded dicts cut rows as `torch.chunk` does. Also gives this rank's box."""
    sharding = NamedSharding(mesh, P(mesh.axis_names[-1]))
    return sharding, sharding.regions(shape, dist.get_rank())[0]


def from_sharded_tensor(
    tensor: "ShardedTensor", mesh: Mesh, kind: str, others: Iterable[Any]
) -> Shard:
    """This rank's rows of `tensor`, which must be cut over `mesh`.

    `others` are the dict's leaves: the longest of them tells how many ranks there were.
    """
    shape, count = tuple(tensor.size()), mesh.ranks.shape[-1]
    sharding, mine = rows(mesh, shape)
    if (size := tensor._process_group.size()) != count:
        raise other_world_size(kind, size, count)
    boxes = [_box(shard) for shard in tensor.metadata().shards_metadata]
    if sorted(b for b in boxes if b.size) != list(sharding.touching(shape, Box.whole(shape))):
        saved = max(len(t.metadata().shards_metadata) for t in others if is_sharded_tensor(t))
        if saved != count:
            raise other_world_size(kind, saved, count)
        raise MismatchError(f"A ShardedTensor of shape {shape} is not cut as FSDP1 cuts: by rows.")
    local = [shard for shard in tensor.local_shards() if shard.tensor.numel()]
    if [_box(shard.metadata) for shard in local] != [mine] * bool(mine.size):
        raise other_rank(kind)
    data = local[0].tensor.detach() if local else torch.empty(mine.shape, dtype=tensor.dtype)
    return Shard(data, shape, mine.offset, sharding=sharding)


def _box(metadata: "ShardMetadata") -> Box:
    return Box(tuple(metadata.shard_offsets), tuple(metadata.shard_sizes))


def check_dtensor(tensor: "DTensor", rank_sets: set[frozenset[int]]) -> None:
    """Raise unless `tensor` is this rank's part of an array on one of the model's `rank_sets`."""
    mesh, counts = mesh_of(tensor.device_mesh), set(map(len, rank_sets))
    if mesh.ranks.size not in counts:
        raise other_world_size("sharded", mesh.ranks.size, max(counts))
    # A mesh that was pickled remembers where its rank stood.
    place, was = mesh.coordinates(dist.get_rank()), tensor.device_mesh.get_coordinate()
    ranks = frozenset(mesh.ranks.ravel().tolist())
    if ranks not in rank_sets or list((place or {}).values()) != list(was or ()):
        raise other_rank("sharded")


def to_fsdp1(shard: Shard, unit: Unit) -> torch.Tensor:
    """What FSDP1 puts in a sharded dict for this rank's rows."""
    device_mesh = flat.device_mesh(unit)
    if device_mesh is None:
        return to_sharded_tensor(shard.data, shard.shape, unit)
    from torch.distributed import tensor

    placements = [*[tensor.Replicate()] * (device_mesh.ndim - 1), tensor.Shard(0)]
    whole = torch.empty(shard.shape, device="meta")
    return tensor.DTensor.from_local(
        shard.data, device_mesh, placements, shape=whole.shape, stride=whole.stride()
    )


def to_sharded_tensor(data: torch.Tensor, shape: Shape, unit: Unit) -> "ShardedTensor":
    from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor

    # FSDP1's own function, so the metadata is its own; an expanded tensor takes no memory.
    group, devices = unit.wrapper.process_group, max(torch.accelerator.device_count(), 1)
    expanded = data.new_empty(()).expand(shape)
    tensor = _create_chunk_sharded_tensor(
        expanded, group.rank(), group.size(), devices, group, data.device
    )
    tensor.metadata().tensor_properties.requires_grad = data.requires_grad
    for shard in tensor.local_shards():
        shard.tensor = data
    return tensor
