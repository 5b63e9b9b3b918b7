"""From the arrays that a plan fills to reads, and from reads to jobs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from math import prod
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from ..arrays import staging
from ..arrays.coding import Coded, column_copies
from ..arrays.jobs import BLOCK, Job, run_jobs
from ..arrays.kinds import NUMPY, ArrayKind, Part, require_kind
from ..arrays.local import LocalArray, as_local, empty_like, filled, identity, writable
from ..arrays.source import Source
from ..arrays.staging import StagedRead, from_host, read_jobs
from ..sharding.box import Box, blocks, unflatten
from ..sharding.spec import Shard, Spec
from ..tree.paths import Path
from .steps import Fill, NewArray, RestorePlan

# The reads that need not stay in a cache. "own" are the shards that no other rank holds.
Uncached = Literal["none", "own", "all"]


class Read(NamedTuple):
    """`box` of `source` goes into `target`: local data of `kind`, or `Coded`."""

    path: Path
    source: Source
    box: Box
    flat: bool  # whether the box is a range of the flattened array
    target: Any
    kind: ArrayKind


class Destination(NamedTuple):
    """The array that `fill` is read into, which now has memory."""

    fill: Fill
    array: Any
    local: LocalArray


def allocate(plan: RestorePlan) -> list[Destination]:
    """Make the new arrays, and give meta tensors memory. No earlier step changes the tree."""
    for model in plan.models:
        model.prepare(plan)
    found = []
    for fill in plan.fills:
        target = fill.target
        if type(target) is NewArray:
            array = _new_array(target)
        elif fill.copy:
            array = empty_like(target)
        else:
            array = fill.kind.writable(target) if fill.kind else writable(target)
        found.append(Destination(fill, array, as_local(array, fill.path, fill.kind)))
    return found


def _new_array(new: NewArray) -> Any:
    spec, sharding = new.spec, new.spec.sharding
    if new.region is None or sharding is None:
        return new.kind.empty(spec, new.like)
    offset, shape = new.region
    data = new.kind.empty(Spec(shape, spec.dtype), new.like)
    return Shard(data, spec.shape, offset[0] if sharding.flat else offset, sharding=sharding)


def plan_reads(destinations: Sequence[Destination], uncached: Uncached = "none") -> list[Read]:
    """One read for each part of each array."""
    sources = _unaliased(destinations)
    reads = []
    for fill, _, local in destinations:
        source = sources.get(fill, fill.source)
        if source is None:
            continue
        if uncached == "all" or (uncached == "own" and not local.has_replicas()):
            source = source.read_once()
        for region, data in local.parts:
            if 0 not in region.shape:
                reads.append(Read(fill.path, source, region, local.flat, data, local.array_kind))
    return reads


def _unaliased(destinations: Sequence[Destination]) -> dict[Fill, Source | None]:
    """A copy of each source in memory that a fill would overwrite; None if it is its own target."""
    in_memory = [each for each in destinations if type(each.fill.source) is LocalArray]
    if not in_memory:
        return {}
    saved = {fill: identity(cast(LocalArray, fill.source).array) for fill, _, _ in in_memory}
    found: dict[Fill, Source | None] = {
        fill: None for fill, array, _ in in_memory if saved[fill] == identity(array)
    }
    written = {identity(array)[0] for fill, array, _ in destinations if fill not in found}
    for fill, _, local in in_memory:
        if fill not in found and saved[fill][0] in written:
            parts = [Part(box, fill.source.take(box).copy()) for box in local.held_boxes()]
            spec = Spec(fill.source.spec.shape, fill.source.spec.dtype)
            found[fill] = LocalArray(None, NUMPY, spec, parts)
    return found


def finish(destinations: Sequence[Destination]) -> dict[Fill, Any]:
    """The arrays to hand to the user, now that they are full."""
    return {fill: filled(array, local.array_kind) for fill, array, local in destinations}


def fill_array(target: Any, source: Source) -> None:
    """Read this rank's parts of `target` from `source`."""
    destination = Destination(Fill((), source, target), target, as_local(target))
    run_jobs(jobs_of(plan_reads([destination]), set()))


def jobs_of(reads: Iterable[Read], requantized: set[Path]) -> Iterator[Job]:
    """The paths of low-bit arrays whose blocks are not the saved ones go into `requantized`."""
    return read_jobs(chain.from_iterable(_work(read, requantized) for read in reads))


def _work(read: Read, requantized: set[Path]) -> Iterable[Job | StagedRead]:
    _, source, box, flat, data, kind = read
    if isinstance(data, Coded):
        return _coded_work(read, requantized)
    view = kind.view(data)
    if view is not None:
        return source.jobs(box, view, flat)
    dtype = require_kind(data).spec(data).dtype  # `kind` may be that of a distributed array
    limit, chunk = staging.BATCH // dtype.itemsize, prod(source.chunks or ())
    return (
        StagedRead(source, block, flat, data[block.index(box)], dtype)
        for block in blocks(box, limit // chunk * chunk or limit)  # so that few chunks are cut
    )


def _coded_work(read: Read, requantized: set[Path]) -> Iterator[Job | StagedRead]:
    """Copy codes where the blocks are the saved ones, and quantize the values elsewhere."""
    path, source, region, _, data, _ = read
    coding, targets = data.coding, (data.codes, data.scales)

    def copied(box: Box, target: Any, codes: Source) -> Iterable[Job | StagedRead]:
        return _work(Read(path, codes, box, False, target, require_kind(target)), requantized)

    if copies := column_copies(region, data, source.coded(region)):
        yield from chain.from_iterable(copied(*each) for each in copies)
        return
    gaps, done = [], 0
    shared = [(piece.shared_blocks(region, coding), piece) for piece in source.coded(region)]
    for (saved, wanted), piece in sorted(((s, p) for s, p in shared if s), key=lambda s: s[0][1]):
        gaps.append(Box.between(done, wanted.offset[0]))
        done = wanted.stop[0]
        for part, target, here, there in zip(
            (piece.codes, piece.scales), targets, *map(coding.spans, (saved, wanted)), strict=True
        ):
            yield from copied(here, target[there.offset[0] : there.stop[0]], part)
    for gap in (*gaps, Box.between(done, region.size)):
        for span in blocks(gap, max(1, BLOCK // 32 // coding.block) * coding.block):
            requantized.add(path)
            yield Job(span.size * 64, partial(_quantize, read, span))


def _quantize(read: Read, span: Box) -> None:
    data, values = read.target, np.empty(span.size, np.float32)
    for box, part in unflatten(span, read.box.shape):
        read.source.read(box.moved(read.box.offset), values[part].reshape(box.shape))
    targets = data.codes, data.scales
    placed = zip(data.encode(values), targets, data.coding.spans(span), strict=True)
    from_host((new, target[at.offset[0] : at.stop[0]]) for new, target, at in placed)
