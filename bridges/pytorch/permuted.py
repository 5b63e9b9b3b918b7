"""The array kind of a flat range of an array whose memory is not in C order.

FSDP1 flattens a channels-last weight as it lies in memory, so a rank's range of it is several
strided boxes of the true array.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from statetree.extend import (
    Box,
    BoxSharding,
    FlatSharding,
    Part,
    Shape,
    Shard,
    Spec,
    as_local,
    has_data,
    identity,
)

from .tensors import TENSOR, TensorKind


class PermutedShard:
    """`shard` is a flat `Shard` of the array with its axes put in `order`."""

    def __init__(self, shard: Shard, order: Shape) -> None:
        self.shard, self.order = shard, order
        self.axes = tuple(order.index(axis) for axis in range(len(order)))
        self.shape = _picked(shard.shape, self.axes)
        self.dtype = shard.dtype

    def __repr__(self) -> str:
        return f"PermutedShard({self.shard}, order={self.order})"


def _picked(values: Shape, axes: Shape) -> Shape:
    return tuple(values[axis] for axis in axes)


def _moved(box: Box, axes: Shape) -> Box:
    return Box(_picked(box.offset, axes), _picked(box.shape, axes))


@lru_cache(maxsize=1024)
def _sharding(flat: FlatSharding, stored: Shape, axes: Shape) -> BoxSharding:
    ranks = flat.mesh.ranks.ravel().tolist()
    return BoxSharding({r: [_moved(box, axes) for box in flat.boxes(stored, r)] for r in ranks})


class PermutedKind(TensorKind):
    def spec(self, array: Any) -> Spec:
        sharding = _sharding(array.shard.sharding, array.shard.shape, array.axes)
        return Spec(array.shape, array.dtype, sharding)

    def accepts(self, array: Any) -> bool:
        return True

    def parts(self, array: Any) -> list[Part]:
        boxes = as_local(array.shard).boxes()
        return [Part(_moved(b, array.axes), data.permute(array.axes)) for b, data in boxes]

    def identity(self, array: Any) -> tuple[Hashable, ...]:
        return *identity(array.shard), array.order

    def has_data(self, array: Any) -> bool:
        return has_data(array.shard)

    def empty(self, spec: Spec, like: Any = None) -> Any:
        data = like.shard.data
        if like.shape != spec.shape:
            return TENSOR.empty(spec, data)
        new = TENSOR.empty(Spec(data.shape, spec.dtype), data)
        return PermutedShard(like.shard.with_data(new), like.order)

    def writable(self, array: Any) -> Any:
        return array

    def filled(self, array: Any) -> Any:
        TENSOR.filled(array.shard.data)
        return array


PERMUTED = PermutedKind()
