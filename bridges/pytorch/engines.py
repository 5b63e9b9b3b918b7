"""DeepSpeed's engine, as the tree `{"model", "optim", "global_steps", ...}`; and its bare module.

"model" holds the master weights, since those are what the engine trains. They and the optimizer's
state are flat parameters, which are read and filled as FSDP1's are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer as TorchOptimizer

from statetree.extend import (
    Group,
    Live,
    LiveModel,
    Matcher,
    OptimizerState,
    Owners,
    Path,
    SelfMatching,
    StateTreeError,
    Step,
    children,
    is_keyed,
    shown,
    walk,
)

from ..layouts import ENGINE_COUNTERS, LOSS_SCALER_FIELDS
from . import partitions
from .flat import Unit
from .flat_modules import FlatModule
from .flat_optimizers import FlatOptimizer
from .modules import Module
from .optimizers import Optimizer
from .partitions import Partitions
from .tensors import is_partitioned

_NO_COUNTERS = "The source lacks these counters of DeepSpeed's engine, so they stay as they are"
_STALE_MASTERS = (
    "is trained by a DeepSpeed engine, whose next step would put its own master weights back. "
    'Restore the engine instead, as in restore(engine, {"model": weights}, only="model"), or '
    "restore the module before deepspeed.initialize"
)


class Engine(SelfMatching):
    def __init__(self, engine: Any) -> None:
        self.engine = engine
        with partitions.known_version():
            found = partitions.partitions_of(engine)
            units = found.units
            self.model = EngineModel(engine.module, units) if units else Module(engine.module)
            self.parts: dict[str, Any] = {"model": Part(self.model)}
            if found.optimizer is not None:
                self.parts["optim"] = Part(_open_optimizer(engine, found, self._owners))
            self.loss_scaler = scaler = partitions.loss_scaler(engine)
            others = {
                "scheduler": engine.lr_scheduler,
                "scaler": partitions.grad_scaler(engine),
                "loss_scaler": scaler and {key: getattr(scaler, key) for key in LOSS_SCALER_FIELDS},
            }
            self.parts |= {key: value for key, value in others.items() if value is not None}
            self.parts |= {key: getattr(engine, key) for key in ENGINE_COUNTERS}
        self.state = Group(
            {k: v.live.state if isinstance(v, Part) else v for k, v in self.parts.items()}
        )

    def _owners(self) -> Sequence[tuple[Path, Any]]:
        return [(("model",), self.model.state)]

    def match(self, matcher: Matcher, source: Any, path: Path) -> Step | None:
        if not is_keyed(source):
            matcher.other_type(self.state, source, path, "a DeepSpeed engine")
            return None
        if self._lacks_ranks(matcher) and matcher.selected(self.state["model"], (*path, "model")):
            matcher.report.misshapen[shown(path)] = (
                "is a DeepSpeed engine, whose ranks exchange their weights after a restore. Call "
                "restore on all of them, without collective=False or group="
            )
            return None
        # Another wrapper keeps no such counters, and training goes on the same without them.
        saved, parts = children(source) or {}, dict(self.parts)
        for key in (key for key in ENGINE_COUNTERS if key not in saved):
            del parts[key]
            if (*path, key) in matcher.selection:
                matcher.warn(_NO_COUNTERS, (*path, key))
        return matcher.match(parts, source, path)

    def _lacks_ranks(self, matcher: Matcher) -> bool:
        if matcher.pure or not isinstance(self.model, EngineModel):
            return False
        count = torch.distributed.get_world_size()
        return count > 1 and (matcher.is_alone or matcher.world_size != count)

    def put(self, state: Mapping[str, Any]) -> Any:
        for key in state.keys() & ENGINE_COUNTERS:
            setattr(self.engine, key, state[key])
        for key in state.get("loss_scaler", {}).keys() & LOSS_SCALER_FIELDS:
            setattr(self.loss_scaler, key, state["loss_scaler"][key])
        return self.engine


class Part:
    """Stands for a part of an engine while that is matched, since it has been opened already."""

    def __init__(self, live: Live) -> None:
        self.live = live


class EngineModel(FlatModule):
    is_filled = False

    def changed(self) -> None:
        self.is_filled = True

    def exchange(self) -> None:
        if self.is_filled:
            super().changed()


class EngineOptimizer(FlatOptimizer):
    way_out = "Put these in separate parameter groups"
    partitions: Partitions
    zero: Any

    def put(self, state: OptimizerState) -> TorchOptimizer:
        with partitions.listing_masters(self.partitions):
            super().put(state)
        if type(self.optimizer).__module__.startswith("deepspeed."):  # its kernels count in ints
            for entry in self.optimizer.state.values():
                if torch.is_tensor(entry.get("step")):
                    entry["step"] = int(entry["step"])
        partitions.relink_state(self.zero)
        return self.optimizer


def _open_optimizer(engine: Any, found: Partitions, owners: Owners) -> Live:
    assert found.optimizer is not None
    if not found.masters:
        return Optimizer.open(found.optimizer, owners)
    name = type(found.optimizer).__name__
    for master in (master for group in found.masters for master in group):
        for _, leaf in walk(found.optimizer.state.get(master, {})):
            if torch.is_tensor(leaf) and leaf.ndim and leaf.shape != master.shape:
                raise partitions.unsupported(f"{name}, whose state is not elementwise,")
    with partitions.listing_masters(found):
        live = EngineOptimizer.open(found.optimizer, owners)
    if not isinstance(live, EngineOptimizer):
        raise partitions.unsupported(f"{name}, whose state dict is not PyTorch's,")
    live.partitions, live.zero = found, engine.optimizer
    return live


def is_bare_module(obj: object) -> bool:
    """Whether DeepSpeed has a hand in the parameters of a module that is not itself an engine."""
    if not (partitions.in_use() and isinstance(obj, nn.Module)) or partitions.is_engine(obj):
        return False
    return any(map(is_partitioned, obj.parameters())) or partitions.has_masters(obj)


class BareModule(FlatModule):
    """Its weights can be saved. They can be restored only if no engine has copies of them."""

    def __init__(self, module: nn.Module, units: Sequence[Unit]) -> None:
        super().__init__(module, units)
        self.is_trained = partitions.has_masters(module)
        if self.is_trained:  # for a restore into a capture of it, which does not ask `misfit`
            members = self.state.members
            members |= {name: replace(one, changed=_refuse_fill) for name, one in members.items()}

    def misfit(self, saved: Mapping[Any, Any]) -> str | None:
        return _STALE_MASTERS if self.is_trained else None


def open_bare_module(module: nn.Module) -> LiveModel:
    with partitions.known_version():
        return BareModule(module, partitions.units_of(module))


def _refuse_fill() -> NoReturn:
    raise StateTreeError(f"This captured module {_STALE_MASTERS}.")


def refuse_optimizer(optimizer: object) -> NoReturn:
    raise StateTreeError(
        f"This {type(optimizer).__name__} steps DeepSpeed's partitions, and only the engine knows "
        "their names and shapes. Put the engine in the tree in place of the model and the "
        "optimizer: it stands for both."
    )
