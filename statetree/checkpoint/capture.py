"""Finds the live objects in a tree, and turns them into typed nodes."""

import os
from collections.abc import Sequence
from typing import Any

from .. import registry
from ..arrays.held import is_array
from ..live import Bridge, Live
from ..tree.nodes import children, descend, rebuild, unwrap, walk
from ..tree.paths import Path
from ..tree.states import ModelState


class Scope:
    """The live objects of one tree, each opened once."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._open: dict[int, tuple[Any, Live]] = {}
        self._owners: list[tuple[Path, Any]] | None = None

    def live(self, obj: Any) -> Live | None:
        if id(obj) not in self._open:
            bridge = _bridge_of(obj)
            if bridge is None:
                return None
            self._open[id(obj)] = obj, bridge.open(obj, self.owners)
        return self._open[id(obj)][1]

    def owners(self) -> Sequence[tuple[Path, Any]]:
        """The tree's models, as `ModelState`s, and its bare arrays: what can name a parameter."""
        if self._owners is None:
            self._owners = []
            for path, node in walk(self._tree, _is_whole):
                bridge = _bridge_of(node)
                if bridge and bridge.is_model and (live := self.live(node)):
                    self._owners.append((path, live.state))
                elif isinstance(node, ModelState) or is_array(node):
                    self._owners.append((path, node))
        return self._owners


def _bridge_of(obj: Any) -> Bridge | None:
    return None if is_array(obj) else registry.bridge_of(obj)


def _is_whole(node: Any) -> bool:
    return isinstance(node, ModelState) or is_array(node) or bool(registry.bridge_of(node))


def require_tree(tree: Any, function: str) -> None:
    if isinstance(tree, str | bytes | os.PathLike):
        raise TypeError(f"{function} takes the tree first, and got the path {tree!r} in its place.")


def capture(tree: Any) -> Any:
    """`tree` with each live object replaced by its state, as a pure, typed pytree.

    Modules become `ModelState`s and optimizers `OptimizerState`s. Nothing is copied or gathered:
    the leaves share memory with the live objects, and are sharded as those are.
    """
    require_tree(tree, "capture")
    scope = Scope(tree)

    def visit(node: Any, path: Path, above: tuple[int, ...]) -> Any:
        node = unwrap(node)
        if node is None or type(node) in (bool, int, float, str) or is_array(node):
            return node
        live = scope.live(node)
        state = node if live is None else live.state
        below = children(state)
        if below is None:
            return state
        above = descend(node, path, above)
        return rebuild(state, {k: visit(v, (*path, k), above) for k, v in below.items()})

    return visit(tree, (), ())
