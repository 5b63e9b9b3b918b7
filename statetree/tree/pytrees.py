"""Registers our nodes with optree, `torch.utils._pytree` and `jax.tree`."""

from collections.abc import Hashable, Iterable
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import optree

from .. import late
from ..interrupts import cached_property
from ..sharding.ranks import ByRank, PerRank
from .names import follow_casts, in_parameter_dtype
from .nodes import NAMESPACE, Branch, Root, children, is_registered_node, rebuild, unwrap
from .states import Group, ModelState, ObjectState, OptimizerState

T = TypeVar("T")

_DEFAULT_NAMESPACE = vars(optree.registry)["__GLOBAL_NAMESPACE"]  # it has no public name


class Skeleton:
    """A node without its children: JAX's aux data, torch's context, optree's metadata.

    Types and keys are always compared, and a checkpoint's path and metadata never. A state's facts
    are compared if `strict`, which `jax.jit` needs: it reuses a trace, and the structure of its
    result, for all equal structures. Otherwise a model can be mapped with its frozen EMA copy.
    """

    def __init__(self, node: Any, keys: tuple[Hashable, ...], strict: bool = True) -> None:
        self._root = node.with_tree(None) if isinstance(node, Root) else None
        node = unwrap(node)
        self._kind, self._keys, self._strict = type(node), keys, strict
        self._moments = in_parameter_dtype(node)
        self._empty = self._static = self._unflatten = None
        if is_registered_node(node):  # a user's constructor may refuse placeholders
            level = optree.tree_flatten_one_level(node, namespace=NAMESPACE)
            self._static, self._unflatten = level.metadata, level.unflatten_func
        elif children(node) is None:  # a checkpoint of one array has it as its only child
            self._kind = object
        else:
            self._empty = rebuild(node, dict.fromkeys(keys, ...))

    def unflatten(self, new: Iterable[Any]) -> Any:
        if self._unflatten is not None:
            node = self._unflatten(self._static, list(new))
        elif self._empty is None:
            (node,) = new
        else:
            node = follow_casts(Branch(self._empty, self._keys).unflatten(new), self._moments)
        return node if self._root is None else self._root.with_tree(node)

    @cached_property
    def _compared(self) -> tuple[object, ...]:
        node = self._empty
        if not self._strict and not isinstance(node, ByRank):
            return self._kind, self._keys
        if isinstance(node, Group):  # a cast changes the noted dtypes, but must keep the structure
            node = Group(node, node.meta, {k: n | {"dtype": None} for k, n in node.notes.items()})
        _, keys, facts = Branch(node, self._keys).facts
        return self._kind, keys, facts, node.resize if isinstance(node, PerRank) else self._static

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._compared == other._compared

    def __hash__(self) -> int:
        return hash((self._kind, self._keys))

    def __repr__(self) -> str:
        return repr(self._compared)


def register_node(cls: type[T]) -> type[T]:
    """Make `cls` a node to optree now, and to torch and JAX once they are imported."""
    optree.register_pytree_node(
        cls,  # type: ignore[arg-type]
        lambda node: (*_flatten(node), tuple(_children(node))),
        Skeleton.unflatten,  # type: ignore[arg-type]
        path_entry_type=optree.GetAttrEntry if issubclass(cls, PerRank) else optree.MappingEntry,
        namespace=_DEFAULT_NAMESPACE,
    )
    late.when_imported("torch.utils._pytree", partial(_register_with_torch, cls))
    late.when_imported("jax.tree_util", partial(_register_with_jax, cls))
    return cls


def _register_with_torch(cls: type, pytree: ModuleType) -> None:
    entry = pytree.GetAttrKey if issubclass(cls, PerRank) else pytree.MappingKey
    pytree.register_pytree_node(
        cls,
        _flatten,
        lambda new, skeleton: skeleton.unflatten(new),
        flatten_with_keys_fn=partial(_flatten, entry=entry),
    )


def _register_with_jax(cls: type, tree_util: ModuleType) -> None:
    entry = tree_util.GetAttrKey if issubclass(cls, PerRank) else tree_util.DictKey
    flatten = partial(_flatten, strict=True)
    tree_util.register_pytree_with_keys(
        cls, partial(flatten, entry=entry), Skeleton.unflatten, flatten
    )


def _children(node: Any) -> dict[Hashable, Any]:
    below = children(node)
    return {...: node.tree} if below is None else below


def _flatten(
    node: Any, strict: bool = False, entry: type | None = None
) -> tuple[list[Any], Skeleton]:
    """The children, each with its key if `entry` is a library's class for keys, and the rest."""
    below = _children(node)
    found = [(entry(key), child) for key, child in below.items()] if entry else below.values()
    return list(found), Skeleton(node, tuple(below), strict)


for _cls in (Group, ModelState, OptimizerState, ObjectState, PerRank, ByRank):
    register_node(_cls)
