"""How `map`, `map_with_path` and `at` call a function on shards, ties and lazy leaves."""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import late
from ..sharding.spec import Immutable, Shard, Spec
from .nodes import walk
from .paths import Path
from .ties import note_tie, tie_key, with_leaves


class _Result(NamedTuple):
    """What a function gave for `leaves`, and the paths at which that stands."""

    value: Any
    leaves: Sequence[Any]  # holding them keeps their ids theirs
    paths: list[Path]


def is_lazy(leaf: Any) -> bool:
    return isinstance(leaf, Immutable) and not isinstance(leaf, Spec)


class Applier:
    """Calls functions on leaves, for the length of one tree function."""

    def __init__(self) -> None:
        self._results: dict[Hashable, list[_Result]] = {}
        self._mapper: Any = None  # keeps the results of lazy leaves lazy

    def once(self, fn: Callable[..., Any], path: Path, leaves: Sequence[Any]) -> Any:
        """`fn(*leaves)`, which is called only for the first name of a tie."""
        earlier = self._earlier(leaves)
        if not earlier:
            earlier.append(_Result(self._call(fn, leaves), leaves, []))
        value, given, paths = earlier[0]
        paths.append(path)
        return leaves[0] if value is given[0] else value

    def each(self, fn: Callable[..., Any], path: Path, name: str, leaves: Sequence[Any]) -> Any:
        """`fn(name, *leaves)`. Lazy leaves stay tied if it does the same to them."""
        value, earlier = self._call(fn, leaves, name), self._earlier(leaves)
        for other in earlier:
            if other.value is value or (self._mapper and self._mapper.same(other.value, value)):
                other.paths.append(path)
                return other.value
        earlier.append(_Result(value, leaves, [path]))
        return value

    def put(self, value: Any, path: Path, old: Any) -> Any:
        """`value` in place of `old`. One array for several lazy ones does not tie them."""
        if not is_lazy(old) or tie_key(value) is None:
            return value
        needs_copy = bool(self._results) and not isinstance(value, Immutable)
        if not (earlier := self._earlier([old])):
            earlier.append(_Result(copy.deepcopy(value) if needs_copy else value, [old], []))
        earlier[0].paths.append(path)
        return earlier[0].value

    def keep_ties(self, tree: Any) -> Any:
        """The mapped `tree`, in which the lazy results of tied leaves know that they are tied."""
        new: dict[Path, Any] = {}
        for results in self._results.values():
            for value, leaves, paths in results:
                if paths[1:] and isinstance(value, Immutable) and value is not leaves[0]:
                    new |= dict.fromkeys(paths, note_tie(copy.copy(value), paths))
        return with_leaves(tree, new)

    def _earlier(self, leaves: Sequence[Any]) -> list[_Result]:
        if (first := tie_key(leaves[0])) is None:
            return []
        key = first, *(tie_key(leaf) or id(leaf) for leaf in leaves[1:])
        return self._results.setdefault(key, [])

    def _call(self, fn: Callable[..., Any], leaves: Sequence[Any], *name: str) -> Any:
        first, data = leaves[0], [x.data if isinstance(x, Shard) else x for x in leaves]
        if isinstance(first, Shard):
            result = fn(*name, *data)
            is_array = hasattr(result, "dtype") and not isinstance(result, np.generic)
            return first.with_data(result) if is_array else result
        if not any(map(is_lazy, leaves)):
            return fn(*name, *data)
        self._mapper = self._mapper or late.module("arrays.mapping").Mapper()
        return self._mapper(fn, name, data)

    def on_subtree(self, fn: Callable[[Any], Any], node: Any) -> Any:
        """`fn(node)`, for what is no array, in a tree that has lazy leaves."""
        if not any(is_lazy(x) for _, x in walk(node)) and any(tie_key(x) for _, x in walk(node)):
            return fn(node)  # all its arrays are in memory, and so is the result
        self._mapper = self._mapper or late.module("arrays.mapping").Mapper()
        return self._mapper.on_subtree(fn, node)
