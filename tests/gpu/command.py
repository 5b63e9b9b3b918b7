"""`make test-gpu`: the tests of this folder and a benchmark, in bounded time, with one report.

It works on a copy of the checkout, and puts the packages that are missing beside that, so the
Python that runs it stays as it was. This file uses only the standard library.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from tests.gpu import outcomes
from tests.gpu.wheels import PYPROJECT, ROOT, install_missing

LOGS = ROOT / "build/gpu"
PACKAGES = ["numpy", "tensorstore", "zarr", "optree", "ml_dtypes", "fastcrc", "xxhash", "torchao"]


class Stage(NamedTuple):
    title: str
    tests: str | None  # for pytest's -k; None for the benchmark
    seconds: int  # at most, so that a hang in one stage leaves time for the next
    may_all_skip: bool = False


GPU = [
    Stage("One process", "cuda and not cuda-nccl and not cuda-gloo", 90),
    Stage("NCCL, a rank for each GPU", "cuda-nccl", 200),
    Stage("Benchmark", None, 130),
    Stage("Two ranks on one GPU, over gloo", "cuda-gloo", 240, may_all_skip=True),
]
REHEARSAL = [
    Stage("One process on the CPU", "cpu and not cpu-gloo", 90),
    Stage("Two CPU ranks, over gloo", "cpu-gloo", 200),
    Stage("Benchmark", None, 130),
]


@dataclass
class Runner:
    checkout: Path
    environ: dict[str, str]
    deadline: float

    def python(self, name, arguments, seconds):
        """The exit code, or None if the time ran out; and the output, which is also logged."""
        seconds = min(seconds, self.deadline - time.monotonic())
        if seconds <= 0:
            return None, ""
        with open(file := LOGS / f"{name}.log", "w") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.checkout,
                env=self.environ | {outcomes.RECORD: str(LOGS / f"{name}.jsonl")},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any ranks that it left
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
        return code, file.read_text(errors="replace")


def copy_checkout(to):
    """As pip would install it, with the bridges inside the package, but with nothing to build."""
    folders = {"tests": "tests", "benchmarks": "benchmarks"}
    for package, folder in (PYPROJECT["tool"]["setuptools"]["package-dir"] | folders).items():
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, to / package.replace(".", "/"), ignore=ignore)
    shutil.copy(ROOT / "pyproject.toml", to)


def environment(work, rehearse):
    path = [work / "checkout", work / "site-packages", os.environ.get("PYTHONPATH")]
    environ = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "PYTHONPYCACHEPREFIX": str(work / "bytecode"),  # not into the installed packages
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
    }
    if os.path.exists("/sys/class/net/lo"):  # the host's own name may not resolve
        environ["GLOO_SOCKET_IFNAME"] = "lo"
    return environ | ({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {})


def commit():
    try:
        describe = ["git", "-C", ROOT, "describe", "--always", "--dirty"]
        return subprocess.check_output(describe, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.SubprocessError):
        return "an unknown commit"


def versions(site):
    found = (metadata.distributions(name=name, path=[str(site), *sys.path]) for name in PACKAGES)
    return ", ".join(f"{x.name} {x.version}" for each in found if (x := next(iter(each), None)))


def run_stage(runner, stage, name, rehearse):
    """Whether it succeeded, its part of the report, and its tests' outcomes."""
    work = runner.checkout.parent
    if stage.tests:
        arguments = ["-m", "pytest", "tests/gpu", "-k", stage.tests, "-v", "--tb=short"]
        arguments += ["--timeout=75"]  # before the stage's own limit, to show where it hung
        arguments += ["-p", "pytest_timeout", "-p", outcomes.__name__, f"--basetemp={work / name}"]
    else:
        arguments = ["-m", "benchmarks.gpu", f"--folder={work}", *["--rehearse"] * rehearse]
        arguments += [f"--output={LOGS / 'figures.md'}"]
    print(f"{stage.title} ...", file=sys.stderr, flush=True)
    started = time.monotonic()
    code, output = runner.python(name, arguments, stage.seconds)
    results = outcomes.read(LOGS / f"{name}.jsonl")
    seen = {outcome for outcome, _ in results.values()}
    lines = [f"\n{stage.title} ({time.monotonic() - started:.0f} s)"]
    if stage.tests:
        lines = [f"{lines[0]}: {outcomes.counts(results)}", *outcomes.listing(results)]
    elif code == 0:
        lines.append((LOGS / "figures.md").read_text().rstrip())
    if code is None:
        lines.append("  STOPPED: its time ran out.")
    elif code and (code != 1 or "FAILED" not in seen):
        lines += [f"  ENDED with exit code {code}:", *(f"  {x}" for x in outcomes.shorten(output))]
    return code == 0 and (not stage.tests or stage.may_all_skip or "passed" in seen), lines, results


def run(work, options):
    started = time.monotonic()
    copy_checkout(work / "checkout")
    environ = environment(work, options.rehearse)
    runner = Runner(work / "checkout", environ, started + options.seconds)
    probe = ["-W", "ignore", "-m", "tests.gpu.machine", *["--rehearse"] * options.rehearse]
    code, machine = runner.python("machine", probe, 90)
    if code != 0:
        sys.exit(machine.strip() if code else "Importing torch and looking for a GPU hung.")
    added = install_missing(options.wheels.resolve(), work / "site-packages", environ)
    report = [
        f"statetree at {commit()}" + ": A REHEARSAL ON THE CPU, with no GPU" * options.rehearse,
        machine.strip(),
        versions(work / "site-packages"),
        f"Added for this run: {', '.join(x.partition('==')[0] for x in added) or 'nothing'}",
    ]
    passed, everything = True, {}
    for number, stage in enumerate(REHEARSAL if options.rehearse else GPU, 1):
        succeeded, lines, results = run_stage(runner, stage, f"stage{number}", options.rehearse)
        passed, everything = passed and succeeded, everything | results
        report += lines
    report += outcomes.failures(everything)
    verdict = ("PASSED" if passed else "FAILED") + " as a rehearsal" * options.rehearse
    report.append(
        f"\n{verdict} in {time.monotonic() - started:.0f} s: {outcomes.counts(everything)}"
    )
    return passed, "\n".join(["```", *report, "```\n"])


def main():
    parser = argparse.ArgumentParser("make test-gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--wheels", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true", help="run it all on the CPU")
    parser.add_argument("--seconds", type=float, default=540, help="the limit for the whole")
    options = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the ranks are stopped too
        signal.signal(number, lambda *_: sys.exit("Stopped by a signal."))
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir(parents=True)
    # Not in /tmp, which may be memory rather than a disk.
    with tempfile.TemporaryDirectory(dir=LOGS, ignore_cleanup_errors=True) as work:
        passed, report = run(Path(work), options)
    (LOGS / "report.txt").write_text(report)
    print(f"The logs and this report are in {LOGS.relative_to(ROOT)}.\n", file=sys.stderr)
    print(report, end="")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
