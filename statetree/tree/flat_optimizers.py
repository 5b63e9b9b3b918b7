"""An optimizer's state as one dict, with keys such as "state.fc.weight.exp_avg".

DCP's `flatten_optimizer_state_dict=True` and torchtitan keep it so. The form repeats the options
for each parameter, as "param_groups.fc.weight.lr".
"""

import re
from collections.abc import Hashable, Mapping
from typing import Any

from .states import Group

_KEY = re.compile(r"(state|param_groups)\..+\..+")


def is_flat_optimizer(node: Mapping[Any, Any]) -> bool:
    return all(type(key) is str and _KEY.fullmatch(key) for key in node) and any(
        key.startswith("param_groups.") and key.endswith(".lr") for key in node
    )


def nest_optimizer(flat: Mapping[str, Any]) -> Group:
    """The usual form. Parameters with equal options make a group."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        part, _, rest = key.partition(".")
        name, _, entry = rest.rpartition(".")
        parts[part].setdefault(name, {})[entry] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, options in parts["param_groups"].items():
        values = {k: v[...] if hasattr(v, "spec") else v for k, v in options.items()}
        same = repr(sorted(values.items()))
        groups.setdefault(same, options | {"params": []})["params"].append(name)
    return Group({"state": parts["state"], "param_groups": list(groups.values())}, {"flat": True})


def flatten_optimizer(node: Mapping[Any, Any]) -> dict[Hashable, Any] | None:
    """The flat form of `node`; None unless that is an optimizer's state by parameter name."""
    state, groups = node.get("state"), node.get("param_groups")
    if len(node) != 2 or not isinstance(state, Mapping) or not isinstance(groups, list):
        return None
    flat: dict[Hashable, Any] = {}
    _add(flat, "state", state)
    for group in groups:
        names = group.get("params") if isinstance(group, Mapping) else None
        if not isinstance(names, list) or not all(type(name) is str for name in names):
            return None
        options = [(key, value) for key, value in group.items() if key != "params"]
        flat |= {f"param_groups.{name}.{key}": value for name in names for key, value in options}
    return flat


def own_part(saved: Mapping[Any, Any], mine: Mapping[Any, Any]) -> dict[Hashable, Any]:
    """Of two flat forms, `saved` without the parameters of other pipeline stages."""
    others = _names(saved) - _names(mine)

    def is_others(key: str) -> bool:
        parts = key.split(".")
        return any(".".join(parts[1:end]) in others for end in range(2, len(parts)))

    return {key: value for key, value in saved.items() if key in mine or not is_others(key)}


def _names(flat: Mapping[str, Any]) -> set[str]:
    lrs = (key for key in flat if key.startswith("param_groups.") and key.endswith(".lr"))
    return {key.removeprefix("param_groups.").removesuffix(".lr") for key in lrs}


def _add(flat: dict[Hashable, Any], key: str, value: Any) -> None:
    if isinstance(value, Mapping):
        for name, child in value.items():
            _add(flat, f"{key}.{name}", child)
    else:
        flat[key] = value
