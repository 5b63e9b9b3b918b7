"""An in-memory array as the core sees it: the parts that this process holds, to read or to fill."""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from ..sharding.box import Box, unflatten
from ..sharding.spec import Shard, Spec
from ..tree.paths import Path, shown
from . import staging
from .coding import Coded, CodedPiece
from .jobs import run_jobs
from .kinds import ArrayKind, Part, kind_of, require_kind
from .source import Array, Source, as_boxes, copy


class LocalArray(Source):
    """`parts` are the regions of `array` that this process holds; if `flat`, of it flattened."""

    __slots__ = ("array", "array_kind", "flat", "kind", "parts", "spec")

    def __init__(
        self, array: Any, kind: ArrayKind, spec: Spec, parts: list[Part], flat: bool = False
    ) -> None:
        self.array, self.array_kind, self.kind = array, kind, kind.name
        self.spec, self.parts, self.flat = spec, parts, flat

    def __repr__(self) -> str:
        return f"LocalArray({self.spec!r})"

    def held_boxes(self) -> Iterator[Box]:
        """The boxes of `boxes`, without touching their data."""
        for region, _ in self.parts:
            if self.flat:
                yield from (box for box, _ in unflatten(region, self.spec.shape))
            elif region.size:
                yield region

    def boxes(self) -> Iterator[tuple[Box, Any]]:
        """The parts as non-empty boxes of the array, each with its data."""
        for region, data in self.parts:
            yield from as_boxes(region, data, self.spec.shape, self.flat)

    def lacks(self, box: Box) -> bool:
        shared = (box.intersect(mine) for mine, _ in self.boxes())
        return sum(both.size for both in shared if both) < box.size

    def has_replicas(self) -> bool:
        """Whether other ranks hold these parts too. Of a part cut by hand, presumably not."""
        spec = self.spec
        for region, _ in self.parts:
            if _is_replica(spec, region, self.flat):
                return True
        return False

    def coded(self, box: Box) -> Iterator[CodedPiece]:
        for region, data in self.parts:
            if isinstance(data, Coded) and region.intersect(box):
                yield _piece(region, data)

    def read(self, box: Box, into: Array) -> None:
        if self.lacks(box):
            raise ValueError(f"This process does not hold {box} of an array {self.spec}.")
        for mine, data in self.boxes():
            if both := box.intersect(mine):
                if isinstance(data, Coded):
                    run_jobs(_piece(mine, data).jobs(both, into[both.index(box)]))
                else:
                    copy(into[both.index(box)], staging.host_values([data[both.index(mine)]])[0])

    def find(self, region: Box, flat: bool = False) -> Any:
        """The slice of one part's data that is `region`, or None if there is none."""
        for mine, data in self.parts if flat == self.flat else () if flat else self.boxes():
            if type(data) is not Coded and (region == mine or region.intersect(mine) == region):
                return data if region == mine else data[region.index(mine)]
        return None

    def take(self, region: Box, flat: bool = False) -> Array:
        data = self.find(region, flat)
        if data is None:
            return super().take(region, flat)
        return staging.host_values([data])[0].astype(self.spec.dtype, copy=False)


@lru_cache(maxsize=256)
def _is_replica(spec: Spec, region: Box, flat: bool) -> bool:
    if spec.sharding is None or spec.sharding.flat != flat:
        return region.size == spec.size
    # A `Shard` that is only filled need not lie where its sharding says.
    if region not in spec.sharding.touching(spec.shape, region):
        return False
    return len(spec.sharding.holders(spec.shape, region)) > 1


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, Source | Shard) or kind_of(leaf) is not None


def local(array: Any) -> Any:
    """The object that an array kind knows: a `Shard`'s data, or the array itself."""
    return array.data if isinstance(array, Shard) else array


def as_local(array: Any, path: Path = (), kind: ArrayKind | None = None) -> LocalArray:
    """The parts of a tensor, array or `Shard`, without a copy."""
    data = array.data if isinstance(array, Shard) else array
    kind = kind or kind_of(data) or require_kind(data)
    try:
        spec, parts = kind.describe(data)
        if data is array:
            return LocalArray(array, kind, spec, parts, bool(spec.sharding and spec.sharding.flat))
        if spec.sharding is not None and [p.region for p in parts] != [Box.whole(spec.shape)]:
            raise TypeError("a Shard's data must be a local array, not a sharded one")
        whole = Spec(array.shape, spec.dtype, array.sharding)
        return LocalArray(array, kind, whole, [Part(array.region, parts[0].data)], array.flat)
    except TypeError as error:
        raise TypeError(f"{shown(path)}: {error}.") from None


def as_source(array: Any, path: Path = ()) -> Source:
    return array if isinstance(array, Source) else as_local(array, path)


def identity(array: Any) -> tuple[Hashable, ...]:
    """Equal for tied arrays; the first item is equal for arrays that share memory."""
    if isinstance(array, Source):
        return (id(array),)
    found = require_kind(local(array)).identity(local(array))
    if isinstance(array, Shard):
        # Empty shards of different arrays can look alike.
        return (*found, array.shape, array.offset, array.sharding, array.region.size or id(array))
    return found


def has_data(array: Any) -> bool:
    """False for a tensor on the meta device."""
    return isinstance(array, Source) or require_kind(local(array)).has_data(local(array))


def take_all(reads: Sequence[tuple[Source, Box, bool]]) -> list[Array]:
    """`source.take(region, flat)` of each, with one wait for all that are on a device."""
    values: list[Any] = []
    staged: dict[int, Any] = {}
    for source, region, flat in reads:
        if not isinstance(source, LocalArray) or (data := source.find(region, flat)) is None:
            values.append(source.take(region, flat))
        elif (view := source.array_kind.view(data)) is not None:
            values.append(view.astype(source.spec.dtype, copy=False))  # in the native byte order
        else:
            staged[len(values)] = data
            values.append(None)
    if staged:
        for number, array in zip(staged, staging.host_values(list(staged.values())), strict=True):
            values[number] = array
    return values


def _piece(region: Box, data: Coded) -> CodedPiece:
    return CodedPiece(region, data.coding, as_local(data.codes), as_local(data.scales))


def empty_like(array: Any) -> Any:
    """A new array to fill, with the kind, dtype, device and sharding of `array`."""
    kind = require_kind(local(array))
    return _around(array, kind.empty(kind.spec(local(array)), local(array)))


def writable(array: Any) -> Any:
    if isinstance(array, Shard):
        return _around(array, writable(array.data))
    return (kind_of(array) or require_kind(array)).writable(array)


def filled(array: Any, kind: ArrayKind) -> Any:
    return _around(array, kind.filled(array.data)) if type(array) is Shard else kind.filled(array)


def _around(array: Any, data: Any) -> Any:
    if isinstance(array, Shard):
        return array if data is array.data else array.with_data(data)
    return data
