"""How PyTorch lays a tensor out, over ranks and in memory, as plain geometry.

Live tensors and saved files both need this, so it does not import torch.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from statetree.extend import Array, BoxSharding, Mesh, NamedSharding, P, Shape, Sharding, ceil_div

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement

# A placement as plain data: None for a replica, else the axis and the factor of a strided shard.
Split = tuple[int, int] | None

# What a DeepSpeed engine counts, and the state of its dynamic loss scaler.
ENGINE_COUNTERS = "global_steps", "global_samples", "skipped_steps"
LOSS_SCALER_FIELDS = "cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis"

FLAT_PARAM = "_flat_param"  # what FSDP1 calls a flat parameter, in a local state dict
LOW_BIT_CLASSES = {"OptimState8bit": 8, "OptimState4bit": 4, "OptimStateFp8": 8}  # torchao's

PARTIAL = "partial_dtensor"
# The placements that such a DTensor may have, each with the attribute that it is made from.
PLACEMENTS = {"Replicate": "", "Shard": "dim", "Partial": "reduce_op", "_NormPartial": "norm_type"}


def partial_dtensor(
    local: Any, shape: Shape, mesh: Shape, placements: Sequence[tuple[str, Mapping[str, Any]]]
) -> dict[str, Any] | None:
    """A `Partial` DTensor as a tree, given each placement's class and attributes.

    None if a placement is not among `PLACEMENTS`.
    """
    if not all(name in PLACEMENTS for name, _ in placements):
        return None
    listed = [[name, fields.get(PLACEMENTS[name])] for name, fields in placements]
    return {
        PARTIAL: {"local": local, "shape": list(shape), "mesh": list(mesh), "placements": listed}
    }


def sharding_of(
    mesh: Mesh, placements: Sequence["Placement"], shape: Shape, cuts_once: bool
) -> Sharding:
    """A DTensor's placements as a named sharding wherever there is one, else as explicit boxes.

    `cuts_once` says that the installed torch makes all pieces of a strided shard in one cut.
    """
    splits = [_split(placement, len(shape)) for placement in placements]
    if named := named_sharding(mesh, splits, len(shape)):
        return named
    boxes = {}
    for rank in mesh.ranks.ravel().tolist():
        sides = product(*_runs(mesh, splits, shape, rank, cuts_once))
        boxes[rank] = [tuple(zip(*box, strict=True)) for box in sides]
    return BoxSharding(boxes)


def _split(placement: "Placement", ndim: int) -> Split:
    if placement.is_replicate():
        return None
    if placement.is_partial():
        raise TypeError(
            f"a DTensor placed as {placement!r} holds only a share of its value on each rank. "
            "Reduce it first, with x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)"
        )
    if type(placement).__name__ not in ("Shard", "_StridedShard"):
        raise TypeError(f"the placement {placement!r} is not one that statetree knows")
    return placement.dim % ndim, int(getattr(placement, "split_factor", 1))  # type: ignore[attr-defined]


def named_sharding(mesh: Mesh, splits: Sequence[Split], ndim: int) -> Sharding | None:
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
    mesh: Mesh, splits: Sequence[Split], shape: Shape, rank: int, cuts_once: bool
) -> list[list[tuple[int, int]]]:
    """On each axis, the `(start, length)` runs that make up a rank's local tensor, in its order."""

    def chunk(indices: Array, count: int, i: int) -> Array:
        size = ceil_div(len(indices), count)
        return indices[i * size : (i + 1) * size]

    place, held = mesh.coordinates(rank) or {}, [np.arange(n) for n in shape]
    for name, split in zip(mesh.axis_names, splits, strict=True):
        if split is not None:
            axis, factor = split
            whole, count, at = held[axis], mesh.shape[name], place[name]
            if cuts_once:
                mine = [chunk(whole, factor * count, i * count + at) for i in range(factor)]
            else:
                mine = [chunk(chunk(whole, factor, i), count, at) for i in range(factor)]
            held[axis] = np.concatenate(mine)
    pieces = (np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1) for indices in held)
    return [[(int(run[0]), len(run)) for run in runs if len(run)] for runs in pieces]


def memory_order(shape: Shape, stride: Shape) -> Shape:
    """The axes from slowest to fastest, in which FSDP1 flattens a tensor; () for C order."""
    order = tuple(sorted(range(len(shape)), key=lambda axis: -stride[axis]))
    long = [axis for axis in order if shape[axis] > 1]
    return () if long == sorted(long) or 0 in shape else order


def c_strides(shape: Shape) -> Shape:
    return tuple(prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))
