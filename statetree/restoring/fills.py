"""The arrays that a restore will fill: each once, however many names it has."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..arrays import staging
from ..arrays.jobs import BLOCK, Job
from ..arrays.kinds import Part, require_kind
from ..arrays.local import LocalArray, as_local, filled, identity, local, writable
from ..arrays.source import Source
from ..arrays.staging import StagedRead
from ..sharding.box import Box, blocks, unflatten
from ..sharding.spec import Spec
from ..tree.paths import Path, shown


@dataclass(slots=True, eq=False)
class Fill:
    """`make` gives the array to fill from `source`. It is not called until everything fits."""

    path: Path
    source: Source
    saved: tuple[Hashable, ...]  # the identity of the source
    make: Callable[[], Any]
    array: Any = None
    in_place: bool = False

    def result(self) -> Any:
        return self.array


class Fills:
    """Takes each saved array twice: as the `leaf` in the source, which ties go by, and to read."""

    def __init__(self) -> None:
        self.by_target: dict[Hashable, Fill] = {}
        self.dropped: set[str] = set()  # the paths of ties that stay as they are
        self.requantized: set[str] = set()
        self.nbytes = 0
        self._all: list[Fill] = []
        self._new: dict[Hashable, Fill] = {}
        self._ties: list[tuple[Hashable, Path, Source | None, LocalArray]] = []
        self._keep: list[Any] = []  # identities hold only while their arrays live

    @property
    def in_place(self) -> bool:
        """Whether reading writes into memory of the tree."""
        return any(fill.in_place for fill in self._all)

    def tie(self, target: Any) -> Hashable:
        """What `by_target` knows `target` by; None if it cannot be written to."""
        if isinstance(target, Source) or not require_kind(local(target)).mutable:
            return None
        self._keep.append(target)
        return identity(target)

    def into(self, target: Any, tie: Hashable, leaf: Any, source: Source, path: Path) -> Fill:
        """Fill `target` in place. Of tied targets the first is filled, and the rest must agree."""
        saved, first = identity(leaf), self.by_target.get(tie)
        if first is None:
            first = Fill(path, source, saved, partial(writable, target), in_place=True)
            self.by_target[tie] = self._add(first, leaf)
        else:
            self._ties.append(
                (tie, path, None if first.saved == saved else source, as_local(target))
            )
        return first

    def new(
        self,
        leaf: Any,
        source: Source,
        path: Path,
        make: Callable[[], Any],
        like: Hashable,
        tie: Hashable = None,
    ) -> Fill:
        """Fill a new array: one for each `like` of a tied `leaf`. It stands for the tie `tie`."""
        key = identity(leaf), like
        if key not in self._new:
            self._new[key] = self._add(Fill(path, source, key[0], make), leaf)
        if tie is not None:
            self.by_target.setdefault(tie, self._new[key])
        return self._new[key]

    def _add(self, fill: Fill, leaf: Any) -> Fill:
        self._keep.append(leaf)
        self._all.append(fill)
        return fill

    def drop_conflicts(self) -> list[tuple[Path, Path]]:
        """Leave unfilled each array that has two names in the tree, and two values in the source.

        Gives those pairs of names.
        """
        pairs, gone = [], {}
        for key, path, other, held in self._ties:
            fill = self.by_target[key]
            boxes = boxes_of(held)
            if other is not None and not all(_equal(fill.source, other, box) for box in boxes):
                pairs.append((path, fill.path))
                gone[key] = fill
        self.dropped = {shown(path) for key, path, *_ in self._ties if key in gone}
        self.dropped |= {shown(fill.path) for fill in gone.values()}
        unfilled = {self.by_target.pop(key) for key in gone}
        self._all = [fill for fill in self._all if fill not in unfilled]
        return pairs

    def jobs(self, is_own: Callable[[LocalArray], bool] = lambda _: False) -> Iterator[Job]:
        """Make the arrays, on this thread; then give the jobs that fill them.

        `is_own` says of a target that nobody else will read what it is filled with.
        """
        for fill in self._all:
            fill.array = fill.make()
        work = [(fill, as_local(fill.array, fill.path)) for fill in self._all]
        if any(type(fill.source) is LocalArray for fill in self._all):
            work = self._unaliased(work)
        self.nbytes = sum(p.region.size * h.spec.dtype.itemsize for _, h in work for p in h.parts)
        return staging.read_jobs(
            x for fill, held in work for x in self._fill(fill, held, is_own(held))
        )

    def _fill(self, fill: Fill, held: LocalArray, is_own: bool) -> Iterator[Job | StagedRead]:
        source = fill.source.read_once() if is_own else fill.source
        return held.fill(source, lambda: self.requantized.add(shown(fill.path)))

    def _unaliased(self, work: list[tuple[Fill, LocalArray]]) -> list[tuple[Fill, LocalArray]]:
        """Copy the in-memory sources that filling would overwrite before they are read."""
        targets = [identity(fill.array) for fill, _ in work]
        work = [pair for pair, mine in zip(work, targets, strict=True) if pair[0].saved != mine]
        written = {identity(fill.array)[0] for fill, _ in work}
        for fill, held in work:
            if isinstance(source := fill.source, LocalArray) and fill.saved[0] in written:
                parts = [Part(box, source.take(box).copy()) for box in boxes_of(held)]
                fill.source = LocalArray(
                    Spec(source.spec.shape, source.spec.dtype), source.kind, parts
                )
        return work

    def finish(self) -> None:
        for fill in self._all:
            fill.array = filled(fill.array)


def boxes_of(held: LocalArray) -> Iterator[Box]:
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
