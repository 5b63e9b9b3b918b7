"""A tree's structure and plain values, to and from JSON. Arrays are left to the caller.

A list is a JSON list. Any other node is `{"type", "items"}`, with `"keys"` if it has them.
"""

import dataclasses
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, get_args

from ..sharding.ranks import ByRank, PerRank, Policy
from .nodes import MAX_DEPTH, Children, children, descend, unwrap, with_fields
from .opaque import Opaque
from .paths import Path, shown, text
from .states import Group, ModelState, ObjectState, OptimizerState, State, versioned
from .values import Doc, Unstorable, decode_value, encode_value

_STATES: dict[str, type[State]] = {s.tag: s for s in (ModelState, OptimizerState, ObjectState)}
_DICTS: dict[str, type[Any]] = {"OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str, bool, tuple)}
_NOTES = {"model": str, "optimizer": dict, "dict": dict}

# Takes a leaf, its path and its policy; gives its JSON, or None if it is no array.
EncodeArray = Callable[[Any, Path, Policy], Doc | None]


def class_name(kind: type) -> str:
    """How a checkpoint names a class: without its module, which `__main__` makes unreliable."""
    return kind.__name__


def encode(tree: Any, encode_array: EncodeArray | None = None, root: Path = ()) -> Doc:
    """`tree` as JSON; TypeError, with the path, for a leaf that cannot be stored."""

    def plain(value: Any, path: Path, is_key: bool = False) -> Doc:
        try:
            return encode_value(value)
        except Unstorable:
            said = f"is {_unstorable(value, path)}"
            if is_key and not isinstance(value, Enum):
                said = (
                    f"is a {type(value).__name__}, which cannot be stored. Use a name as the key."
                )
            raise TypeError(f"{shown(path)} {'has a key that ' * is_key}{said}") from None

    def visit(node: Any, path: Path, above: tuple[int, ...], policy: Callable[..., Policy]) -> Doc:
        node = unwrap(node)
        if node is None or type(node) in (bool, int, float, str):
            return encode_value(node)
        doc = encode_array(node, path, policy(path)) if encode_array else None
        below = children(node) if doc is None else None
        if below is None:
            return plain(node, path) if doc is None else doc
        above = descend(node, path, above)
        if isinstance(node, PerRank):
            return {"type": "own", "items": [visit(node.value, path, above, lambda _: "own")]}
        if type(node) in _STATES.values() and policy(path) == "same":
            depth = len(path)
            policy = lambda inner: node.policy(inner[depth:])  # noqa: E731
        items = [visit(child, (*path, key), above, policy) for key, child in below.items()]
        if type(node) is list:
            return items
        doc = _header(node)
        if doc["type"] not in ("tuple", "deque", "ranks"):
            doc["keys"] = [plain(key, path, is_key=True) for key in below]
        if isinstance(node, State) and node.notes:
            doc["notes"] = [node.notes.get(key) for key in below]
        return doc | {"items": items}

    return visit(tree, root, (), lambda _: "same")


def _unstorable(value: Any, path: Path) -> str:
    """What `value` is, and what to do about it."""
    if isinstance(value, Opaque):
        fix = f"To leave it out, use statetree.tree.select(tree, skip={text(path)!r})."
        return f"{value}, which cannot be stored. {fix}"
    name = type(value).__name__
    if isinstance(value, type | FunctionType | BuiltinFunctionType | MethodType):
        what = f"the {'class' if isinstance(value, type) else 'function'} {value.__name__}"
        fix = "Save its name instead, or statetree.register the type that holds it."
    elif isinstance(value, Enum):
        what, fix = f"a {name}", f"Register it first: statetree.register({name})."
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
    if isinstance(node, ByRank):
        return {"type": "ranks", "policy": node.policy, "which": list(node.which)}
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
        return ByRank(items, doc["which"], doc["policy"])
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
    kind = classes.get(name) if name else None
    if kind is not None and dataclasses.is_dataclass(kind):
        fields = {field.name: field for field in dataclasses.fields(kind)}
        unset = {name for name, field in fields.items() if not field.init}
        if fields.keys() - unset <= below.keys() <= fields.keys():
            return with_fields(object.__new__(kind), below)
    elif kind is not None and tuple(below) == getattr(kind, "_fields", None):
        return kind._make(below.values())
    return below
