"""Time and peak memory of converting a checkpoint that is far larger than the memory allowed.

python -m benchmarks.convert FOLDER [--mib SIZE]
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import statetree as st
from statetree.arrays.source import Array, Source
from statetree.sharding.box import Box

LEAF = 64 << 20
ALLOWED = (512 << 20) + LEAF


class _Ramp(Source):
    """A leaf that takes no memory: each row holds its own number, counted over all leaves."""

    kind = "torch"

    def __init__(self, number: int) -> None:
        self.spec = st.Spec((LEAF // 4 // 4096, 4096), "float32")
        self._first = number * self.spec.shape[0]

    def read(self, box: Box, into: Array) -> None:
        into[...] = self._first + np.arange(box.offset[0], box.stop[0])[:, None]


def _to_statetree(source: str, path: str) -> None:
    st.save(st.open(source), path)


def _export(to: str, source: str, path: str) -> None:
    st.export(source, path, to)


def _pytorch(source: str, path: str) -> None:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(source, path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())  # as ours do


def _timed(convert: Callable[[str, str], None], source: str, path: str) -> tuple[float, int]:
    started = time.perf_counter()
    convert(source, path)
    seconds = time.perf_counter() - started
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return seconds, int(peak) << 10


# Each step reads what an earlier one wrote: its name, its function, its source and its result.
_STEPS = [
    ("statetree to safetensors", partial(_export, "safetensors"), "first", "safetensors"),
    ("safetensors to statetree", _to_statetree, "safetensors", "second"),
    ("statetree to DCP", partial(_export, "dcp"), "second", "dcp"),
    ("DCP to statetree", _to_statetree, "dcp", "third"),
    ("DCP to `torch.save`", partial(_export, "torch"), "dcp", "ours.pt"),
    ("The same by PyTorch's `dcp_to_torch_save`", _pytorch, "dcp", "theirs.pt"),
]


def measure(folder: str, size: int = 10 * ALLOWED) -> list[tuple[str, float, int]]:
    """Each step's name, seconds and peak resident bytes. The disk must hold twice `size`."""
    leaves = {f"layers.{n}.weight": _Ramp(n) for n in range(max(1, size // LEAF))}
    name, last = [*leaves.items()][-1]
    spawn, rows = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory(dir=folder) as root:
        st.save(leaves, f"{root}/first")
        for number, (title, convert, source, result) in enumerate(_STEPS):
            with ProcessPoolExecutor(1, spawn) as fresh:
                found = fresh.submit(_timed, convert, f"{root}/{source}", f"{root}/{result}")
                rows.append((title, *found.result()))
            saved = st.open(f"{root}/{result}")
            assert len(saved) == len(leaves), title
            assert np.array_equal(saved[name], last.take(Box.whole(last.spec.shape))), title
            for path in Path(root).iterdir():
                if all(path.name != later for _, _, later, _ in _STEPS[number + 1 :]):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
    return rows


def run(folder: str, repeats: int = 1, size: int = 10 * ALLOWED) -> str:
    """The table. Each step runs once, whatever `repeats` says: it is the memory that counts."""
    from .report import mib, missed_targets, table  # imports torch, which the steps must not

    rows = measure(folder, size)
    title = f"{mib(size)} MiB in leaves of {mib(LEAF)} MiB"
    cells = ([name, f"{seconds:.1f}", mib(peak)] for name, seconds, peak in rows)
    targets = ((f"{name} under {mib(ALLOWED)} MiB", peak < ALLOWED) for name, _, peak in rows[:-1])
    return table([title, "Seconds", "Peak MiB of the process"], cells) + missed_targets(targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default=".", help="where the files go meanwhile")
    parser.add_argument("--mib", type=int, default=10 * ALLOWED >> 20, help="the checkpoint's size")
    options = parser.parse_args()
    print(run(options.folder, size=options.mib << 20))
