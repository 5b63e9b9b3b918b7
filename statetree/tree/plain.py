"""Long runs of plain values, such as a sampler's indices, which are handled whole.

A tree costs microseconds and hundreds of bytes for each leaf, so a save and a restore take such a
container for one leaf. What is stored is the same either way.
"""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from .values import MAX_VALUES

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
DICTS = frozenset({dict, OrderedDict, defaultdict, Counter})
CONTAINERS = DICTS | {list, tuple, deque}
LONG = 256  # values

_NUMBERS = {kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool_)}
_PLAIN = SCALARS | _NUMBERS | CONTAINERS
_DEEPEST = 16


def count_values(node: Any) -> int:
    """The values and keys in a container of plain values, or 0 for anything else.

    Counting stops once it has passed the format's limit.
    """
    if type(node) not in CONTAINERS:
        return 0
    if len(node) <= MAX_VALUES and not _PLAIN.issuperset(map(type, _values(node))):
        return 0  # the usual case, at the first array
    level, count = [node], 1
    for _ in range(_DEEPEST):
        dicts = [each for each in level if type(each) in DICTS]
        count += sum(map(len, level)) + sum(map(len, dicts)) - sum(map(bool, level))
        if count > MAX_VALUES:
            return count
        parts = level + [each.values() for each in dicts]
        kinds = set(map(type, chain.from_iterable(parts)))
        if not kinds <= _PLAIN:
            break
        if kinds.isdisjoint(CONTAINERS):
            return count
        level = [each for each in chain.from_iterable(parts) if type(each) in CONTAINERS]
    return 0


def is_long(node: Any) -> bool:
    return count_values(node) >= LONG


def is_flat(node: Any) -> bool:
    """Whether the container `node` holds no other."""
    return CONTAINERS.isdisjoint(map(type, _values(node)))


def _values(node: Any) -> Any:
    return node.values() if type(node) in DICTS else node


def copied(node: Any) -> Any:
    """A copy of plain values that shares no mutable container with them."""
    kind = type(node)
    if kind not in CONTAINERS:
        return node
    if is_flat(node):
        return node[:] if kind in (list, tuple) else copy.copy(node)
    if kind not in DICTS:
        return deque(map(copied, node), node.maxlen) if kind is deque else kind(map(copied, node))
    new = copy.copy(node)
    for key, value in node.items():
        new[key] = copied(value)
    return new


def paths_below(node: Any, name: str) -> Iterator[str]:
    """As text, every path under the plain values at the path `name`."""
    for key, value in node.items() if type(node) in DICTS else enumerate(node):
        yield (inner := f"{name}{key}")
        if type(value) in CONTAINERS:
            yield from paths_below(value, f"{inner}/")
