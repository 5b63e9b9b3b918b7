"""Shapes, boxes and shardings for property tests."""

from math import prod

import numpy as np
from hypothesis import strategies as given

import statetree as st
from statetree.sharding.box import Box, ceil_div

shapes = given.lists(given.integers(1, 9), min_size=1, max_size=3).map(tuple)


@given.composite
def boxes(draw, shape):
    """A non-empty box in an array of `shape`."""
    offset = tuple(draw(given.integers(0, n - 1)) for n in shape)
    sides = (draw(given.integers(1, n - at)) for n, at in zip(shape, offset, strict=True))
    return Box(offset, tuple(sides))


@given.composite
def meshes(draw):
    sizes = draw(given.lists(given.integers(1, 3), min_size=1, max_size=3))
    ranks = list(range(prod(sizes)))
    if draw(given.booleans()):
        ranks = draw(given.permutations(ranks))
    return st.Mesh(np.reshape(ranks, sizes), list("abc"[: len(sizes)]))


@given.composite
def named(draw, shape):
    mesh, axes = draw(meshes()), [[] for _ in range(len(shape) + 1)]  # the last holds replicas
    for name in draw(given.permutations(mesh.axis_names)):
        axes[draw(given.integers(0, len(shape)))].append(name)
    return st.NamedSharding(mesh, st.P(*axes[:-1]))


@given.composite
def flat(draw, shape):
    mesh, start = draw(meshes()), draw(given.integers(0, 20))
    least = ceil_div(start + prod(shape), mesh.ranks.shape[-1])
    return st.FlatSharding(mesh, least + draw(given.integers(0, 9)), start)


@given.composite
def listed(draw, shape):
    """Boxes from repeated cuts, which need not form a grid; one a rank, and some held twice."""
    is_flat = draw(given.booleans())
    found = [Box.whole((prod(shape),) if is_flat else shape)]
    for _ in range(draw(given.integers(0, 5))):
        offset, sides = found.pop(draw(given.integers(0, len(found) - 1)))
        axis = draw(given.integers(0, len(sides) - 1))
        cut = draw(given.integers(0, sides[axis]))
        for at, length in ((0, cut), (cut, sides[axis] - cut)):
            corner = (*offset[:axis], offset[axis] + at, *offset[axis + 1 :])
            found.append(Box(corner, (*sides[:axis], length, *sides[axis + 1 :])))
    found += draw(given.lists(given.sampled_from(found), max_size=2))
    return st.BoxSharding({rank: [box] for rank, box in enumerate(found)}, flat=is_flat)


def shardings(shape):
    return named(shape) | flat(shape) | listed(shape)


sharded = shapes.flatmap(lambda shape: given.tuples(given.just(shape), shardings(shape)))


def rank_count(sharding):
    if isinstance(sharding, st.BoxSharding):
        return len(sharding.by_rank)
    return sharding.mesh.ranks.size


def counting(shape):
    return np.arange(prod(shape), dtype="float32").reshape(shape)


def cut(values, box):
    return values[tuple(map(slice, box.offset, box.stop))]


def shard_of(values, sharding, rank, declared=True):
    (region,) = sharding.regions(values.shape, rank)
    data = cut(values.ravel() if sharding.flat else values, region).copy()
    offset = region.offset[0] if sharding.flat else region.offset
    return st.Shard(data, values.shape, offset, sharding=sharding if declared else None)
