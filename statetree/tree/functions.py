"""The tree functions. As in JAX, `None` is a hole: it keeps its place and is never mapped."""

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import optree

from ..sharding.ranks import ByRank, PerRank
from .applying import Applier, is_lazy
from .names import (
    drop_orphans,
    follow_casts,
    in_parameter_dtype,
    pair_parameters,
    rekey,
    rename_parameters,
)
from .nodes import (
    OWN_NAMESPACE,
    Children,
    Opened,
    Structure,
    children,
    fold,
    is_foreign,
    is_keyed,
    is_stateful,
    rebuild,
    unwrap,
    walk,
)
from .paths import Globs, Path, Selection, shown, text
from .pytrees import Skeleton
from .states import Group, ModelState, OptimizerState, State
from .ties import tie_key, untie_copies

_UNSET: Any = object()


def _rebuild_edited(_: Path, node: Any, new: Children) -> Any:
    return follow_casts(rebuild(node, new), in_parameter_dtype(node))


def _is_per_rank(node: Any) -> bool:
    return isinstance(node, ByRank | PerRank)


def _zip(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Rebuild the first tree with `fn(path, *leaves)` for each leaf, holes included."""
    pending: dict[Path, list[Any]] = {(): [unwrap(other) for other in rest]}

    def expand(path: Path, node: Any) -> Children | None:
        below = children(node)
        for other in pending.pop(path, ()) if below is not None else ():
            for key, child in _matching_children(node, below or {}, other, path).items():
                pending.setdefault((*path, key), []).append(unwrap(child))
        return below

    return fold(tree, lambda path, x: fn(path, x, *pending.pop(path, ())), _rebuild_edited, expand)


def _matching_children(node: Any, below: Children, other: Any, path: Path) -> Children:
    """The children of `other`, which must have the keys that `node` has `below` it."""
    found = children(other)
    if found is None or found.keys() != below.keys():
        keys = ["a leaf"] if found is None else sorted(repr(k) for k in found.keys() ^ below)
        odd = ", ".join(keys[:10]) + ", ..." * (len(keys) > 10)
        raise ValueError(f"The trees differ in structure at {shown(path)}: only one has {odd}.")
    if isinstance(node, ByRank) and node.which != getattr(other, "which", node.which):
        raise ValueError(f"The trees differ at {shown(path)} in which ranks share a value.")
    return found


def map(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Apply `fn` to every leaf, or to the matching leaves of several trees.

    `fn` sees a `Shard`'s data, and its result keeps the shard's place. Tied arrays are mapped
    once and stay tied.

    On lazy leaves the result is lazy. Casts, slices, arithmetic, `@`, transposing, reshaping,
    stacking and splitting read nothing until it is used. Any other `fn` reads a leaf at a time, and
    may be run again when the result is read, so it should give the same values each time.

    >>> map(lambda a, b: a + b, {"x": 1, "y": [2, None]}, {"x": 10, "y": [20, None]})
    {'x': 11, 'y': [22, None]}
    """
    apply = Applier()

    def leaf(path: Path, *leaves: Any) -> Any:
        return None if leaves[0] is None else apply.once(fn, path, leaves)

    return apply.keep_ties(_zip(leaf, *(untie_copies(each) for each in (tree, *rest))))


def map_with_path(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Like `map`, but `fn` first takes the leaf's path, such as "model/fc.weight".

    `fn` is called for each name of a tie. Lazy leaves stay tied if it does the same to them.

    >>> map_with_path(lambda path, x: path, {"a": [1, 2]})
    {'a': ['a/0', 'a/1']}
    """
    apply = Applier()

    def leaf(path: Path, *leaves: Any) -> Any:
        return None if leaves[0] is None else apply.each(fn, path, text(path), leaves)

    return apply.keep_ties(_zip(leaf, *(untie_copies(each) for each in (tree, *rest))))


def leaves(tree: Any) -> list[Any]:
    """The leaves that `map` visits, in the tree's own order. A tied array comes under each name.

    Args:
        tree: Any tree. `None` is a hole, not a leaf; a `Shard` or a live object is one leaf.

    >>> leaves({"b": 1, "a": [2, None]})
    [1, 2]
    """
    return [leaf for _, leaf in walk(tree) if leaf is not None]


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The `leaves` of `tree`, and its structure: an `optree.PyTreeSpec` that holds none of them.

    Args:
        tree: Any tree. Structures are equal if their types, keys, key order and facts are.

    >>> values, structure = flatten({"b": 1, "a": [2, None]})
    >>> values, structure.num_leaves
    ([1, 2], 2)
    """

    def opened(_: Path, node: Any, new: Children) -> Any:
        return Opened(Skeleton(node, tuple(new)), new) if is_foreign(node) else rebuild(node, new)

    prepared = fold(tree, lambda _, leaf: leaf, opened)
    return optree.tree_flatten(
        prepared, lambda node: node is not None and is_foreign(node), namespace=OWN_NAMESPACE
    )


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """Undo `flatten`, with the same leaves or others.

    Args:
        structure: What `flatten` gave.
        leaves: As many as the flattened tree had, in its order.

    >>> unflatten(flatten({"b": 1, "a": [2, None]})[1], "xy")
    {'b': 'x', 'a': ['y', None]}
    """
    return structure.unflatten(leaves)


def reduce(fn: Callable[[Any, Any], Any], tree: Any, initializer: Any = _UNSET) -> Any:
    """`functools.reduce` over the `leaves` of `tree`.

    Args:
        fn: Takes the result so far and a leaf, and gives the next result.
        tree: Any tree.
        initializer: The result to start from; by default, the first leaf.

    >>> import numpy as np
    >>> reduce(lambda count, x: count + x.size, {"w": np.ones((2, 3)), "b": np.ones(2)}, 0)
    8
    """
    return functools.reduce(fn, leaves(tree), *(() if initializer is _UNSET else (initializer,)))


def merge(*trees: Any) -> Any:
    """Merge the mappings of `trees` at every depth. At one path, the later leaf wins.

    A list, or any other node that is no mapping, is taken whole. `None` is a hole, and replaces
    nothing. A model's or an optimizer's state keeps its type, and the facts about each entry.

    Args:
        *trees: Trees in memory or opened checkpoints, whose arrays stay lazy.

    >>> merge({"model": {"w": 1, "b": 2}, "step": 3}, {"model": {"b": 20, "lora": 40}})
    {'model': {'w': 1, 'b': 20, 'lora': 40}, 'step': 3}
    """

    # Each node of this walk is the list of what the trees hold at one path.
    def expand(_: Path, nodes: list[Any]) -> Children | None:
        below: Children = {}
        for mapping in (mappings := _last_mappings(nodes)):
            for key, child in mapping.items():
                below.setdefault(key, []).append(unwrap(child))
        return below if mappings else None

    def last(_: Path, nodes: list[Any]) -> Any:
        return next((node for node in reversed(nodes) if node is not None), None)

    return fold([unwrap(tree) for tree in trees], last, _merge_nodes, expand) if trees else {}


def _last_mappings(nodes: list[Any]) -> list[Mapping[Any, Any]]:
    """The mappings that no later leaf replaces."""
    found: list[Mapping[Any, Any]] = []
    for node in nodes:
        if node is not None:
            is_mapping = isinstance(node, Mapping) and not is_stateful(node)
            found = [*found, node] if is_mapping else []
    return found


def _merge_nodes(_: Path, nodes: list[Any], new: Children) -> Any:
    mappings: list[Any] = _last_mappings(nodes)
    # The type is that of the first mapping among those that know most about themselves.
    base = max(mappings, key=lambda m: isinstance(m, State) * (1 if type(m) is Group else 2))
    if not isinstance(base, State):
        return rebuild(base, new) if is_keyed(base) else type(base)(new)
    alike: list[Any] = [node for node in mappings if type(node) is type(base)]
    notes = {key: note for node in alike for key, note in node.notes.items()}
    merged = type(base)(new, merge(*(node.meta for node in alike)), notes)
    for node in alike:
        if isinstance(merged, ModelState):
            merged.members |= node.with_children(new).members
        elif isinstance(merged, OptimizerState):
            merged._elsewhere |= node._elsewhere.difference(children(new.get("state")) or ())
    return merged


def partition(tree: Any, where: Globs | Callable[[Any], bool]) -> tuple[Any, Any]:
    """Two trees of the same structure: the leaves that `where` picks, and the others.

    `where` is a predicate on a leaf, or globs over paths. `None` fills the holes.

    >>> partition({"a": 1, "b": 2}, "a")
    ({'a': 1, 'b': None}, {'a': None, 'b': 2})
    """
    selection = Selection(None if callable(where) else where)
    picked = {
        path
        for path, leaf in walk(tree)
        if path in selection and leaf is not None and (not callable(where) or where(leaf))
    }
    selection.require_used()
    return (
        _zip(lambda path, leaf: leaf if path in picked else None, tree),
        _zip(lambda path, leaf: None if path in picked else leaf, tree),
    )


def combine(tree: Any, *rest: Any) -> Any:
    """Undo `partition`: each leaf is the first among the trees that is not `None`.

    >>> combine({"a": 1, "b": None}, {"a": None, "b": 2})
    {'a': 1, 'b': 2}
    """
    return _zip(lambda _, *leaves: next((x for x in leaves if x is not None), None), tree, *rest)


def at(
    tree: Any, where: Globs, value: Any = _UNSET, *, apply: Callable[[Any], Any] | None = None
) -> Any:
    """Replace each leaf or subtree whose path matches `where`: by `value`, or by `apply(old)`.

    `apply` treats shards, tied arrays and lazy leaves as `map` does. Edits of the lazy leaves in
    a subtree stay lazy too.

    >>> at({"a": {"b": 1}, "c": 2}, "a/b", 5)
    {'a': {'b': 5}, 'c': 2}
    >>> at({"a": {"b": 1}, "c": 2}, "c", apply=lambda x: -x)
    {'a': {'b': 1}, 'c': -2}
    """
    if (value is _UNSET) == (apply is None) or where is None:
        raise TypeError("at takes a path or globs, and either a value or apply=.")
    selection, applier, tree = Selection(where), Applier(), untie_copies(tree)
    has_lazy = any(is_lazy(leaf) for _, leaf in walk(tree))

    def replace(path: Path, node: Any) -> Any:
        if path not in selection:
            return node
        if apply is None:
            return applier.put(value, path, node)
        if has_lazy and tie_key(node) is None:
            return applier.on_subtree(apply, node)
        return applier.once(apply, path, (node,))

    result = fold(
        tree, replace, _rebuild_edited, lambda path, n: None if path in selection else children(n)
    )
    selection.require_used()
    return applier.keep_ties(result)


def select(tree: Any, only: Globs = None, *, skip: Globs = None) -> Any:
    """The part of `tree` whose paths match `only` and not `skip`.

    Dicts lose the other keys; lists and dataclasses keep `None` in their place. A parameter that
    is dropped takes its optimizer state with it, unless no part of the model is left.

    >>> select({"a": {"x": 1, "y": 2}, "b": 3}, "a", skip="*y")
    {'a': {'x': 1}}
    """
    selection, tree = Selection(only, skip), untie_copies(tree)

    def prune(path: Path, node: Any, new: Children) -> Any:
        if path and all(child is _UNSET for child in new.values()):
            return _UNSET
        if is_keyed(node):
            return rebuild(node, {k: v for k, v in new.items() if v is not _UNSET})
        return rebuild(node, {k: None if v is _UNSET else v for k, v in new.items()})

    result = fold(
        tree,
        lambda path, leaf: leaf if path in selection else _UNSET,
        prune,
        lambda _, node: None if _is_per_rank(node) else children(node) or None,
    )
    selection.require_used()
    return None if result is _UNSET else drop_orphans(tree, result)


def glob(tree: Any, only: Globs = None, *, skip: Globs = None) -> dict[str, Any]:
    """The leaves whose paths match `only` and not `skip`, by path.

    As for `select`, state that differs by rank counts as one leaf.

    >>> glob({"net": {"fc.weight": 1, "fc.bias": 2}}, "*.bias")
    {'net/fc.bias': 2}
    """
    selection, found = Selection(only, skip), {}
    for path, leaf in walk(tree, _is_per_rank):
        if path in selection and leaf is not None:
            if text(path) in found:
                raise ValueError(f"Two leaves have the path {text(path)}; reach them by key.")
            found[text(path)] = leaf
    selection.require_used()
    return found


def rename(
    tree: Any, pattern: str | Mapping[str, str] | Callable[[str], str], new: str | None = None
) -> Any:
    r"""Rename keys, at every depth: by `re.sub(pattern, new, key)`, a dict of names, or a function.

    A renamed parameter keeps its optimizer state and its place in its group.

    >>> rename({"net": {"fc1.weight": 1}}, r"^fc(\d)", r"layers.\1")
    {'net': {'layers.1.weight': 1}}
    """
    if isinstance(pattern, str) == (new is None):
        raise TypeError("rename takes a pattern and its replacement, a dict, or a function.")
    tree = untie_copies(tree)  # while the names still tell ties from copies
    changed, paired = set(), pair_parameters(tree)

    def renamed(key: Hashable) -> Hashable:
        if not isinstance(key, str):
            return key
        if isinstance(pattern, str):
            name = re.sub(pattern, new or "", key)
        else:
            name = pattern(key) if callable(pattern) else pattern.get(key, key)
        if not isinstance(name, str):
            raise TypeError(f"The new name of {key!r} must be a str, got {name!r}.")
        if name != key:
            changed.add(key)
        return name

    def on_leaf(path: Path, node: Any) -> Any:
        return rename_parameters(node, renamed, paired[path], path) if path in paired else node

    def on_node(path: Path, node: Any, below: Children) -> Any:
        node = rebuild(node, below)
        return rekey(node, renamed, path) if is_keyed(node) else node

    result = fold(tree, on_leaf, on_node, lambda path, n: None if path in paired else children(n))
    unused = (
        [k for k in pattern if k not in changed and pattern[k] != k]
        if isinstance(pattern, Mapping)
        else []
    )
    if unused or (isinstance(pattern, str) and not changed):
        hint = " It is tried on each key, not on whole paths." * ("/" in str(unused or pattern))
        raise ValueError(f"{unused or pattern!r} renames no key of the tree.{hint}")
    return result
