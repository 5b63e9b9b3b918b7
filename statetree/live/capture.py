"""Finds the live objects in a tree, and turns them into typed nodes."""

import os
from collections.abc import Sequence
from typing import Any

from ..arrays.kinds import kind_of
from ..arrays.local import is_array
from ..interrupts import guarded
from ..tree.nodes import Structure, flatten, unwrap, walk
from ..tree.paths import Path
from ..tree.plain import is_long
from ..tree.states import ModelState, ObjectState
from .objects import is_plain_object, mark_shared, object_state
from .protocol import Bridge, Live
from .registry import bridge_of


class Scope:
    """The live objects of one tree, each opened once."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._open: dict[int, tuple[Any, Live]] = {}
        self._plain: dict[int, tuple[Any, ObjectState]] = {}
        self._owners: list[tuple[Path, Any]] | None = None

    def live(self, obj: Any) -> Live | None:
        if type(obj) is dict:
            return None
        if id(obj) not in self._open:
            bridge = _bridge_of(obj)
            if bridge is None:
                return None
            self._open[id(obj)] = obj, bridge.open(obj, self.owners)
        return self._open[id(obj)][1]

    def state_of(self, obj: Any) -> Any:
        """The state of a live object; anything else, as it is."""
        if kind_of(obj) is not None:
            return obj
        live = self.live(obj := unwrap(obj))
        return obj if live is None else live.state

    def stored_state_of(self, obj: Any) -> Any:
        """The same, for a part of a live object's state: a plain object gives its attributes."""
        if kind_of(obj) is not None:
            return obj
        if id(obj) in self._plain:
            mark_shared(self._plain[id(obj)][1], obj)
        elif (state := self.state_of(obj)) is not obj or not is_plain_object(obj):
            return state
        else:
            self._plain[id(obj)] = obj, object_state(obj)
        return self._plain[id(obj)][1]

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
    return None if is_array(obj) else bridge_of(obj)


def _is_whole(node: Any) -> bool:
    return isinstance(node, ModelState) or is_array(node) or bool(bridge_of(node)) or is_long(node)


def require_tree(tree: Any, function: str) -> None:
    if isinstance(tree, str | bytes | os.PathLike):
        raise TypeError(f"{function} takes the tree first, and got the path {tree!r} in its place.")


@guarded
def capture(tree: Any) -> Any:
    """`tree` with each live object replaced by its state, as a pure, typed pytree.

    Modules become `ModelState`s and optimizers `OptimizerState`s. Nothing is copied or gathered:
    the leaves share memory with the live objects, and are sharded as those are.
    """
    require_tree(tree, "capture")
    leaves, structure = flatten(tree, Scope(tree).state_of)
    return structure.unflatten(leaves)


def flatten_live(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves and the structure that a save stores of `tree`, in one pass."""
    scope = Scope(tree)
    return flatten(tree, scope.state_of, scope.stored_state_of, keep_long=True)
