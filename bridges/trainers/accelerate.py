"""Two functions that stand in for `Accelerator.save_state` and `Accelerator.load_state`."""

import os
import re
import shutil
import warnings
from dataclasses import dataclass
from typing import Any

import statetree as st
from statetree.extend import MANIFEST, ObjectState, PathLike, needs_extra

from . import folders

with needs_extra("accelerate"):
    import torch
    from accelerate import Accelerator
    from accelerate.data_loader import SeedableRandomSampler

    from ..pytorch.loaders import open_loader

__all__ = ["load_state", "save_state"]


def save_state(accelerator: Accelerator, output_dir: PathLike | None = None, **options: Any) -> str:
    """Save what `accelerator.save_state` would, and return the path. Every rank calls this.

    That is the prepared models, optimizers, schedulers and data loaders, the scaler, the random
    generators, the registered objects and the step. With automatic naming the path is the next
    `checkpoints/checkpoint_N`, and old ones beyond `total_limit` go once the new one is whole.
    `options` are those of `statetree.save`.
    """
    prepared, project = _Prepared.of(accelerator), accelerator.project_configuration
    if automatic := project.automatic_checkpoint_naming:
        output_dir = _numbered_path(accelerator, project.iteration)
    elif output_dir is None:
        raise ValueError("save_state needs a path, since automatic_checkpoint_naming is off.")
    path, tree = os.path.expanduser(output_dir), _tree(accelerator, prepared)
    options.setdefault("overwrite", not automatic)
    st.save(tree, path, **options)
    if prepared.save_hooks:
        weights = [dict(st.capture(model)) for model in prepared.models]
        for hook in prepared.save_hooks:
            hook(list(prepared.models), weights, path)
    if automatic and project.total_limit is not None and accelerator.is_main_process:
        earlier = [n for n in _numbers(accelerator) if n <= project.iteration]
        for number in earlier[: -max(project.total_limit, 1)]:
            _remove(_numbered_path(accelerator, number))
    project.iteration += 1
    accelerator.wait_for_everyone()
    return path


def load_state(accelerator: Accelerator, input_dir: PathLike | None = None, **options: Any) -> str:
    """Restore what `save_state` saved, at any world size, and return the path.

    Every rank calls this, after `prepare`. Without a path, automatic naming takes the newest whole
    checkpoint and numbers the next save after it. A folder that accelerate wrote is handed to
    `accelerator.load_state`. `options` are those of `statetree.restore`.
    """
    prepared = _Prepared.of(accelerator)
    path = _take_newest(accelerator) if input_dir is None else os.path.expanduser(input_dir)
    if os.path.isdir(path) and os.listdir(path) and not folders.is_ours(path):
        if options:
            raise ValueError(f"accelerate wrote {path}, and its loader takes no {list(options)}.")
        accelerator.load_state(path)
        return path
    saved, models = st.open(path), list(prepared.models)
    for hook in prepared.load_hooks:
        hook(models, path)
    tree = st.restore(_tree(accelerator, prepared), saved, **options)
    accelerator.step = tree["step"]
    for loader, order in zip(prepared.loaders, tree["data_order"], strict=False):
        _set_order(loader, order)
    return path


@dataclass(frozen=True)
class _Prepared:
    """What an `Accelerator` has been given. It has no public way to list these."""

    models: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]
    loaders: list[Any]
    objects: list[Any]
    save_hooks: list[Any]
    load_hooks: list[Any]

    @staticmethod
    def of(accelerator: Accelerator) -> "_Prepared":
        if not isinstance(accelerator, Accelerator):
            raise TypeError(f"Expected the Accelerator first, got {type(accelerator).__name__}.")
        if (kind := accelerator.distributed_type.value) in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
            raise st.StateTreeError(
                f"statetree cannot reach the state of a {kind} run. Use accelerator.save_state "
                "and accelerator.load_state."
            )
        return _Prepared(
            accelerator._models,
            [wrapper.optimizer for wrapper in accelerator._optimizers],
            [wrapper.scheduler for wrapper in accelerator._schedulers],
            accelerator._dataloaders,
            accelerator._custom_objects,
            list(accelerator._save_model_state_pre_hook.values()),
            list(accelerator._load_model_state_pre_hook.values()),
        )


class _Position(st.PerRank):
    warning = "Data loaders' positions were saved for {} ranks, so these start their epoch again"


class _StatefulLoader:
    """accelerate's wrapper reads ahead, so it knows the position. torchdata's loader takes it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        open_loader(self._loader.base_dataloader).put(ObjectState.of(state, {}))


def _tree(accelerator: Accelerator, prepared: _Prepared) -> dict[str, Any]:
    """Keys are numbered as accelerate numbers its files: "model", "model_1" and so on."""
    stateful = (_StatefulLoader(one) for one in prepared.loaders if one.use_stateful_dataloader)
    kinds = {
        "model": prepared.models,
        "optimizer": prepared.optimizers,
        "scheduler": prepared.schedulers,
        "scaler": [] if accelerator.scaler is None else [accelerator.scaler],
        "dataloader": [_Position(loader, resize="keep") for loader in stateful],
        "custom": prepared.objects,
    }
    return {
        **{f"{k}_{i}" if i else k: x for k, listed in kinds.items() for i, x in enumerate(listed)},
        "data_order": [_order(accelerator, loader) for loader in prepared.loaders],
        "rng": st.RNG(),
        "step": accelerator.step,
    }


def _order(accelerator: Accelerator, loader: Any) -> dict[str, Any]:
    """What decides the order of the loader's current epoch, or of its next if that one is over."""
    running = loader in accelerator.gradient_state.dataloader_references
    order = {"epoch": loader.iteration + (running and loader.end_of_dataloader)}
    sampler, generator = loader.get_sampler(), _generator(loader)
    if isinstance(sampler, SeedableRandomSampler):
        order["seed"] = sampler.initial_seed
    elif running and not loader.end_of_dataloader:
        # The generator has moved on, and nothing remembers where it was when the epoch began.
        order["lost"] = generator is not None or isinstance(sampler, torch.utils.data.RandomSampler)
    elif generator is not None:
        order["generator"] = generator.get_state().numpy().tobytes()
    return order


def _set_order(loader: Any, order: dict[str, Any]) -> None:
    loader.set_epoch(order["epoch"])
    if "seed" in order and isinstance(sampler := loader.get_sampler(), SeedableRandomSampler):
        sampler.initial_seed = order["seed"]
    if "generator" in order and (generator := _generator(loader)):
        generator.set_state(torch.frombuffer(bytearray(order["generator"]), dtype=torch.uint8))
    if order.get("lost"):
        warnings.warn(
            "This was saved within a shuffled epoch, whose order may not come again. To keep it, "
            "train with DataLoaderConfiguration(use_seedable_sampler=True).",
            stacklevel=3,
        )


def _generator(loader: Any) -> Any:
    shared = getattr(loader, "synchronized_generator", None)
    return shared or getattr(loader.get_sampler(), "generator", None)


def _numbered_path(accelerator: Accelerator, number: int) -> str:
    return os.path.join(accelerator.project_dir, "checkpoints", f"checkpoint_{number}")


def _numbers(accelerator: Accelerator) -> list[int]:
    """The numbers of the whole checkpoints that automatic naming has made, oldest first."""
    folder = os.path.join(accelerator.project_dir, "checkpoints")
    found = []
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        match, path = re.fullmatch(r"checkpoint_(\d+)", name), os.path.join(folder, name)
        ends = MANIFEST, "random_states_0.pkl"  # what statetree and accelerate write last
        if match and any(os.path.exists(os.path.join(path, end)) for end in ends):
            found.append(int(match[1]))
    return sorted(found)


def _take_newest(accelerator: Accelerator) -> str:
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        raise ValueError("load_state needs a path, since automatic_checkpoint_naming is off.")
    if not (numbers := _numbers(accelerator)):
        raise FileNotFoundError(f"There is no checkpoint in {accelerator.project_dir}/checkpoints.")
    accelerator.project_configuration.iteration = numbers[-1] + 1
    return _numbered_path(accelerator, numbers[-1])


def _remove(path: str) -> None:
    if folders.is_ours(path):
        folders.remove(path)
    if os.path.isdir(path):  # the files of hooks, or a checkpoint of accelerate's own
        shutil.rmtree(path)
