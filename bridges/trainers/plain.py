"""Saved state in the plain containers that a framework's hooks and loaders expect."""

from collections.abc import Hashable
from typing import Any

import statetree as st
from statetree.extend import (
    ModelState,
    ObjectState,
    State,
    bridge_of,
    rebuild,
    transform,
    versioned,
)


def load_plain(source: Any) -> Any:
    """`source` read whole, with a state dict wherever a live object was saved."""
    tree = st.load({"value": source})["value"]  # on its own, a str would be a path
    return transform(tree, lambda _, leaf: leaf, lambda x: bool(bridge_of(x)), build=_container)


def _container(node: Any, new: dict[Hashable, Any]) -> Any:
    if isinstance(node, ModelState):
        return versioned(new, node.meta.get("versions", {}))
    if isinstance(node, ObjectState):
        return node.with_children(new).unwrap()
    return new if isinstance(node, State) else rebuild(node, new)
