"""Saved state in the plain containers that a framework's hooks and loaders expect."""

from typing import Any

import statetree as st
from statetree.extend import ModelState, ObjectState, State, bridge_of, children, rebuild, versioned


def load_plain(source: Any) -> Any:
    """`source` read whole, with a state dict wherever a live object was saved."""
    return _plain(st.load({"value": source})["value"])  # on its own, a str would be a path


def _plain(node: Any) -> Any:
    below = None if bridge_of(node) else children(node)
    if below is None:
        return node
    new = {key: _plain(child) for key, child in below.items()}
    if isinstance(node, ModelState):
        return versioned(new, node.meta.get("versions", {}))
    if isinstance(node, ObjectState):
        return node.with_children(new).unwrap()
    return new if isinstance(node, State) else rebuild(node, new)
