"""What a Trainer's checkpoint holds, and how it goes back into the Trainer."""

import dataclasses
import json
import re
from collections import defaultdict
from fnmatch import filter as matching
from glob import escape
from pathlib import Path
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from transformers.trainer_callback import ExportableState

import statetree as st
from statetree.extend import locate

from ...formats import trainer as stock_format
from ...layouts import ENGINE_COUNTERS
from . import output


def live_state(trainer: Any) -> dict[str, Any]:
    optimizer, scheduler = trainer.optimizer, trainer.lr_scheduler
    if engine := _engine(trainer):  # its own scheduler, if it has one, is the one that counts
        return {"scheduler": scheduler, **st.capture(engine)}
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    while isinstance(scheduler, AcceleratedScheduler):
        scheduler = scheduler.scheduler
    parts = {"model": trainer.model, "optim": optimizer, "scheduler": scheduler}
    parts["scaler"] = trainer.accelerator.scaler
    return {key: part for key, part in parts.items() if part is not None}


def _engine(trainer: Any) -> Any:
    return trainer.deepspeed if trainer.is_deepspeed_enabled else None


def progress_text(trainer: Any) -> str:
    """The Trainer's own state as its trainer_state.json, with that of its callbacks up to date."""
    states = defaultdict(list)
    for each in [*trainer.callback_handler.callbacks, trainer.control]:
        if isinstance(each, ExportableState):
            states[type(each).__name__].append(each.state())
    state = trainer.state
    state.stateful_callbacks.update({k: v if v[1:] else v[0] for k, v in states.items()})
    return json.dumps(
        {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    )


def frozen_base(model: Any) -> list[str]:
    """Globs for what a PEFT model's checkpoint leaves out: the frozen weights of no adapter."""
    if not getattr(model, "peft_config", None):
        return []
    state = st.capture(model)
    facts = state.meta.get("huggingface", {})
    kept = {name for name in state if state.notes.get(name) in ("parameter", "buffer")}
    for adapter in facts.get("adapters", {}).values():
        for part in ("names", "embeddings"):
            kept.update(facts.get("prefix", "") + name for name in adapter.get(part, {}).values())
    # Each glob is tried on each path, so all layers share one where they can.
    alike = defaultdict(list)
    for name in map(escape, state.keys() - kept):
        alike[re.sub(r"\.\d+\.", ".[0-9]*.", name)].append(name)
    globs = (names if matching(kept, glob) else [glob] for glob, names in alike.items())
    return sorted(f"model/{glob}" for listed in globs for glob in listed)


def open_saved(path: str, model: Any) -> Any:
    """The checkpoint as a tree; None for a stock one that only the stock Trainer's code reads."""
    if "://" in path or output.is_committed(path):
        return st.open(path)
    names = [file.name for file in Path(path).iterdir()]
    if not stock_format.engine_folder(names):
        has_weights = {"model.safetensors", "model.safetensors.index.json"} & set(names)
        is_fsdp = any(name.startswith("pytorch_model_fsdp") for name in names)
        if not has_weights or is_fsdp or getattr(model, "peft_config", None):
            return None
    found = stock_format.read(locate(path), names)
    return found and found.tree


def restore_all(trainer: Any, saved: Any) -> list[str]:
    """Restore each part of the Trainer that `saved` has, and return the names of the others."""
    parts = live_state(trainer)
    restore(trainer, {key: part for key, part in parts.items() if key in saved}, saved)
    return [key for key in parts if key not in saved and key not in ENGINE_COUNTERS]


def restore(trainer: Any, parts: dict[str, Any], saved: Any) -> None:
    """Fill `parts`. The model may lack what the checkpoint's kind leaves out by design."""
    skip, collective = frozen_base(trainer.model), trainer.args.world_size > 1
    if not isinstance(saved, st.Checkpoint):
        ignored = set(getattr(trainer.model, "_keys_to_ignore_on_save", None) or ())
        skip += [f"model/{escape(name)}" for name in ignored if name in st.capture(trainer.model)]
    if engine := _engine(trainer):
        own = {key: saved[key] for key in st.capture(engine) if key in parts}
        st.restore(engine, own, only=list(own), skip=skip or None, collective=collective)
        parts, skip = {key: part for key, part in parts.items() if key not in own}, []
    if parts:
        source = {key: saved[key] for key in parts}
        st.restore(parts, source, skip=skip or None, collective=collective)
