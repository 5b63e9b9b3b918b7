"""Meshes of ranks, and partitions of an array's axes over them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .box import Shape, unravel

MAX_RANKS = 1 << 20


class Mesh:
    """Ranks arranged on named axes.

    >>> Mesh({"dp": 2, "tp": 2}) == Mesh([[0, 1], [2, 3]], ("dp", "tp"))
    True
    """

    __slots__ = ("_hash", "_json", "_positions", "_ranks", "_axis_names")

    def __init__(
        self, ranks: ArrayLike | Mapping[str, int], axis_names: Sequence[str] | str = ()
    ) -> None:
        if isinstance(ranks, Mapping):
            if min(ranks.values(), default=0) < 1:
                raise ValueError(f"A mesh needs at least one rank on each axis, got {ranks}.")
            axis_names = tuple(ranks)
            ranks = np.arange(prod(ranks.values())).reshape(tuple(ranks.values()))
        names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        grid = np.array(ranks)
        if grid.dtype.kind not in "iu" or grid.size == 0 or grid.min() < 0:
            raise ValueError("A mesh needs at least one rank, and ranks are integers from 0 up.")
        if not grid.ndim == len(names) == len({n for n in names if isinstance(n, str)}) > 0:
            raise ValueError(f"A mesh of shape {grid.shape} needs one name per axis, got {names}.")
        self._positions = {rank: i for i, rank in enumerate(grid.ravel().tolist())}
        if len(self._positions) != grid.size:
            raise ValueError("A rank stands twice in the mesh.")
        self._ranks = grid.astype(np.int64)
        self._ranks.flags.writeable = False
        self._axis_names = names
        self._hash = hash((names, grid.shape, self._ranks.tobytes()))
        self._json: dict[str, Any] | None = None

    @property
    def ranks(self) -> NDArray[np.int64]:
        return self._ranks

    @property
    def axis_names(self) -> tuple[str, ...]:
        return self._axis_names

    @property
    def shape(self) -> dict[str, int]:
        return dict(zip(self._axis_names, self._ranks.shape, strict=True))

    def coordinates(self, rank: int) -> dict[str, int] | None:
        """Where `rank` stands on each axis, or None if it is not in the mesh."""
        if rank not in self._positions:
            return None
        place = unravel(self._positions[rank], self._ranks.shape)
        return dict(zip(self._axis_names, place, strict=True))

    def at(self, coordinates: Mapping[str, int]) -> tuple[int, ...]:
        """The ranks that stand at `coordinates`, wherever they are on the other axes."""
        index = tuple(coordinates.get(name, slice(None)) for name in self._axis_names)
        return tuple(sorted(np.ravel(self._ranks[index]).tolist()))

    def to_json(self) -> dict[str, Any]:
        """A form whose size does not grow with the mesh, if its ranks are evenly spaced."""
        if self._json is None:
            grid, first = self._ranks, int(self._ranks.flat[0])
            strides = [
                int(grid.take(1, axis).flat[0]) - first if n > 1 else 0
                for axis, n in enumerate(grid.shape)
            ]
            doc: dict[str, Any] = {"axes": list(self._axis_names), "shape": list(grid.shape)}
            if (_spaced(grid.shape, first, strides) == grid).all():
                doc |= {"first": first, "strides": strides}
            else:
                doc["ranks"] = grid.ravel().tolist()
            self._json = doc  # only once it is whole, since another thread may ask for it
        return self._json

    @staticmethod
    def from_json(doc: Mapping[str, Any]) -> "Mesh":
        axes, shape = tuple(doc["axes"]), tuple(doc["shape"])
        if not all(type(n) is int and n > 0 for n in shape) or prod(shape) > MAX_RANKS:
            raise ValueError(f"a mesh cannot have shape {shape}")
        if "ranks" in doc:
            return Mesh(np.reshape(doc["ranks"], shape), axes)
        return _spaced_mesh(axes, shape, doc["first"], tuple(doc["strides"]))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Mesh) and self.to_json() == other.to_json())

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Mesh, (self._ranks, self._axis_names)

    def __repr__(self) -> str:
        if (self._ranks.ravel() == np.arange(self._ranks.size)).all():
            return f"Mesh({self.shape})"
        return f"Mesh({self._ranks.tolist()}, {self._axis_names})"


def _spaced(shape: Shape, first: int, strides: Sequence[int]) -> NDArray[np.int64]:
    grid = np.full(shape, first)
    for index, stride in zip(np.indices(shape, sparse=True), strides, strict=True):
        grid += index * stride
    return grid


@lru_cache(maxsize=64)
def _spaced_mesh(axes: tuple[str, ...], shape: Shape, first: int, strides: Shape) -> Mesh:
    return Mesh(_spaced(shape, first, strides), axes)


class P(tuple[str | tuple[str, ...] | None, ...]):
    """For each axis of an array, the mesh axes that split it: None, a name, or several.

    Several names split in turn: `P(("tp", "dp"))` cuts the rows over "tp", and then each
    part over "dp". Axes left out at the end are not split.
    """

    def __new__(cls, *axes: str | Sequence[str] | None) -> "P":
        entries: list[str | tuple[str, ...] | None] = []
        for entry in axes:
            listed = () if entry is None else entry
            names = tuple(listed) if isinstance(listed, tuple | list) else (listed,)
            if not all(isinstance(name, str) for name in names):
                raise TypeError(f"P takes names of mesh axes or None, got {entry!r}.")
            entries.append(None if not names else names[0] if len(names) == 1 else names)
        while entries and entries[-1] is None:
            entries.pop()
        return super().__new__(cls, entries)

    def names(self, axis: int) -> tuple[str, ...]:
        """The mesh axes that split the array's `axis`, outermost first."""
        entry = self[axis] if axis < len(self) else None
        return (entry,) if isinstance(entry, str) else entry or ()

    def __getnewargs__(self) -> tuple[object, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self))})"
