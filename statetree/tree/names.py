"""Keeps an optimizer's state in step with its parameters when those are renamed, dropped or cast.

Trees from other formats have plain dicts for their models and optimizers, and are served too.
"""

from collections.abc import Callable, Hashable, Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from .nodes import children, is_keyed, rebuild, unwrap, walk
from .paths import Path, shown
from .states import Group, ModelState, OptimizerState, State

_DROP: Any = object()


class Link(NamedTuple):
    """A parameter as an optimizer names it: by the last `depth` keys of its path, dotted."""

    path: Path
    depth: int
    leaf: Any

    def name(self, renamed: Callable[[Any], Hashable] = str) -> str:
        return ".".join(str(renamed(key)) for key in self.path[-self.depth :])


def is_optimizer(node: Any) -> bool:
    return isinstance(node, OptimizerState) or (
        type(node) in (dict, Group) and "param_groups" in node and is_keyed(node.get("state"))
    )


def groups(optimizer: Any) -> dict[Hashable, Mapping[Any, Any]]:
    """The group of each parameter, by name."""
    listed = (children(optimizer.get("param_groups")) or {}).values()
    return {name: group for group in listed if _has_names(group) for name in group["params"]}


def links(tree: Any) -> dict[Path, dict[Hashable, Link]]:
    """For each optimizer of the tree, the parameters that its names stand for, where found."""
    found = list(walk(tree, is_optimizer))
    optimizers = {path: node for path, node in found if is_optimizer(node)}
    names = {path: {*groups(node), *_state(node)} for path, node in optimizers.items()}
    wanted = set().union(*names.values())
    candidates: dict[Hashable, list[Link]] = {}
    for path, leaf in found if wanted else ():
        for depth in range(1, len(path) + 1) if hasattr(leaf, "shape") else ():
            if (name := (link := Link(path, depth, leaf)).name()) in wanted:
                candidates.setdefault(name, []).append(link)

    def best(path: Path, name: Hashable) -> Link:
        # The meta tells a model from its EMA copy. Without it, the nearest one is taken.
        owners = getattr(optimizers[path], "meta", {}).get("owners", {})

        def merit(link: Link) -> tuple[bool, int, bool]:
            model = str(link.path[-2]) if len(link.path) > 1 else None
            near = len(commonprefix([list(map(repr, path)), list(map(repr, link.path))]))
            return (
                model in owners and name == f"{owners[model]}{link.path[-1]}",
                near,
                model == "model",
            )

        return max(candidates[name], key=merit) if candidates[name][1:] else candidates[name][0]

    return {path: {n: best(path, n) for n in names[path] if n in candidates} for path in optimizers}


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


def rename_parameters(
    optimizer: Any, renamed: Callable[[Any], Hashable], linked: dict[Hashable, Link], path: Path
) -> Any:
    """`optimizer` with the names that its parameters have once every key is `renamed`."""
    owners = getattr(optimizer, "meta", {}).get("owners", {})
    prefixes = {
        p: "".join(f"{renamed(key)}." for key in p.split(".")[:-1]) for p in owners.values()
    }

    def new_name(name: Hashable) -> Hashable:
        if name in linked:
            return linked[name].name(renamed)
        for old, new in prefixes.items():
            if isinstance(name, str) and name.startswith(old):
                return f"{new}{renamed(name.removeprefix(old))}"
        return renamed(name)

    result = _with_names(optimizer, new_name, path)
    if owners:
        result.meta["owners"] = {renamed(key): prefixes[old] for key, old in owners.items()}
    return result


def drop_orphans(before: Any, after: Any) -> Any:
    """`after`, less the optimizer state of the parameters that it has lost since `before`.

    An optimizer that was selected without any of its models stays whole. The state of a tied
    parameter passes to a name that is left.
    """
    linked = links(before)
    if not any(linked.values()):
        return after
    left = {path: leaf for path, leaf in walk(after) if leaf is not None}
    ties = {(path[:-1], id(leaf)): path for path, leaf in reversed(left.items())}
    models = {path[:-1] for path in left if path[:-1]}

    def heir(link: Link) -> Hashable:
        path = link.path if link.path in left else ties.get((link.path[:-1], id(link.leaf)))
        return link._replace(path=path).name() if path else _DROP

    def visit(node: Any, path: Path) -> Any:
        if path in linked and node is not None:
            heirs = {name: heir(link) for name, link in linked[path].items()}
            has_model = any(link.path[:-1] in models for link in linked[path].values())
            if not has_model and all(name is _DROP for name in heirs.values()):
                return node
            return _with_names(node, lambda name: heirs.get(name, name), path)
        below = children(node) if any(path == p[: len(path)] for p in linked) else None
        if below is None:
            return node
        return rebuild(node, {key: visit(child, (*path, key)) for key, child in below.items()})

    return visit(unwrap(after), ())


def follow_casts(old: Any, new: Any) -> Any:
    """`new`, an edit of the node `old`, with its notes on moments that were cast brought along.

    A moment that was saved in its parameter's dtype is restored in its parameter's, and a cast on
    the way must not end that.
    """
    state = new.get("state") if isinstance(old, OptimizerState) else None
    if not isinstance(state, Group):
        return new
    notes = dict(state.notes)
    for name, note in state.notes.items():
        moments = [key for key, role in note.get("roles", {}).items() if role == "elementwise"]
        was, now = (_dtypes(node.get(name), moments) for node in (_state(old), state))
        if was == {note.get("dtype")} and len(now) == 1:
            notes[name] = note | {"dtype": now.pop()}
    return new.with_children({**new, "state": Group(state, state.meta, notes)})


def _dtypes(entry: Any, keys: list[str]) -> set[str]:
    leaves = [leaf for key, leaf in (children(entry) or {}).items() if key in keys]
    return {str(leaf.dtype).removeprefix("torch.") for leaf in leaves if hasattr(leaf, "dtype")}


def _state(optimizer: Any) -> Any:
    return optimizer["state"] if is_keyed(optimizer.get("state")) else {}


def _has_names(group: Any) -> bool:
    return isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple)


def _with_names(optimizer: Any, renamed: Callable[[Any], Hashable], path: Path) -> Any:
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
