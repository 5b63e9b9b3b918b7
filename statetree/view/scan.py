"""Passes over whole arrays a block at a time: on several threads, and in bounded memory."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..arrays.jobs import Job, run_jobs
from ..arrays.local import LocalArray, as_source, has_data
from ..arrays.source import Array, Source, chunk_blocks, widened
from ..progress import Progress
from ..restoring.open import resolve
from ..sharding.box import Box, blocks
from ..tree.paths import Path, shown

BLOCK = 1 << 20  # elements of one array that a job reads
STRIP = 1 << 17  # elements that are computed on at once, so that the copies stay in the cache
_ROW = 1 << 13  # BLAS starts threads of its own for a longer dot product, and they fight ours
_ONES = np.ones(_ROW)
_BATCH = 64  # small arrays to a job, so that neighbours in a pack are read in one request


class Pass(NamedTuple):
    """`function` takes a box, then the values that each of `sources` has there."""

    sources: Sequence[Source]
    function: Callable[..., Any]
    boxes: Sequence[Box] | None = None  # by default, all that can be read


def as_tree(source: Any) -> Any:
    from ..run.run import Run

    if isinstance(source, Run):
        raise TypeError(f"{source!r} has many checkpoints. Pass one, such as run.open(run.latest).")
    return resolve(source)


def require_source(array: Any, path: Path) -> Source:
    if not has_data(array):
        raise ValueError(f"{shown(path)} is on the meta device, so it has no values.")
    return as_source(array, path)


def regions(sources: Sequence[Source]) -> list[Box]:
    """The boxes that this process can read of all the sources: of a live shard, only its own."""
    whole = Box.whole(sources[0].spec.shape)
    found = [whole] if whole.size else []
    for source in sources:
        if isinstance(source, LocalArray) and source.lacks(whole):
            shared = (box.intersect(mine) for box in found for mine, _ in source.boxes())
            found = [box for box in shared if box]
    return found


def scan(label: str, passes: Sequence[Pass]) -> list[list[Any]]:
    """For each pass, what its function gave for each block, in an order that never varies."""
    results: list[list[Any]] = [[] for _ in passes]
    threads = max((s.threads for each in passes for s in each.sources), default=1)
    run = partial(_run, threading.local())
    most = max(1, min(_BATCH, len(passes) // (4 * threads)))

    def jobs() -> Iterator[Job]:
        batch: list[tuple[Pass, Box, list[Any], int]] = []
        size = elements = 0
        for each, found in zip(passes, results, strict=True):
            for box in _blocks(each.sources, each.boxes):
                batch.append((each, box, found, len(found)))
                found.append(None)
                size += box.size * sum(source.spec.dtype.itemsize for source in each.sources)
                elements += box.size
                if len(batch) >= most or elements >= BLOCK // 2:
                    yield Job(2 * size, partial(run, batch), threads)
                    batch, size, elements = [], 0, 0
        if batch:
            yield Job(2 * size, partial(run, batch), threads)

    total = sum(source.spec.nbytes for each in passes for source in each.sources)
    with Progress(label, total) as progress:
        run_jobs(progress.track(jobs(), copies=2))
    return results


def _blocks(sources: Sequence[Source], boxes: Sequence[Box] | None) -> Iterator[Box]:
    """Blocks of whole chunks where those are known, so that no chunk is read twice."""
    chunk = sources[0].chunks
    for region in regions(sources) if boxes is None else boxes:
        if not chunk or region.size <= BLOCK or prod(chunk) > 2 * BLOCK:
            yield from blocks(region, BLOCK)
            continue
        yield from chunk_blocks(region, chunk, BLOCK)


def _run(local: threading.local, batch: list[tuple[Pass, Box, list[Any], int]]) -> None:
    # A thread reads into the same memory each time: fresh pages cost more than the arithmetic.
    buffers = vars(local).setdefault("buffers", [])
    reads: list[Job] = []
    spare, buffers[:] = buffers[::-1], []

    def values(source: Source, box: Box) -> Array:
        if isinstance(source, LocalArray):
            return source.take(box)
        nbytes = box.size * source.spec.dtype.itemsize
        fits = spare and len(spare[-1]) >= nbytes
        buffers.append(spare.pop() if fits else np.empty(nbytes, np.uint8))
        into: Array = buffers[-1][:nbytes].view(source.spec.dtype).reshape(box.shape)
        reads.extend(source.jobs(box, into))
        return into

    arrays = [[values(source, box) for source in each.sources] for each, box, *_ in batch]
    run_jobs(reads)
    with np.errstate(all="ignore"):
        for (each, box, results, at), operands in zip(batch, arrays, strict=True):
            results[at] = each.function(box, *operands)


def strips(*arrays: Array) -> Iterator[list[Array]]:
    """Matching flat parts of the arrays, in dtypes that NumPy computes on quickly and exactly."""
    flat = [array.reshape(-1) for array in arrays]
    for at in range(0, flat[0].size, STRIP):
        yield [widen(array[at : at + STRIP]) for array in flat]


def widen(values: Array) -> Array:
    return values.astype(np.uint8) if values.dtype.kind == "b" else widened(values)


def as_real(values: Array) -> Array:
    """Values that have an order: of complex ones, their magnitudes."""
    return np.abs(values.astype(np.complex128)) if values.dtype.kind == "c" else widen(values)


def _row_dots(a: Array, b: Array) -> Array:
    """One dot product for each row, as `np.vecdot` gives from NumPy 2 on."""
    dots: Array = np.matmul(a[..., None, :], b[..., :, None])
    return dots[..., 0, 0]


def sum_values(values: Array) -> float:
    """The sum of flat float64 values."""
    cut = values.size // _ROW * _ROW
    head = _row_dots(values[:cut].reshape(-1, _ROW), _ONES).sum() if cut else 0.0
    return float(head + values[cut:].sum())


def sum_squares(values: Array) -> float:
    """The sum of the squares of flat real values, in float64."""
    values = values.astype(np.float64, copy=False)
    cut = values.size // _ROW * _ROW
    rows, rest = values[:cut].reshape(-1, _ROW), values[cut:]
    return float((_row_dots(rows, rows).sum() if cut else 0.0) + rest.dot(rest))


def ratio(part: float, whole: float) -> float:
    """`part / whole`, where 0 / 0 is 0 and anything else over 0 is infinite."""
    return part / whole if whole else part and part * float("inf")
