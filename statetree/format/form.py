"""How an array lies in a checkpoint: its Zarr arrays, their objects and chunks, and their writers.

All of it follows from a `Form`, whose size does not grow with the number of ranks.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from math import gcd, isqrt, prod
from typing import Any, NamedTuple

from ..arrays.coding import Coding
from ..arrays.source import CHUNK
from ..interrupts import cached_property
from ..sharding.box import Box, Shape, ceil_div, cells, cover_fault
from ..sharding.mesh import MAX_RANKS
from ..sharding.ranks import RankSet, members, rank_runs
from ..sharding.shardings import BoxSharding, Sharding
from ..sharding.spec import DType, Spec, as_dtype, dtype_name

MAX_OBJECT = 1 << 31
MAX_CHUNK = 16 << 20  # bytes: a chunk is held whole to check it, and a save's are under 1 MiB
MAX_CHUNKS = 1 << 20  # in one object
REMEMBERED = 64  # meshes, and sets of ranks


def from_runs(pairs: list[list[int]]) -> RankSet:
    return _from_runs(tuple(map(tuple, pairs)))


@lru_cache(maxsize=REMEMBERED)
def _from_runs(pairs: tuple[tuple[int, ...], ...]) -> RankSet:
    bits: list[str] = []
    end = 0
    for start, stop in pairs:
        if not end <= start < stop <= MAX_RANKS:
            raise ValueError(f"ranks {start} to {stop} are out of range or out of order")
        bits += "0" * (start - end), "1" * (stop - start)
        end = stop
    return int("".join(bits)[::-1] or "0", 2)


def ranks_implied(forms: Iterable[Mapping[str, Any]]) -> int:
    """What parsing these forms costs, in ranks: a few bytes can stand for a million of them.

    A mesh or a set of ranks that was seen a moment ago is shared, and costs nothing more.
    """
    total = 0

    def charge(_: str, ranks: int) -> None:
        nonlocal total
        total += ranks

    for_mesh, for_set = (lru_cache(maxsize=REMEMBERED)(charge) for _ in range(2))
    for doc in forms:
        if mesh := (doc["sharding"] or {}).get("mesh"):
            for_mesh(repr(mesh), prod(min(_count(n), 2 * MAX_RANKS) for n in mesh["shape"][:64]))
        for pairs in filter(None, (doc.get("ranks"), doc.get("coded"))):
            for_set(repr(pairs), _count(pairs[-1][1]) // 64)
    return total


@dataclass(frozen=True)
class Grid:
    """One Zarr array: stored as files of shape `object`, each read in parts of shape `chunk`."""

    shape: Shape
    dtype: DType
    object: Shape
    chunk: Shape

    @cached_property
    def chunk_bytes(self) -> int:
        return prod(self.chunk) * self.dtype.itemsize

    @cached_property
    def chunks(self) -> Shape:
        """How many chunks an object has room for on each axis."""
        return tuple(o // c for o, c in zip(self.object, self.chunk, strict=True))

    def box(self, cell: Shape) -> Box:
        """The elements of the object at `cell` of the grid."""
        offset = tuple(i * n for i, n in zip(cell, self.object, strict=True))
        edges = zip(self.object, self.shape, offset, strict=True)
        return Box(offset, tuple(min(n, length - at) for n, length, at in edges))

    @staticmethod
    @lru_cache(maxsize=1024)
    def fitted(shape: Shape, dtype: DType, object: Shape, chunk: Shape) -> "Grid":
        """A grid of even chunks for `shape`, with no more to an object than `object` has."""
        counts = [ceil_div(n, c) for n, c in zip(shape, chunk, strict=True)]
        even = tuple(ceil_div(n, count) for n, count in zip(shape, counts, strict=True))
        per = (min(o // c, count) for o, c, count in zip(object, chunk, counts, strict=True))
        return Grid(shape, dtype, tuple(n * c for n, c in zip(per, even, strict=True)), even)


class Tile(NamedTuple):
    """The `box` of the Zarr array `name` that holds a region, or the codes or scales of one.

    `name` is relative to the leaf: empty for a global array, else "/0_64" or "/0_64/codes".
    """

    name: str
    grid: Grid
    box: Box

    @property
    def cells(self) -> Box:
        """The objects that hold the box."""
        return cells(self.box, self.grid.object)


@dataclass(frozen=True)
class Form:
    """What the manifest says of an array; arrays that are alike share one.

    `ranks` had the array when it was saved. If `split`, each held the regions that the sharding
    gives it; otherwise each held all. With `pieces`, each region is a Zarr array of its own, and
    those of the ranks in `coded` hold low-bit codes, but for those whose offsets are in `plain`.
    """

    spec: Spec
    kind: str
    ranks: RankSet = 1
    split: bool = False
    pieces: bool = False
    object: Shape = ()
    chunk: Shape = ()
    coding: Coding | None = None
    coded: RankSet = 0
    plain: tuple[Shape, ...] = ()
    _holders: dict[Box, tuple[int, ...]] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def sharding(self) -> Sharding | None:
        """The sharding that the writers followed."""
        return self.spec.sharding if self.split else None

    @cached_property
    def flat(self) -> bool:
        return self.sharding is not None and self.sharding.flat

    @cached_property
    def space(self) -> Box:
        """The box in which the regions lie."""
        return Box.whole((self.spec.size,) if self.flat else self.spec.shape)

    def touching(self, box: Box) -> Iterator[Box]:
        """The regions that share an element with the non-empty `box`."""
        if self.sharding is None:
            return iter((self.space,))
        return self.sharding.touching(self.spec.shape, box)

    def regions(self, rank: int) -> list[Box]:
        """The non-empty regions that `rank` held."""
        if not self.ranks >> rank & 1:
            return []
        if self.sharding is None:
            return [self.space]
        return [r for r in dict.fromkeys(self.sharding.regions(self.spec.shape, rank)) if r.size]

    def holders(self, region: Box) -> tuple[int, ...]:
        """The ranks that held `region`. The (first + n)-th, in turn, writes its n-th object."""
        if self.sharding is None:
            return members(self.ranks)
        if region not in self._holders:
            holders = self.sharding.holders(self.spec.shape, region)
            self._holders[region] = tuple(rank for rank in holders if self.ranks >> rank & 1)
        return self._holders[region]

    @cached_property
    def _whole(self) -> Grid:
        return Grid(self.spec.shape, self.spec.dtype, self.object, self.chunk)

    def _is_coded(self, region: Box) -> bool:
        first = self.holders(region)[:1]
        return region.offset not in self.plain and any(self.coded >> rank & 1 for rank in first)

    def tiles(self, region: Box) -> list[Tile]:
        """Where `region` is stored: one tile, or those of its codes and of its scales."""
        if not self.pieces:
            return [Tile("", self._whole, region)]
        name = "/" + "_".join(map(str, region.offset))
        if self.coding is None or not self._is_coded(region):
            grid = Grid.fitted(region.shape, self.spec.dtype, self.object, self.chunk)
            return [Tile(name, grid, Box.whole(region.shape))]
        tiles = []
        for part, dtype, box in zip(
            ("codes", "scales"),
            (self.coding.dtype, as_dtype("float32")),
            self.coding.spans(Box.between(0, region.size)),
            strict=True,
        ):
            grid = Grid.fitted(box.shape, dtype, (prod(self.object),), (prod(self.chunk),))
            tiles.append(Tile(f"{name}/{part}", grid, box))
        return tiles

    def to_json(self) -> dict[str, Any]:
        spec = self.spec
        doc = {"shape": list(spec.shape), "dtype": dtype_name(spec.dtype), "kind": self.kind}
        doc["sharding"] = spec.sharding and spec.sharding.to_json()  # type: ignore[assignment]
        if not self.chunk:
            return doc
        return doc | {
            "ranks": rank_runs(self.ranks),
            "split": self.split,
            "pieces": self.pieces,
            "object": list(self.object),
            "chunk": list(self.chunk),
            **(
                {"coding": self.coding.to_json(), "coded": rank_runs(self.coded)}
                if self.coding
                else {}
            ),
            **({"plain": list(map(list, self.plain))} if self.plain else {}),
        }

    @staticmethod
    def from_json(doc: Mapping[str, Any]) -> "Form":
        """Trusts nothing in `doc`: raises one of the codec's `MALFORMED` if it is unsound."""
        shape, sharding = tuple(doc["shape"]), doc["sharding"]
        if len(shape) > 32 or prod(max(1, _count(n)) for n in shape) >= 1 << 58:
            raise ValueError(f"no array has the shape {shape[:33]}")
        spec = Spec(shape, str(doc["dtype"]), sharding and Sharding.from_json(sharding))
        if "chunk" not in doc:
            return Form(spec, str(doc["kind"]))
        form = Form(
            spec,
            str(doc["kind"]),
            from_runs(doc["ranks"]),
            bool(doc["split"]),
            bool(doc["pieces"]),
            tuple(map(_count, doc["object"])),
            tuple(map(_count, doc["chunk"])),
            Coding.from_json(doc["coding"]) if "coding" in doc else None,
            from_runs(doc.get("coded", [])),
            tuple(tuple(map(_count, offset)) for offset in doc.get("plain", ())),
        )
        if (
            not len(form.object) == len(form.chunk) == len(form.space.shape) > 0
            or not (form.ranks and spec.size and all(form.object))
            or any(o % c for o, c in zip(form.object, form.chunk, strict=True))
            or prod(form.object) * spec.dtype.itemsize > MAX_OBJECT
            or prod(form.object) // prod(form.chunk) > MAX_CHUNKS
            or (not form.pieces and (form.flat or form.coding))
            or (form.flat and form.coding)
        ):
            raise ValueError(f"an array {spec} has an impossible layout")
        if (size := prod(form.chunk) * spec.dtype.itemsize) > MAX_CHUNK:
            raise ValueError(
                f"an array {spec} has chunks of {size:,} bytes, and the limit is {MAX_CHUNK:,}"
            )
        if isinstance(form.sharding, BoxSharding):
            if fault := cover_fault(form.space.shape, list(form.touching(form.space))):
                raise ValueError(f"the shards of an array {spec} {fault}")
        return form


class Entry(NamedTuple):
    """An array of a checkpoint: stored under `key`, or kept in the manifest as base64 `data`.

    `label` is how the ranks that are saving know it.
    """

    form: Form
    label: str = ""
    key: str | None = None
    data: str | None = None
    first: int = 0


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is no count")
    return value


OBJECT = 8 << 20
_LARGEST_OBJECT = 1 << 30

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
    limit = min(memory * 5 // 12, _LARGEST_OBJECT) // itemsize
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
