"""The array kind of DTensors: placements as a sharding, and the local tensor as its parts."""

import sys
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any
from weakref import finalize

import numpy as np
import torch
import torch.distributed as dist

from statetree.arrays.kinds import Part
from statetree.sharding.box import Box, Shape
from statetree.sharding.mesh import Mesh, P
from statetree.sharding.shardings import BoxSharding, NamedSharding, Sharding
from statetree.sharding.spec import Spec

from .tensors import TENSOR, TensorKind, swap_in, torch_dtype

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_meshes: dict[int, Mesh] = {}

# A placement as plain data: None for a replica, else the axis and its split factor (1 unless strided).
Split = tuple[int, int] | None


def is_dtensor_type(cls: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(cls, module.DTensor)


def local_tensor(tensor: Any) -> torch.Tensor:
    """The tensor itself, or a DTensor's own local tensor: `to_local` would make a view of it."""
    if not is_dtensor_type(type(tensor)):
        return tensor  # type: ignore[no-any-return]
    local = tensor._local_tensor
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local  # type: ignore[no-any-return]


def wrap_like(like: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor placed as `like` is, around `local`. Unlike `from_local`, this never moves it."""
    spec = like._spec
    meta = spec.tensor_meta._replace(dtype=local.dtype)
    wrapped: torch.Tensor = type(like)(
        local,
        type(spec)(spec.mesh, spec.placements, meta) if meta != spec.tensor_meta else spec,
        requires_grad=False,
    )
    return wrapped


def mesh_of(device_mesh: "DeviceMesh") -> Mesh:
    if id(device_mesh) not in _meshes:
        names = device_mesh.mesh_dim_names or [f"dim{i}" for i in range(device_mesh.ndim)]
        _meshes[id(device_mesh)] = Mesh(device_mesh.mesh.tolist(), names)
        finalize(device_mesh, _meshes.pop, id(device_mesh))
    return _meshes[id(device_mesh)]


def _split(placement: Any, ndim: int) -> Split:
    if placement.is_replicate():
        return None
    if placement.is_partial():
        raise TypeError(
            f"a DTensor placed as {placement} holds only a share of its value on each rank. Reduce it "
            "first, with x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)"
        )
    if type(placement).__name__ not in ("Shard", "_StridedShard"):
        raise TypeError(f"the placement {placement!r} is not one that statetree knows")
    return placement.dim % ndim, int(getattr(placement, "split_factor", 1))


@lru_cache(maxsize=1024)
def _spec(mesh: Mesh, splits: tuple[Split, ...], shape: Shape, dtype: torch.dtype) -> Spec:
    return Spec(shape, dtype, _named(mesh, splits, len(shape)) or _strided(mesh, splits, shape))


def _named(mesh: Mesh, splits: Sequence[Split], ndim: int) -> Sharding | None:
    """A strided shard is an ordinary one that is cut after those to its right, not before."""
    order: list[list[str]] = [[] for _ in range(ndim)]
    for name, split in reversed(list(zip(mesh.axis_names, splits, strict=True))):
        if split is not None:
            names = order[split[0]]
            factors = [prod(mesh.shape[n] for n in names[:i]) for i in range(len(names) + 1)]
            if split[1] not in factors:
                return None
            names.insert(factors.index(split[1]), name)
    return NamedSharding(mesh, P(*order))


def _runs(
    mesh: Mesh, splits: Sequence[Split], shape: Shape, rank: int
) -> list[list[tuple[int, int]]]:
    """On each axis, the `(start, length)` runs that make up a rank's local tensor, in its order."""

    def chunk(indices: Any, count: int, i: int) -> Any:
        size = -(-len(indices) // count)
        return indices[i * size : (i + 1) * size]

    place, held = mesh.coordinates(rank) or {}, [np.arange(n) for n in shape]
    for name, split in zip(mesh.axis_names, splits, strict=True):
        if split is not None:
            axis, factor = split
            outer = (chunk(held[axis], factor, i) for i in range(factor))
            held[axis] = np.concatenate(
                [chunk(part, mesh.shape[name], place[name]) for part in outer]
            )
    pieces = (np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1) for indices in held)
    return [[(int(run[0]), len(run)) for run in runs if len(run)] for runs in pieces]


def _strided(mesh: Mesh, splits: Sequence[Split], shape: Shape) -> Sharding:
    return BoxSharding(
        {
            rank: [
                tuple(zip(*sides, strict=True))
                for sides in product(*_runs(mesh, splits, shape, rank))
            ]
            for rank in mesh.ranks.ravel().tolist()
        }
    )


@lru_cache(maxsize=1024)
def _regions(spec: Spec, rank: int) -> list[Box]:
    return spec.sharding.regions(spec.shape, rank) if spec.sharding else []


class DTensorKind(TensorKind):
    def spec(self, array: Any) -> Spec:
        TENSOR.spec(local_tensor(array))
        splits = tuple(_split(placement, array.ndim) for placement in array.placements)
        return _spec(mesh_of(array.device_mesh), splits, tuple(array.shape), array.dtype)

    def parts(self, array: Any) -> list[Part]:
        regions, local = _regions(self.spec(array), dist.get_rank()), local_tensor(array)
        if not any(region.size for region in regions) and not local.numel():
            return []
        data = TENSOR.parts(local)[0].data
        if len(regions) == 1 and regions[0].shape == tuple(local.shape):
            return [Part(regions[0], data)]
        if (
            len(regions) < 2
            or sum(r.size for r in regions) != local.numel()
            or not torch.is_tensor(data)
        ):
            raise TypeError(
                f"its local tensor has shape {tuple(local.shape)}, but its placements give this rank "
                f"{', '.join(map(str, regions)) or 'nothing'}. Give DTensor.from_local the global "
                "shape and stride, or use statetree.Shard for shards that torch.chunk would not cut"
            )
        # Strided: the local tensor is the regions side by side.
        sides = [sorted({(r.offset[a], r.shape[a]) for r in regions}) for a in range(array.ndim)]
        starts = [
            {o: sum(n for _, n in side[:i]) for i, (o, _) in enumerate(side)} for side in sides
        ]
        inner = (
            Box(tuple(s[o] for s, o in zip(starts, r.offset, strict=True)), r.shape)
            for r in regions
        )
        whole = Box.whole(tuple(local.shape))
        return [Part(r, data[box.index(whole)]) for r, box in zip(regions, inner, strict=True)]

    def identity(self, array: Any) -> tuple[Hashable, ...]:
        return *TENSOR.identity(local_tensor(array)), array.shape, array.placements

    def has_data(self, array: Any) -> bool:
        return not local_tensor(array).is_meta

    def empty(self, spec: Spec, like: Any = None) -> torch.Tensor:
        local = local_tensor(like)
        device = torch.device(like.device_mesh.device_type) if local.is_meta else local.device
        if tuple(like.shape) != spec.shape:
            return torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=device)
        if local.is_meta:
            return wrap_like(
                like, torch.empty(local.shape, dtype=torch_dtype(spec.dtype), device=device)
            )
        return wrap_like(like, TENSOR.empty(Spec(local.shape, spec.dtype), local))

    def writable(self, array: Any) -> torch.Tensor:
        if not self.has_data(array):
            self.materialize(array, torch.device(array.device_mesh.device_type))
        TENSOR.writable(local_tensor(array))
        return array  # type: ignore[no-any-return]

    def materialize(self, array: Any, device: torch.device) -> None:
        swap_in(array, self.empty(self.spec(array), array))


DTENSOR = DTensorKind()
