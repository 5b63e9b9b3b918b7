"""Chooses the shapes of an array's objects and chunks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import gcd, isqrt, prod

from ..arrays.form import Form
from ..sharding.box import Shape, ceil_div
from ..sharding.spec import Spec

CHUNK = 1 << 19  # the least that a slice costs, and what two ranks read twice at each new cut
OBJECT = 8 << 20
MAX_OBJECT = 1 << 30

# A global array is given up for pieces when one region would need more than this many
_SMALL_CHUNK, _SMALL_CHUNKS = 16 << 10, 4096  # chunks under this size,
_SMALL_OBJECT, _SMALL_OBJECTS = 1 << 20, 8  # or objects under this one.


def lay_out(form: Form, memory: int) -> Form:
    """`form` with its grid: one global array if the regions allow a sensible one, else pieces.

    Writing an object holds it twice, so `memory` bounds its size.
    """
    space, itemsize = form.space.shape, form.spec.dtype.itemsize
    cuts = form.sharding.cuts(form.spec.shape) if form.sharding else [[0]] * len(space)
    largest = tuple(
        max(b - a for a, b in pairwise([*c, n])) for c, n in zip(cuts, space, strict=True)
    )
    limit = min(memory * 5 // 12, MAX_OBJECT) // itemsize
    target = max(1, min(OBJECT, memory // 8) // itemsize)
    chunk_target = max(1, min(CHUNK // itemsize, target))
    if not form.flat and form.coding is None:
        # An object has one writer only if no cut runs through it: its side divides every cut.
        steps = [gcd(*c) for c in cuts]
        shape, chunk = _grid(space, steps, chunk_target, target, limit, _SMALL_OBJECT // itemsize)
        chunks, objects = (
            prod(ceil_div(n, side) for n, side in zip(largest, sides, strict=True))
            for sides in (chunk, shape)
        )
        if (
            chunks <= _SMALL_CHUNKS or prod(chunk) * itemsize >= min(_SMALL_CHUNK, memory // 32)
        ) and (
            objects <= _SMALL_OBJECTS or prod(shape) * itemsize >= min(_SMALL_OBJECT, memory // 32)
        ):
            return replace(form, object=shape, chunk=chunk)
    shape, chunk = _grid(largest, [0] * len(space), chunk_target, target, limit, 0)
    return replace(form, pieces=True, object=shape, chunk=chunk)


def even_chunk(spec: Spec) -> Shape:
    """The chunk of an array that no cut constrains."""
    sides = tuple(max(1, n) for n in spec.shape)
    return _grid(sides, [0] * len(sides), CHUNK // spec.dtype.itemsize, 1, 0, 0)[1]


def _grid(
    space: Shape, steps: Sequence[int], chunk_target: int, target: int, limit: int, small: int
) -> tuple[Shape, Shape]:
    """An object and a chunk that keep the last axes whole, so that chunks are runs of memory.

    On an axis whose step is not 0, both sides divide the step. Sizes are in elements.
    """
    sides = [step or n for step, n in zip(steps, space, strict=True)]
    chunk = [1] * len(sides)
    for axis in reversed(range(len(sides))):
        chunk[axis] = _side(sides[axis], chunk_target // prod(chunk), bool(steps[axis]))
        if chunk[axis] < sides[axis]:
            break
    shape = list(chunk)
    for axis in reversed(range(len(sides))):
        room, size = ceil_div(sides[axis], chunk[axis]), prod(shape)
        count = _side(room, target // size, bool(steps[axis]))
        if steps[axis] and count * size < small and room // count > _SMALL_OBJECTS:
            # One object larger than we would like is better than thousands of small files.
            larger = (n for n in _divisors(room) if small <= n * size <= limit)
            count = next(larger, count)
        shape[axis] *= count
        if count < room:
            break
    return tuple(shape), tuple(chunk)


def _side(length: int, wanted: int, must_divide: bool) -> int:
    wanted = max(1, wanted)
    if must_divide:
        return max(n for n in _divisors(length) if n <= wanted + wanted // 2)
    return ceil_div(length, ceil_div(length, wanted))


def _divisors(n: int) -> list[int]:
    low = [d for d in range(1, isqrt(n) + 1) if n % d == 0]
    return sorted({*low, *(n // d for d in low)})
