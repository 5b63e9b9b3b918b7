"""The tree functions. As in JAX, `None` is a hole: it keeps its place and is never mapped."""

import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ..sharding.ranks import ByRank, PerRank
from ..sharding.spec import Shard
from .names import drop_orphans, rekey, rename_parameters
from .nodes import Children, children, descend, is_keyed, rebuild, unwrap
from .paths import Globs, Path, Selection, shown, text
from .states import OptimizerState

_UNSET: Any = object()


def _zip(fn: Callable[..., Any], trees: list[Any], path: Path = (), above: Any = ()) -> Any:
    """Rebuild the first tree with `fn(path, *leaves)` for each leaf, holes included."""
    first, *rest = (unwrap(tree) for tree in trees)
    below = children(first)
    if below is None:
        return fn(path, first, *rest)
    others = [children(tree) for tree in rest]
    for other in others:
        if other is None or other.keys() != below.keys():
            odd = "a leaf" if other is None else sorted(map(repr, other.keys() ^ below.keys()))
            raise ValueError(f"The trees differ in structure at {shown(path)}: only one has {odd}.")
    above = descend(first, path, above)
    new = {
        key: _zip(fn, [child, *(other[key] for other in others if other)], (*path, key), above)
        for key, child in below.items()
    }
    return rebuild(first, new)


def _apply(fn: Callable[..., Any], leaves: tuple[Any, ...]) -> Any:
    result = fn(*(leaf.data if isinstance(leaf, Shard) else leaf for leaf in leaves))
    first = leaves[0]
    if isinstance(first, Shard) and hasattr(result, "shape") and hasattr(result, "dtype"):
        return first.with_data(result)
    return result


def map(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Apply `fn` to every leaf, or to the matching leaves of several trees.

    `fn` sees a `Shard`'s data, and its result keeps the shard's place. Tied arrays are mapped
    once and stay tied.

    >>> map(lambda a, b: a + b, {"x": 1, "y": [2, None]}, {"x": 10, "y": [20, None]})
    {'x': 11, 'y': [22, None]}
    """
    tied: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def leaf(path: Path, *leaves: Any) -> Any:
        if leaves[0] is None:
            return None
        if not hasattr(leaves[0], "shape"):
            return _apply(fn, leaves)
        key = tuple(id(x) for x in leaves)
        if key not in tied:
            tied[key] = leaves, _apply(fn, leaves)  # holding the leaves keeps their ids theirs
        return tied[key][1]

    return _zip(leaf, [tree, *rest])


def map_with_path(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Like `map`, but `fn` first takes the leaf's path, such as "model/fc.weight".

    >>> map_with_path(lambda path, x: path, {"a": [1, 2]})
    {'a': ['a/0', 'a/1']}
    """

    def leaf(path: Path, *leaves: Any) -> Any:
        return None if leaves[0] is None else _apply(lambda *xs: fn(text(path), *xs), leaves)

    return _zip(leaf, [tree, *rest])


def partition(tree: Any, where: Globs | Callable[[Any], bool]) -> tuple[Any, Any]:
    """Two trees of the same structure: the leaves that `where` picks, and the others.

    `where` is a predicate on a leaf, or globs over paths. `None` fills the holes.

    >>> partition({"a": 1, "b": 2}, "a")
    ({'a': 1, 'b': None}, {'a': None, 'b': 2})
    """
    selection = Selection(None if callable(where) else where)

    def picked(path: Path, leaf: Any) -> bool:
        return path in selection and leaf is not None and (not callable(where) or where(leaf))

    marked = _zip(lambda path, leaf: _Marked(leaf, picked(path, leaf)), [tree])
    _require_used(selection)
    return (
        _zip(lambda _, m: m.leaf if m.picked else None, [marked]),
        _zip(lambda _, m: None if m.picked else m.leaf, [marked]),
    )


class _Marked:
    def __init__(self, leaf: Any, picked: bool) -> None:
        self.leaf, self.picked = leaf, picked


def combine(tree: Any, *rest: Any) -> Any:
    """Undo `partition`: each leaf is the first among the trees that is not `None`.

    >>> combine({"a": 1, "b": None}, {"a": None, "b": 2})
    {'a': 1, 'b': 2}
    """
    return _zip(lambda _, *leaves: next((x for x in leaves if x is not None), None), [tree, *rest])


def at(
    tree: Any, where: Globs, value: Any = _UNSET, *, apply: Callable[[Any], Any] | None = None
) -> Any:
    """Replace each leaf or subtree whose path matches `where`: by `value`, or by `apply(old)`.

    >>> at({"a": {"b": 1}, "c": 2}, "a/b", 5)
    {'a': {'b': 5}, 'c': 2}
    >>> at({"a": {"b": 1}, "c": 2}, "c", apply=lambda x: -x)
    {'a': {'b': 1}, 'c': -2}
    """
    if (value is _UNSET) == (apply is None) or where is None:
        raise TypeError("at takes a path or globs, and either a value or apply=.")
    selection = Selection(where)

    def visit(node: Any, path: Path, above: tuple[int, ...]) -> Any:
        node = unwrap(node)
        if path in selection:
            return value if apply is None else _apply(apply, (node,))
        below = children(node)
        if below is None:
            return node
        above = descend(node, path, above)
        return rebuild(node, {k: visit(v, (*path, k), above) for k, v in below.items()})

    result = visit(tree, (), ())
    _require_used(selection)
    return result


def select(tree: Any, only: Globs = None, *, skip: Globs = None) -> Any:
    """The part of `tree` whose paths match `only` and not `skip`.

    Dicts lose the other keys; lists and dataclasses keep `None` in their place. A parameter that
    is dropped from a model takes its optimizer state with it.

    >>> select({"a": {"x": 1, "y": 2}, "b": 3}, "a", skip="*y")
    {'a': {'x': 1}}
    """
    selection = Selection(only, skip)

    def visit(node: Any, path: Path, above: tuple[int, ...]) -> Any:
        node = unwrap(node)
        below = None if isinstance(node, ByRank | PerRank) else children(node)
        if not below:
            return node if path in selection else _UNSET
        above = descend(node, path, above)
        new = {key: visit(child, (*path, key), above) for key, child in below.items()}
        if path and all(child is _UNSET for child in new.values()):
            return _UNSET
        if is_keyed(node):
            return rebuild(node, {k: v for k, v in new.items() if v is not _UNSET})
        return rebuild(node, {k: None if v is _UNSET else v for k, v in new.items()})

    result = visit(tree, (), ())
    _require_used(selection)
    return None if result is _UNSET else drop_orphans(tree, result)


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
    changed = set()

    def renamed(key: Hashable) -> Hashable:
        if not isinstance(key, str):
            return key
        if isinstance(pattern, str):
            name = re.sub(pattern, new or "", key)
        else:
            name = pattern(key) if callable(pattern) else pattern.get(key, key)
        if name != key:
            changed.add(key)
        return name

    def visit(node: Any, path: Path, above: tuple[int, ...]) -> Any:
        node = unwrap(node)
        below = children(node)
        if below is None:
            return node
        if isinstance(node, OptimizerState):
            return rename_parameters(node, renamed)
        above = descend(node, path, above)
        result: Children = {k: visit(v, (*path, k), above) for k, v in below.items()}
        if not is_keyed(node):
            return rebuild(node, result)
        return rekey(rebuild(node, result), renamed, path)

    result = visit(tree, (), ())
    unused = (
        [k for k in pattern if k not in changed and pattern[k] != k]
        if isinstance(pattern, Mapping)
        else []
    )
    if unused or (isinstance(pattern, str) and not changed):
        raise ValueError(f"{unused or pattern!r} renames no key of the tree.")
    return result


def _require_used(selection: Selection) -> None:
    if unused := [glob for glob in selection.globs if glob not in selection.used]:
        raise ValueError(f"{', '.join(repr(glob) for glob in unused)} matches no path of the tree.")
