"""The array kind of DTensors: placements as a sharding, and the local tensor as its parts."""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from weakref import finalize

import torch
import torch.distributed as dist

from statetree.extend import Box, DType, Mesh, Part, Shape, Spec, Survey

from ..layouts import sharding_of
from .meta import default_device, shard_device
from .tensors import ORDINARY, TENSOR, TensorKind, swap_in, torch_dtype
from .versions import CUTS_STRIDED_SHARDS_ONCE

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_meshes: dict[int, Mesh] = {}
_described: dict[Hashable, tuple[Spec, Box]] = {}  # the usual DTensors, whose shard is one box

# torchao's float8 training wraps each shard in this. It only changes how FSDP2 gathers the shard,
# whose values are those of the tensor inside.
_FLOAT8_WEIGHT = "WeightWithDynamicFloat8CastTensor"


def _is_dtensor_type(cls: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(cls, module.DTensor)


# A class is older than any answer about it, and so are its bases.
is_dtensor_type: Callable[[type], bool] = lru_cache(maxsize=64)(_is_dtensor_type)


def local_tensor(tensor: Any) -> torch.Tensor:
    """The tensor itself, or a DTensor's own local tensor: `to_local` would make a view of it."""
    if type(tensor) not in ORDINARY and is_dtensor_type(type(tensor)):
        tensor = tensor._local_tensor
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            tensor = tensor.wait()
        elif type(tensor).__name__ == _FLOAT8_WEIGHT:
            tensor = tensor._tensor
    return tensor  # type: ignore[no-any-return]


def device_of(tensor: Any) -> torch.device:
    """Where the tensor's local data is or, if it has none yet, where that belongs."""
    if is_dtensor_type(type(tensor)):
        return shard_device(local_tensor(tensor), tensor.device_mesh)
    return default_device() if tensor.is_meta else tensor.device


def wrap_like(like: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor placed as `like` is, around `local`. Unlike `from_local`, this never moves it."""
    spec, old = like._spec, like._local_tensor
    if type(old).__name__ == _FLOAT8_WEIGHT:
        attributes = old.__tensor_flatten__()[1]
        local = old.__tensor_unflatten__({"_tensor": local}, attributes, None, None)
    if local.dtype != spec.tensor_meta.dtype:
        spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=local.dtype))
    wrapped: torch.Tensor = type(like)(local, spec, requires_grad=False)
    return wrapped


def wrap(
    local: torch.Tensor, mesh: "DeviceMesh", placements: Sequence[Any], shape: Shape, strides: Shape
) -> torch.Tensor:
    """A DTensor around `local`, which stays where it is."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(torch.Size(shape), strides, local.dtype)
    return DTensor(local, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def local_shape(shape: Shape, mesh: "DeviceMesh", placements: Sequence[Any]) -> Shape:
    regions = _regions(mesh_of(mesh), tuple(placements), shape, dist.get_rank())
    sides = ({(box.offset[i], box.shape[i]) for box in regions} for i in range(len(shape)))
    return tuple(sum(n for _, n in side) for side in sides)


def placement_named(name: str, argument: Any) -> Any:
    """One of `layouts.PLACEMENTS`."""
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor._ops._math_ops import _NormPartial

    if name == "_NormPartial":
        return _NormPartial(norm_type=argument or 2)  # pickling drops it, and PyTorch then takes 2
    return (
        Replicate() if name == "Replicate" else {"Shard": Shard, "Partial": Partial}[name](argument)
    )


def mesh_of(device_mesh: "DeviceMesh") -> Mesh:
    if id(device_mesh) not in _meshes:
        names = device_mesh.mesh_dim_names or [f"dim{i}" for i in range(device_mesh.ndim)]
        _meshes[id(device_mesh)] = Mesh(device_mesh.mesh.tolist(), names)
        finalize(device_mesh, _meshes.pop, id(device_mesh))
        finalize(device_mesh, _described.clear)
    return _meshes[id(device_mesh)]


@lru_cache(maxsize=1024)
def _spec(mesh: Mesh, placements: tuple[Any, ...], shape: Shape, dtype: DType) -> Spec:
    return Spec(shape, dtype, sharding_of(mesh, placements, tuple(shape), CUTS_STRIDED_SHARDS_ONCE))


@lru_cache(maxsize=1024)
def _regions(mesh: Mesh, placements: tuple[Any, ...], shape: Shape, rank: int) -> list[Box]:
    return sharding_of(mesh, placements, tuple(shape), CUTS_STRIDED_SHARDS_ONCE).regions(
        tuple(shape), rank
    )


def _side_by_side(regions: Sequence[Box], local: torch.Tensor) -> list[Part]:
    """The parts of a strided shard, whose local tensor is its regions with no space between."""
    starts = []
    for axis in range(local.ndim):
        sides = sorted({(region.offset[axis], region.shape[axis]) for region in regions})
        starts.append({at: sum(n for _, n in sides[:i]) for i, (at, _) in enumerate(sides)})
    whole, parts = Box.whole(tuple(local.shape)), []
    for region in regions:
        offset = tuple(start[at] for start, at in zip(starts, region.offset, strict=True))
        parts.append(Part(region, local[Box(offset, region.shape).index(whole)]))
    return parts


class DTensorKind(TensorKind):
    def accepts(self, array: Any) -> bool:
        return True

    def spec(self, array: Any) -> Spec:
        dtype = TENSOR.spec(local_tensor(array)).dtype
        return _spec(mesh_of(array.device_mesh), array.placements, array.shape, dtype)

    def describe(self, array: Any) -> tuple[Spec, list[Part]]:
        local, placed = array._local_tensor, array._spec
        if type(local) in ORDINARY and local.layout is torch.strided:
            key = id(placed.mesh), placed.placements, array.shape, local.shape, local.dtype
            if (known := _described.get(key)) is not None:
                return known[0], [Part(known[1], local.detach() if local.requires_grad else local)]
            spec, parts = self.spec(array), self.parts(array)
            if len(parts) == 1 and parts[0].region.shape == local.shape and len(_described) < 4096:
                _described[key] = spec, parts[0].region
            return spec, parts
        return self.spec(array), self.parts(array)

    def survey(self, arrays: list[Any]) -> Survey | None:
        found = TENSOR.survey([array._local_tensor for array in arrays])
        if found is None:
            return None
        specs = [array._spec for array in arrays]
        placed = [(id(spec.mesh), spec.placements, spec.tensor_meta.shape) for spec in specs]
        return found._replace(keys=list(zip(found.keys, placed, strict=True)))

    def parts(self, array: Any) -> list[Part]:
        local = local_tensor(array)
        mesh = mesh_of(array.device_mesh)
        regions = _regions(mesh, array.placements, array.shape, dist.get_rank())
        if len(regions) == 1 and regions[0].shape == local.shape and local.numel():
            return [Part(regions[0], TENSOR.parts(local)[0].data)]
        if not any(region.size for region in regions) and not local.numel():
            return []
        data = TENSOR.parts(local)[0].data
        if len(regions) > 1 and sum(region.size for region in regions) == local.numel():
            if not torch.is_tensor(data):
                raise TypeError("low-bit state cannot be stored from a shard of several boxes")
            return _side_by_side(regions, data)
        raise TypeError(
            f"its local tensor has shape {tuple(local.shape)}, but its placements give this rank "
            f"{', '.join(map(str, regions)) or 'nothing'}. Give DTensor.from_local the global "
            "shape and stride, or use statetree.Shard for shards that torch.chunk would not cut"
        )

    def identity(self, array: Any) -> tuple[Hashable, ...]:
        return *TENSOR.identity(local_tensor(array)), array.shape, array._spec.placements

    def has_data(self, array: Any) -> bool:
        return not local_tensor(array).is_meta

    def empty(self, spec: Spec, like: Any = None) -> torch.Tensor:
        local, dtype = local_tensor(like), torch_dtype(spec.dtype)
        device = device_of(like)
        if tuple(like.shape) != spec.shape:
            return torch.empty(spec.shape, dtype=dtype, device=device)
        if local.is_meta:
            return wrap_like(like, torch.empty(local.shape, dtype=dtype, device=device))
        return wrap_like(like, TENSOR.empty(Spec(local.shape, spec.dtype), local))

    def writable(self, array: Any) -> torch.Tensor:
        if not self.has_data(array):
            self.materialize(array, device_of(array))
        TENSOR.writable(local_tensor(array))
        if type(array._local_tensor).__name__ == _FLOAT8_WEIGHT:
            array._local_tensor._precomputed_scale = None  # it is that of the old values
        return array  # type: ignore[no-any-return]

    def materialize(self, array: Any, device: torch.device) -> None:
        swap_in(array, self.empty(self.spec(array), array))


DTENSOR = DTensorKind()
