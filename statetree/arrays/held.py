"""An in-memory array as the core sees it: the parts that this process holds, to read or to fill."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from .. import registry
from ..sharding.box import Box, blocks, unflatten
from ..sharding.spec import Shard, Spec
from ..tree.paths import Path, shown
from . import pump, staging
from .coding import Coded, CodedPiece, column_copies
from .kinds import Part
from .pump import BLOCK, Job
from .source import Array, Source, as_boxes, copy
from .staging import StagedRead


class Held(Source):
    """`parts` are regions of the array or, if `flat`, of the flattened array."""

    __slots__ = ("flat", "kind", "parts", "spec")

    def __init__(self, spec: Spec, kind: str, parts: list[Part], flat: bool = False) -> None:
        self.spec, self.kind, self.parts, self.flat = spec, kind, parts, flat

    def boxes(self) -> Iterator[tuple[Box, Any]]:
        """The parts as non-empty boxes of the array, each with its data."""
        for region, data in self.parts:
            yield from as_boxes(region, data, self.spec.shape, self.flat)

    def lacks(self, box: Box) -> bool:
        shared = (box.intersect(mine) for mine, _ in self.boxes())
        return sum(both.size for both in shared if both) < box.size

    def has_replicas(self) -> bool:
        """Whether other ranks hold these parts too. Of a part cut by hand, presumably not."""
        if self.spec.sharding is None or self.spec.sharding.flat != self.flat:
            return any(region.size == self.spec.size for region, _ in self.parts)
        return any(_is_replica(self.spec, region) for region, _ in self.parts if region.size)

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
                    pump.run(_piece(mine, data).jobs(both, into[both.index(box)]))
                else:
                    copy(into[both.index(box)], staging.host_values([data[both.index(mine)]])[0])

    def find(self, region: Box, flat: bool = False) -> Any:
        """The slice of one part's data that is `region`, or None if there is none."""
        for mine, data in self.parts if flat == self.flat else () if flat else self.boxes():
            if not isinstance(data, Coded) and region.intersect(mine) == region:
                return data if region == mine else data[region.index(mine)]
        return None

    def take(self, region: Box, flat: bool = False) -> Array:
        data = self.find(region, flat)
        if data is None:
            return super().take(region, flat)
        return staging.host_values([data])[0].astype(self.spec.dtype, copy=False)

    def fill(self, source: Source, requantized: Callable[[], None]) -> Iterator[Job | StagedRead]:
        """The work that gives every part its values from `source`, for `staging.read_jobs`."""
        for region, data in self.parts:
            if isinstance(data, Coded):
                yield from _fill_coded(region, data, source, requantized)
            elif region.size:
                yield from _fill(region, data, source, self.flat)


@lru_cache(maxsize=256)
def _is_replica(spec: Spec, region: Box) -> bool:
    """A `Shard` that is only filled need not lie where its sharding says."""
    if spec.sharding is None or region not in spec.sharding.touching(spec.shape, region):
        return False
    return len(spec.sharding.holders(spec.shape, region)) > 1


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, Source | Shard) or registry.kind_of(leaf) is not None


def local(array: Any) -> Any:
    """The object that an array kind knows: a `Shard`'s data, or the array itself."""
    return array.data if isinstance(array, Shard) else array


def hold(array: Any, path: Path = ()) -> Held:
    """The parts of a tensor, array or `Shard`, without a copy."""
    kind = registry.require_kind(local(array))
    try:
        spec, parts = kind.spec(local(array)), kind.parts(local(array))
        if not isinstance(array, Shard):
            return Held(spec, kind.name, parts, bool(spec.sharding and spec.sharding.flat))
        if spec.sharding is not None and [p.region for p in parts] != [Box.whole(spec.shape)]:
            raise TypeError("a Shard's data must be a local array, not a sharded one")
        whole = Spec(array.shape, spec.dtype, array.sharding)
        return Held(whole, kind.name, [Part(array.region, parts[0].data)], array.flat)
    except TypeError as error:
        raise TypeError(f"{shown(path)}: {error}.") from None


def as_source(array: Any, path: Path = ()) -> Source:
    return array if isinstance(array, Source) else hold(array, path)


def identity(array: Any) -> tuple[Hashable, ...]:
    """Equal for tied arrays; the first item is equal for arrays that share memory."""
    if isinstance(array, Source):
        return (id(array),)
    found = registry.require_kind(local(array)).identity(local(array))
    if isinstance(array, Shard):
        # Empty shards of different arrays can look alike.
        return (*found, array.shape, array.offset, array.sharding, array.region.size or id(array))
    return found


def has_data(array: Any) -> bool:
    """False for a tensor on the meta device."""
    return isinstance(array, Source) or registry.require_kind(local(array)).has_data(local(array))


def take_all(reads: Sequence[tuple[Source, Box, bool]]) -> list[Array]:
    """`source.take(region, flat)` of each, with one wait for all that are on a device."""
    found = [s.find(region, flat) if isinstance(s, Held) else None for s, region, flat in reads]
    values = iter(staging.host_values([data for data in found if data is not None]))
    return [
        source.take(region, flat)
        if data is None
        else next(values).astype(source.spec.dtype, copy=False)  # to the native byte order
        for (source, region, flat), data in zip(reads, found, strict=True)
    ]


def _piece(region: Box, data: Coded) -> CodedPiece:
    return CodedPiece(region, data.coding, hold(data.codes), hold(data.scales))


def _fill(region: Box, data: Any, source: Source, flat: bool = False) -> Iterator[Job | StagedRead]:
    kind = registry.require_kind(data)
    view = kind.view(data)
    if view is not None:
        yield from source.jobs(region, view, flat)
        return
    dtype = kind.spec(data).dtype
    limit, chunk = staging.BATCH // dtype.itemsize, prod(source.chunks or ())
    for block in blocks(region, limit // chunk * chunk or limit):  # so that few chunks are cut
        yield StagedRead(source, block, flat, data[block.index(region)], dtype)


def _fill_coded(
    region: Box, data: Coded, source: Source, requantized: Callable[[], None]
) -> Iterator[Job | StagedRead]:
    """Copy codes where the blocks are the saved ones, and quantize the values elsewhere."""
    coding, targets = data.coding, (data.codes, data.scales)
    if copies := column_copies(region, data, source.coded(region)):
        yield from (job for copied in copies for job in _fill(*copied))
        return

    def quantize(span: Box) -> None:
        values = np.empty(span.size, np.float32)
        for box, part in unflatten(span, region.shape):
            source.read(box.moved(region.offset), values[part].reshape(box.shape))
        placed = zip(data.encode(values), targets, coding.spans(span), strict=True)
        staging.from_host((new, target[at.offset[0] : at.stop[0]]) for new, target, at in placed)

    gaps, done = [], 0
    shared = [(piece.shared_blocks(region, coding), piece) for piece in source.coded(region)]
    for (saved, wanted), piece in sorted(((s, p) for s, p in shared if s), key=lambda s: s[0][1]):
        gaps.append(Box.between(done, wanted.offset[0]))
        done = wanted.stop[0]
        for part, target, here, there in zip(
            (piece.codes, piece.scales), targets, *map(coding.spans, (saved, wanted)), strict=True
        ):
            yield from _fill(here, target[there.offset[0] : there.stop[0]], part)
    for gap in (*gaps, Box.between(done, region.size)):
        for span in blocks(gap, max(1, BLOCK // 32 // coding.block) * coding.block):
            requantized()
            yield Job(span.size * 64, partial(quantize, span))


def empty_like(array: Any) -> Any:
    """A new array to fill, with the kind, dtype, device and sharding of `array`."""
    kind = registry.require_kind(local(array))
    return _around(array, kind.empty(kind.spec(local(array)), local(array)))


def writable(array: Any) -> Any:
    return _around(array, registry.require_kind(local(array)).writable(local(array)))


def filled(array: Any) -> Any:
    return _around(array, registry.require_kind(local(array)).filled(local(array)))


def _around(array: Any, data: Any) -> Any:
    if isinstance(array, Shard):
        return array if data is array.data else array.with_data(data)
    return data
