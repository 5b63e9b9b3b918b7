"""Runs benchmarks and prints their tables. The speed-* ones also update docs/performance.md."""

import argparse
import fnmatch
import os
import tempfile
from collections.abc import Callable
from functools import partial

from . import (
    convert,
    incremental,
    inspection,
    layouts,
    planner,
    report,
    reshard,
    round_trip,
    scale,
    speed,
    surgery,
    wrappers,
)
from .states import WORK

BENCHMARKS: dict[str, Callable[[str, int], str]] = {
    "speed-gpt2": speed.gpt2,
    "speed-small": speed.small,
    "speed-training": speed.training,
    "incremental": incremental.run,
    **{
        f"{work}-{ranks}-{place}": partial(round_trip.run, work, ranks, place)
        for place in ("disk", "s3")
        for work in WORK
        for ranks in (1, 2, 4)
    },
    "reshard-2-3": partial(reshard.other_ranks, 2, 3, 0),
    "reshard-4-1": partial(reshard.other_ranks, 4, 1, 0),
    "reshard-columns": partial(reshard.other_ranks, 2, 2, 1),
    "ten-rows": reshard.ten_rows,
    "wrappers": wrappers.run,
    "inspection": inspection.run,
    "surgery": surgery.run,
    "convert": convert.run,
    "layouts": layouts.small_leaves,
    "sizes": layouts.sizes,
    "planner": planner.run,
    "scale": scale.run,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="globs; by default those that the page shows")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default="build", help="on the disk to measure")
    parser.add_argument("--dry", action="store_true", help="print, and leave the page as it is")
    options = parser.parse_args()
    shown = [name for name in BENCHMARKS if f"<!-- {name} -->" in report.PAGE.read_text()]
    chosen = [fnmatch.filter(BENCHMARKS, glob) for glob in options.names or shown]
    if not all(chosen):
        parser.error(f"the benchmarks are: {', '.join(BENCHMARKS)}")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu")
    os.makedirs(options.folder, exist_ok=True)
    for name in sum(chosen, []):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            text = BENCHMARKS[name](os.path.abspath(folder), options.repeats)
        print(f"{name}\n{text}", flush=True)
        if name in shown and not options.dry:
            report.publish(name, text)


if __name__ == "__main__":
    main()
