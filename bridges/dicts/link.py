"""Moves an array from one sharding to another, from each holder to the ranks that want it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from statetree.extend import Array, Box, LocalArray, Sharding, Source, Spec, from_host, unflatten

from ..pytorch.tensors import from_numpy, to_numpy


@dataclass
class Link:
    """Moves arrays between `ranks`. A failed read is kept in `error`, so that no peer hangs."""

    rank: int
    ranks: Sequence[int]
    group: Any
    error: Exception | None = None

    @cached_property
    def _is_whole_group(self) -> bool:
        return len(self.ranks) == dist.get_world_size(self.group)

    def connect(self) -> None:
        """NCCL sets a group up in its first call, which hangs unless all of its ranks make it."""
        if self._is_whole_group:
            dist.all_reduce(torch.zeros(1, device=self._device()), group=self.group)

    def routes(self, have: Spec, want: Sharding) -> Iterator[tuple[int, int, Box]]:
        """Each box that this rank sends or gets, as `(from, to, box)`, in the order of all."""
        shape, sharding = have.shape, have.sharding
        assert sharding is not None
        for region in sharding.touching(shape, Box.whole(sharding.space(shape))):
            holders = sharding.holders(shape, region)
            boxes = [box for box, _ in unflatten(region, shape)] if sharding.flat else [region]
            for to in self.ranks if self.rank in holders else (self.rank,):
                sender = to if to in holders else holders[to % len(holders)]
                if self.rank in (sender, to):
                    wanted = want.boxes(shape, to)
                    shared = (box.intersect(other) for box in boxes for other in wanted)
                    yield from ((sender, to, box) for box in shared if box)

    def move(self, source: Source, have: Spec, target: LocalArray, want: Sharding) -> None:
        operations, arriving = [], []
        outgoing: dict[Box, torch.Tensor] = {}
        for sender, to, box in self.routes(have, want):
            if sender == to:
                _put(target, box, self._read(source, box))
            elif sender == self.rank:
                if box not in outgoing:
                    values = np.ascontiguousarray(self._read(source, box)).reshape(-1)
                    outgoing[box] = from_numpy(values.view(np.uint8)).to(self._device())
                operations.append(dist.P2POp(dist.isend, outgoing[box], to, self.group))
            else:
                size = box.size * have.dtype.itemsize
                arriving.append((box, torch.empty(size, dtype=torch.uint8, device=self._device())))
                operations.append(dist.P2POp(dist.irecv, arriving[-1][1], sender, self.group))
        if self._is_whole_group and operations:
            started = dist.batch_isend_irecv(operations)
        else:
            # One by one they connect just the two ranks, and cannot deadlock: all keep one order.
            started = [each.op(each.tensor, each.peer, self.group) for each in operations]
        for work in started:
            work.wait()
        for box, data in arriving:
            _put(target, box, to_numpy(data.cpu()).view(have.dtype).reshape(box.shape))

    def _read(self, source: Source, box: Box) -> Array:
        try:
            return source.take(box)
        except Exception as error:
            self.error = self.error or error
            return np.zeros(box.shape, source.spec.dtype)

    def _device(self) -> torch.device:
        config = dist.get_backend_config(self.group)  # such as "cpu:gloo,cuda:nccl"
        bound = getattr(self.group or dist.group.WORLD, "bound_device_id", None)
        if bound is not None and "cpu:" not in config:
            return bound  # type: ignore[no-any-return]
        return torch.device("cpu" if "cpu:" in config else config.partition(":")[0])


def _put(target: LocalArray, box: Box, values: Array) -> None:
    for mine, data in target.boxes():
        if both := box.intersect(mine):
            from_host([(values[both.index(box)], data[both.index(mine)])])
