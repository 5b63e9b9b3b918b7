"""The tree functions. As in JAX, `None` is a hole: it keeps its place and is never mapped."""

import re
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..sharding.ranks import ByRank, PerRank
from ..sharding.spec import Shard
from .names import (
    drop_orphans,
    follow_casts,
    is_optimizer,
    links,
    rekey,
    rename_parameters,
)
from .nodes import Children, children, descend, is_keyed, rebuild, unwrap, walk
from .paths import Globs, Path, Selection, shown, text

_UNSET: Any = object()


def _zip(fn: Callable[..., Any], trees: list[Any], path: Path = (), above: Any = ()) -> Any:
    """Rebuild the first tree with `fn(path, *leaves)` for each leaf, holes included."""
    first, *rest = (unwrap(tree) for tree in trees)
    below = children(first)
    if below is None:
        return fn(path, first, *rest)
    others = [children(tree) for tree in rest]
    for tree, other in zip(rest, others, strict=True):
        if other is None or other.keys() != below.keys():
            keys = ["a leaf"] if other is None else sorted(repr(k) for k in other.keys() ^ below)
            odd = ", ".join(keys[:10]) + ", ..." * (len(keys) > 10)
            raise ValueError(f"The trees differ in structure at {shown(path)}: only one has {odd}.")
        if isinstance(first, ByRank) and first.which != getattr(tree, "which", first.which):
            raise ValueError(f"The trees differ at {shown(path)} in which ranks share a value.")
    above = descend(first, path, above)
    new = {
        key: _zip(fn, [child, *(other[key] for other in others if other)], (*path, key), above)
        for key, child in below.items()
    }
    return follow_casts(first, rebuild(first, new))


class _Applier:
    """Calls functions on leaves, for the length of one tree function."""

    def __init__(self) -> None:
        self._tied: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self._mapper: Any = None

    def __call__(self, fn: Callable[..., Any], leaves: tuple[Any, ...]) -> Any:
        first, data = leaves[0], [x.data if isinstance(x, Shard) else x for x in leaves]
        if isinstance(first, Shard):
            result = fn(*data)
            is_array = hasattr(result, "dtype") and not isinstance(result, np.generic)
            return first.with_data(result) if is_array else result
        for leaf in leaves:
            if hasattr(type(leaf), "_mapper_"):  # a lazy leaf knows how to keep the result lazy
                self._mapper = self._mapper or leaf._mapper_()
                return self._mapper(fn, data)
        return fn(*data)

    def once(self, fn: Callable[..., Any], leaves: tuple[Any, ...]) -> Any:
        """The same, but tied arrays give one result."""
        if not hasattr(leaves[0], "shape"):
            return self(fn, leaves)
        key = tuple(id(x) for x in leaves)
        if key not in self._tied:
            self._tied[key] = leaves, self(fn, leaves)  # holding the leaves keeps their ids theirs
        return self._tied[key][1]


def map(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Apply `fn` to every leaf, or to the matching leaves of several trees.

    `fn` sees a `Shard`'s data, and its result keeps the shard's place. Tied arrays are mapped
    once and stay tied.

    On lazy leaves the result is lazy. Casts, slices, arithmetic and `np.concatenate` read nothing
    until it is used. Any other `fn` reads a leaf at a time, and may be run again when the result
    is read, so it should give the same values each time.

    >>> map(lambda a, b: a + b, {"x": 1, "y": [2, None]}, {"x": 10, "y": [20, None]})
    {'x': 11, 'y': [22, None]}
    """
    apply = _Applier()
    return _zip(lambda _, *xs: None if xs[0] is None else apply.once(fn, xs), [tree, *rest])


def map_with_path(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Like `map`, but `fn` first takes the leaf's path, such as "model/fc.weight".

    >>> map_with_path(lambda path, x: path, {"a": [1, 2]})
    {'a': ['a/0', 'a/1']}
    """
    apply = _Applier()

    def leaf(path: Path, *leaves: Any) -> Any:
        return None if leaves[0] is None else apply(partial(fn, text(path)), leaves)

    return _zip(leaf, [tree, *rest])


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
    require_used(selection)
    return (
        _zip(lambda path, leaf: leaf if path in picked else None, [tree]),
        _zip(lambda path, leaf: None if path in picked else leaf, [tree]),
    )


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

    `apply` treats shards, tied arrays and lazy leaves as `map` does.

    >>> at({"a": {"b": 1}, "c": 2}, "a/b", 5)
    {'a': {'b': 5}, 'c': 2}
    >>> at({"a": {"b": 1}, "c": 2}, "c", apply=lambda x: -x)
    {'a': {'b': 1}, 'c': -2}
    """
    if (value is _UNSET) == (apply is None) or where is None:
        raise TypeError("at takes a path or globs, and either a value or apply=.")
    selection, applier = Selection(where), _Applier()

    def visit(node: Any, path: Path, above: tuple[int, ...]) -> Any:
        node = unwrap(node)
        if path in selection:
            return value if apply is None else applier.once(apply, (node,))
        below = children(node)
        if below is None:
            return node
        above = descend(node, path, above)
        new = {key: visit(child, (*path, key), above) for key, child in below.items()}
        return follow_casts(node, rebuild(node, new))

    result = visit(tree, (), ())
    require_used(selection)
    return result


def select(tree: Any, only: Globs = None, *, skip: Globs = None) -> Any:
    """The part of `tree` whose paths match `only` and not `skip`.

    Dicts lose the other keys; lists and dataclasses keep `None` in their place. A parameter that
    is dropped takes its optimizer state with it, unless no part of the model is left.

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
    require_used(selection)
    return None if result is _UNSET else drop_orphans(tree, result)


def glob(tree: Any, only: Globs = None, *, skip: Globs = None) -> dict[str, Any]:
    """The leaves whose paths match `only` and not `skip`, by path.

    As for `select`, state that differs by rank counts as one leaf.

    >>> glob({"net": {"fc.weight": 1, "fc.bias": 2}}, "*.bias")
    {'net/fc.bias': 2}
    """
    selection, found = Selection(only, skip), {}
    for path, leaf in walk(tree, lambda node: isinstance(node, ByRank | PerRank)):
        if path in selection and leaf is not None:
            if text(path) in found:
                raise ValueError(f"Two leaves have the path {text(path)}; reach them by key.")
            found[text(path)] = leaf
    require_used(selection)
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
    changed, linked = set(), links(tree)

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

    def visit(node: Any, path: Path, above: tuple[int, ...]) -> Any:
        node = unwrap(node)
        below = children(node)
        if below is None:
            return node
        if is_optimizer(node):
            return rename_parameters(node, renamed, linked[path], path)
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
        hint = " It is tried on each key, not on whole paths." * ("/" in str(unused or pattern))
        raise ValueError(f"{unused or pattern!r} renames no key of the tree.{hint}")
    return result


def require_used(selection: Selection) -> None:
    """Raise if a glob has matched nothing: it is most likely mistyped."""
    if unused := [repr(g) for g in selection.globs if g not in selection.used]:
        raise ValueError(
            f"{', '.join(unused)} matches no path of the tree. A glob covers the whole path, as in "
            '"model/lm_head.*" or "*.bias".'
        )
