"""DeepSpeed's ZeRO partitions, as flat parameters: where each original parameter lies.

DeepSpeed's private attributes are touched here and nowhere else, and it is never imported.
"""

import gc
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer as TorchOptimizer

from statetree.extend import FlatSharding, Mesh, StateTreeError, ceil_div

from . import names
from .flat import Piece, Unit
from .tensors import is_partitioned, storage_id

# For each class that splits whole groups: the attributes with their parameters, the flat tensors
# that those are views of, and this rank's master weights.
_BY_GROUP = {
    "DeepSpeedZeroOptimizer": (
        "bit16_groups",
        "bit16_groups_flat",
        "single_partition_of_fp32_groups",
    ),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
}
_BY_PARAMETER = "DeepSpeedZeroOptimizer_Stage3"

Places = dict[int, list[tuple[nn.Module, str]]]


class SplitByParameter(Unit):
    """Stage 3 splits each parameter by itself, and joins a rank's slices of them. So a piece's
    `start` is a place in `shard`.
    """

    def sharding(self, piece: Piece) -> FlatSharding:
        return FlatSharding(_mesh(), _slice_length(prod(piece.shape)))

    def span(self, piece: Piece) -> slice:
        (mine,) = self.sharding(piece).regions(piece.shape, dist.get_rank())
        return slice(piece.start, piece.start + mine.size)


@dataclass(frozen=True)
class Partitions:
    """What an engine trains. `optimizer` steps the `masters`, which are listed by group."""

    units: Sequence[Unit] = ()
    optimizer: TorchOptimizer | None = None
    masters: Sequence[list[torch.Tensor]] = ()  # none without ZeRO


def in_use() -> bool:
    return sys.modules.get("deepspeed") is not None


def _is(obj: object, module: str, name: str) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get(module), name, ()))


def is_engine(obj: object) -> bool:
    return _is(obj, "deepspeed.runtime.engine", "DeepSpeedEngine")


def is_engines_optimizer(obj: object) -> bool:
    """One of DeepSpeed's wrappers, or PyTorch's optimizer over its partitions."""
    if not (isinstance(obj, TorchOptimizer) and in_use()):
        return _is_wrapper(obj)
    groups = [group["params"] for group in vars(obj).get("param_groups", ())]
    if any(is_partitioned(p) for group in groups for p in group):
        return True
    # Master weights bear no mark. So if each group could be one flat slice, look for the wrapper.
    if any(len(g) > 1 or p.ndim != 1 or isinstance(p, nn.Parameter) for g in groups for p in g):
        return False
    everything = gc.get_objects() if groups and dist.is_initialized() else ()
    return any(_is_wrapper(each) and vars(each).get("optimizer") is obj for each in everything)


def _is_wrapper(obj: object) -> bool:
    return _is(obj, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def _only_infers(zero: object) -> bool:
    """Whether this is what an engine that was given no optimizer has in the place of one."""
    kinds = {type(zero).__name__, type(getattr(zero, "optimizer", None)).__name__}
    return zero is None or not kinds.isdisjoint({"DeepSpeedZeRoOffload", "DummyOptim"})


def has_masters(module: nn.Module) -> bool:
    """Whether an engine trains copies of the module's weights, and writes those over them."""
    if any(hasattr(p, "_hp_mapping") or hasattr(p, "_z3_optimizer") for p in module.parameters()):
        return True
    # Half precision without ZeRO leaves no mark on parameters. The engine's hook knows the engine.
    return any(
        engine.module is each
        and _is_wrapper(engine.optimizer)
        and not _only_infers(engine.optimizer)
        for each in module.modules()
        for hook in each._forward_pre_hooks.values()
        if getattr(hook, "__qualname__", "").startswith("DeepSpeedEngine.")
        for engine in filter(is_engine, inspect.getclosurevars(hook).nonlocals.values())
    )


def unsupported(what: str) -> StateTreeError:
    return StateTreeError(
        f"DeepSpeed with {what} is not supported. Use the engine's own save_checkpoint and "
        "load_checkpoint."
    )


@contextmanager
def known_version() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise StateTreeError(
            f"DeepSpeed {sys.modules['deepspeed'].__version__} does not keep its state where "
            f"statetree looks for it ({error}). For a version that does: "
            "pip install 'statetree[deepspeed]'"
        ) from error


def partitions_of(engine: Any) -> Partitions:
    """The flat parameters of an engine: its master weights, and under stage 3 the frozen ones."""
    _require_supported(engine)
    zero, places = engine.optimizer, _places(engine.module)
    kind, changed = type(zero).__name__, partial(_copy_slices, engine)
    if _only_infers(zero):
        return Partitions(_own_units(engine.module.parameters(), places, changed))
    if kind in _BY_GROUP:
        groups, flats, masters = (getattr(zero, name) for name in _BY_GROUP[kind])
        _require_world(zero.dp_process_group)
        gather = zero.update_lp_params  # the module's weights, from every rank's masters
        units = [
            _group_unit(zero, *each, places, gather)
            for each in zip(groups, flats, masters, strict=True)
        ]
        return Partitions(units, zero.optimizer, [[master] for master in masters])
    if kind == _BY_PARAMETER:
        groups, masters = zero.fp16_groups, zero.fp32_partitioned_groups_flat
        units = [_joined_unit(zero, *e, places, changed) for e in zip(groups, masters, strict=True)]
        trained = {id(p) for group in groups for p in group}
        rest = (p for p in engine.module.parameters() if id(p) not in trained)
        by_group: list[list[torch.Tensor]] = [[] for _ in zero.optimizer.param_groups]
        for i, master in enumerate(masters):
            by_group[zero.sub_group_to_group_id[i]].append(master)
        return Partitions([*units, *_own_units(rest, places, changed)], zero.optimizer, by_group)
    if not isinstance(zero, TorchOptimizer):
        is_half = kind.startswith("FP16_")
        raise unsupported("half precision but no ZeRO stage" if is_half else kind)
    return Partitions((), zero)


def units_of(module: nn.Module) -> list[Unit]:
    """The slices that stage 3, or `zero.Init`, has left in a module."""
    parameters = list(module.parameters())
    return _own_units(parameters, _places(module), partial(_release, parameters))


def _require_supported(engine: Any) -> None:
    zero = engine.optimizer
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor or sequence parallelism": engine.mp_world_size > 1,
        "expert parallelism": engine.has_moe_layers,
        "offloading to NVMe": getattr(zero, "swap_optimizer", False),
        "an offload ratio below 1": getattr(zero, "backup_optimizer", None) is not None,
        "states that offload_states has moved": getattr(zero, "offloaded_states", False),
        "Muon": any(getattr(p, "use_muon", False) for p in engine.module.parameters()),
        "random layerwise token dropping": engine.random_ltd_enabled(),
        "a curriculum sampler": engine.training_dataloader is not None
        and engine.curriculum_learning_enabled(),
    }
    if used := [name for name, is_on in features.items() if is_on]:
        raise unsupported(" and ".join(used))


def _require_world(group: Any) -> None:
    if dist.get_world_size(group) != dist.get_world_size():
        raise unsupported("partitions over only some of the ranks")


def _mesh() -> Mesh:
    return _row(dist.get_world_size())


@cache
def _row(world_size: int) -> Mesh:
    return Mesh({"shard": world_size})


def _slice_length(size: int) -> int:
    return max(1, ceil_div(size, dist.get_world_size()))


def _places(module: nn.Module) -> Places:
    places: Places = {}
    for each in module.modules():
        for name, tensor in names.tensors(each):
            places.setdefault(id(tensor), []).append((each, name))
    return places


def _piece(parameter: Any, start: int, places: Places) -> Piece:
    if id(parameter) not in places:
        raise unsupported("an optimizer over parameters that are not in the engine's module")
    shape = getattr(parameter, "ds_shape", parameter.shape)
    return Piece(places[id(parameter)], tuple(shape), start)


def _group_unit(
    zero: Any,
    group: Sequence[torch.Tensor],
    flat: torch.Tensor,
    master: torch.Tensor,
    places: Places,
    changed: Callable[[], None],
) -> Unit:
    """Where the views lie tells their order and padding, whichever options chose those."""
    if any(storage_id(p) != storage_id(flat) or not p.is_contiguous() for p in group):
        raise unsupported("parameters that were moved or replaced after deepspeed.initialize")
    if master.numel() * dist.get_world_size() != flat.numel():
        raise unsupported("master weights that are not in memory")
    pieces = [_piece(p, int(p.storage_offset() - flat.storage_offset()), places) for p in group]
    pieces.sort(key=lambda piece: piece.start)
    return Unit(zero, master, master.detach(), pieces, _mesh(), changed)


def _joined_unit(
    zero: Any,
    group: Sequence[Any],
    master: torch.Tensor,
    places: Places,
    changed: Callable[[], None],
) -> Unit:
    *starts, end = accumulate((_slice_of(p).numel() for p in group), initial=0)
    if master.numel() != end:
        raise unsupported("master weights that are not in memory")
    pieces = [_piece(p, start, places) for p, start in zip(group, starts, strict=True)]
    return SplitByParameter(zero, master, master.detach(), pieces, _mesh(), changed)


def _own_units(
    parameters: Iterable[Any], places: Places, changed: Callable[[], None]
) -> list[Unit]:
    """A unit for each parameter whose slice is all that there is of it on this rank."""
    return [
        SplitByParameter(None, p, _slice_of(p), [_piece(p, 0, places)], _mesh(), changed)
        for p in parameters
        if is_partitioned(p)
    ]


def _slice_of(parameter: Any) -> torch.Tensor:
    data: torch.Tensor = parameter.ds_tensor
    _require_world(parameter.ds_process_group)
    if parameter.ds_tensor.final_location == "nvme":
        raise unsupported("offloading to NVMe")
    if data.dtype != parameter.dtype:
        raise unsupported("quantized weights")
    if data.numel() != ceil_div(parameter.ds_numel, dist.get_world_size()):
        raise unsupported("parameters that are not in memory")
    return data.detach()


@torch.no_grad()
def _copy_slices(engine: Any) -> None:
    """Give stage 3's slices their master weights, and gather anew what it keeps gathered."""
    zero = engine.optimizer
    if zero is None or not hasattr(zero, "empty_partition_cache"):
        return
    zero.empty_partition_cache()
    _release(engine.module.parameters())
    if type(zero).__name__ == _BY_PARAMETER:
        masters = zero.fp32_partitioned_groups_flat
        for slices, master in zip(zero.fp16_partitioned_groups_flat, masters, strict=True):
            slices.copy_(master)
        zero.checkpoint_event_epilogue()


def _release(parameters: Iterable[Any]) -> None:
    """Drop the gathered copies, which the next forward pass would use again."""
    for parameter in filter(is_partitioned, parameters):
        if parameter.ds_status.name == "AVAILABLE":
            parameter.partition()
        parameter.ds_secondary_tensor = None


@contextmanager
def listing_masters(partitions: Partitions) -> Iterator[None]:
    """Stage 3 leaves its optimizer's groups empty between steps."""
    groups = getattr(partitions.optimizer, "param_groups", [])
    before = [group["params"] for group in groups]
    try:
        for group, masters in zip(groups, partitions.masters, strict=True):
            group["params"] = masters
        yield
    finally:
        # A loader of the optimizer's own may have made new groups.
        groups = getattr(partitions.optimizer, "param_groups", [])
        for group, parameters in zip(groups, before, strict=True):
            group["params"] = parameters


def relink_state(zero: Any) -> None:
    """`safe_get_full_optimizer_state` reads views of the moments, which may be new tensors now."""
    if type(zero).__name__ in _BY_GROUP:
        zero._hp_optimizer_states_linked = False
        if any(zero.optimizer.state.values()):
            zero._lazy_init_hp_params_optimizer_state()


def grad_scaler(engine: Any) -> Any:
    """PyTorch's own scaler, which an engine has under `torch_autocast` in float16."""
    own = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    return own or vars(engine).get("torch_autocast_z0_gradscaler")


def loss_scaler(engine: Any) -> Any:
    """DeepSpeed's scaler, if it has state."""
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    return scaler if getattr(scaler, "dynamic", False) else None
