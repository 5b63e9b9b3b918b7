"""Looking into a checkpoint: statistics, opening, and how soon the commands answer."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import statetree as st
from tests.ranks import on_ranks

from . import measure, report
from .measure import Sample, Samples
from .states import WORK, build


def _save(rank: int, folder: str) -> None:
    for work in ("gpt2", "small"):
        st.save(build(WORK[work]()), f"{folder}/{work}")


def _timed(function: Callable[[str], object], path: str) -> dict[str, Sample]:
    return {"Time": measure.sample(partial(function, path))}


def _statistics(rank: int, folder: str, repeats: int) -> Samples:
    functions = {"`load`": st.load, "`stats`": st.stats, "`verify`": st.verify}
    trials = {name: partial(_timed, each, f"{folder}/gpt2") for name, each in functions.items()}
    return measure.interleave(trials, repeats)


def _process(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


def run(folder: str, repeats: int) -> str:
    on_ranks(2, _save, folder)
    compileall.compile_dir(os.path.dirname(st.__file__), quiet=1)  # as installing a wheel does
    found = on_ranks(1, _statistics, folder, repeats)[0]
    targets = [
        ("`stats` in 3× a load", report.ratio(found, "Time", "`stats`", "`load`") <= 3),
        ("`stats` in 512 MiB", report.peak(found, "`stats`") < 512 << 20),
    ]
    commands = {
        "`import statetree`": (["-c", "import statetree"], 0.3),
        "`statetree ls`, GPT-2 with Adam": (["-m", "statetree", "ls", f"{folder}/gpt2"], 1),
        "`st.open`, 20,000 leaves": (["-c", f"import statetree as s; s.open('{folder}/small')"], 1),
    }
    rows = []
    for name, (arguments, limit) in commands.items():
        seconds = statistics.median(_process(arguments) for _ in range(repeats))
        rows.append([name, f"{seconds:.2f}"])
        targets.append((f"{name} in {limit} s", seconds < limit))
    processes = report.table(["A new process, start to end", "Seconds"], rows)
    return f"{report.comparison(found)}\n{processes}{report.missed_targets(targets)}"
