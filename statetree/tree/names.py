"""Keeps an optimizer's state in step with its parameters when those are renamed or dropped."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from .nodes import children, rebuild, unwrap, walk
from .paths import Path, shown
from .states import ModelState, OptimizerState, State

_DROP: Any = object()


def rekey(node: Any, renamed: Callable[[Any], Hashable], path: Path) -> Any:
    """A mapping like `node` under other keys, with the facts about each child carried along."""
    keys = {key: new for key in node if (new := renamed(key)) is not _DROP}
    taken: dict[Hashable, Hashable] = {}
    for old, new in keys.items():
        if taken.setdefault(new, old) != old:
            raise ValueError(f"In {shown(path)}, {taken[new]!r} and {old!r} would both be {new!r}.")
    below = {new: node[old] for old, new in keys.items()}
    if not isinstance(node, State):
        return rebuild(node, below)
    notes = {keys[key]: note for key, note in node.notes.items() if key in keys}
    if isinstance(node, ModelState):
        members = {str(keys[key]): m for key, m in node.members.items() if key in keys}
        return ModelState(below, node.meta, notes, members)
    return type(node)(below, node.meta, notes)


def rename_parameters(state: OptimizerState, renamed: Callable[[Any], Hashable]) -> OptimizerState:
    """`state` with other names for its parameters, in its state and in its groups."""
    below = dict(state)
    if "state" in below:
        below["state"] = rekey(below["state"], renamed, ("state",))
    if "param_groups" in below:
        below["param_groups"] = [
            {**group, "params": [n for n in map(renamed, group["params"]) if n is not _DROP]}
            if isinstance(group, Mapping) and "params" in group
            else group
            for group in below["param_groups"]
        ]
    return state.with_children(below)


def drop_orphans(before: Any, after: Any) -> Any:
    """`after`, less the optimizer state of parameters that its models have lost since `before`.

    A model that is gone as a whole takes nothing with it, so an optimizer can be selected alone.
    """
    models = dict(_find(before, ModelState))
    lost: dict[Path, set[str]] = {}
    for path, model in _find(after, ModelState):
        if gone := set(models[path]) - set(model):
            lost[path] = gone
    if not lost:
        return after

    def visit(node: Any) -> Any:
        if isinstance(node, OptimizerState):
            names = _names_lost(node, models, lost)
            return rename_parameters(node, lambda name: _DROP if name in names else name)
        below = None if isinstance(node, ModelState) else children(node)
        return node if below is None else rebuild(node, {k: visit(v) for k, v in below.items()})

    return visit(unwrap(after))


def _find(tree: Any, kind: type[State]) -> list[tuple[Path, Any]]:
    found = walk(tree, lambda node: isinstance(node, kind))
    return [(path, node) for path, node in found if isinstance(node, kind)]


def _names_lost(
    optimizer: OptimizerState, models: dict[Path, Any], lost: dict[Path, set[str]]
) -> set[str]:
    """The optimizer's names for the lost parameters.

    Its meta gives, for each of its models, the last key of that model's path and the prefix of its
    names; that tells a model from its EMA copy.
    """
    owners = optimizer.meta.get("owners", {})
    known = {path: owners[str(path[-1])] for path in models if path and str(path[-1]) in owners}
    prefixes = known or dict.fromkeys(models, "")
    return {prefixes[path] + name for path in lost if path in prefixes for name in lost[path]}
