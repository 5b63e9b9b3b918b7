"""What counts as a node, one level at a time. Every walk over a tree is built on this.

optree finds the nodes that users register, globally or in the namespace "statetree". Dicts and
dataclasses are taken apart here instead, because optree sorts a dict's keys, takes a dict
subclass for a leaf, and reruns `__post_init__`.
"""

import copy
import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from enum import Enum
from functools import partial
from operator import attrgetter
from typing import Any, Protocol, Self, TypeVar

import optree

from ..sharding.ranks import ByRank, PerRank
from ..sharding.spec import Shard, Spec
from . import jax_nodes
from .classes import as_member_of
from .configs import config_of
from .flat_optimizers import flatten_optimizer, is_flat_optimizer
from .paths import Path, shown
from .plain import CONTAINERS, is_long
from .plain import SCALARS as SCALARS
from .states import Group, State

NAMESPACE = "statetree"
OWN_NAMESPACE = "statetree.flatten"
MAX_DEPTH = 100

T = TypeVar("T")
Children = dict[Hashable, Any]

Structure = optree.PyTreeSpec
ARRAY_TYPES: set[type] = set()  # those met so far, which spares asking whether they are nodes


class Root:
    """Stands for a whole tree, such as an open checkpoint; walks look through it to `tree`."""

    tree: Any

    def with_tree(self, tree: Any) -> Self:
        """A root with the same facts, over another tree."""
        raise NotImplementedError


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
    """Whether a user has registered the type of `node`, with optree or JAX."""
    if isinstance(node, State | Root | PerRank | ByRank):
        return False
    jax_nodes.adopt(type(node), NAMESPACE)
    entry = optree.register_pytree_node.get(type(node), namespace=NAMESPACE)
    return entry is not None and entry.kind == optree.PyTreeKind.CUSTOM


def children(node: Any) -> Children | None:
    """A node's children by key, in order, or None for a leaf."""
    kind = type(node)
    if kind in SCALARS or kind in ARRAY_TYPES:
        return None
    if kind is dict or isinstance(node, State):
        return dict(node)
    if kind in (list, tuple, deque):
        return dict(enumerate(node))
    if isinstance(node, Root):
        return children(node.tree)
    if isinstance(node, PerRank):
        return {"value": node.value}
    if isinstance(node, ByRank):
        return dict(enumerate(node.values))
    if isinstance(node, Spec | Shard | type | Enum) or is_stateful(node):
        return None
    if is_registered_node(node):
        level = optree.tree_flatten_one_level(node, namespace=NAMESPACE)
        return dict(zip(level.entries, level.children, strict=True))
    if config := config_of(kind):
        return config.children(node)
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
        return ByRank(new.values(), node.which, node.policy, node.places)
    if is_registered_node(node):
        level = optree.tree_flatten_one_level(node, namespace=NAMESPACE)
        return level.unflatten_func(level.metadata, list(new.values()))
    if config := config_of(kind):
        return config.rebuild(node, new)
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
    elif isinstance(node, State) or is_registered_node(node):
        return rebuild(node, new)
    elif config := config_of(type(node)):
        return config.fill(node, new)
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
    if type(node) is dict:
        return True
    return isinstance(node, Mapping) and not (
        dataclasses.is_dataclass(node) or is_registered_node(node)
    )


def takes_any_keys(node: Any) -> bool:
    """Whether `node` is a mapping, or a config whose keys are as free as a mapping's."""
    config = None if isinstance(node, dict) else config_of(type(node))
    return config.is_open(node) if config and not is_registered_node(node) else is_keyed(node)


def keyed_like(target: Any, below: Children, source: Any, saved: Children) -> Children:
    """`saved`, the children of `source`, under the keys that `target` has for them."""
    if type(source) in (list, tuple) and isinstance(target, tuple) and hasattr(target, "_fields"):
        fields: dict[Hashable, Hashable] = dict(enumerate(below))
        return {fields.get(key, key): child for key, child in saved.items()}
    if below and isinstance(source, Group) and source.meta.get("text_keys"):
        mine = {str(key): key for key in below}
        return {mine.get(str(key), key): child for key, child in saved.items()}
    if "param_groups" in saved and is_flat_optimizer(below):
        return flatten_optimizer(saved) or saved
    for kind in set(map(type, below)):
        if issubclass(kind, Enum):
            saved = {as_member_of(kind, key): child for key, child in saved.items()}
    return saved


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


def fold(
    tree: Any,
    on_leaf: Callable[[Path, Any], T],
    on_node: Callable[[Path, Any, dict[Hashable, T]], T],
    expand: Callable[[Path, Any], Children | None] = lambda _, node: children(node),
    path: Path = (),
    above: tuple[int, ...] = (),
) -> T:
    """Build a result from the leaves up: `on_node` takes a node and the results of its children.

    `expand` gives the children to visit, or None for what `on_leaf` should take.
    """
    tree = unwrap(tree)
    below = expand(path, tree)
    if below is None:
        return on_leaf(path, tree)
    above = descend(tree, path, above)
    new = {k: fold(v, on_leaf, on_node, expand, (*path, k), above) for k, v in below.items()}
    return on_node(path, tree, new)


def transform(
    tree: Any,
    fn: Callable[[Path, Any], Any],
    stop: Callable[[Any], bool] | None = None,
    path: Path = (),
    build: Callable[[Any, Children], Any] = rebuild,
) -> Any:
    """A tree like `tree`, with `fn(path, leaf)` in place of each leaf that `walk` would yield.

    `build(node, children)` makes each new node.
    """

    def expand(_: Path, node: Any) -> Children | None:
        return None if stop and stop(node) else children(node)

    return fold(tree, fn, lambda _, node, new: build(node, new), expand, path)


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
            own = vars(node).keys() - {"members"}
        else:
            own = {"maxlen", "default_factory", "_metadata"} if type(node) in _STANDARD else set()
            own |= {"which", "policy", "places"} if isinstance(node, ByRank) else set()
            own |= {"_place"} if isinstance(node, PerRank) else set()
        return type(node), self.keys, [getattr(node, name, None) for name in sorted(own)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Branch) and self.facts == other.facts

    def __hash__(self) -> int:
        return hash((type(self.node), self.keys))

    def __repr__(self) -> str:
        return repr(self.facts)

    def unflatten(self, new: Iterable[Any]) -> Any:
        return rebuild(self.node, dict(zip(self.keys, new, strict=True)))


class _Record(Protocol):
    def unflatten(self, new: Iterable[Any]) -> Any: ...


class Opened:
    """Hands optree the children `below`, and the `record` that makes a node of them again."""

    def __init__(self, record: _Record, below: Children) -> None:
        self.parts = list(below.values()), record, tuple(below)


def flatten(
    tree: Any,
    capture: Callable[[Any], Any] = unwrap,
    in_state: Callable[[Any], Any] | None = None,
    keep_long: bool = False,
) -> tuple[list[Any], Structure]:
    """The leaves in order, `None` among them, and the structure, whose `unflatten` undoes this.

    `capture` gives the node to take in place of an object, such as a model's state. Inside
    such a state, `in_state` does. With `keep_long`, a long run of plain values is one leaf.
    """
    is_leaf = _is_foreign_or_long if keep_long else is_foreign

    def visit(node: Any, depth: int, capture: Callable[[Any], Any]) -> tuple[list[Any], Structure]:
        found, structure = optree.tree_flatten(
            node, is_leaf, none_is_leaf=True, namespace=OWN_NAMESPACE
        )
        if depth > MAX_DEPTH:
            raise RecursionError
        leaves: list[Any] = []
        parts = [_LEAF] * len(found)
        for i, leaf in enumerate(found):
            if type(leaf) in SCALARS:
                leaves.append(leaf)
            elif keep_long and type(leaf) in CONTAINERS and is_long(leaf):
                leaves.append(leaf)
            elif type(leaf := capture(leaf)) in ARRAY_TYPES or (below := children(leaf)) is None:
                leaves.append(leaf)
            else:
                is_state = isinstance(leaf, State) and type(leaf) is not Group
                if type(leaf) not in _NATIVE:
                    leaf = Opened(Branch(leaf, tuple(below)), below)
                inner, parts[i] = visit(leaf, depth + 1, (is_state and in_state) or capture)
                leaves += inner
        if any(part is not _LEAF for part in parts):
            structure = structure.transform(None, partial(next, iter(parts)))
        return leaves, structure

    try:
        return visit(tree, 0, capture)
    except RecursionError:
        # This walk knows paths, so its error says where the cycle is.
        opened = in_state or capture
        fold(tree, lambda *_: None, lambda *_: None, lambda _, node: children(opened(node)))
        raise


def is_foreign(node: Any) -> bool:
    return type(node) not in _NATIVE


def _is_foreign_or_long(node: Any) -> bool:
    return type(node) not in _NATIVE or is_long(node)


_NATIVE = frozenset({dict, list, tuple, Opened})
_STANDARD = (deque, OrderedDict, defaultdict)
_LEAF = optree.treespec_leaf(none_is_leaf=True, namespace=OWN_NAMESPACE)
_in_order = optree.dict_insertion_ordered(True, namespace=OWN_NAMESPACE)
_in_order.__enter__()  # for good: nobody else uses this namespace
optree.register_pytree_node(
    Opened,  # type: ignore[arg-type]
    attrgetter("parts"),
    lambda record, new: record.unflatten(new),  # type: ignore[union-attr]
    path_entry_type=optree.MappingEntry,
    namespace=OWN_NAMESPACE,
)
