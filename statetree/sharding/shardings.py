"""Shardings: frozen values that map a rank to its boxes of an array.

A sharding speaks of *regions*: boxes of the array or, if it is flat, ranges of the flattened
array. No method visits every rank where the sharding is regular.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, product
from math import prod
from operator import index as as_int
from typing import Any

from ..interrupts import cached_property
from .box import Box, Shape, ceil_div, ravel, unflatten, unravel
from .mesh import Mesh, P


class Sharding(ABC):
    """Where the parts of an array live."""

    flat: bool = False

    def boxes(self, shape: Sequence[int], rank: int) -> list[Box]:
        """The non-empty boxes that `rank` holds of an array of `shape`."""
        shape = tuple(shape)
        self.check(shape)
        regions = self.regions(shape, rank)
        if self.flat:
            return [box for span in regions for box, _ in unflatten(span, shape)]
        return [region for region in regions if region.size]

    def space(self, shape: Shape) -> Shape:
        """The shape of which regions are boxes."""
        return (prod(shape),) if self.flat else shape

    @abstractmethod
    def check(self, shape: Shape) -> None:
        """Raise ValueError if this sharding cannot apply to an array of `shape`."""

    @abstractmethod
    def regions(self, shape: Shape, rank: int) -> list[Box]:
        """The regions that `rank` holds; they may be empty."""

    @abstractmethod
    def touching(self, shape: Shape, box: Box) -> Iterator[Box]:
        """Each distinct region that shares an element with `box`, a box of the space."""

    @abstractmethod
    def holders(self, shape: Shape, region: Box) -> tuple[int, ...]:
        """The ranks that hold the non-empty `region`, in rising order."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    def cuts(self, shape: Shape) -> list[Sequence[int]]:
        """For each axis of the space, the offsets at which a region starts."""
        space = self.space(shape)
        regions = list(self.touching(shape, Box.whole(space)))
        return [sorted({r.offset[axis] for r in regions}) for axis in range(len(space))]

    @staticmethod
    def from_json(doc: Mapping[str, Any]) -> "Sharding":
        if doc["type"] == "named":
            return NamedSharding(Mesh.from_json(doc["mesh"]), P(*doc["partition"]))
        if doc["type"] == "flat":
            return FlatSharding(Mesh.from_json(doc["mesh"]), doc["length"], doc["start"])
        if doc["type"] == "boxes":
            return BoxSharding(dict(doc["boxes"]), flat=doc["flat"])
        raise ValueError(f"there is no sharding of type {doc['type']!r}")


def _require_mesh(sharding: "NamedSharding | FlatSharding") -> None:
    if not isinstance(sharding.mesh, Mesh):
        raise TypeError(
            f"{type(sharding).__name__} takes a statetree.Mesh, such as Mesh({{'dp': 4}}), not a "
            f"{type(sharding.mesh).__name__}."
        )


@lru_cache(maxsize=1024)
def _edges(length: int, factors: Shape) -> Shape:
    """Where an axis is cut when split by each factor in turn, as `torch.chunk` splits."""
    edges = [0, length]
    for factor in factors:
        edges = [
            min(start + i * ceil_div(stop - start, factor), stop)
            for start, stop in pairwise(edges)
            for i in range(factor)
        ] + [length]
    return tuple(edges)


@dataclass(frozen=True)
class NamedSharding(Sharding):
    """Array axes split over mesh axes; mesh axes that split nothing hold replicas.

    An axis that does not divide evenly gives full parts first, then a short one, then empty ones.

    >>> rows = NamedSharding(Mesh({"dp": 3}), P("dp"))
    >>> [str(box) for rank in range(3) for box in rows.boxes((7, 2), rank)]
    ['[0:3, 0:2]', '[3:6, 0:2]', '[6:7, 0:2]']
    """

    mesh: Mesh
    partition: P

    def __post_init__(self) -> None:
        _require_mesh(self)
        axes = (self.partition,) if isinstance(self.partition, str) else self.partition
        object.__setattr__(self, "partition", P(*axes))
        used = [n for axis in range(len(self.partition)) for n in self.partition.names(axis)]
        if len(set(used)) < len(used) or not set(used) <= set(self.mesh.axis_names):
            raise ValueError(f"{self.partition} must name axes of {self.mesh}, each at most once.")

    def _splits(self, shape: Shape) -> Iterator[tuple[tuple[str, ...], Shape, Shape]]:
        sizes = self.mesh.shape
        for axis, length in enumerate(shape):
            names = self.partition.names(axis)
            factors = tuple(sizes[name] for name in names)
            yield names, factors, _edges(length, factors)

    def check(self, shape: Shape) -> None:
        if len(self.partition) > len(shape):
            raise ValueError(f"{self.partition} has more axes than shape {shape}.")

    def regions(self, shape: Shape, rank: int) -> list[Box]:
        place = self.mesh.coordinates(rank)
        if place is None:
            return []
        offset, extent = [], []
        for names, factors, edges in self._splits(shape):
            i = ravel([place[name] for name in names], factors)
            offset.append(edges[i])
            extent.append(edges[i + 1] - edges[i])
        return [Box(tuple(offset), tuple(extent))]

    def touching(self, shape: Shape, box: Box) -> Iterator[Box]:
        if not box.size:
            return
        ranges = []
        for (_, _, edges), a, b in zip(self._splits(shape), box.offset, box.stop, strict=True):
            near = edges[bisect_right(edges, a) - 1 : bisect_left(edges, b) + 1]
            ranges.append([(start, stop - start) for start, stop in pairwise(near) if stop > start])
        for sides in product(*ranges):
            yield Box(tuple(s[0] for s in sides), tuple(s[1] for s in sides))

    def holders(self, shape: Shape, region: Box) -> tuple[int, ...]:
        place: dict[str, int] = {}
        for (names, factors, edges), at in zip(self._splits(shape), region.offset, strict=True):
            place.update(zip(names, unravel(bisect_right(edges, at) - 1, factors), strict=True))
        return self.mesh.at(place)

    def cuts(self, shape: Shape) -> list[Sequence[int]]:
        return [sorted(set(edges) - {edges[-1]}) for _, _, edges in self._splits(shape)]

    def to_json(self) -> dict[str, Any]:
        partition = [list(self.partition.names(axis)) for axis in range(len(self.partition))]
        return {"type": "named", "mesh": self.mesh.to_json(), "partition": partition}

    def __repr__(self) -> str:
        return f"NamedSharding({self.mesh}, {self.partition})"


@dataclass(frozen=True)
class FlatSharding(Sharding):
    """The flattened array lies at `start` in a longer buffer, of which each rank holds `length`.

    The buffer is split over the mesh's last axis; its other axes hold replicas. This is FSDP1.

    >>> flat = FlatSharding(Mesh({"dp": 2}), length=8, start=3)
    >>> [str(box) for box in flat.boxes((3, 4), 0)]
    ['[0:1, 0:4]', '[1:2, 0:1]']
    """

    mesh: Mesh
    length: int
    start: int = 0
    flat = True

    def __post_init__(self) -> None:
        _require_mesh(self)
        if as_int(self.length) < 1 or as_int(self.start) < 0:
            raise ValueError(f"{self} needs a length above 0 and a start of at least 0.")

    def _span(self, shape: Shape, i: int) -> Box:
        edges = (min(max(n * self.length - self.start, 0), prod(shape)) for n in (i, i + 1))
        return Box.between(*edges)

    def check(self, shape: Shape) -> None:
        if self.start + prod(shape) > self.length * self.mesh.ranks.shape[-1]:
            raise ValueError(f"An array of shape {shape} runs past the end of {self}.")

    def regions(self, shape: Shape, rank: int) -> list[Box]:
        place = self.mesh.coordinates(rank)
        return [] if place is None else [self._span(shape, place[self.mesh.axis_names[-1]])]

    def touching(self, shape: Shape, box: Box) -> Iterator[Box]:
        if box.size:
            first = (self.start + box.offset[0]) // self.length
            for i in range(first, ceil_div(self.start + box.stop[0], self.length)):
                yield self._span(shape, i)

    def holders(self, shape: Shape, region: Box) -> tuple[int, ...]:
        i = (self.start + region.offset[0]) // self.length
        return self.mesh.at({self.mesh.axis_names[-1]: i})

    def to_json(self) -> dict[str, Any]:
        mesh = self.mesh.to_json()
        return {"type": "flat", "mesh": mesh, "length": self.length, "start": self.start}


@dataclass(frozen=True, init=False)
class BoxSharding(Sharding):
    """Each rank's boxes, listed as `(offset, shape)`; ranks that list the same box are replicas.

    With `flat=True` the boxes are ranges of the flattened array.

    >>> BoxSharding({0: [((0,), (5,))], 1: [((5,), (2,))]}).boxes((7,), 1)
    [Box(offset=(5,), shape=(2,))]
    """

    by_rank: tuple[tuple[int, tuple[Box, ...]], ...]
    flat: bool

    def __init__(
        self, boxes: Mapping[int, Iterable[Sequence[Sequence[int]]]], *, flat: bool = False
    ) -> None:
        by_rank = [
            (as_int(rank), tuple(Box(*(tuple(map(as_int, v)) for v in box)) for box in listed))
            for rank, listed in boxes.items()
        ]
        object.__setattr__(self, "by_rank", tuple(sorted(by_rank)))
        object.__setattr__(self, "flat", bool(flat))

    @cached_property
    def _holders(self) -> dict[Box, tuple[int, ...]]:
        holders: dict[Box, list[int]] = {}
        for rank, boxes in self.by_rank:
            for box in dict.fromkeys(boxes):
                holders.setdefault(box, []).append(rank)
        return {box: tuple(ranks) for box, ranks in sorted(holders.items())}

    def check(self, shape: Shape) -> None:
        space = self.space(shape)
        for box in self._holders:
            if (
                not len(box.offset) == len(box.shape) == len(space)
                or min(box.offset + box.shape, default=0) < 0
                or any(stop > n for stop, n in zip(box.stop, space, strict=True))
            ):
                raise ValueError(f"The box {box} does not lie in an array of shape {space}.")

    def regions(self, shape: Shape, rank: int) -> list[Box]:
        i = bisect_left(self.by_rank, (rank,))
        return [box for r, boxes in self.by_rank[i : i + 1] if r == rank for box in boxes]

    def touching(self, shape: Shape, box: Box) -> Iterator[Box]:
        return (region for region in self._holders if region.intersect(box))

    def holders(self, shape: Shape, region: Box) -> tuple[int, ...]:
        return self._holders[region]

    def to_json(self) -> dict[str, Any]:
        boxes = [[r, [[list(b.offset), list(b.shape)] for b in bs]] for r, bs in self.by_rank]
        return {"type": "boxes", "flat": self.flat, "boxes": boxes}

    def __repr__(self) -> str:
        shown = [f"{rank}: {' '.join(map(str, boxes))}" for rank, boxes in self.by_rank[:4]]
        shown += ["..."] * (len(self.by_rank) > 4) + ["flat"] * self.flat
        return f"BoxSharding({', '.join(shown)})"
