"""What counts as a node, one level at a time. Every walk over a tree is built on this.

optree finds the nodes that users register, globally or in the namespace "statetree". Dicts and
dataclasses are taken apart here instead, because optree sorts a dict's keys, takes a dict
subclass for a leaf, and reruns `__post_init__`.
"""

import copy
import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from operator import attrgetter
from typing import Any

import optree

from ..sharding.ranks import ByRank, PerRank
from ..sharding.spec import Shard, Spec
from . import jax_nodes
from .paths import Path, shown
from .states import Group, ModelState, ObjectState, OptimizerState, State

NAMESPACE = "statetree"
_OWN_NAMESPACE = "statetree.flatten"
MAX_DEPTH = 100

Children = dict[Hashable, Any]

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
Structure = optree.PyTreeSpec
ARRAY_TYPES: set[type] = set()  # those met so far, which spares asking whether they are nodes
_SCALARS = SCALARS


class Root:
    """Stands for a whole tree, such as an open checkpoint; walks look through it to `tree`."""

    tree: Any


def unwrap(tree: Any) -> Any:
    return tree.tree if isinstance(tree, Root) else tree


def is_stateful(value: Any) -> bool:
    """Whether `value` keeps its state behind `state_dict` and `load_state_dict`."""
    # A wrapper may lend them through __getattr__, where a dict of settings has its keys instead.
    owner: Any = type(value) if isinstance(value, Mapping | type) else value
    try:
        return callable(owner.state_dict) and callable(owner.load_state_dict)
    except Exception:  # a __getattr__ may raise anything
        return False


def is_registered_node(node: Any) -> bool:
    jax_nodes.adopt(type(node), NAMESPACE)
    entry = optree.register_pytree_node.get(type(node), namespace=NAMESPACE)
    return entry is not None and entry.kind == optree.PyTreeKind.CUSTOM


def children(node: Any) -> Children | None:
    """A node's children by key, in order, or None for a leaf."""
    kind = type(node)
    if kind in _SCALARS or kind in ARRAY_TYPES:
        return None
    if kind is dict:
        return dict(node)
    if kind in (list, tuple, deque):
        return dict(enumerate(node))
    if isinstance(node, Root):
        return children(node.tree)
    if isinstance(node, State):
        return dict(node.items())
    if isinstance(node, PerRank):
        return {"value": node.value}
    if isinstance(node, ByRank):
        return dict(enumerate(node.values))
    if isinstance(node, Spec | Shard | type) or is_stateful(node):
        return None
    if is_registered_node(node):
        level = optree.tree_flatten_one_level(node, namespace=NAMESPACE)
        return dict(zip(level.entries, level.children, strict=True))
    if dataclasses.is_dataclass(node):
        names = (field.name for field in dataclasses.fields(node))
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    if isinstance(node, Mapping):
        return dict(node.items())
    if optree.is_namedtuple_instance(node):
        return dict(zip(node._fields, node, strict=True))
    return None


def rebuild(node: Any, new: Children) -> Any:
    """A node like `node` over the children `new`; `node` is not changed."""
    node = unwrap(node)
    kind = type(node)
    if kind is dict:
        return new
    if kind in (list, tuple):
        return kind(new.values())
    if kind is deque:
        return deque(new.values(), node.maxlen)
    if isinstance(node, State):
        return node.with_children(new)
    if isinstance(node, ByRank):
        return ByRank(new.values(), node.which, node.policy)
    if is_registered_node(node):
        level = optree.tree_flatten_one_level(node, namespace=NAMESPACE)
        return level.unflatten_func(level.metadata, list(new.values()))
    if isinstance(node, tuple):
        return node._make(new.values())  # type: ignore[attr-defined]
    if isinstance(node, PerRank) or dataclasses.is_dataclass(node):
        return with_fields(copy.copy(node), new)
    if isinstance(node, dict):
        return refill(copy.copy(node), new)
    try:
        return kind(new)
    except TypeError:
        return new


def with_fields(instance: Any, fields: Children) -> Any:
    for name, value in fields.items():
        object.__setattr__(instance, str(name), value)
    return instance


def refill(node: Any, new: Children) -> Any:
    """Give `node` the children `new`: in place if it is mutable, else in a new node."""
    old = children(node) or {}
    same_keys = [(type(key), key) for key in old] == [(type(key), key) for key in new]
    if same_keys and all(old[key] is value for key, value in new.items()):
        return node
    if type(node) in (list, deque):
        node.clear()
        node.extend(new.values())
    elif is_registered_node(node):
        return rebuild(node, new)
    elif isinstance(node, PerRank) or _is_mutable_dataclass(node):
        with_fields(node, new)
    elif isinstance(node, MutableMapping):
        if not same_keys:
            node.clear()
        for key, value in new.items():
            node[key] = value
    else:
        return rebuild(node, new)
    return node


def _is_mutable_dataclass(node: Any) -> bool:
    params = getattr(type(node), "__dataclass_params__", None)
    return params is not None and not params.frozen


def is_keyed(node: Any) -> bool:
    """Whether children can be dropped from `node` and added to it by key."""
    node = unwrap(node)
    return isinstance(node, State) or (
        isinstance(node, Mapping)
        and not dataclasses.is_dataclass(node)
        and not is_registered_node(node)
    )


def descend(node: Any, path: Path, above: tuple[int, ...]) -> tuple[int, ...]:
    """Add `node` to the nodes `above` it, refusing cycles and trees that are too deep."""
    if id(node) in above:
        raise ValueError(f"{shown(path)} contains itself: a tree cannot have a cycle.")
    if len(above) >= MAX_DEPTH:
        raise ValueError(f"{shown(path)} is nested more than {MAX_DEPTH} levels deep.")
    return (*above, id(node))


def walk(
    tree: Any,
    stop: Callable[[Any], bool] | None = None,
    path: Path = (),
    above: tuple[int, ...] = (),
) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path. Nodes for which `stop` is true count as leaves."""
    tree = unwrap(tree)
    below = None if stop and stop(tree) else children(tree)
    if below is None:
        yield path, tree
        return
    above = descend(tree, path, above)
    for key, child in below.items():
        yield from walk(child, stop, (*path, key), above)


def transform(
    tree: Any,
    fn: Callable[[Path, Any], Any],
    stop: Callable[[Any], bool] | None = None,
    path: Path = (),
    above: tuple[int, ...] = (),
    build: Callable[[Any, Children], Any] = rebuild,
) -> Any:
    """A tree like `tree`, with `fn(path, leaf)` in place of each leaf that `walk` would yield.

    `build(node, children)` makes each new node.
    """
    tree = unwrap(tree)
    below = None if stop and stop(tree) else children(tree)
    if below is None:
        return fn(path, tree)
    above = descend(tree, path, above)
    new = {k: transform(child, fn, stop, (*path, k), above, build) for k, child in below.items()}
    return build(tree, new)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Branch:
    """How a structure records a node that optree would not take apart as `children` does."""

    node: Any
    keys: tuple[Hashable, ...]

    @property
    def facts(self) -> tuple[object, ...]:
        """All that a checkpoint records of the node, beside its children."""
        node = self.node
        if isinstance(node, State):
            own = vars(node).keys() - {"data", "members"}
        else:
            own = {"maxlen", "default_factory", "_metadata"} if type(node) in _STANDARD else set()
            own |= {"which", "policy"} if isinstance(node, ByRank) else set()
        return type(node), self.keys, [getattr(node, name, None) for name in sorted(own)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Branch) and self.facts == other.facts

    def __hash__(self) -> int:
        return hash((type(self.node), self.keys))

    def __repr__(self) -> str:
        return repr(self.facts)


class _Opened:
    def __init__(self, node: Any, below: Children) -> None:
        self.parts = list(below.values()), Branch(node, tuple(below)), tuple(below)


def _close(branch: Branch, new: Iterable[Any]) -> Any:
    return rebuild(branch.node, dict(zip(branch.keys, new, strict=True)))


def flatten(tree: Any, capture: Callable[[Any], Any] = unwrap) -> tuple[list[Any], Structure]:
    """The leaves in order, `None` among them, and the structure, whose `unflatten` undoes this.

    `capture` gives the node to take in place of an object, such as a model's state.
    """

    def visit(node: Any, depth: int) -> tuple[list[Any], Structure]:
        found, structure = optree.tree_flatten(
            node, _is_foreign, none_is_leaf=True, namespace=_OWN_NAMESPACE
        )
        if depth > MAX_DEPTH:
            raise RecursionError
        leaves: list[Any] = []
        parts = [_LEAF] * len(found)
        for i, leaf in enumerate(found):
            if type(leaf) in _SCALARS:
                leaves.append(leaf)
            elif type(leaf := capture(leaf)) in ARRAY_TYPES or (below := children(leaf)) is None:
                leaves.append(leaf)
            else:
                native = type(leaf) in _NATIVE
                inner, parts[i] = visit(leaf if native else _Opened(leaf, below), depth + 1)
                leaves += inner
        if any(part is not _LEAF for part in parts):
            structure = structure.transform(None, partial(next, iter(parts)))
        return leaves, structure

    try:
        return visit(tree, 0)
    except RecursionError:
        _find_cycle(tree, capture, (), ())
        raise


def _is_foreign(node: Any) -> bool:
    return type(node) not in _NATIVE


def _find_cycle(node: Any, capture: Callable[[Any], Any], path: Path, above: Any) -> None:
    for key, child in (children(capture(node)) or {}).items():
        _find_cycle(child, capture, (*path, key), descend(node, path, above))


_NATIVE = frozenset({dict, list, tuple, _Opened})
_STANDARD = (deque, OrderedDict, defaultdict)
_LEAF = optree.treespec_leaf(none_is_leaf=True, namespace=_OWN_NAMESPACE)
_in_order = optree.dict_insertion_ordered(True, namespace=_OWN_NAMESPACE)
_in_order.__enter__()  # for good: nobody else uses this namespace
optree.register_pytree_node(
    _Opened,  # type: ignore[arg-type]
    attrgetter("parts"),
    _close,  # type: ignore[arg-type]
    path_entry_type=optree.MappingEntry,
    namespace=_OWN_NAMESPACE,
)


def _flatten_state(state: State) -> tuple[list[Any], Any, list[Any]]:
    return list(state.values()), (list(state), state.meta, state.notes), list(state)


def _unflatten_state(kind: type[State], facts: Any, values: Any) -> State:
    keys, meta, notes = facts
    return kind(dict(zip(keys, values, strict=True)), meta, notes)


for _kind in (Group, ModelState, OptimizerState, ObjectState):
    optree.register_pytree_node(
        _kind,
        _flatten_state,  # type: ignore[arg-type]
        partial(_unflatten_state, _kind),
        path_entry_type=optree.MappingEntry,
        namespace=NAMESPACE,
    )
