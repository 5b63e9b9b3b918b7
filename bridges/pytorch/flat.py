"""Flat parameters, as FSDP1 and fairscale shard them: where each original parameter lies.

The private attributes of those wrappers are touched here and nowhere else.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from statetree.extend import FlatSharding, Mesh, Shape, Shard, cached_property

from ..layouts import memory_order
from .dtensors import mesh_of
from .permuted import PermutedShard
from .tensors import storage_id

_TORCH = "torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"
_FAIRSCALE = "fairscale.nn.data_parallel.fully_sharded_data_parallel", "FullyShardedDataParallel"


@dataclass(frozen=True, eq=False)
class Piece:
    """One original parameter, which begins at `start` of the unsharded flat parameter.

    `places` are the modules that use it, each with its name there. `own` is the parameter that
    optimizers hold for it, if that is not the flat one.
    """

    places: Sequence[tuple[nn.Module, str]]
    shape: Shape
    start: int
    stride: Shape | None = None
    own: nn.Parameter | None = None

    @property
    def stop(self) -> int:
        return self.start + prod(self.shape)


@dataclass(frozen=True, eq=False)
class Unit:
    """A flat parameter. `shard` is this rank's part of it, and `mesh` is None if that is all.

    `changed` must be called once `shard` has new values.
    """

    wrapper: Any
    parameter: Any  # the wrapper's own class of parameter
    shard: torch.Tensor
    pieces: Sequence[Piece]
    mesh: Mesh | None
    changed: Callable[[], None]

    @cached_property
    def first(self) -> int:
        """Where this rank's shard begins in the flat parameter."""
        place = self.mesh and self.mesh.coordinates(dist.get_rank())
        return place["shard"] * self.shard.numel() if place else 0

    def span(self, piece: Piece) -> slice:
        """Where this rank's part of `piece` lies in its shard."""
        return span(piece, self.first, self.shard.numel())

    def sharding(self, piece: Piece) -> FlatSharding:
        assert self.mesh is not None
        return FlatSharding(self.mesh, self.shard.numel(), piece.start)

    def leaf(self, piece: Piece, data: torch.Tensor) -> Any:
        """This rank's `data` for `piece`, as a part of an array of the true shape."""
        data = data.detach()
        if self.mesh is None:
            if tuple(data.shape) == piece.shape:
                return data
            if piece.stride:
                return data.as_strided(piece.shape, piece.stride)
            return data.view(piece.shape)
        sharding = self.sharding(piece)
        (offset,) = sharding.regions(piece.shape, dist.get_rank())[0].offset
        order = piece.stride and memory_order(piece.shape, piece.stride)
        if order:
            stored = [piece.shape[axis] for axis in order]
            return PermutedShard(Shard(data, stored, offset, sharding=sharding), order)
        return Shard(data, piece.shape, offset, sharding=sharding)


@dataclass(frozen=True)
class FlatSlice:
    """Gives one piece's leaf of any tensor that is laid out like its optimizer's parameter."""

    unit: Unit
    piece: Piece

    def __call__(self, tensor: torch.Tensor) -> Any:
        return self.unit.leaf(self.piece, self.data(tensor))

    def data(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.piece.own is not None:
            return tensor
        return (tensor if tensor.ndim == 1 else tensor.view(-1)).detach()[
            self.unit.span(self.piece)
        ]

    @property
    def parameter(self) -> nn.Parameter:
        return self.unit.parameter if self.piece.own is None else self.piece.own

    @property
    def is_held(self) -> bool:
        """Whether an optimizer on this rank steps anything for the piece."""
        here = self.unit.span(self.piece)
        return self.piece.own is None or self.unit.mesh is None or here.stop > here.start


def span(piece: Piece, first: int, length: int) -> slice:
    """Where `piece` lies in the shard of `length` elements that begins at `first`."""
    return slice(*(min(max(edge - first, 0), length) for edge in (piece.start, piece.stop)))


def _mesh(
    shard: "dist.ProcessGroup",
    replicate: "dist.ProcessGroup | None" = None,
    given: "dist.DeviceMesh | None" = None,
) -> Mesh:
    """The mesh in which this rank's row is the group `shard`, and its column `replicate`."""
    if replicate is not None and given is not None:
        return Mesh(mesh_of(given).ranks, ("replicate", "shard"))
    column = dist.get_process_group_ranks(replicate) if replicate else ()
    shifts = tuple(rank - dist.get_rank() for rank in column)
    return _grid(tuple(dist.get_process_group_ranks(shard)), shifts)


@lru_cache(maxsize=16)
def _grid(row: Shape, shifts: Shape) -> Mesh:
    if not shifts:
        return Mesh(row, "shard")
    try:
        return Mesh([[rank + shift for rank in row] for shift in shifts], ("replicate", "shard"))
    except ValueError:
        raise ValueError(
            "The process groups of this hybrid sharding form no regular grid. Give FSDP a "
            "device_mesh in their place."
        ) from None


def _is(obj: object, module: str, name: str) -> bool:
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))


def in_use() -> bool:
    return _TORCH[0] in sys.modules or _FAIRSCALE[0] in sys.modules


def is_fairscale(module: object) -> bool:
    return _is(module, *_FAIRSCALE)


def is_wrapper(module: object) -> bool:
    return _is(module, *_TORCH) or is_fairscale(module)


def layers(module: Any) -> list[nn.Module]:
    """The wrappers that `module` consists of, outer ones first, and last the module in them."""
    if not is_wrapper(module):
        return [module]
    inner = module._fsdp_wrapped_module
    if is_fairscale(module):
        return [module, inner, *layers(inner.module)]
    return [module, *layers(inner)]


def is_wrappers_hook(hook: object) -> bool:
    """Whether a state-dict hook is one of those with which the wrappers gather."""
    function = getattr(hook, "hook", getattr(hook, "func", hook))
    home = getattr(function, "__module__", None) or ""
    return home.startswith(("torch.distributed.fsdp._state_dict_utils", "fairscale.nn."))


def is_flattened(tensor: object) -> bool:
    """Whether `tensor` is a flat parameter, or an original one that a wrapper has taken over."""
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_orig_size")


def is_view_of_flat(value: object) -> bool:
    """Whether a module's attribute is what a wrapper has left in the place of a parameter."""
    return isinstance(value, torch.Tensor) and is_flattened(value._base)


def device_mesh(unit: Unit) -> "dist.DeviceMesh | None":
    """The DeviceMesh that FSDP1 was given, if any: its sharded dicts then hold DTensors."""
    return vars(unit.wrapper).get("_device_mesh")  # type: ignore[no-any-return]


def unsharded_size(unit: Unit) -> int:
    """The length of FSDP1's flat parameter, as a local dict gives it."""
    return int(unit.parameter._unpadded_unsharded_size.numel())


def buffer_dtypes(model: nn.Module) -> dict[int, torch.dtype]:
    """By the id of each buffer, its dtype before mixed precision cast it."""
    from torch.distributed.fsdp._common_utils import clean_tensor_name

    found: dict[int, torch.dtype] = {}
    for wrapper in (module for module in model.modules() if _is(module, *_TORCH)):
        known = vars(wrapper)["_buffer_name_to_orig_dtype"]
        for name, buffer in wrapper.named_buffers():
            found[id(buffer)] = known.get(clean_tensor_name(name), buffer.dtype)
    return found


def units(model: nn.Module) -> list[Unit]:
    """The flat parameters in `model`, outer ones first."""
    found: list[Unit] = []
    for module in model.modules():
        if not is_wrapper(module):
            continue
        if vars(module)["training_state"].name == "SUMMON_FULL_PARAMS":
            raise ValueError(
                "This model is inside summon_full_params, where its shards are not its state. "
                "Call statetree outside that block: it needs no gathered parameters."
            )
        found += _fairscale_units(module) if is_fairscale(module) else _torch_units(module)
    return found


def _torch_units(wrapper: Any) -> Iterator[Unit]:
    handle = wrapper._handle
    if handle is None:
        return
    flat = handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise TypeError(
            "FSDP1 over tensor parallelism cannot be read without a gather. Save its sharded "
            "state dict, which holds DTensors, or use FSDP2 (fully_shard)."
        )
    edges = accumulate(flat._numels_with_padding, initial=0)
    starts = [at for at, padding in zip(edges, flat._is_padding_mask, strict=False) if not padding]
    places = {(module, name): [(module, name)] for name, module, _ in flat._param_infos}
    for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
        places[first_module, first_name].append((module, name))
    strides = [None if c else s for s, c in zip(flat._strides, flat._contiguities, strict=True)]
    owns = flat._params or [None] * len(places)
    pieces = list(map(Piece, places.values(), map(tuple, flat._shapes), starts, strides, owns))
    mesh = None
    if handle.uses_sharded_strategy:
        hybrid = vars(wrapper).get("_inter_node_pg"), vars(wrapper).get("_device_mesh")
        mesh = _mesh(wrapper.process_group, *hybrid)
    shard = getattr(flat, "_local_shard", flat.data)
    unit: Unit = Unit(wrapper, flat, shard, pieces, mesh, lambda: _torch_changed(unit))
    yield unit


def current_data(unit: Unit, piece: Piece) -> torch.Tensor:
    """This rank's values of `piece`.

    After `p.data = ...` they are in the original parameter, until FSDP1's next forward pass.
    """
    data, own = unit.shard.view(-1)[unit.span(piece)], piece.own
    if own is None or not data.numel() or (own.numel(), own.dtype) != (data.numel(), data.dtype):
        return data
    return data if storage_id(own) in map(storage_id, (unit.shard, unit.parameter)) else own


@torch.no_grad()
def _torch_changed(unit: Unit) -> None:
    """Drop the unsharded copy that a forward pass has left: the next one would use it again."""
    from torch.distributed.fsdp._runtime_utils import _reshard
    from torch.distributed.utils import _free_storage

    if not hasattr(unit.parameter, "_local_shard"):  # it has not run yet
        return
    for piece in unit.pieces:
        if (data := current_data(unit, piece)) is piece.own:
            whole = unit.shard[unit.span(piece)]
            (whole if unit.mesh else unit.leaf(piece, whole)).copy_(data)
    _reshard(unit.wrapper, unit.wrapper._handle, unit.mesh is not None)
    for name in ("_full_param_padded", "_full_prec_full_param_padded"):
        if (unsharded := getattr(unit.parameter, name, None)) is not None:
            _free_storage(unsharded)


def _fairscale_units(wrapper: Any) -> Iterator[Unit]:
    for flat in wrapper.params:
        mesh = _mesh(wrapper.process_group) if flat._is_sharded else None
        shard = getattr(flat, "_fp32_shard", flat.data)
        changed = partial(_fairscale_changed, wrapper)
        yield Unit(wrapper, flat, shard, _fairscale_pieces(flat), mesh, changed)


def _fairscale_pieces(flat: Any) -> Sequence[Piece]:
    if not hasattr(flat, "_param_infos"):  # flatten_parameters=False: it stays in its modules
        return [Piece((), tuple(flat._orig_size), 0)]
    places = {(module, name): [(module, name)] for _, module, name in flat._param_infos}
    for _, _, module, name, first_module, first_name in flat._shared_param_infos:
        places[first_module, first_name].append((module, name))
    starts = accumulate(flat._param_numels, initial=0)
    return list(map(Piece, places.values(), map(tuple, flat._param_shapes), starts))


def _fairscale_changed(wrapper: Any) -> None:
    if wrapper.has_full_params:
        wrapper._free_full_params()
