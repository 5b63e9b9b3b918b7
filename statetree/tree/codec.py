"""A tree's structure and plain values, to and from JSON. Arrays are left to the caller.

A list is a JSON list. Any other node is `{"type", "items"}`, with `"keys"` if it has them.
"""

import dataclasses
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple, get_args

from ..sharding.ranks import ByRank, PerRank, Places, Policy
from .configs import config_of, omegaconf_class
from .nodes import (
    MAX_DEPTH,
    SCALARS,
    Branch,
    Children,
    Structure,
    flatten,
    with_fields,
)
from .opaque import Opaque
from .paths import Path, shown, text
from .plain import CONTAINERS, DICTS, is_flat
from .states import UNITED, Group, ModelState, ObjectState, OptimizerState, State, versioned
from .values import Doc, Unstorable, decode_value, encode_value

_STATES: dict[str, type[State]] = {s.tag: s for s in (ModelState, OptimizerState, ObjectState)}
_DICTS: dict[str, type[Any]] = {"OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str, bool, tuple)}
_NESTED = frozenset({list, dict})
_NOTES = {"model": str, "optimizer": dict, "dict": dict}

# Takes a leaf, its path and its policy; gives its JSON, or None if it is no array.
EncodeArray = Callable[[Any, Path, Policy], Doc | None]


# What gives a leaf its policy: a state, with the length of its path, or a policy for all.
_Owner = Policy | tuple[State, int]


def class_name(kind: type) -> str:
    """How a checkpoint names a class: without its module, which `__main__` makes unreliable."""
    return kind.__name__


class EncodedStructure(NamedTuple):
    template: Doc  # the tree as JSON, with each leaf's number in its place
    paths: list[Path]  # for each leaf
    policies: list[Policy]  # for each leaf
    optimizers: list[tuple[Path, OptimizerState]]  # the optimizers, without their children


def encode(tree: Any, encode_array: EncodeArray | None = None, root: Path = ()) -> Doc:
    """`tree` as JSON; TypeError, with the path, for a leaf that cannot be stored."""
    leaves, structure = flatten(tree, keep_long=True)
    template, paths, policies, _ = encode_structure(structure, root)
    docs = []
    for leaf, path, policy in zip(leaves, paths, policies, strict=True):
        is_plain = type(leaf) in SCALARS or type(leaf) in CONTAINERS
        doc = encode_array(leaf, path, policy) if encode_array and not is_plain else None
        docs.append(encode_leaf(leaf, path) if doc is None else doc)
    return fill_in(template, docs)


def fill_in(template: Doc, docs: Sequence[Doc]) -> Doc:
    """`template` with `docs[i]` in place of each number i."""
    if type(template) is int:
        return docs[template]
    filled = [
        docs[x] if type(x) is int else fill_in(x, docs) if type(x) is list or "items" in x else x
        for x in (template if type(template) is list else template.get("items", ()))
    ]
    if type(template) is list:
        return filled
    return template | {"items": filled} if filled else template


def encode_structure(structure: Structure, root: Path = ()) -> EncodedStructure:
    found = EncodedStructure(None, [], [], [])

    def visit(node: Any, path: Path, depth: int, owner: _Owner) -> Doc:
        kind, data, below = node
        if depth >= MAX_DEPTH:
            raise ValueError(f"{shown(path)} is nested more than {MAX_DEPTH} levels deep.")
        original = data.node if isinstance(data, Branch) else kind()
        keys = data.keys if isinstance(data, Branch) else data or range(len(below))
        if isinstance(original, PerRank):
            owner = "own"
        elif type(original) in _STATES.values():
            if owner == "small" or _policy(owner, path) == "same":
                owner = original, len(path)
        elif owner == "same" and type(original) is Group and UNITED in original.meta:
            owner = "small"
        if isinstance(original, OptimizerState):
            found.optimizers.append((path, original.with_children({"state": Group()})))

        items = []
        for key, child in zip(keys, below, strict=True):
            inner = path if isinstance(original, PerRank) else (*path, key)
            if type(child) is int:
                found.paths.append(inner)
                found.policies.append(owner if type(owner) is str else _policy(owner, inner))
            items.append(child if type(child) is int else visit(child, inner, depth + 1, owner))
        if type(original) is list:
            return items
        doc = _header(original)
        if doc["type"] not in ("tuple", "deque", "ranks", "own"):
            doc["keys"] = [
                k if type(k) is str and k.isascii() else encode_key(k, path) for k in keys
            ]
        if isinstance(original, State) and original.notes:
            doc["notes"] = [original.notes.get(key) for key in keys]
        return doc | {"items": items}

    top: Any = structure.walk(range(structure.num_leaves), lambda *node: node)
    if type(top) is int:
        return EncodedStructure(top, [root], ["same"], [])
    return found._replace(template=visit(top, root, 0, "same"))


def _policy(owner: _Owner, path: Path) -> Policy:
    return owner if isinstance(owner, str) else owner[0].policy(path[owner[1] :])


def encode_leaf(value: Any, path: Path) -> Doc:
    if type(value) in CONTAINERS:
        return _encode_long(value, len(path), path)
    try:
        return encode_value(value)
    except Unstorable:
        raise TypeError(f"{shown(path)} is {_unstorable(value, path)}") from None


def _encode_long(node: Any, depth: int, path: Path) -> Doc:
    """A container of plain values, as `encode` would give it leaf by leaf."""
    kind = type(node)
    if kind not in CONTAINERS:
        return encode_leaf(node, path)
    if depth >= MAX_DEPTH:
        raise ValueError(f"{shown(path)} is nested more than {MAX_DEPTH} levels deep.")
    values = node.values() if kind in DICTS else node
    if is_flat(node):
        items = list(map(encode_value, values))
    else:
        items = [_encode_long(value, depth + 1, path) for value in values]
    if kind is list:
        return items
    keys = {"keys": list(map(encode_value, node))} if kind in DICTS else {}
    return _header(node) | keys | {"items": items}


def encode_key(key: Hashable, path: Path) -> Doc:
    try:
        return encode_value(key)
    except Unstorable:
        why = f"a {type(key).__name__}, which cannot be stored. Use a name as the key."
        raise TypeError(f"{shown(path)} has a key that is {why}") from None


def _unstorable(value: Any, path: Path) -> str:
    """What `value` is, and what to do about it."""
    if isinstance(value, Opaque):
        fix = f"To leave it out, use statetree.tree.select(tree, skip={text(path)!r})."
        return f"{value}, which cannot be stored. {fix}"
    name = type(value).__name__
    if isinstance(value, type | FunctionType | BuiltinFunctionType | MethodType):
        what = f"the {'class' if isinstance(value, type) else 'function'} {value.__name__}"
        fix = "Save its name instead, or statetree.register the type that holds it."
    else:
        what = f"a {name}"
        fix = (
            "Give it state_dict and load_state_dict, or say how to store it: "
            f"statetree.register({name}, get=..., make=...)."
        )
    return f"{what}, which cannot be stored without pickle. {fix}"


def _header(node: Any) -> dict[str, Any]:
    kind = type(node)
    if kind is tuple:
        return {"type": "tuple"}
    if kind is deque:
        return {"type": "deque", "maxlen": node.maxlen}
    if isinstance(node, PerRank):
        return {"type": "own", "place": list(node._place)} if node._place else {"type": "own"}
    if isinstance(node, ByRank):
        doc = {"type": "ranks", "policy": node.policy, "which": list(node.which)}
        return doc | (encode_places(node.places) if node.places else {})
    tag, meta = "dict", {}
    if isinstance(node, State):
        tag, meta = "dict" if isinstance(node, Group) else node.tag, node.meta
    elif kind is not dict:
        meta = {"class": class_name(kind)}
        if kind is defaultdict and node.default_factory in _FACTORIES.values():
            meta["factory"] = node.default_factory.__name__
        if kind is OrderedDict and hasattr(node, "_metadata"):
            meta["versions"] = node._metadata
    return {"type": tag, "meta": encode(dict(meta))} if meta else {"type": tag}


def decode(doc: Doc, decode_array: Callable[[Doc], Any] | None = None) -> Any:
    """The tree that `doc` describes. A dict that holds arrays or had a user's class is a `Group`.

    On JSON that `encode` cannot have written this raises one of `MALFORMED`.
    """
    arrays = 0

    def visit(doc: Doc, depth: int) -> Any:
        nonlocal arrays
        if type(doc) is dict and doc["type"] == "array" and decode_array:
            arrays += 1
            return decode_array(doc)
        if type(doc) is not list and (type(doc) is not dict or "items" not in doc):
            return decode_value(doc)
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        before = arrays
        listed = doc if isinstance(doc, list) else doc["items"]
        if type(listed) is list and _NESTED.isdisjoint(map(type, listed)):
            items = listed[:]
        else:
            items = [visit(item, depth + 1) for item in listed]
        return items if type(doc) is list else _node(doc, items, arrays > before)

    return visit(doc, 0)


MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
)


def _node(doc: Doc, items: list[Any], has_arrays: bool) -> Any:
    tag = doc["type"]
    if tag == "tuple":
        return tuple(items)
    if tag == "deque":
        return deque(items, doc["maxlen"])
    if tag == "ranks":
        places = [i for i in doc["which"] if i is not None]
        if doc["policy"] not in get_args(Policy) or not places:
            raise ValueError("a per-rank value is malformed")
        if not all(type(i) is int and 0 <= i < len(items) for i in places):
            raise ValueError("a per-rank value is malformed")
        return ByRank(items, doc["which"], doc["policy"], _decode_places(doc))
    keys = [key if type(key) is str else decode_value(key) for key in doc["keys"]]
    below = dict(zip(keys, items, strict=True))
    if len(below) < len(keys):
        raise ValueError("a key stands twice in one node")
    meta = decode(doc["meta"]) if "meta" in doc else {}
    if not all(isinstance(meta.get(name, ""), str) for name in ("class", "factory")):
        raise ValueError("a class name is not text")
    if not isinstance(meta.get("versions", {}), dict):
        raise ValueError("module versions are not a dict")
    notes = dict(zip(keys, doc["notes"], strict=True)) if "notes" in doc else {}
    notes = {key: note for key, note in notes.items() if note is not None}
    if not all(isinstance(note, _NOTES[tag]) for note in notes.values()):
        raise ValueError("a note is malformed")
    if tag != "dict":
        return _STATES[tag](below, meta, notes)
    if not (has_arrays or notes or meta):
        return below
    group = Group(below, meta, notes)
    builtin = meta.get("class") in (*_DICTS, "defaultdict")
    return ungroup(group, below, {}) if builtin and not has_arrays and not notes else group


def encode_places(places: Places) -> dict[str, Doc]:
    return {"group": places.size, "places": list(places.of_ranks)}


def _decode_places(doc: Doc) -> Places | None:
    if "group" not in doc:
        return None
    size, pairs = doc["group"], zip(doc["places"], doc["which"], strict=True)
    taken = [place for place, index in pairs if index is not None]
    if type(size) is not int or not all(type(at) is int and 0 <= at < size for at in taken):
        raise ValueError("a per-rank value is malformed")
    return Places(size, tuple(doc["places"]))


def ungroup(group: Group, below: Children, classes: Mapping[str, type[Any]]) -> Any:
    """The container that `group` was saved from: a dict, unless its class is among `classes`."""
    name = group.meta.get("class")
    if group.notes:
        return group.with_children(below)
    if "versions" in group.meta:
        return versioned(below, group.meta["versions"])
    if name in _DICTS:
        return _DICTS[name](below)
    if name == "defaultdict":
        return defaultdict(_FACTORIES.get(group.meta.get("factory", "")), below)
    kind = (classes.get(name) or omegaconf_class(name)) if name and classes else None
    if kind is not None and (config := config_of(kind)):
        if (node := config.make(kind, below)) is not None:
            return node
    elif kind is not None and dataclasses.is_dataclass(kind):
        fields = {field.name: field for field in dataclasses.fields(kind)}
        unset = {name for name, field in fields.items() if not field.init}
        if fields.keys() - unset <= below.keys() <= fields.keys():
            return with_fields(object.__new__(kind), below)
    elif kind is not None and tuple(below) == getattr(kind, "_fields", None):
        return kind._make(below.values())
    return below
