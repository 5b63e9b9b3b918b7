"""Which leaves of a tree are one array under several names.

Arrays in memory are tied if they are the same memory. A lazy array or a `Spec` is a mere value, so
using one twice makes a copy. Those are tied only where the tree that they came from had a tie.
"""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Any, TypeVar

from .. import late
from ..sharding.spec import Immutable, Spec
from .nodes import SCALARS, Root, transform, walk
from .paths import Path

T = TypeVar("T", bound=Immutable)


def tie_key(leaf: Any) -> Hashable:
    """Equal for tied leaves of a tree that `untie_copies` gave. None for what is no array."""
    if isinstance(leaf, Immutable):
        return id(leaf)
    if type(leaf) in SCALARS or not (arrays := late.module("arrays.local")).is_array(leaf):
        return None
    # A state dict has a new tensor object under each name of a tie.
    return arrays.identity(leaf), id(type(leaf)), getattr(leaf, "requires_grad", None)


def note_ties(tree: Any) -> None:
    """Take each value that `tree` has under several names for a tie, as a file means it."""
    for leaf, paths in _repeated(walk(tree)):
        note_tie(leaf, paths)


def note_tie(leaf: T, paths: Sequence[Path]) -> T:
    """Record on `leaf` that it is one array under `paths`, wherever their common parent moves."""
    texts = [tuple(map(str, path)) for path in paths]
    parent = len(commonprefix([path[:-1] for path in texts]))
    object.__setattr__(leaf, "_tied_names", tuple(path[parent:] for path in texts))
    if isinstance(spec := getattr(leaf, "spec", None), Spec):  # alike arrays share theirs
        object.__setattr__(leaf, "spec", note_tie(copy.copy(spec), paths))
    return leaf


def untie_copies(tree: Any) -> Any:
    """`tree` with an object of its own for each copy. It is `tree` itself if that has none."""
    return with_leaves(tree, copies(walk(tree)))


def with_leaves(tree: Any, new: Mapping[Path, Any]) -> Any:
    """`tree` with the leaves at some paths replaced."""
    if not new:
        return tree
    result = transform(tree, new.get)
    return tree.with_tree(result) if isinstance(tree, Root) else result


def copies(leaves: Iterable[tuple[Path, Any]]) -> dict[Path, Any]:
    """A new object for each path at which a value is repeated without being tied."""
    new: dict[Path, Any] = {}
    for leaf, paths in _repeated(leaves):
        for tie in _ties(paths, getattr(leaf, "_tied_names", ()))[1:]:
            own = copy.copy(leaf)
            new |= dict.fromkeys(tie, note_tie(own, tie))
    return new


def _repeated(leaves: Iterable[tuple[Path, Any]]) -> list[tuple[Immutable, list[Path]]]:
    found: dict[int, tuple[Immutable, list[Path]]] = {}
    for path, leaf in leaves:
        if isinstance(leaf, Immutable):
            found.setdefault(id(leaf), (leaf, []))[1].append(path)
    return [(leaf, paths) for leaf, paths in found.values() if paths[1:]]


def _ties(paths: list[Path], names: Sequence[Path]) -> list[list[Path]]:
    """Group the `paths` of one value, which was tied under `names`."""
    by_parent: dict[Path, list[Path]] = {}
    others = []
    for path in paths:
        texts = tuple(map(str, path))
        if length := max((len(name) for name in names if texts[-len(name) :] == name), default=0):
            by_parent.setdefault(path[:-length], []).append(path)
        else:
            others.append(path)
    first, *rest = by_parent.values() or [[]]
    # Other names are the missing ones, renamed. If there are too many, any may be a copy.
    if len(first) + len(others) <= len(names):
        return [first + others, *rest]
    return [tie for tie in (first, *rest, *([path] for path in others)) if tie]
