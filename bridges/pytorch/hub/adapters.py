"""Which entries of a PEFT model make up each adapter, and under what names its file has them."""

import copy
import json
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .. import names
from .models import hollow, is_peft_model, own_class

# PEFT takes time in the square of the number of layers to answer, so each model is asked once.
_known: weakref.WeakKeyDictionary[Any, tuple[object, dict[str, Any]]] = weakref.WeakKeyDictionary()


def describe(model: Any) -> dict[str, Any]:
    """For each adapter its `config`, and an `error` or the `names` in its file with the model's.

    `embeddings` has the names of those weights of the base model that go into the file too.
    """
    configs = {name: _config(model, config) for name, config in model.peft_config.items()}
    shapes = [
        (at + k, x.shape) for at, _, each in names.walk(model) for k, x in names.tensors(each)
    ]
    if model not in _known or _known[model][0] != (configs, shapes):
        found = {name: {"config": text} | _contents(model, name) for name, text in configs.items()}
        _known[model] = (configs, shapes), found
    return _known[model][1]


def active_names(model: Any) -> dict[str, str]:
    """The names in the file of the active adapter, with the model's for them."""
    active = model.active_adapters if is_peft_model(model) else model.active_adapters()
    facts = describe(model)[active[0]] if len(active) == 1 else {}
    return {**facts.get("names", {}), **facts.get("embeddings", {})}


def _config(model: Any, config: Any) -> str:
    settings = config.to_dict() | {"inference_mode": True}
    base = model.get_base_model() if is_peft_model(model) else model
    if not settings.get("base_model_name_or_path"):
        settings["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if config.task_type is None:  # AutoPeftModel then goes by the class
        kind = own_class(base)
        origin = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        settings["auto_mapping"] = origin
    return json.dumps(settings, default=sorted)  # target_modules is a set


def _contents(model: Any, adapter: str) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    config, twin = copy.copy(model.peft_config[adapter]), hollow(model)
    computed = {"error": f"PEFT computes the file of a {type(config).__name__} from its weights"}
    if config.is_prompt_learning:
        return computed
    # Left with the base's name, PEFT would ask the hub for the size of its vocabulary.
    is_resized, config.base_model_name_or_path = _is_resized(model, config), None
    for each in twin.modules():  # they share their configs with the model
        for key in vars(each).keys() & {"peft_config", "_peft_config"}:
            if isinstance(vars(each)[key], dict):
                vars(each)[key] = {**vars(each)[key], adapter: config}
    state = {name: tensor.detach() for name, tensor in twin.state_dict().items()}
    ours = {id(tensor): name for name, tensor in state.items()}
    prefix = "" if is_peft_model(model) else "base_model.model."

    def ask(embeddings: Any) -> dict[str, str | None]:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            found = get_peft_model_state_dict(twin, dict(state), adapter, False, embeddings)
        return {prefix + name: ours.get(id(tensor)) for name, tensor in found.items()}

    own, whole = ask(False), ask(is_resized or "auto")
    if None in whole.values():
        return computed
    return {"names": own, "embeddings": {k: name for k, name in whole.items() if k not in own}}


def _is_resized(model: Any, config: Any) -> bool:
    """Whether the vocabulary is not that of the base model, as far as this machine's files tell."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError, TypeError, AttributeError):
        file: Any = Path(base := config.base_model_name_or_path, "config.json")
        if not file.is_file():
            file = try_to_load_from_cache(base, "config.json", revision=config.revision)
        before = type(model.config).from_json_file(file)
        return bool(
            before.get_text_config().vocab_size != model.config.get_text_config().vocab_size
        )
    return False
