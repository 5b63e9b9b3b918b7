"""Lazy leaves: sources that a person can index as they would a NumPy array."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import pairwise, product
from math import prod
from operator import index as as_int
from typing import Any

import numpy as np

from ..sharding.box import Box, Shape, blocks
from ..sharding.dtypes import DType
from ..sharding.spec import Spec
from . import pump
from .pump import BLOCK, Job
from .source import Array, Source, copy

_GAP = 1 << 20  # bytes worth reading through, rather than skipping with a second read
LARGE = 256 << 20  # from this size on, a source is probed before memory is set aside for it

Picks = range | Array  # rising indices on one axis


class LazyArray(Source):
    """An array that is read only when indexed. Any NumPy index works, and gives NumPy values."""

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        step = max(1, BLOCK * len(self) // max(1, self.nbytes))
        return (row for at in range(0, len(self), step) for row in self[at : at + step])

    def __getitem__(self, key: Any) -> Any:
        picks, rest = _split(key, self.shape)
        shape = tuple(map(len, picks))
        if prod(shape) * self.dtype.itemsize >= LARGE:
            self.probe()
        values = np.empty(shape, self.dtype)
        if values.size:
            pump.run(self._gather(picks, values))
        return values[rest]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A lazy array cannot be had without reading it into a copy.")
        return np.asarray(self[...], dtype)

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"Only an array of one element is a single number, not {self.spec}.")
        return self[...].item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __repr__(self) -> str:
        return f"<lazy {self.spec}>"

    def _gather(self, picks: list[Picks], values: Array) -> Iterator[Job]:
        strides = [prod(self.shape[a + 1 :]) * self.dtype.itemsize for a in range(self.ndim)]
        for spans in product(*map(_clusters, picks, strides)):
            near = [axis[span] for axis, span in zip(picks, spans, strict=True)]
            box = Box(tuple(int(p[0]) for p in near), tuple(int(p[-1] - p[0]) + 1 for p in near))
            into = values[(*spans, ...)]
            if box.shape == into.shape:
                yield from self.jobs(box, into)
                continue
            for block in blocks(box, BLOCK // self.dtype.itemsize):
                yield Job(2 * BLOCK, partial(self._sift, block, near, into))

    def _sift(self, block: Box, picks: list[Picks], into: Array) -> None:
        spans = [
            slice(bisect_left(axis, start), bisect_left(axis, stop))
            for axis, start, stop in zip(picks, block.offset, block.stop, strict=True)
        ]
        inside = [
            np.asarray(p[s], np.intp) - o
            for p, s, o in zip(picks, spans, block.offset, strict=True)
        ]
        if all(map(len, inside)):
            into[tuple(spans)] = self.take(block)[np.ix_(*inside)]


class InlineArray(LazyArray):
    """A lazy leaf whose few values are already in memory."""

    __slots__ = ("kind", "spec", "values")

    def __init__(self, spec: Spec, kind: str, values: Array) -> None:
        self.spec, self.kind, self.values = spec, kind, values

    def read(self, box: Box, into: Array) -> None:
        copy(into, self.values[box.index(Box.whole(self.shape))])

    def __repr__(self) -> str:
        return f"<lazy {self.spec}{'' if self.shape else f' {self.values}'}>"


def _clusters(picks: Picks, stride: int) -> list[slice]:
    """Cut `picks` wherever the next one is too far off to read through to it."""
    if isinstance(picks, range):
        far = (picks.step - 1) * stride > _GAP
        cuts = list(range(1, len(picks))) if far else []
    else:
        cuts = (np.flatnonzero(np.diff(picks) - 1 > _GAP // stride) + 1).tolist()
    return [slice(a, b) for a, b in pairwise([0, *cuts, len(picks)])]


def _split(key: Any, shape: Shape) -> tuple[list[Picks], tuple[Any, ...]]:
    """The indices that `key` needs on each axis, and the index to apply to just those."""
    items = [_as_index(item) for item in (key if isinstance(key, tuple) else (key,))]
    # NumPy itself judges the index, on an array that takes no memory.
    chosen = np.broadcast_to(np.empty((), []), shape)[tuple(items)]
    flat: list[Any] = []
    for item in items:
        is_mask = isinstance(item, np.ndarray) and item.dtype == bool and item.ndim
        flat += np.nonzero(item) if is_mask else [item]

    def takes_axis(item: Any) -> bool:
        return not (item is None or item is ... or getattr(item, "dtype", None) == np.bool_)

    free = len(shape) - sum(map(takes_axis, flat))
    picks: list[Picks] = []
    rest = []
    for item in flat:
        if item is ...:
            picks += map(range, shape[len(picks) : len(picks) + free])
        elif isinstance(item, slice):
            wanted = range(shape[len(picks)])[item]
            picks.append(wanted if wanted.step > 0 else wanted[::-1])
            item = slice(None, None, 1 if wanted.step > 0 else -1)
        elif isinstance(item, int):
            at = item % shape[len(picks)]
            picks.append(range(at, at + 1))
            item = 0
        elif takes_axis(item):
            needed, where = np.unique(item % max(1, shape[len(picks)]), return_inverse=True)
            picks.append(needed if np.size(chosen) or shape[len(picks)] else range(0))
            item = where.reshape(item.shape)
        rest.append(item)
    return [*picks, *map(range, shape[len(picks) :])], tuple(rest)


def _as_index(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return as_int(item)
    array = np.asarray(item)
    if array.dtype.kind in "iu" or (not array.size and not isinstance(item, np.ndarray)):
        return array.astype(np.intp)
    if array.dtype != bool:
        raise IndexError(f"An array is indexed by integers, slices and masks, not by {item!r}.")
    return array
