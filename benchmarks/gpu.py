"""The stall, the save and the restore of one GPU's state, beside DCP and a bare copy."""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import async_save

import statetree as st

from . import measure, peers, report
from .measure import Sample, Samples
from .peers import Peer
from .states import Shapes, gpt2

PHASES = ("First stall", "Later stall", "Save", "Restore")


@dataclass
class Training:
    """A model and its fused AdamW after one step."""

    device: torch.device
    model: nn.Module
    optimizer: torch.optim.Optimizer

    @staticmethod
    def of(shapes: Shapes, device: torch.device) -> "Training":
        model = nn.ParameterList(torch.randn(shape, device=device) for shape in shapes.values())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        return Training(device, model, optimizer)

    def tree(self) -> dict[str, Any]:
        return {"model": self.model, "optim": self.optimizer}

    def tensors(self) -> dict[str, torch.Tensor]:
        """As they are now, since a restore may replace some."""
        found = {}
        for name, parameter in self.model.named_parameters():
            found[f"model.{name}"] = parameter.detach()
            found |= {f"{key}.{name}": x for key, x in self.optimizer.state[parameter].items()}
        return found

    def timed(self, work: Callable[[], object]) -> Sample:
        """Until the device has also finished what `work` queued."""
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        started = time.perf_counter()
        work()
        synchronize()
        return Sample(time.perf_counter() - started, memory=0, read=0)

    def timed_restore(self, restore: Callable[[], object]) -> Sample:
        """Time `restore` into wiped tensors, and see that their values are back."""
        expected = {name: tensor.clone() for name, tensor in self.tensors().items()}
        for tensor in self.tensors().values():
            tensor.zero_()
        found = self.timed(restore)
        if not all(torch.equal(x, expected[name]) for name, x in self.tensors().items()):
            raise AssertionError(f"{restore} gave other values than were saved")
        return found


@dataclass
class Contender:
    peer: Callable[[], Peer]
    start: Callable[[str], Any]  # a background save, which gives its future


def _statetree(state: Training) -> Contender:
    return Contender(lambda: peers.statetree(state.tree()), partial(st.save_async, state.tree()))


def _dcp(state: Training, threads: int, pinned: bool) -> Contender:
    """DCP gets a flat dict of tensors, which spares it the work of `get_state_dict`."""
    # The writer keeps the pinned buffers, so one serves all saves. `checkpoint_id` points it anew.
    writer = FileSystemWriter("", thread_count=threads, cache_staged_state_dict=pinned)
    return Contender(
        lambda: peers.distributed_checkpoint(state.tensors(), threads),
        lambda path: async_save(state.tensors(), checkpoint_id=path, storage_writer=writer),
    )


def _stall(state: Training, contender: Contender, path: str) -> Sample:
    futures = []
    found = state.timed(lambda: futures.append(contender.start(path)))
    futures[0].result()
    state.timed_restore(partial(contender.peer().restore, path))
    measure.remove(path)
    return found


def _round(state: Training, contender: Contender, path: str) -> dict[str, Sample]:
    found = {"Later stall": _stall(state, contender, path)}
    found["Save"] = state.timed(partial(contender.peer().save, path))
    measure.cache(path)
    found["Restore"] = state.timed_restore(partial(contender.peer().restore, path))
    measure.remove(path)
    return found


def _bare_copy(state: Training, rounds: int) -> dict[str, list[Sample]]:
    """The limit: to pinned memory and back, with no disk. The first copy also allocates."""
    tensors, host = list(state.tensors().values()), list[torch.Tensor]()
    sizes = [tensor.numel() for tensor in tensors]

    def out() -> None:
        if not host:
            host.extend(torch.empty(sum(sizes), pin_memory=tensors[0].is_cuda).split(sizes))
        for slot, tensor in zip(host, tensors, strict=True):
            slot.copy_(tensor.view(-1), non_blocking=True)

    def back() -> None:
        for slot, tensor in zip(host, tensors, strict=True):
            tensor.view(-1).copy_(slot, non_blocking=True)

    return {
        "First stall": [state.timed(out)],
        "Later stall": [state.timed(out) for _ in range(rounds)],
        "Restore": [state.timed_restore(back) for _ in range(rounds)],
    }


def _measure(state: Training, path: str, rounds: int, seconds: float) -> Samples:
    deadline = time.monotonic() + seconds
    small = Training.of({"weight": (8, 8)}, state.device)
    for peer in (peers.statetree(small.tree()), peers.distributed_checkpoint(small.tensors())):
        peer.save(path)  # so that no figure holds the time of an import
        peer.restore(path)
        measure.remove(path)
    is_gpu = state.device.type == "cuda"
    contenders = {
        report.OURS: _statetree(state),
        "DCP": _dcp(state, threads=1, pinned=False),
        "DCP, 4 threads" + ", pinned cache" * is_gpu: _dcp(state, threads=4, pinned=is_gpu),
    }
    # Before DCP, which may leave pinned memory in torch's cache.
    bare = _bare_copy(state, rounds)
    found = {name: {"First stall": [_stall(state, c, path)]} for name, c in contenders.items()}
    for _ in range(rounds):
        started = time.monotonic()
        for name, contender in contenders.items():
            for phase, sample in _round(state, contender, path).items():
                found[name].setdefault(phase, []).append(sample)
        if 2 * time.monotonic() - started > deadline:  # another round would end too late
            break
    return found | {"Bare copy" + " to pinned memory" * is_gpu: bare}


def _cell(samples: list[Sample]) -> str:
    middle, seconds = measure.median(samples), [each.seconds for each in samples]
    spread = f" ±{(max(seconds) - min(seconds)) / 2 / middle:.0%}" * (len(seconds) > 1)
    return f"{middle * 1000:,.1f}{spread}"


def _text(state: Training, found: Samples) -> str:
    tensors, rounds = state.tensors().values(), len(found[report.OURS]["Save"])
    rows = [
        [name, *(_cell(phases[phase]) if phase in phases else "" for phase in PHASES)]
        for name, phases in found.items()
    ]
    rehearsal = "A rehearsal on the CPU: these figures say nothing about a GPU.\n"
    return rehearsal * (state.device.type == "cpu") + (
        f"GPT-2 with fused AdamW: {sum(x.nbytes for x in tensors) / 1e6:,.0f} MB in {len(tensors)} "
        "tensors, one process. Saves are durable, and restores come from the page cache.\n\n"
        + report.table([f"ms, median of {rounds}", *PHASES], rows)
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a small state, on the CPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=80, help="fewer rounds if it takes longer")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--output", type=Path, help="a file that gets the table too")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --rehearse runs the same code on the CPU.")
    warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint")
    # DCP's async_save wants a group with a CPU backend.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    device = torch.device("cpu" if options.rehearse else "cuda")
    state = Training.of(gpt2(16, 2) if options.rehearse else gpt2(), device)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        found = _measure(state, f"{folder}/ckpt", options.repeats, options.seconds)
    dist.destroy_process_group()
    print(text := _text(state, found), end="")
    if options.output:
        options.output.write_text(text)


if __name__ == "__main__":
    main()
