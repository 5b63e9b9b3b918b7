"""An array that an operation makes of others, and how a box of it is computed in bounded memory."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..sharding.box import Box, Shape, cells
from ..sharding.spec import Spec
from .jobs import BLOCK, Job, memory_limit, require_wanted, run_jobs
from .operations import Operation, Product, along
from .source import CHUNK, Array, Source, as_boxes, chunk_blocks, copy, whole_chunks

_last_block = threading.local()  # the shared boxes that it read, as `values`
_read_ahead: "weakref.WeakSet[Computed]" = weakref.WeakSet()  # only the latest array holds on


class Step(NamedTuple):
    """`box` of `source`: read, or computed from the results of the earlier steps `inputs`."""

    source: Source
    box: Box
    inputs: list[int]
    shared: bool


class Computed(Source):
    """`operation` of `operands`. Its `chunks` follow theirs, so that a block reads whole ones."""

    def __init__(
        self, operation: Operation, operands: Sequence[Source], spec: Spec, chunks: Shape
    ) -> None:
        self.operation, self.operands, self.spec = operation, tuple(operands), spec
        self._chunks = tuple(max(1, min(pair)) for pair in zip(chunks, spec.shape, strict=True))
        self._threads = max(operand.threads for operand in operands)
        self.depth: int = 1 + max(map(_depth, operands))
        # How many matrix products lead up to this array. A third operand is part of the same one.
        is_product = isinstance(operation, Product)
        self.products: int = is_product + max(map(products, operands[: 2 if is_product else None]))
        self._ahead: tuple[Box, Array] | None = None
        self._reading = threading.Lock()

    @property
    def chunks(self) -> Shape:
        return self._chunks

    @property
    def threads(self) -> int:
        return self._threads

    def read(self, box: Box, into: Array) -> None:
        run_jobs(self.jobs(box, into))

    def jobs(self, region: Box, into: Array, flat: bool = False) -> Iterator[Job]:
        usual = min(max(memory_limit() // 16, 2 * CHUNK), BLOCK)
        for box, target in as_boxes(region, into, self.spec.shape, flat):
            room, first = usual, plan(self, next(self._blocks(box, usual)))
            # Where blocks have to share chunks, as for `w + w.T`, fewer of them read less.
            cut = first[-1].box.size * self.spec.dtype.itemsize
            if max(_read_again(first), cut) > max(usual, 8 * CHUNK):
                room = max(usual, memory_limit() // 5)
            for block in self._blocks(box, room):
                whole = first if block == first[-1].box else plan(self, block)
                for steps in self._fitted(whole, room):
                    work = partial(_run, steps, target[steps[-1].box.index(box)], usual)
                    yield Job(peak(steps), work, self._threads)

    def _blocks(self, box: Box, room: int) -> Iterator[Box]:
        return chunk_blocks(box, self._chunks, room // 2 // self.spec.dtype.itemsize)

    def _fitted(self, steps: list[Step], room: int) -> Iterator[list[Step]]:
        """`steps`, or those of parts of their box, if that takes more memory than `room`."""
        box, cost = steps[-1].box, peak(steps)
        for halves in _halves(box, self._chunks, cost > BLOCK // 2) if cost > room else ():
            plans = [plan(self, half) for half in halves]
            if min(map(peak, plans)) < 0.8 * cost:  # else both need most of what the whole does
                for each in plans:
                    yield from self._fitted(each, room)
                return
        yield steps

    def take(self, region: Box, flat: bool = False) -> Array:
        """Saves and exports take rows in turn, and each row of a transposed array touches every
        chunk. So more rows are computed than were asked for, and are kept for the next call."""
        if flat or not region.size or (band := self._band(region)).size <= region.size:
            return super().take(region, flat)
        with self._reading:
            ahead = self._ahead
            if ahead is None or ahead[0].intersect(region) != region:
                ahead = self._ahead = None
                for other in list(_read_ahead):
                    other._ahead = None
                    _read_ahead.discard(other)
                ahead = self._ahead = band, super().take(band)
                _read_ahead.add(self)
            return np.array(ahead[1][region.index(ahead[0])], order="C")

    def _band(self, box: Box) -> Box:
        """`box` and its neighbours in the same chunks, if it is narrower than those."""
        wide = whole_chunks(box, self._chunks, self.spec.shape)
        count = memory_limit() // 4 // (box.size * self.spec.dtype.itemsize)
        for axis, length in enumerate(box.shape):
            if self._chunks[axis] > length and count > 1:
                width = count * length
                start = max(wide.offset[axis], box.offset[axis] // width * width)
                stop = max(box.stop[axis], min(wide.stop[axis], start + width))
                return along(box, axis, start, stop - start)
        return box

    def probe(self) -> None:
        for source in sources(self):
            if not isinstance(source, Computed) and source.spec.size:
                source.probe()

    def __reduce__(self) -> tuple[Any, ...]:
        """As a flat list: pickle itself could not follow a sum of a thousand arrays."""
        listed = sources(self)
        numbers = {id(source): i for i, source in enumerate(listed)}
        return _rebuild, (
            [
                (x.operation, [numbers[id(o)] for o in x.operands], x.spec, x.chunks)
                if isinstance(x, Computed)
                else x
                for x in listed
            ],
        )


def _rebuild(listed: list[Any]) -> Source:
    made: list[Source] = []
    for item in listed:
        if not isinstance(item, Source):
            operation, operands, spec, chunks = item
            item = Computed(operation, [made[i] for i in operands], spec, chunks)
        made.append(item)
    return made[-1]


def _depth(source: Source) -> int:
    return source.depth if isinstance(source, Computed) else 0


def products(source: Source) -> int:
    return source.products if isinstance(source, Computed) else 0


def sources(root: Source) -> list[Source]:
    """`root` and all that it is computed from, each once and after its operands."""
    found, stack = {id(root): root}, [root]
    while stack:
        source = stack.pop()
        for operand in source.operands if isinstance(source, Computed) else ():
            if id(operand) not in found:
                found[id(operand)] = operand
                stack.append(operand)
    return sorted(found.values(), key=_depth)


def plan(root: Source, box: Box) -> list[Step]:
    """The steps that give `box` of `root`, which is the last. A box needed twice has one step."""
    steps: list[Step] = []
    numbers: dict[tuple[int, Box], int] = {}
    stack: list[tuple[Source, Box, bool, list[tuple[int, Box]] | None]] = [(root, box, False, None)]
    while stack:
        source, box, shared, inputs = stack.pop()
        if (id(source), box) in numbers:
            continue
        if inputs is None and isinstance(source, Computed) and box.size:
            needs = [(source.operands[i], b, again) for i, b, again in source.operation.needs(box)]
            stack.append((source, box, shared, [(id(x), part) for x, part, _ in needs]))
            # The deepest goes first, so that the others are not held while it is worked out.
            for operand, part, again in sorted(reversed(needs), key=lambda need: _depth(need[0])):
                stack.append((operand, part, shared or again, None))
        else:
            numbers[id(source), box] = len(steps)
            steps.append(Step(source, box, [numbers[key] for key in inputs or ()], shared))
    return steps


def _last_uses(steps: Sequence[Step]) -> Iterator[tuple[Step, set[int]]]:
    """Each step, with those of its inputs that no later one needs."""
    last = {used: number for number, step in enumerate(steps) for used in step.inputs}
    return ((step, {i for i in step.inputs if last[i] == n}) for n, step in enumerate(steps))


def peak(steps: Sequence[Step]) -> int:
    """The most bytes that the results of `steps` hold at once."""
    sizes = [step.box.size * step.source.spec.dtype.itemsize for step in steps]
    held = most = 0
    for size, (_, done) in zip(sizes, _last_uses(steps), strict=True):
        most = max(most, held + size)
        held += size - sum(sizes[i] for i in done)
    return most


def _read_again(steps: Sequence[Step]) -> int:
    """The bytes that `steps` read and that other blocks will read too."""
    total = 0
    for source, box, inputs, shared in steps:
        if not inputs and box.size and (chunks := source.chunks):
            size = whole_chunks(box, chunks, source.spec.shape).size - (0 if shared else box.size)
            total += size * source.spec.dtype.itemsize
    return total


def _run(steps: Sequence[Step], into: Array, room: int) -> None:
    results: dict[int, Array] = {}
    before: dict[tuple[int, Box], tuple[Source, Array]] = getattr(_last_block, "values", {})
    kept = _last_block.values = {}
    room = max(room, 4 * CHUNK)
    for number, ((source, box, inputs, shared), done) in enumerate(_last_uses(steps)):
        if inputs and isinstance(source, Computed):
            results[number] = source.operation.compute(box, [results[i] for i in inputs])
        else:
            key = id(source), box
            results[number] = before.pop(key)[1] if key in before else source.take(box)
            if shared and (room := room - results[number].nbytes) >= 0:
                kept[key] = source, results[number]  # holding the source keeps its id its own
        for i in done:
            del results[i]
    require_wanted()
    copy(into, np.asarray(results[len(steps) - 1]))


def _halves(box: Box, chunk: Shape, anywhere: bool) -> Iterator[tuple[Box, Box]]:
    """The ways to cut `box` in two: between chunks, and then through them if `anywhere`."""
    for cell in (chunk, (1,) * len(chunk))[: 1 + anywhere]:
        for axis, (first, count) in enumerate(zip(*cells(box, cell), strict=True)):
            if count > 1:
                start, cut = box.offset[axis], (first + count // 2) * cell[axis]
                yield (
                    along(box, axis, start, cut - start),
                    along(box, axis, cut, box.stop[axis] - cut),
                )
