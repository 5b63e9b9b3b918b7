"""Incremental saves beside full ones: their time, and what five steps take on the disk."""

import os
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

import statetree as st
from tests.ranks import on_ranks

from . import measure, report
from .measure import Sample, Samples
from .report import ratio
from .round_trip import checked_restore
from .states import WORK, Shapes, State, build, local

FULL, FROZEN, CHANGED, SAVE = "full", "frozen", "changed", "Save"


class Sizes(NamedTuple):
    first_on_disk: int
    on_disk: int
    in_files: int


def _on_disk(*folders: str) -> int:
    """In blocks, as `du` counts: folders too, and a file with several names once."""
    walked = (each for folder in folders for each in os.walk(folder))
    found = (os.stat(f"{top}/{name}") for top, _, files in walked for name in (".", *files))
    return 512 * sum({status.st_ino: status.st_blocks for status in found}.values())


def _in_files(folder: str) -> int:
    """The lengths of the files, and of one with several names once."""
    return sum({x.st_ino: x.st_size for x in map(os.stat, measure.files(folder))}.values())


def _save(state: State, changing: list[torch.Tensor], path: str, base: str | None) -> Sample:
    for tensor in changing:
        tensor += 1
    return measure.sample(partial(st.save, state, path, base=base))


def _five_steps(state: State, changing: list[torch.Tensor], folder: str) -> Sizes:
    for step in range(5):
        _save(state, changing, f"{folder}/{step}", f"{folder}/{step - 1}")
    checked_restore(partial(st.restore, state, f"{folder}/4"), list(map(local, state.values())))
    sizes = Sizes(_on_disk(f"{folder}/0"), _on_disk(folder), _in_files(folder))
    dist.barrier()
    measure.remove(folder)
    return sizes


def _on_rank(rank: int, shapes: Shapes, folder: str, repeats: int) -> tuple[Samples, list[float]]:
    state = build(shapes)
    tensors = list(map(local, state.values()))
    total = sum(tensor.nbytes for tensor in state.values())
    trained: list[torch.Tensor] = []
    for tensor in reversed(state.values()):
        if sum(each.nbytes for each in trained) + tensor.nbytes <= total // 100:
            trained.append(tensor)
    changed, some = sum(each.nbytes for each in trained), list(map(local, trained))
    frozen = _five_steps(state, some, f"{folder}/frozen")

    def trial(changing: list[torch.Tensor], incremental: bool) -> dict[str, Sample]:
        base, path = f"{folder}/base", f"{folder}/next"
        st.save(state, base, base=base)
        measure.touch_memory(sum(tensor.nbytes for tensor in tensors))
        found = _save(state, changing, path, base if incremental else None)
        measure.remove(path)
        measure.remove(base)
        return {SAVE: found}

    settings = {FULL: (some, False), FROZEN: (some, True), CHANGED: (tensors, True)}
    found = measure.interleave({k: partial(trial, *x) for k, x in settings.items()}, repeats)
    small = build({f"w{i}": (32, 32) for i in range(3000)})
    one = _five_steps(small, [local(small["w1500"])], f"{folder}/small")
    least = total + 4 * changed
    return found, [frozen.on_disk / least, frozen.in_files / least, one.on_disk / one.first_on_disk]


def run(folder: str, repeats: int, shapes: Shapes | None = None) -> str:
    work = shapes or WORK["gpt2"](), folder, max(repeats, 5)
    found, (frozen, in_files, small) = on_ranks(2, _on_rank, *work, timeout=3600)[0]
    rows = [
        (
            "Disk for five steps, 99% frozen",
            "the frozen bytes once, plus the changed",
            frozen,
            1.02,
        ),
        ("The same, by the files' lengths", "the same", in_files, 1.02),
        ("Time of such a save", "a full save", ratio(found, SAVE, FROZEN, FULL), 0.2),
        ("Time when everything changed", "a full save", ratio(found, SAVE, CHANGED, FULL), 1.1),
        ("Disk for five steps of 3,000 leaves of 4 kB, one changing", "one step", small, 2.5),
    ]
    head = ["Incremental saves of 1.5 GB, 2 ranks", "Over", "Measured", "Target"]
    lines = [[work, over, f"{times:.3f}×", f"≤ {most:g}×"] for work, over, times, most in rows]
    targets = [(f"{work.lower()} ({times:.2f}×)", times <= most) for work, _, times, most in rows]
    return report.table(head, lines) + report.missed_targets(targets)
