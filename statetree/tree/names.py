"""Keeps an optimizer's state in step with its parameters when those are renamed, dropped or cast.

Trees from other formats have plain dicts for their models and optimizers, and are served too.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from .nodes import Children, children, fold, is_keyed, rebuild, walk
from .paths import Path, shown
from .states import Group, ModelState, OptimizerState, State
from .ties import tie_key

Rename = Callable[[Any], Hashable]

_DROP = object()


class Parameter(NamedTuple):
    """A parameter of the tree, with its optimizer's `state` and `group` for it, or empty dicts.

    The optimizer names it by the last `depth` keys of its path, dotted.
    """

    path: Path
    depth: int
    leaf: Any
    state: Children
    group: Mapping[Any, Any]

    def name(self, renamed: Rename = str) -> str:
        return ".".join(str(renamed(key)) for key in self.path[-self.depth :])


def is_optimizer(node: Any) -> bool:
    return isinstance(node, OptimizerState) or (
        type(node) in (dict, Group) and "param_groups" in node and is_keyed(node.get("state"))
    )


def pair_parameters(tree: Any) -> dict[Path, dict[Hashable, Parameter]]:
    """For each optimizer of the tree, the parameters that its names stand for, where found."""
    found = list(walk(tree, is_optimizer))
    optimizers = {path: node for path, node in found if is_optimizer(node)}
    candidates: dict[Hashable, list[Parameter]] = {}
    for path, leaf in found if optimizers else ():
        for depth in range(1, len(path) + 1) if hasattr(leaf, "shape") else ():
            parameter = Parameter(path, depth, leaf, {}, {})
            candidates.setdefault(parameter.name(), []).append(parameter)
    return {path: _pair(node, path, candidates) for path, node in optimizers.items()}


def _pair(
    optimizer: Any, path: Path, candidates: Mapping[Hashable, list[Parameter]]
) -> dict[Hashable, Parameter]:
    owners, state = getattr(optimizer, "meta", {}).get("owners", {}), _state(optimizer)
    listed = (children(optimizer.get("param_groups")) or {}).values()
    groups = {name: group for group in listed if _has_names(group) for name in group["params"]}

    def score(parameter: Parameter) -> tuple[bool, int, bool]:
        # The meta tells a model from its EMA copy. Without it, the nearest one is taken.
        model = str(parameter.path[-2]) if len(parameter.path) > 1 else None
        is_owner = model in owners and parameter.name() == f"{owners[model]}{parameter.path[-1]}"
        nearness = len(commonprefix([list(map(repr, path)), list(map(repr, parameter.path))]))
        return is_owner, nearness, model == "model"

    paired = {}
    for name in {*groups, *state} & candidates.keys():
        best = max(candidates[name], key=score) if candidates[name][1:] else candidates[name][0]
        entry = children(state.get(name)) or {}
        paired[name] = best._replace(state=entry, group=groups.get(name, {}))
    return paired


def rekey(node: Any, renamed: Rename, path: Path) -> Any:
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


def rename_parameters(
    optimizer: Any, renamed: Rename, paired: Mapping[Hashable, Parameter], path: Path
) -> Any:
    """`optimizer` with the names that its parameters have once every key is `renamed`."""
    owners = getattr(optimizer, "meta", {}).get("owners", {})
    prefixes = {
        p: "".join(f"{renamed(key)}." for key in p.split(".")[:-1]) for p in owners.values()
    }

    def new_name(name: Hashable) -> Hashable:
        if name in paired:
            return paired[name].name(renamed)
        for old, new in prefixes.items():
            if isinstance(name, str) and name.startswith(old):
                return f"{new}{renamed(name.removeprefix(old))}"
        return renamed(name)

    result = with_names(optimizer, new_name, path)
    if owners:
        result.meta["owners"] = {renamed(key): prefixes[old] for key, old in owners.items()}
    return result


def drop_orphans(before: Any, after: Any) -> Any:
    """`after`, less the optimizer state of the parameters that it has lost since `before`.

    An optimizer that was selected without any of its models stays whole. The state of a tied
    parameter passes to a name that is left.
    """
    paired = pair_parameters(before)
    if not any(paired.values()):
        return after
    left = {path: leaf for path, leaf in walk(after) if leaf is not None}
    ties = {(path[:-1], tie_key(leaf) or id(leaf)): path for path, leaf in reversed(left.items())}
    models = {path[:-1] for path in left if path[:-1]}

    def remaining_name(parameter: Parameter) -> Hashable:
        path, leaf = parameter.path, parameter.leaf
        kept = path if path in left else ties.get((path[:-1], tie_key(leaf) or id(leaf)))
        return parameter._replace(path=kept).name() if kept else _DROP

    def prune(path: Path, node: Any) -> Any:
        if path not in paired or node is None:
            return node
        names = {name: remaining_name(parameter) for name, parameter in paired[path].items()}
        has_model = any(parameter.path[:-1] in models for parameter in paired[path].values())
        if not has_model and all(name is _DROP for name in names.values()):
            return node
        return with_names(node, lambda name: names.get(name, name), path)

    above = {path[:depth] for path in paired for depth in range(len(path))}
    return fold(
        after,
        prune,
        lambda _, node, new: rebuild(node, new),
        lambda path, node: children(node) if path in above else None,
    )


def in_parameter_dtype(node: Any) -> list[Hashable]:
    """If `node` is an `OptimizerState`: the parameters whose moments have their dtype."""
    state = node.get("state") if isinstance(node, OptimizerState) else None
    if not isinstance(state, Group):
        return []
    return [
        name for name, note in state.notes.items() if _dtypes(state, name) == {note.get("dtype")}
    ]


def follow_casts(node: Any, names: Collection[Hashable]) -> Any:
    """`node` after an edit, with the present dtype noted for `names`, from `in_parameter_dtype`.

    A moment that was saved in its parameter's dtype is restored in its parameter's, and a cast on
    the way must not end that.
    """
    if not names or not isinstance(state := node.get("state"), Group):
        return node
    notes = dict(state.notes)
    for name in notes.keys() & names:
        if len(now := _dtypes(state, name)) == 1:
            notes[name] = notes[name] | {"dtype": now.pop()}
    return node.with_children({**node, "state": Group(state, state.meta, notes)})


def _dtypes(state: Group, name: Hashable) -> set[str]:
    """The dtypes of one parameter's moments."""
    roles, entry = state.notes[name].get("roles", {}), children(state[name]) or {}
    leaves = [leaf for key, leaf in entry.items() if roles.get(key) == "elementwise"]
    return {str(leaf.dtype).removeprefix("torch.") for leaf in leaves if hasattr(leaf, "dtype")}


def _state(optimizer: Any) -> Mapping[Any, Any]:
    return optimizer["state"] if is_keyed(optimizer.get("state")) else {}


def _has_names(group: Any) -> bool:
    return isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple)


def with_names(optimizer: Any, renamed: Rename, path: Path) -> Any:
    """`optimizer` with other names for its parameters, in its state and in its groups."""

    def regroup(group: Any) -> Any:
        if not _has_names(group):
            return group
        names = [name for name in map(renamed, group["params"]) if name is not _DROP]
        return rebuild(group, {**group, "params": names})

    below = dict(optimizer)
    if _state(optimizer):
        below["state"] = rekey(below["state"], renamed, (*path, "state"))
    if listed := children(below.get("param_groups")):
        regrouped = {key: regroup(group) for key, group in listed.items()}
        below["param_groups"] = rebuild(below["param_groups"], regrouped)
    result = rebuild(optimizer, below)
    if isinstance(result, OptimizerState):
        result._elsewhere = frozenset(map(renamed, result._elsewhere)) - {_DROP}
    return result
