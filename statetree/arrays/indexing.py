"""NumPy's indexing on a source: finds the boxes that an index needs, and reads only those."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import pairwise, product
from math import prod
from operator import index as as_int
from typing import Any

import numpy as np

from ..sharding.box import Box, Shape, blocks
from ..sharding.spec import Spec
from .jobs import BLOCK, Job, run_jobs
from .source import CHUNK, Array, Source

_GAP = CHUNK - 1  # bytes worth reading through, rather than skipping with a second read
LARGE = 256 << 20  # from this size on, a source is probed before memory is set aside for it

Picks = range | Array  # rising indices on one axis


def read(source: Source, key: Any) -> Any:
    """What `array[key]` would give, in memory of its own."""
    picks, rest = split(key, source.spec.shape)
    return gather(source, picks)[rest]


def gather(source: Source, picks: list[Picks]) -> Array:
    """The elements that lie at one of `picks` on every axis."""
    shape, dtype = tuple(map(len, picks)), source.spec.dtype
    if prod(shape) * dtype.itemsize >= LARGE:
        source.probe()
    values = np.empty(shape, dtype)
    if values.size:
        run_jobs(_jobs(source, picks, values))
    return values


def _jobs(source: Source, picks: list[Picks], values: Array) -> Iterator[Job]:
    itemsize = values.itemsize
    for spans in product(*map(clusters, picks, strides(source.spec))):
        near = [axis[span] for axis, span in zip(picks, spans, strict=True)]
        box = Box(tuple(int(p[0]) for p in near), tuple(int(p[-1] - p[0]) + 1 for p in near))
        place: Any = (*spans, ...)
        into = values[place]
        if box.shape == into.shape:
            yield from source.jobs(box, into)
            continue
        for block in blocks(box, BLOCK // itemsize):
            work = partial(_sift, source, block, near, into)
            yield Job(2 * block.size * itemsize, work, source.threads)


def _sift(source: Source, block: Box, picks: list[Picks], into: Array) -> None:
    spans = [
        slice(bisect_left(axis, start), bisect_left(axis, stop))
        for axis, start, stop in zip(picks, block.offset, block.stop, strict=True)
    ]
    inside = [
        np.asarray(p[s], np.intp) - o for p, s, o in zip(picks, spans, block.offset, strict=True)
    ]
    if all(map(len, inside)):
        into[tuple(spans)] = source.take(block)[np.ix_(*inside)]


def strides(spec: Spec) -> list[int]:
    return [prod(spec.shape[axis + 1 :]) * spec.dtype.itemsize for axis in range(len(spec.shape))]


def is_far(gap: int) -> bool:
    """Whether to skip `gap` bytes with a second read, rather than read through them."""
    return gap > _GAP


def clusters(picks: Picks, stride: int) -> list[slice]:
    """Cut `picks` wherever the next one is too far off to read through to it."""
    if isinstance(picks, range):
        far = is_far((abs(picks.step) - 1) * stride)
        cuts = list(range(1, len(picks))) if far else []
    else:
        cuts = (np.flatnonzero(np.diff(picks) - 1 > _GAP // stride) + 1).tolist()
    return [slice(a, b) for a, b in pairwise([0, *cuts, len(picks)])]


def split(key: Any, shape: Shape) -> tuple[list[Picks], tuple[Any, ...]]:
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
