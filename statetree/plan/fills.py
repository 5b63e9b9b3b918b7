"""The arrays that a restore will fill: each once, however many names it has."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..arrays.held import Held, as_source, filled, hold, identity, writable
from ..arrays.kinds import Part
from ..arrays.pump import BLOCK, Job
from ..arrays.source import Source
from ..sharding.box import Box, blocks, unflatten
from ..sharding.spec import Spec
from ..tree.paths import Path, shown


@dataclass(slots=True)
class Fill:
    """`make` gives the array to fill from `source`. It is not called until everything fits."""

    path: Path
    source: Source
    saved: tuple[Hashable, ...]  # the identity of the source
    make: Callable[[], Any]
    array: Any = None

    def result(self) -> Any:
        return self.array


class Fills:
    def __init__(self) -> None:
        self._by_target: dict[Hashable, Fill] = {}
        self._all: list[Fill] = []
        self._new: dict[Hashable, Fill] = {}
        self._rivals: list[tuple[Fill, Path, Source, Any]] = []
        self._keep: list[Any] = []  # identities hold only while their arrays live
        self.requantized: set[str] = set()
        self.nbytes = 0

    def __iter__(self) -> Iterator[Fill]:
        return iter(self._all)

    def into(
        self, target: Any, source: Any, path: Path, make: Callable[[Any], Any] = writable
    ) -> Fill:
        """Fill `make(target)`. Of tied targets the first is filled, and the rest must agree."""
        self._keep.append(target)
        saved, key = identity(source), identity(target)
        first = self._by_target.get(key)
        if first is None:
            first = self._by_target[key] = self._add(source, path, saved, partial(make, target))
        elif first.saved != saved:
            self._rivals.append((first, path, as_source(source, path), target))
        return first

    def new(self, source: Any, path: Path, make: Callable[[], Any], like: Hashable = None) -> Fill:
        """Fill a new array. A source that is tied gives one array for each `like`."""
        key = identity(source), like
        if key not in self._new:
            self._new[key] = self._add(source, path, key[0], make)
        return self._new[key]

    def _add(
        self, source: Any, path: Path, saved: tuple[Hashable, ...], make: Callable[[], Any]
    ) -> Fill:
        self._keep.append(source)
        self._all.append(Fill(path, as_source(source, path), saved, make))
        return self._all[-1]

    def of(self, target: Any) -> Fill | None:
        return self._by_target.get(identity(target))

    def conflicts(self) -> Iterator[tuple[Path, Path]]:
        """Pairs of names that are one array in the tree, but two values in the source."""
        for fill, path, other, target in self._rivals:
            held = hold(target)
            if not all(_equal(fill.source, other, box) for box in boxes_of(held)):
                yield path, fill.path

    def drop(self, path: Path) -> None:
        """Leave unfilled the target that is filled under `path`."""
        self._all = [fill for fill in self._all if fill.path != path]
        self._by_target = {key: f for key, f in self._by_target.items() if f.path != path}

    def jobs(self) -> Iterator[Job]:
        """Make the arrays, on this thread; then give the jobs that fill them."""
        for fill in self._all:
            fill.array = fill.make()
        work = [(fill, hold(fill.array, fill.path)) for fill in self._all]
        if any(isinstance(fill.source, Held) for fill in self._all):
            work = self._unaliased(work)
        self.nbytes = sum(p.region.size * h.spec.dtype.itemsize for _, h in work for p in h.parts)
        return (
            job
            for fill, held in work
            for job in held.fill(fill.source, partial(self.requantized.add, shown(fill.path)))
        )

    def _unaliased(self, work: list[tuple[Fill, Held]]) -> list[tuple[Fill, Held]]:
        """Copy the in-memory sources that filling would overwrite before they are read."""
        targets = [identity(fill.array) for fill, _ in work]
        work = [pair for pair, mine in zip(work, targets, strict=True) if pair[0].saved != mine]
        written = {identity(fill.array)[0] for fill, _ in work}
        for fill, held in work:
            if isinstance(source := fill.source, Held) and fill.saved[0] in written:
                parts = [Part(box, source.take(box).copy()) for box in boxes_of(held)]
                fill.source = Held(Spec(source.spec.shape, source.spec.dtype), source.kind, parts)
        return work

    def finish(self) -> None:
        for fill in self._all:
            fill.array = filled(fill.array)


def boxes_of(held: Held) -> Iterator[Box]:
    """The non-empty boxes that this process holds, without touching their data."""
    for region, _ in held.parts:
        if held.flat:
            yield from (box for box, _ in unflatten(region, held.spec.shape))
        elif region.size:
            yield region


def _equal(a: Source, b: Source, box: Box) -> bool:
    if a.spec.dtype != b.spec.dtype:
        return all(np.array_equal(a.take(x), b.take(x)) for x in blocks(box, BLOCK // 8))
    return all(a.take(x).tobytes() == b.take(x).tobytes() for x in blocks(box, BLOCK // 8))
