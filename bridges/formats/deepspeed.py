"""A folder that DeepSpeed's `save_checkpoint` wrote, such as `global_step500`, as an engine's tree.

Each rank saved a flat slice of the master weights, and the optimizer's state for that slice.
"""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

from statetree.extend import (
    Box,
    CorruptError,
    Damaged,
    Folder,
    Group,
    Opaque,
    Shape,
    Source,
    StateTreeError,
    ceil_div,
    first_few,
    same_values,
)

from ..layouts import ENGINE_COUNTERS, LOSS_SCALER_FIELDS
from . import ranks, torch_save
from .arrays import Reshaped
from .files import File
from .flat import Cut, Position, cut_up, end_to_end, split_state

_MODEL = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_00_model_states\.pt")
_OPTIM = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_UNSUPPORTED = {
    "expert parallelism": re.compile(r"(layer_\d+_)?(expert_\d+|expp_rank_\d+)_.*_states\.pt"),
    "pipeline parallelism": re.compile(r"layer_\d+-.*model_states\.pt"),
    "tensor parallelism": re.compile(r".*mp_rank_(?!00_)\d+_(model|optim)_states\.pt"),
    "offloading to NVMe": re.compile("offloaded_tensors"),
    "its universal format": re.compile("zero"),
}
# The keys of a model's file that are not the caller's `client_state`.
_OWN = {
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler"),
    *("frozen_param_shapes", "frozen_param_fragments", "sparse_tensor_module_names"),
    *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "ds_config"),
    *("ds_version", "universal_checkpoint_info", "data_sampler", "random_ltd", *ENGINE_COUNTERS),
}

Shapes = dict[Hashable, Shape]  # of the parameters in one flat array, in their order there


def matches(names: Collection[str]) -> bool:
    return any(_MODEL.fullmatch(name) or _OPTIM.fullmatch(name) for name in names)


def read(folder: Folder, names: Collection[str]) -> tuple[Group, dict[str, Any]]:
    """The tree and its metadata."""
    for what, pattern in _UNSUPPORTED.items():
        if any(map(pattern.fullmatch, names)):
            raise _unsupported(folder, what)
    model_files, optim_files = _by_rank(folder, names, _MODEL), _by_rank(folder, names, _OPTIM)
    _require_files(folder, "model", model_files, 1)
    first = _load(model_files[0])
    with model_files[0].parsing("the engine's state", is_sound=True):
        if first["mp_world_size"] > 1:
            raise _unsupported(folder, "tensor parallelism")
        if first["param_shapes"] is None:
            tree = _without_zero(folder, first)
        else:
            world_size = first["dp_world_size"]
            is_stage_3 = "zero_pp_rank" in model_files[0].url.rpartition("/")[2]
            _require_files(folder, "model", model_files, world_size if is_stage_3 else 1, True)
            _require_files(folder, "optim", optim_files, world_size, True)
            models = [first, *map(_load, list(model_files.values())[1:])]
            optims = [_load(file)["optimizer_state_dict"] for file in optim_files.values()]
            try:
                tree = _with_zero(folder, models, optims, is_stage_3)
            except Damaged as fault:
                raise CorruptError(f"The files of {folder} are not of one save: {fault}.") from None
        others = {
            "scheduler": first["lr_scheduler"],
            **{key: first.get(key) for key in (*ENGINE_COUNTERS, "data_sampler", "random_ltd")},
            "client_state": {k: v for k, v in first.items() if k not in _OWN} or None,
        }
        tree |= {key: ranks.join([v], [folder.url]) for key, v in others.items() if v is not None}
        return Group(tree), {key: first[key] for key in ("ds_config", "ds_version") if key in first}


def _unsupported(folder: Folder, what: str) -> StateTreeError:
    return StateTreeError(
        f"DeepSpeed wrote {folder} with {what}, which is not supported. Each of its .pt files "
        "opens by itself, as it was saved."
    )


def _by_rank(folder: Folder, names: Collection[str], pattern: re.Pattern[str]) -> dict[int, File]:
    found = sorted((int(m[1] or 0), m[0]) for m in map(pattern.fullmatch, names) if m)
    if len(dict(found)) < len(found):
        listed = first_few([name for _, name in found], 4)
        raise CorruptError(f"{folder} has DeepSpeed's files of several saves: {listed}.")
    return {rank: File(folder, name) for rank, name in found}


def _require_files(
    folder: Folder, kind: str, files: Collection[int], count: int, exactly: bool = False
) -> None:
    if missing := [rank for rank in range(count) if rank not in files]:
        raise CorruptError(
            f"{folder} lacks DeepSpeed's *_{kind}_states.pt of ranks {missing[:8]}. Its save was "
            "stopped, or a copy left those out. The other files open one by one."
        )
    if exactly and len(files) > count:
        raise CorruptError(
            f"{folder} has {len(files)} of DeepSpeed's *_{kind}_states.pt, and its last save wrote "
            f"{count}. Move those of the higher ranks away: an earlier save left them."
        )


def _load(file: File) -> Any:
    file.head()  # for its errors
    return torch_save.read(file)


def _without_zero(folder: Folder, saved: Mapping[str, Any]) -> dict[str, Any]:
    tree = {"model": saved["module"]}
    if (optimizer := saved["optimizer"]) is not None:
        if "param_groups" not in optimizer:
            raise _unsupported(folder, "half precision but no ZeRO stage")
        tree["optim"] = optimizer
    return {key: ranks.join([part], [folder.url]) for key, part in tree.items()}


def _with_zero(
    folder: Folder, models: Sequence[Any], optims: Sequence[Any], is_stage_3: bool
) -> dict[str, Any]:
    groups = list(map(_shapes, models[0]["param_shapes"]))
    if any(model["global_steps"] != models[0]["global_steps"] for model in models):
        raise Damaged("their global_steps differ")
    if "ds_zero_partition_groups" in optims[0]:
        raise _unsupported(folder, "expert parallelism")
    if is_stage_3:
        cuts: list[Cut] = [partial(_cut_by_parameter, shapes) for shapes in groups]
        masters, inner = "fp32_flat_groups", "optimizer_state_dict"
    else:
        gaps = optims[0].get("param_alignment_paddings") or [[0] * len(each) for each in groups]
        cuts = [partial(_cut_group, *each) for each in zip(groups, gaps, strict=True)]
        masters, inner = "single_partition_of_fp32_groups", "base_optimizer_state"
    if any(len(optim[masters]) != len(groups) for optim in optims):
        raise Damaged("their numbers of parameter groups differ")
    weights: dict[Hashable, Source] = {}
    for i, cut in enumerate(cuts):
        weights |= cut([optim[masters][i] for optim in optims])
    model = _model(folder, models, weights, is_stage_3)
    optimizers = [_as_state_dict(optim[inner]) for optim in optims]
    tree: dict[str, Any] = {"model": model}
    tree["optim"] = _optimizer(folder, optimizers, groups, cuts, list(model))
    if optims[0].get("dynamic_loss_scale"):
        scaler = optims[0]["loss_scaler"].contents
        tree["loss_scaler"] = {key: scaler[key] for key in LOSS_SCALER_FIELDS}
    return tree


def _shapes(saved: Mapping[Hashable, Any]) -> Shapes:
    """A `torch.Size` is read as a `TorchValue` where torch has not been imported."""
    return {name: tuple(getattr(size, "value", size)) for name, size in saved.items()}


def _cut_group(shapes: Shapes, gaps: Sequence[int], parts: Sequence[Any]) -> dict[Hashable, Source]:
    """Stages 1 and 2 join a group's parameters, with `gaps` after them, and split that evenly."""
    sizes = (prod(shape) + gap for shape, gap in zip(shapes.values(), gaps, strict=True))
    *starts, size = accumulate(sizes, initial=0)
    length = 2 * ceil_div(size, 2 * len(parts))
    for rank, part in enumerate(parts):  # the padding at the end may have been left out
        _require_length(part, rank, {length, min(max(size - rank * length, 0), length)})
    unit = dict(zip(shapes, map(Position, shapes.values(), starts), strict=True))
    return cut_up(end_to_end(parts), unit)


def _cut_by_parameter(shapes: Shapes, parts: Sequence[Any]) -> dict[Hashable, Source]:
    """Stage 3 splits each parameter evenly, and a rank joins its slices."""
    lengths = [ceil_div(prod(shape), len(parts)) for shape in shapes.values()]
    *starts, size = accumulate(lengths, initial=0)
    for rank, part in enumerate(parts):
        _require_length(part, rank, {size})
    return {
        name: Reshaped(end_to_end([Reshaped(part, (length,), start) for part in parts]), shape)
        for (name, shape), start, length in zip(shapes.items(), starts, lengths, strict=True)
    }


def _require_length(part: Any, rank: int, lengths: set[int]) -> None:
    if part.spec.size not in lengths:
        raise Damaged(
            f"a slice of rank {rank} has {part.spec.size:,} elements, not {max(lengths):,}"
        )


def _model(
    folder: Folder, models: Sequence[Any], weights: dict[Hashable, Source], is_stage_3: bool
) -> Group:
    """The module's state dict, with the master weights under each of their names."""
    first, module = models[0], models[0]["module"]
    entries = dict(module)
    if is_stage_3:  # every parameter in it is empty, and each rank saved buffers of its own
        for name, shape in _shapes(first.get("frozen_param_shapes") or {}).items():
            slices = [model["frozen_param_fragments"][name] for model in models]
            weights |= _cut_by_parameter({name: shape}, slices)
        ties = first.get("shared_params") or {}
        named = {name: weights[at] for name in module if (at := ties.get(name, name)) in weights}
        for name, value in module.items():
            if name in named:
                continue
            if getattr(value, "shape", None) == (0,) and name not in first["buffer_names"]:
                entries[name] = Opaque("parameter", "DeepSpeed's stage 3 did not save its values")
            else:
                entries[name] = ranks.join([m["module"][name] for m in models], [folder.url])
    else:
        masters = {id(module[name]): array for name, array in weights.items() if name in module}
        named = {name: masters[id(leaf)] for name, leaf in module.items() if id(leaf) in masters}
    if any(name not in module for name in weights):
        raise _unsupported(folder, "a module whose state dict renames or leaves out parameters")
    versions = getattr(module, "_metadata", None)
    return Group(entries | named, {"versions": versions} if versions else {})


def _as_state_dict(saved: Any) -> Any:
    """With `elastic_checkpoint`, DeepSpeed saves each group's entry, and none of its options."""
    if not isinstance(saved, list):
        return saved
    groups = [{"params": [i]} for i in range(len(saved))]
    return {"state": dict(enumerate(saved)), "param_groups": groups}


def _optimizer(
    folder: Folder,
    saved: Sequence[Any],
    groups: Sequence[Shapes],
    cuts: Sequence[Cut],
    order: Sequence[Hashable],
) -> Group:
    """The ranks' state dicts have a position for each flat array. This has names."""
    if any(group.get("use_muon") for group in saved[0]["param_groups"]):
        raise _unsupported(folder, "Muon")
    state: dict[Hashable, Any] = {}
    for i, (shapes, cut) in enumerate(zip(groups, cuts, strict=True)):
        entries = [each["state"].get(i, {}) for each in saved]
        if not all(_is_same_step(entries[0], entry) for entry in entries[1:]):
            raise Damaged("their optimizers are at different steps")
        if entries[0]:
            state |= split_state(entries, shapes, cut)
    place = {name: i for i, name in enumerate(order)}.__getitem__
    listed = [
        group | {"params": sorted((n for i in group["params"] for n in groups[i]), key=place)}
        for group in saved[0]["param_groups"]
    ]
    named = Group({name: Group(state[name]) for name in order if name in state})
    return Group({"state": named, "param_groups": listed})


def _is_same_step(entry: Mapping[Any, Any], other: Mapping[Any, Any]) -> bool:
    a, b = entry.get("step"), other.get("step")
    if isinstance(a, Source) and isinstance(b, Source):
        return entry.keys() == other.keys() and same_values(a, b, [Box.whole(a.spec.shape)])
    return entry.keys() == other.keys() and bool(a == b)
