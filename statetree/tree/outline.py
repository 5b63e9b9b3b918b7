"""The plain-text form of a tree, used as the repr of typed nodes."""

import reprlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..sharding.spec import Shard, Spec
from .nodes import children, unwrap
from .states import State

_WIDTH = 12  # children shown of one node
_LINES = 80


def outline(tree: Any, title: str | None = None) -> str:
    """A few lines that show a tree's keys and its arrays' shapes, and read no array data."""
    lines = list(islice(_lines(unwrap(tree), "  "), _LINES + 1))
    if len(lines) > _LINES:
        lines[-1] = "  ..."
    return "\n".join([title or type(tree).__name__, *lines])


def printable(name: object) -> str:
    """`name` as text that cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))


def describe(leaf: Any) -> str:
    """One short line for a leaf."""
    if isinstance(leaf, Shard | Spec):
        return repr(leaf)
    if _is_array(leaf):
        return f"{str(leaf.dtype).removeprefix('torch.')}[{', '.join(map(str, leaf.shape))}]"
    return reprlib.repr(leaf)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not hasattr(leaf, "is_integer")


def _lines(node: Any, indent: str) -> Iterator[str]:
    below = children(node)
    if below is None:
        yield indent + describe(node)
        return
    for key, child in islice(below.items(), _WIDTH):
        inner = children(child)
        flat = isinstance(child, list | tuple) and not any(
            _is_array(item) or children(item) for item in child[:_WIDTH]
        )
        if not inner or flat:
            yield f"{indent}{printable(key)}: {'{}' if isinstance(child, State) else describe(child)}"
        else:
            name = type(child).__name__
            yield f"{indent}{printable(key)}:" + ("" if name in ("dict", "Group") else f" {name}")
            yield from _lines(child, indent + "  ")
    if len(below) > _WIDTH:
        yield f"{indent}... and {len(below) - _WIDTH:,} more"
