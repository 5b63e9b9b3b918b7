"""What a training loop sees: live wrappers, and the stall of a background save."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import statetree as st
from tests.ranks import on_ranks

from . import measure, peers, report
from .measure import Sample, Samples
from .report import OURS, peak, ratio
from .round_trip import checked_restore, trial
from .states import WORK, Shapes, build, gpt2, local


class Block(nn.Module):
    """Parameters of real shapes, with just enough of a forward pass to give them gradients."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.weights = nn.ParameterList(map(torch.randn, shapes.values()))

    def forward(self, total: torch.Tensor) -> torch.Tensor:
        return total + sum(weight.square().mean() for weight in self.weights)


def _fsdp2(model: nn.Sequential) -> nn.Module:
    for block in (*model, model):
        fully_shard(block)
    return model


WRAPPERS: dict[str, Callable[[nn.Sequential], nn.Module]] = {
    "FSDP2": _fsdp2,
    "FSDP1": partial(
        FullyShardedDataParallel,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        device_id=torch.device("cpu"),
    ),
    "DDP": nn.parallel.DistributedDataParallel,
}


def _trained(wrap: Callable[[nn.Sequential], nn.Module]) -> tuple[Any, list[torch.Tensor]]:
    torch.manual_seed(0)
    layers = itertools.groupby(gpt2().items(), lambda item: item[0].split(".")[:2])
    model = wrap(nn.Sequential(*(Block(dict(shapes)) for _, shapes in layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.zeros(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    moments = [m for state in optimizer.state.values() for m in state.values() if m.ndim]
    return {"model": model, "optim": optimizer}, list(map(local, [*model.parameters(), *moments]))


def _wrappers(rank: int, folder: str, repeats: int) -> Samples:
    trials = {}
    for name, wrap in WRAPPERS.items():
        state, tensors = _trained(wrap)
        trials[name] = partial(trial, peers.statetree(state), tensors, folder)
    return measure.interleave(trials, repeats)


def wrappers(folder: str, repeats: int) -> str:
    found = on_ranks(2, _wrappers, folder, repeats, timeout=3600)[0]
    targets = [
        (f"FSDP1's {phase.lower()} in 1.25× FSDP2's", ratio(found, phase, "FSDP1", "FSDP2") <= 1.25)
        for phase in found["FSDP1"]
    ]
    targets.append(("DDP's save as fast as FSDP2's", ratio(found, "Save", "DDP", "FSDP2") <= 1))
    targets.append(("256 MiB a rank", max(peak(found, name) for name in found) <= 256 << 20))
    return report.comparison(found) + report.verdict(targets)


def _stalls(rank: int, folder: str, repeats: int) -> tuple[Samples, int]:
    state = build(WORK["gpt2"]())
    tensors = [local(tensor) for tensor in state.values()]
    ready = [tensor.clone() for tensor in tensors]
    path, group = f"{folder}/ckpt", dist.new_group()

    def copy() -> None:
        for target, tensor in zip(ready, tensors, strict=True):
            target.copy_(tensor)

    def stall(start: Callable[[], Any], restore: Callable[[str], object]) -> dict[str, Sample]:
        futures: list[Future[Any]] = []
        found = measure.sample(lambda: futures.append(start()))
        futures[0].result()
        checked_restore(partial(restore, path), tensors)
        measure.remove(path)
        return {"Stall": found._replace(read=0, memory=0)}

    whole = measure.sample(lambda: st.save_async(state, path).result())
    measure.remove(path)
    trials = {
        OURS: partial(stall, lambda: st.save_async(state, path), partial(st.restore, state)),
        "plain copy": lambda: {"Stall": measure.sample(copy)._replace(read=0, memory=0)},
        "DCP `async_save`": partial(
            stall,
            lambda: dcp.async_save(state, checkpoint_id=path, process_group=group),
            peers.distributed_checkpoint(state).restore,
        ),
    }
    return measure.interleave(trials, repeats), whole.memory - sum(t.nbytes for t in tensors)


def background(folder: str, repeats: int) -> str:
    found, extra = on_ranks(2, _stalls, folder, repeats, timeout=3600)[0]
    over_copy = ratio(found, "Stall", OURS, "plain copy")
    targets = [
        (f"1.15× a plain copy ({over_copy:.2f}×)", over_copy <= 1.15),
        ("less than DCP's", ratio(found, "Stall", "DCP `async_save`") > 1),
        ("one copy plus 512 MiB", extra <= 512 << 20),
    ]
    memory = (
        f"\nA whole background save holds one copy of the share plus {report.mib(extra)} MiB.\n"
    )
    return report.comparison(found) + memory + report.verdict(targets)
