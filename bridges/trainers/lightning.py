"""Strategies for Lightning's `Trainer` that keep its checkpoints in statetree's format.

Each takes the arguments of Lightning's strategy of that name: `Trainer(strategy=DDPStrategy())`.
"""

import io
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import statetree as st
from statetree.extend import (
    ModelState,
    OptimizerState,
    PathLike,
    as_source,
    encode,
    is_array,
    is_stateful,
    needs_extra,
    versioned,
    walk,
)

from . import folders
from .plain import load_plain

with needs_extra("lightning"):
    import torch
    from lightning.pytorch import strategies

__all__ = [
    "Checkpointing",
    "DDPStrategy",
    "FSDPStrategy",
    "ModelParallelStrategy",
    "SingleDeviceStrategy",
    "load_from_checkpoint",
]

T = TypeVar("T")

_MODEL, _OPTIMIZERS, _LOADERS = "state_dict", "optimizer_states", "combined_loader"

if TYPE_CHECKING:
    _Strategy = strategies.Strategy
else:
    _Strategy = object


class Checkpointing(_Strategy):
    """Switches a strategy of your own: `class Mine(Checkpointing, MyStrategy): ...`.

    Every rank writes its own shards, and a checkpoint resumes at any world size and under any of
    these strategies. A checkpoint that Lightning wrote is still read by Lightning.
    """

    _resumes_ours = False

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return _StateDict.of(st.capture(self.model))

    def optimizer_state(self, optimizer: Any) -> Any:
        optimizer = getattr(optimizer, "_optimizer", optimizer)  # out of a LightningOptimizer
        return st.capture({_MODEL: self.model, _OPTIMIZERS: optimizer})[_OPTIMIZERS]

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None
    ) -> None:
        """`storage_options` are further arguments of `statetree.save`."""
        tree = {k: v.typed() if isinstance(v, _StateDict) else v for k, v in checkpoint.items()}
        if type(tree.get(_MODEL)) in (dict, OrderedDict):  # a hook has put its own there
            tree[_MODEL] = st.capture(self.model).with_children(tree[_MODEL])
        _drop_unstorable_hparams(tree)
        fit_loop = _fit_loop(tree)
        if _LOADERS in fit_loop:
            fit_loop[_LOADERS] = st.PerRank(fit_loop[_LOADERS])
        if not self.is_global_zero:
            tree = _shared_out(tree) | {key: tree[key] for key in ["loops"] if key in tree}
        folders.save_over(self, tree, filepath, storage_options)

    def remove_checkpoint(self, filepath: PathLike) -> None:
        if self.is_global_zero and folders.is_ours(filepath):
            folders.remove(filepath)
        else:
            super().remove_checkpoint(filepath)  # type: ignore[arg-type]

    def load_checkpoint(self, checkpoint_path: PathLike, *args: Any, **kwargs: Any) -> Any:
        """Read the small state. Shards are read later, straight into the live objects."""
        path, self._resumes_ours = self.broadcast(
            (checkpoint_path, folders.is_ours(checkpoint_path))
        )
        if not self._resumes_ours:
            return super().load_checkpoint(checkpoint_path, *args, **kwargs)  # type: ignore[arg-type]
        saved = _open(path)
        lazy: dict[str, Any] = {key: list(saved[key]) for key in [_OPTIMIZERS] if key in saved}
        if self.restore_checkpoint_after_setup:  # the model is sharded, and may not fit in one rank
            lazy[_MODEL] = versioned(saved[_MODEL], saved[_MODEL].meta.get("versions", {}))
        checkpoint = load_plain({key: saved[key] for key in saved if key not in lazy}) | lazy
        self._keep_own_loaders(_fit_loop(checkpoint), _fit_loop(saved))
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not self._resumes_ours:
            return super().load_model_state_dict(checkpoint, strict)
        try:
            self._restore({_MODEL: self.model}, {_MODEL: checkpoint[_MODEL]}, strict=strict)
        except st.MismatchError as error:
            error.add_note(
                "In Lightning, set the module's strict_loading = False to load what fits."
            )
            raise

    @property
    def lightning_restore_optimizer(self) -> bool:
        return self._resumes_ours or super().lightning_restore_optimizer

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if not self._resumes_ours:
            return super().load_optimizer_state_dict(checkpoint)
        if saved := checkpoint[_OPTIMIZERS]:  # a hook empties the list to start them afresh
            tree = {_MODEL: self.model, _OPTIMIZERS: list(self.optimizers)}
            saved = [_unpruned(state, checkpoint[_MODEL]) for state in saved]
            self._restore(tree, {_OPTIMIZERS: saved}, only=_OPTIMIZERS)

    def _restore(self, tree: Any, source: Any, **options: Any) -> None:
        # A one-device Trainer may run on one rank of a larger job, as tests after training do.
        st.restore(tree, source, collective=self.world_size > 1, **options)  # type: ignore[attr-defined]

    def _keep_own_loaders(self, loop: dict[str, Any], saved: Mapping[str, Any]) -> None:
        if _LOADERS not in saved:
            return
        if len(saved[_LOADERS]) == self.world_size:  # type: ignore[attr-defined]
            loop[_LOADERS] = load_plain(saved[_LOADERS][self.global_rank])  # type: ignore[attr-defined]
        else:
            del loop[_LOADERS]
            warnings.warn(
                f"The data loaders' positions were saved for {len(saved[_LOADERS])} ranks, so the "
                "loaders start from their beginning.",
                stacklevel=2,
            )


class SingleDeviceStrategy(Checkpointing, strategies.SingleDeviceStrategy):
    """One device, such as `SingleDeviceStrategy("cuda:0")`."""


class DDPStrategy(Checkpointing, strategies.DDPStrategy):
    """DDP. The ranks share the work of writing."""


class FSDPStrategy(Checkpointing, strategies.FSDPStrategy):
    """FSDP1. Nothing is gathered, whatever `state_dict_type` says."""


class ModelParallelStrategy(Checkpointing, strategies.ModelParallelStrategy):
    """FSDP2 and tensor parallelism. Nothing is gathered."""


def load_from_checkpoint(cls: type[T], path: PathLike, **kwargs: Any) -> T:
    """`cls.load_from_checkpoint(path, **kwargs)`, for statetree's checkpoints as for Lightning's.

    `cls` is a `LightningModule` or a `LightningDataModule`. Optimizer state is not read.
    """
    load = cls.load_from_checkpoint  # type: ignore[attr-defined]
    if not folders.is_ours(path):
        return load(path, **kwargs)  # type: ignore[no-any-return]
    # Lightning's method takes only files. This one never leaves the process, so it can be trusted.
    saved, file = _open(path), io.BytesIO()
    wanted = (key for key in saved if key not in (_OPTIMIZERS, "loops"))
    torch.save(load_plain({key: saved[key] for key in wanted}), file)
    file.seek(0)
    return load(file, **(kwargs | {"weights_only": False}))  # type: ignore[no-any-return]


class _StateDict(OrderedDict[str, Any]):
    """A model's state as a dict that hooks may edit, or move to another key."""

    model: ModelState

    @staticmethod
    def of(model: ModelState) -> "_StateDict":
        entries = _StateDict(model)
        entries.model = model
        return entries

    def typed(self) -> Any:
        return self.model.with_children(self) if hasattr(self, "model") else OrderedDict(self)


def _open(path: PathLike) -> Any:
    saved = st.open(path)
    if _MODEL not in saved or "pytorch-lightning_version" not in saved:
        raise st.StateTreeError(
            f"{path} was not saved by a Lightning Trainer. To take weights from it, call "
            "statetree.restore(model, statetree.open(path)[key])."
        )
    return saved


def _unpruned(optimizer: Any, weights: Mapping[str, Any]) -> Any:
    """`ModelPruning` saves as `weight` the parameter that the optimizer knows as `weight_orig`."""
    pruned = (name for group in optimizer.get("param_groups", ()) for name in group["params"])
    names = {n: str(n).removesuffix("_orig") for n in pruned if n not in weights}
    names = {old: new for old, new in names.items() if new in weights}
    return st.tree.rename(optimizer, names) if names else optimizer


def _fit_loop(checkpoint: Any) -> Any:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})


def _shared_out(tree: Mapping[Any, Any]) -> dict[Any, Any]:
    """What every rank has a part in. Of the rest, such as callbacks, Lightning keeps rank 0's."""

    def is_shared(node: Any) -> bool:
        if isinstance(node, ModelState | OptimizerState | st.PerRank | st.Shard):
            return True
        return is_array(node) and as_source(node).spec.sharding is not None

    return {
        key: _shared_out(value) if key == "callbacks" else value
        for key, value in tree.items()
        if any(is_shared(leaf) for _, leaf in walk(value, is_shared))
    }


def _drop_unstorable_hparams(tree: dict[str, Any]) -> None:
    """Leave out, as Lightning does with what it cannot pickle, arguments that are not data."""
    for prefix in ("", "datamodule_"):
        tree.pop(f"{prefix}hparams_type", None)  # OmegaConf's class, which `register` stands in for
        hparams = tree.get(key := f"{prefix}hyper_parameters", {})
        if not _is_data(hparams):
            tree[key] = {name: value for name, value in hparams.items() if _is_data(value)}
            warnings.warn(
                f"The hyperparameters {[name for name in hparams if name not in tree[key]]} cannot "
                "be stored without pickle, and are left out. Pass them to load_from_checkpoint and "
                "name them in save_hyperparameters(ignore=...), or statetree.register their types.",
                stacklevel=2,
            )


def _is_data(value: Any) -> bool:
    if not any(is_stateful(leaf) for _, leaf in walk(value)):
        with suppress(TypeError):
            encode(st.capture([value]), lambda leaf, *_: 0 if is_array(leaf) else None)
            return True
    return False
