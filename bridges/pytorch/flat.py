"""Flat parameters, as FSDP1 and fairscale shard them: where each original parameter lies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from statetree.extend import FlatSharding, Mesh, Shape, Shard

from .permuted import PermutedShard, memory_order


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
    own: Any = None

    @property
    def stop(self) -> int:
        return self.start + prod(self.shape)


@dataclass(frozen=True, eq=False)
class Unit:
    """A flat parameter. `shard` is this rank's part of it, and `mesh` is None if that is all.

    `changed` must be called once `shard` has new values.
    """

    wrapper: Any
    parameter: Any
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

    def leaf(self, piece: Piece, data: torch.Tensor) -> Any:
        """This rank's `data` for `piece`, as a part of an array of the true shape."""
        data = data.detach()
        if self.mesh is None:
            if tuple(data.shape) == piece.shape:
                return data
            if piece.stride:
                return data.as_strided(piece.shape, piece.stride)
            return data.view(piece.shape)
        sharding = FlatSharding(self.mesh, self.shard.numel(), piece.start)
        offset = min(max(self.first - piece.start, 0), prod(piece.shape))
        order = piece.stride and memory_order(piece.shape, piece.stride)
        if order:
            stored = [piece.shape[axis] for axis in order]
            return PermutedShard(Shard(data, stored, offset, sharding=sharding), order)
        return Shard(data, piece.shape, offset, sharding=sharding)


@dataclass(frozen=True)
class Part:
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
    def parameter(self) -> Any:
        return self.unit.parameter if self.piece.own is None else self.piece.own

    @property
    def is_held(self) -> bool:
        """Whether an optimizer on this rank steps anything for the piece."""
        here = self.unit.span(self.piece)
        return self.piece.own is None or self.unit.mesh is None or here.stop > here.start


def span(piece: Piece, first: int, length: int) -> slice:
    """Where `piece` lies in the shard of `length` elements that begins at `first`."""
    return slice(*(min(max(edge - first, 0), length) for edge in (piece.start, piece.stop)))


def mesh_of_groups(shard: Any, replicate: Any = None) -> Mesh:
    """The mesh in which this rank's row is the group `shard`, and its column `replicate`."""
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
