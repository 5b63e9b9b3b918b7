"""Classes that are registered with JAX, such as Flax's and Equinox's, are nodes here too."""

import sys
from functools import lru_cache
from typing import Any

import optree


def adopt(kind: type, namespace: str) -> None:
    """Register `kind` with optree if JAX is in use and takes it for a node."""
    if sys.modules.get("jax"):
        _adopt(kind, namespace)


@lru_cache(maxsize=1024)
def _adopt(kind: type, namespace: str) -> None:
    is_known = optree.register_pytree_node.get(kind, namespace=namespace) is not None
    if not is_known and _is_node(kind):
        optree.register_pytree_node(kind, _flatten, _unflatten, namespace=namespace)


def _is_node(kind: type) -> bool:
    tree_util = sys.modules["jax"].tree_util
    if hasattr(tree_util, "is_tree_node"):
        return bool(tree_util.is_tree_node(kind))
    return kind in sys.modules["jax._src.tree_util"]._registry  # an older JAX has no public way


def _flatten(node: Any) -> tuple[list[Any], Any, list[Any]]:
    pairs, shape = sys.modules["jax"].tree.flatten_with_path(node, lambda n: n is not node)
    return [child for _, child in pairs], shape, [_key(entry) for (entry,), _ in pairs]


def _unflatten(shape: Any, children: Any) -> Any:
    return shape.unflatten(children)


def _key(entry: Any) -> Any:
    """What JAX's `GetAttrKey`, `DictKey` or `SequenceKey` holds."""
    return next((getattr(entry, a) for a in ("name", "key", "idx") if hasattr(entry, a)), entry)
