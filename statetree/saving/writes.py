"""Who writes which object: rank 0 deals out the replicas, and each rank works out its own share."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from ..format.form import Entry, Form, Tile, Write, lay_out
from ..sharding.box import Box, Shape


def deal(entries: Sequence[Entry], memory: int) -> None:
    """Give each stored array its grid, and the replica that writes its first object.

    Large arrays go first, each starting at the replica that has the least to write so far.
    """
    stored = [entry for entry in entries if entry.key is not None]
    laid: dict[int, tuple[Form, Form, int, list[int]]] = {}
    for entry in stored:
        if id(entry.form) not in laid:
            form = lay_out(entry.form, memory)
            region = next(form.touching(form.space))
            replicas = len(form.holders(region))
            objects = form.objects(region) if replicas > 1 else ()
            sizes = [Write(entry, region, *found).nbytes for found in objects]
            laid[id(entry.form)] = entry.form, form, replicas, sizes
    loads: dict[tuple[int, int], np.ndarray] = {}
    for entry in sorted(stored, key=lambda entry: -max(laid[id(entry.form)][3], default=0)):
        _, entry.form, replicas, sizes = laid[id(entry.form)]
        if replicas > 1:
            load = loads.setdefault((entry.form.ranks, replicas), np.zeros(replicas))
            entry.first = int(load.argmin())
            np.add.at(load, (entry.first + np.arange(len(sizes))) % replicas, sizes)


def choose_layout(entries: Sequence[Entry]) -> str:
    """Pack when there would be thousands of small objects, or over 100,000 of any size."""
    counts: dict[int, int] = {}
    objects = nbytes = 0
    for entry in entries:
        form = entry.form
        if entry.key is None:
            continue
        if id(form) not in counts:
            cuts = form.sharding.cuts(form.spec.shape) if form.sharding else []
            sides = zip(form.space.shape, form.object, strict=True)
            counts[id(form)] = max(prod(map(len, cuts)), prod(-(-n // side) for n, side in sides))
        objects += counts[id(form)]
        nbytes += form.spec.nbytes
    packed = objects > 100_000 or (objects >= 2000 and nbytes < objects << 20)
    return "packed" if packed else "directory"


def writes(entries: Sequence[Entry], rank: int) -> Iterator[Write]:
    """The objects that `rank` writes."""
    known: dict[tuple[int, int], list[tuple[Box, Tile, Shape]]] = {}
    for entry in entries:
        form = entry.form
        if entry.key is None:
            continue
        mine = known.get((id(form), entry.first))
        if mine is None:
            mine = known[id(form), entry.first] = []
            for region in form.regions(rank):
                holders = form.holders(region)
                start = (bisect_left(holders, rank) - entry.first) % len(holders)
                mine += ((region, *found) for found in form.objects(region, start, len(holders)))
        for found in mine:
            yield Write(entry, *found)
