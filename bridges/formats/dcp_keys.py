"""DCP keeps a flat list of leaves, and every dict key as text. From a tree to that, and back."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from statetree.extend import Group, Path, Source

_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)


def flatten(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """As DCP does: it looks into every dict, and into the lists that hold a dict or a tensor."""
    if isinstance(node, Mapping):
        for key, child in node.items():
            yield from flatten(child, (*path, str(key)))
    elif isinstance(node, list) and any(map(_opens_a_list, node)):
        for place, child in enumerate(node):
            yield from flatten(child, (*path, place))
    else:
        yield path, node


def _opens_a_list(item: Any) -> bool:
    if isinstance(item, list):
        return any(map(_opens_a_list, item))
    return isinstance(item, Mapping | Source)


class _Branch(dict[Any, Any]):
    """A level that paths went through, as opposed to a dict that was saved whole."""


def nest(leaves: Mapping[Path, Any]) -> Any:
    root = _Branch()
    for path, leaf in leaves.items():
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, _Branch())
        node[path[-1]] = leaf
    return _settle(root)


def _settle(node: Any) -> Any:
    if type(node) is not _Branch:
        return node
    below = {key: _settle(child) for key, child in node.items()}
    if below and all(type(key) is int for key in below):
        if max(below) > len(below) + 10_000:
            raise ValueError("a list is longer than what was saved of it")
        return [below.get(place, {}) for place in range(max(below) + 1)]  # DCP drops empty dicts
    if _is_flat_optimizer(below):
        return _optimizer(below)
    if "param_groups" in below:
        below.setdefault("state", {})
    if not (below and all(_NUMBER.fullmatch(key) for key in below)):
        return below
    # Arrays under "0", "1", ... are a ParameterList's. Other such keys most likely were numbers,
    # as a scheduler's milestones and an optimizer's positions are; a target's own keys decide.
    is_model = all(isinstance(child, Source) for child in below.values())
    return Group({key if is_model else int(key): below[key] for key in below}, {"text_keys": True})


def _is_flat_optimizer(below: Mapping[str, Any]) -> bool:
    """Saved with `flatten_optimizer_state_dict=True`, as torchtitan does."""
    return any(re.fullmatch(r"param_groups\..+\.lr", key) for key in below) and all(
        re.fullmatch(r"(state|param_groups)\..+\..+", key) for key in below
    )


def _optimizer(flat: Mapping[str, Any]) -> dict[str, Any]:
    """That form repeats the options for each parameter: those with equal ones make a group."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        part, _, rest = key.partition(".")
        name, _, entry = rest.rpartition(".")
        parts[part].setdefault(name, {})[entry] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, options in parts["param_groups"].items():
        values = {k: v[...] if isinstance(v, Source) else v for k, v in options.items()}  # type: ignore[index]
        same = repr(sorted(values.items()))
        groups.setdefault(same, options | {"params": []})["params"].append(name)
    return {"state": parts["state"], "param_groups": list(groups.values())}
