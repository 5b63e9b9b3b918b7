"""Live models under FSDP2, FSDP1 and DDP. Under DDP, each rank restores everything."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from tests.ranks import on_ranks

from . import measure, peers, report
from .measure import Samples
from .report import peak, ratio
from .round_trip import trial
from .states import Shapes, gpt2, local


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


def _on_rank(rank: int, folder: str, repeats: int) -> Samples:
    trials = {}
    for name, wrap in WRAPPERS.items():
        state, tensors = _trained(wrap)
        trials[name] = partial(trial, peers.statetree(state), tensors, folder)
    return measure.interleave(trials, repeats)


def run(folder: str, repeats: int) -> str:
    found = on_ranks(2, _on_rank, folder, repeats, timeout=3600)[0]
    targets = [
        (f"FSDP1's {phase.lower()} in 1.25× FSDP2's", ratio(found, phase, "FSDP1", "FSDP2") <= 1.25)
        for phase in found["FSDP1"]
    ]
    targets.append(("DDP's save as fast as FSDP2's", ratio(found, "Save", "DDP", "FSDP2") <= 1))
    targets.append(("256 MiB a rank", max(peak(found, name) for name in found) <= 256 << 20))
    return report.comparison(found) + report.missed_targets(targets)
