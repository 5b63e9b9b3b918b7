"""What a saved model carries so that it can be exported where its code and its config are not."""

import json
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from statetree.extend import ModelState

from .. import names
from . import adapters
from .models import has_adapters, is_custom, outermost, own_class
from .rules import prefix_rules

# For each restored model, what `from_pretrained` would have noted on it: see `rules.to_hub`.
_prefixes: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def describe(tree: names.Modules) -> dict[str, Any]:
    """The "huggingface" entry of a model's meta, if the model is or holds one such model."""
    found = outermost(tree, with_peft=True)
    if len(found) != 1:
        return {}
    ((prefix, model),) = found.items()
    try:
        facts = {"adapters": adapters.describe(model)} if has_adapters(model) else _configs(model)
    except Exception as error:  # only an export needs these, so a save goes on without
        facts = {"error": f"{type(error).__name__}: {error}"}
        warnings.warn(
            f"statetree cannot record the config of this {type(model).__name__} "
            f"({facts['error']}). Its checkpoints resume, but do not export to Hugging Face.",
            stacklevel=2,
        )
    return {"huggingface": facts | ({"prefix": prefix} if prefix else {})}


def saved_prefixes(saved: ModelState, prefix: str) -> list[str]:
    facts = saved.meta.get("huggingface", {})
    return list(facts.get("prefix_rules", ())) if facts.get("prefix", "") == prefix else []


def note_prefixes(prefixes: Mapping[Any, list[str]]) -> None:
    _prefixes.update({model: used for model, used in prefixes.items() if used})


def _configs(model: Any) -> dict[str, Any]:
    # As text, so that a checkpoint's limits and types have no say in what a config may hold.
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [own_class(model).__name__]
    facts: dict[str, Any] = {"config": json.dumps(config)}
    if (generation := vars(model).get("generation_config")) is not None:
        settings = json.loads(generation.to_json_string())
        settings.pop("compile_config", None)  # which transformers does not load
        facts["generation_config"] = json.dumps(settings)
    if is_custom(model):
        facts["custom"] = True
    if used := _prefixes.get(model) or prefix_rules(vars(model).get("_weight_conversions") or ()):
        facts["prefix_rules"] = used
    return facts
