"""What a saved model carries so that it can be exported where its code and its config are not."""

import json
from typing import Any

from .. import names
from . import adapters
from .models import has_adapters, is_custom, outermost, own_class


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
    return {"huggingface": facts | ({"prefix": prefix} if prefix else {})}


def rule_name(rule: Any) -> str:
    return f"{getattr(rule, 'scope_prefix', None)} {rule.source_patterns} {rule.target_patterns}"


def _configs(model: Any) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [own_class(model).__name__]
    facts: dict[str, Any] = {"config": json.dumps(config)}
    if (generation := vars(model).get("generation_config")) is not None:
        settings = json.loads(generation.to_json_string())
        settings.pop("compile_config", None)  # which transformers does not load
        facts["generation_config"] = json.dumps(settings)
    if is_custom(model):
        facts["custom"] = True
    # Whether the hub's names had a prefix cannot be told from the model's.
    if used := vars(model).get("_weight_conversions"):
        facts["rules"] = sorted(map(rule_name, used))
    return facts
