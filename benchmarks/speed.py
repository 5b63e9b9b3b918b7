"""The headline figures: statetree beside DCP at its best setting, and beside the hardware's limit.

Each function measures one table of docs/performance.md.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import _async_process_executor
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import statetree as st
from tests.ranks import on_ranks

from . import measure, report
from .measure import Sample, Samples
from .peers import PEERS
from .report import OURS, best_dcp, ratio
from .round_trip import DCPS, checked_restore, trial, warm_up
from .states import WORK, Shapes, State, build, local

Start = Callable[[str], Future[object]]  # starts a background save to a path

COPY = "plain copies"
REUSED, PROCESS = "DCP, reused buffers", "DCP, in a process"
SAVE, WARM, COLD, STALL = "Save", "Restore, warm", "Restore, cold", "Stall"
FIRST, REPEATED = "First", "Repeated"


def _background(name: str, state: State) -> Start:
    if name == OURS:
        return partial(st.save_async, state)
    options: dict[str, object] = {"process_group": dist.new_group()}
    if name in (REUSED, PROCESS):
        options["async_stager"] = DefaultStager(
            StagingOptions(
                use_pinned_memory=False,
                use_shared_memory=name == PROCESS,
                use_async_staging=False,
                use_non_blocking_copy=False,
            )
        )
    if name == PROCESS:
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        torch.multiprocessing.set_sharing_strategy("file_system")  # not a descriptor for each leaf
        options["async_checkpointer_type"] = AsyncCheckpointerType.PROCESS
    return lambda path: dcp.async_save(state, checkpoint_id=path, **options)


def _copier(tensors: list[torch.Tensor]) -> Callable[[], None]:
    """The least that a background save can do: copy each tensor into memory that is ready."""
    pairs = [(tensor.clone(), tensor) for tensor in tensors]

    def copy() -> None:
        for target, tensor in pairs:
            target.copy_(tensor)

    return copy


def _stall(start: Start, path: str) -> dict[str, Sample]:
    futures: list[Future[object]] = []
    found = measure.sample(lambda: futures.append(start(path)))
    futures[0].result()
    measure.remove(path)
    return {STALL: found}


def _on_rank(
    rank: int, shapes: Shapes, folder: str, repeats: int, dcp_repeats: int, cold: bool
) -> Samples:
    names, path = [OURS, "raw", *DCPS], f"{folder}/ckpt"
    warm_up(names, folder)
    _stall(_background("DCP", build({"w": (8, 8)})), path)
    state = build(shapes)
    tensors = [local(tensor) for tensor in state.values()]
    trials = {n: partial(trial, PEERS[n](state), tensors, folder, cold=cold) for n in names}
    limits = dict.fromkeys([*DCPS, REUSED], dcp_repeats)
    found = measure.interleave(trials, repeats, limits)

    starts = {name: _background(name, state) for name in (OURS, "DCP", REUSED)}
    for name in (OURS, REUSED):  # these two keep their buffers, so a repeated save is quicker
        _stall(starts[name], path)
    copy = _copier(tensors)
    trials = {name: partial(_stall, start, path) for name, start in starts.items()}
    trials[COPY] = lambda: {STALL: measure.sample(copy)}
    for name, phases in measure.interleave(trials, max(repeats, 5), limits).items():
        found.setdefault(name, {}).update(phases)
    starts[OURS](path).result()
    checked_restore(partial(st.restore, state, path), tensors)
    return found


def _over(found: Samples, phase: str, base: str, limit: float, what: str) -> report.Target:
    times = ratio(found, phase, OURS, base)
    return f"{what} in {limit:g}× {base} ({times:.2f}×)", times <= limit


def _faster(found: Samples, phase: str, least: float, what: str) -> report.Target:
    times = ratio(found, phase, best_dcp(found, phase))
    return f"{what} {least:g}× as fast as DCP ({times:.2f}×)", times >= least


def gpt2(folder: str, repeats: int, shapes: Shapes | None = None) -> str:
    work = shapes or WORK["gpt2"](), folder, repeats, repeats, True
    found = on_ranks(2, _on_rank, *work, timeout=3600)[0]
    rows = {
        "Save GPT-2, durably": SAVE,
        "Restore GPT-2 from the page cache": WARM,
        "Restore GPT-2 from a cold disk": COLD,
        "Stall of a background save of GPT-2": STALL,
    }
    targets = [_faster(found, SAVE, 1, "save"), _over(found, SAVE, "raw", 1.25, "save")]
    targets += [_faster(found, phase, 1.8, phase.lower()) for phase in (WARM, COLD, STALL)]
    return report.headline("GPT-2 small with Adam, 1.5 GB, 2 ranks", found, rows, targets)


def small(folder: str, repeats: int, shapes: Shapes | None = None) -> str:
    # DCP needs two minutes for each round of this, so it gets a third of the rounds.
    work = shapes or WORK["small"](), folder, repeats, max(1, repeats // 3), False
    found = on_ranks(2, _on_rank, *work, timeout=3600)[0]
    rows = {
        "Save 20,000 small DTensors": SAVE,
        "Restore 20,000 small DTensors": WARM,
        "Stall of a background save of 20,000": STALL,
    }
    targets = [_faster(found, SAVE, 10, "save"), _faster(found, WARM, 10, "restore")]
    targets.append(_over(found, STALL, COPY, 2, "stall"))
    return report.headline("20,000 DTensors of 16 kB, 2 ranks", found, rows, targets)


def _train(until: Callable[[], bool]) -> tuple[int, float]:
    """Run steps of small operations, each of which needs the GIL. Returns steps and seconds."""
    x, steps, started = torch.ones(16, 16), 0, time.perf_counter()
    while not until():
        for _ in range(10):
            (x @ x).add_(1).relu_()
        steps += 1
    return steps, time.perf_counter() - started


def _seconds_per_step() -> float:
    stop = time.perf_counter() + 0.5
    steps, seconds = _train(lambda: time.perf_counter() > stop)
    return seconds / steps


def _time_lost(start: Start, path: str) -> Sample:
    """The time from the call to the end of the save, less what the steps in it take undisturbed."""
    before, started = _seconds_per_step(), time.perf_counter()
    future = start(path)
    steps, _ = _train(future.done)
    seconds = time.perf_counter() - started
    future.result()
    lost = seconds - steps * (before + _seconds_per_step()) / 2
    measure.remove(path)
    return Sample(lost, 0, 0)


def _in_new_process(
    rank: int, name: str, leaves: int, path: str, repeats: int
) -> dict[str, list[Sample]]:
    state = {f"layer{i // 200}.expert{i % 200}.w": torch.randn(64, 64) for i in range(leaves)}
    if name == COPY:
        copy = _copier(list(state.values()))
        return dict.fromkeys((FIRST, REPEATED), [measure.sample(copy) for _ in range(5)])
    _stall(_background(name, {"w": torch.ones(8)}), path)  # imports are not measured
    start = _background(name, state)
    first, *repeated = (_time_lost(start, path) for _ in range(1 + repeats))
    # DCP has no public way to stop its process, which would otherwise end with a traceback.
    _async_process_executor._CHECKPOINT_PROCESS = None
    return {FIRST: [first], REPEATED: repeated}


def training(folder: str, repeats: int, leaves: int = 10_000) -> str:
    found: Samples = {}
    for name in (OURS, COPY, REUSED, PROCESS, *[OURS] * (repeats - 1)):
        work = name, leaves, f"{folder}/ckpt", repeats
        for phase, samples in on_ranks(1, _in_new_process, *work, timeout=3600)[0].items():
            found.setdefault(name, {}).setdefault(phase, []).extend(samples)
    if any(measure.median(each) <= 0 for phases in found.values() for each in phases.values()):
        raise RuntimeError("The loop's own speed varied by more than a save takes. Run this again.")
    rows = {
        "Training time lost to the first background save": FIRST,
        "Training time lost to a repeated background save": REPEATED,
    }
    targets = [_over(found, phase, COPY, 5, f"{phase.lower()} save") for phase in rows.values()]
    return report.headline("10,000 tensors of 16 kB, one process", found, rows, targets)
