"""What is checked when training starts, so that it does not fail hours later, at the first save."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import transformers
from transformers import TrainerCallback

from statetree.extend import StateTreeError

OLDEST, NEWEST = "5.17", "5.27"

# The stock Trainer must have these methods, with these arguments, and must still call them.
_OVERRIDDEN = {
    "set_initial_training_values": "args dataloader",
    "_init_training_state": (
        "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial"
    ),
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": (
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
        "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
        "steps_trained_in_current_epoch"
    ),
    "_finalize_training": "trial num_train_samples start_time",
    "_get_output_dir": "trial",
    "_save_checkpoint": "model trial",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_scaler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "_load_best_model": "",
}
_NEVER_CALLED = "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"


def require_methods(stock: type) -> None:
    functions = [inspect.unwrap(each) for each in vars(stock).values() if inspect.isfunction(each)]
    called = {name for function in functions for name in _names_in(function.__code__)}
    faults = []
    for name, expected in _OVERRIDDEN.items():
        if not hasattr(stock, name):
            faults.append(f"{name} is gone")
        elif (
            found := [*inspect.signature(getattr(stock, name)).parameters][1:]
        ) != expected.split():
            faults.append(f"{name} takes ({', '.join(found)})")
        elif name not in called:
            faults.append(f"{name} is no longer called")
    if faults:
        raise StateTreeError(
            f"The Trainer of transformers {transformers.__version__} has changed where statetree "
            f"overrides it: {'; '.join(faults)}. statetree is tested with {OLDEST} to {NEWEST}: "
            f"pip install 'transformers>={OLDEST},<={NEWEST}.99'."
        )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def require_supported(trainer: Any, stock: type) -> None:
    args, faults = trainer.args, []
    kind = trainer.accelerator.distributed_type.value
    if kind in ("MEGATRON_LM", "XLA"):
        faults.append(f"a {kind} run, for which there is the stock Trainer")
    if args.save_on_each_node:
        faults.append("save_on_each_node=True: all ranks must share output_dir")
    if args.push_to_hub and args.hub_strategy != "end" and args.save_strategy != "no":
        faults.append('pushing each checkpoint to the Hub: pass hub_strategy="end"')
    for name in _NEVER_CALLED:
        if getattr(type(trainer), name, None) is not getattr(stock, name, None):
            faults.append(
                f"{type(trainer).__name__}.{name}, which it would never call: write that state in "
                "_save_checkpoint instead"
            )
    if faults:
        raise StateTreeError(f"statetree's Trainer does not support {'; nor '.join(faults)}.")


def readers(callbacks: list[Any]) -> list[str]:
    """The names of the callbacks whose `on_save` may expect a whole checkpoint on the disk."""
    return [type(callback).__name__ for callback in callbacks if _may_read(callback)]


def _may_read(callback: Any) -> bool:
    method = getattr(callback.on_save, "__func__", None)
    if method is TrainerCallback.on_save:
        return False
    if getattr(method, "__module__", "").startswith("transformers.integrations."):
        # The loggers read the folder only if they were told to upload it.
        for switch in ("_log_model", "_log_artifacts"):
            if hasattr(callback, switch):
                setting = getattr(callback, switch)
                return getattr(setting, "value", setting) not in (None, False, "false", "end")
    return True
