"""Strategies for any tree, and a comparison that sees every bit, type and order."""

import dataclasses
import datetime
import pathlib
import struct
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from decimal import Decimal
from math import prod

import ml_dtypes
import numpy as np
import optree
import torch
from hypothesis import strategies as some

import statetree as st

SMALL_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
DTYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128", *SMALL_FLOATS]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES += ["float8_e8m0fnu"]

Twin = st.register(namedtuple("Twin", "left right"))


@st.register
@dataclasses.dataclass
class Record:
    first: object
    second: object


@st.register
@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    content: object


class Crate:
    """A node that only optree knows."""

    def __init__(self, *items):
        self.items = items


optree.register_pytree_node(
    Crate, lambda c: (c.items, None), lambda _, items: Crate(*items), namespace="statetree"
)


def bits(array):
    if isinstance(array, np.ndarray | np.generic):
        return array.tobytes()
    plain = array.detach().cpu().resolve_conj().resolve_neg()
    dense = torch.empty(plain.shape, dtype=plain.dtype).copy_(plain).reshape(-1)
    return dense.view(torch.uint8).numpy().tobytes()


def facts(tree):
    """`tree` as a value, equal only to that of a tree with the same types, bits and order."""
    kind = type(tree)
    if isinstance(tree, torch.Tensor) and tree.is_sparse:
        return "sparse", tuple(tree.shape), facts(tree._indices()), facts(tree._values())
    if isinstance(tree, torch.Tensor | np.ndarray | np.generic):
        kind = torch.Tensor if isinstance(tree, torch.Tensor) else kind
        return kind, tree.dtype, tuple(tree.shape), bits(tree)
    if isinstance(tree, Mapping):
        factory = getattr(tree, "default_factory", None)
        return kind, factory, [(facts(key), facts(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple | deque):
        return kind, getattr(tree, "maxlen", None), [facts(item) for item in tree]
    if isinstance(tree, set | frozenset):
        return kind, sorted(repr(facts(item)) for item in tree)
    if dataclasses.is_dataclass(kind):
        return kind, [facts(getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    if kind is Crate:
        return kind, facts(tree.items)
    if kind in (float, complex):
        return kind, struct.pack("dd", tree.real, tree.imag)
    return kind, repr(tree)


def assert_same(found, expected):
    assert facts(found) == facts(expected)


def array_of(dtype, shape, seed, as_tensor):
    """Random bits, and so NaNs with payloads too."""
    numpy_dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    size, top = prod(shape) * numpy_dtype.itemsize, 2 if dtype == "bool" else 256
    raw = np.random.default_rng(seed).integers(0, top, size, np.uint8)
    if not as_tensor or not hasattr(torch, dtype):  # torch 2.6 has no float8_e8m0fnu
        return raw.view(numpy_dtype).reshape(shape)
    if not size:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.from_numpy(raw).view(getattr(torch, dtype)).reshape(shape)


shapes = some.lists(some.integers(0, 4), max_size=3).map(tuple)
arrays = some.builds(array_of, some.sampled_from(DTYPES), shapes, some.integers(0), some.booleans())

ODD_KEYS = [1, "1", "a.b", "a", "a/b", "..", ".", "", "zarr.json", "W", "w", "c", "x" * 300]
ODD_KEYS += ["重み", "é", "e\u0301", "\ud800", "\0", "__a", "%41", "A", " ", "type", "items"]

hashable = some.one_of(
    some.none(),
    some.booleans(),
    some.integers(),
    some.integers(1 << 64, 1 << 400),
    some.floats(allow_nan=False),
    some.text(some.characters(), max_size=6),
    some.binary(max_size=6),
    some.tuples(some.integers(), some.text(max_size=2)),
    some.frozensets(some.integers(), max_size=2),
)
keys = some.sampled_from(ODD_KEYS) | hashable
ODD_VALUES = [
    *(float("nan"), -float("nan"), float("inf"), -0.0, 1.0, 2**53 + 1, -(10**400), 1e308),
    *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), np.dtype("float16"), np.int8),
    *(np.dtype(ml_dtypes.bfloat16), np.float32(0.1), np.float64(2), np.int64(-3), np.bool_(True)),
    *(pathlib.Path("a/b c"), pathlib.PureWindowsPath("C:/a"), range(1, 9, 2), Decimal("1.10")),
    *(datetime.datetime(2020, 1, 2, 3, 4, 5, 6), datetime.timedelta(-1, 2, 3), bytearray(b"\0")),
    *(Counter({30: 1, 80: 2}), complex(float("nan"), -0.0), {"type": "array"}, "\ud83d\ude00"),
]
plain = some.one_of(
    hashable,
    some.floats(),
    some.complex_numbers(),
    some.sets(hashable, max_size=3),
    some.fractions(),
    some.sampled_from(ODD_VALUES),
)


def _nodes(inner, crates):
    items, dicts = some.lists(inner, max_size=3), some.dictionaries(keys, inner, max_size=3)
    return some.one_of(
        dicts,
        items,
        items.map(tuple),
        items.map(lambda values: deque(values, 5)),
        dicts.map(OrderedDict),
        dicts.map(lambda values: defaultdict(list, values)),
        some.builds(Twin, inner, inner),
        some.builds(Record, inner, inner),
        some.builds(Sealed, inner),
        *[some.builds(Crate, inner, inner)] * crates,
    )


def trees(crates=False):
    """Any tree. `load` can rebuild a `Crate` only from `like`, so those are left out by default."""
    leaves = some.booleans().flatmap(lambda is_array: arrays if is_array else plain)
    return some.recursive(leaves, lambda inner: _nodes(inner, crates), max_leaves=10)


def blank(tree):
    """A tree of the same structure, as a new program would build it: zeros and `None`s."""
    if isinstance(tree, torch.Tensor):
        return torch.zeros(tree.shape).to(tree.dtype)
    if isinstance(tree, np.ndarray):
        return np.zeros(tree.shape, tree.dtype)
    if isinstance(tree, dict):
        new = tree.copy()
        dict.update(new, {key: blank(value) for key, value in tree.items()})
        return new
    if type(tree) in (list, tuple):
        return type(tree)(map(blank, tree))
    if type(tree) is deque:
        return deque(map(blank, tree), tree.maxlen)
    if type(tree) in (Twin, Crate):
        return type(tree)(*map(blank, getattr(tree, "items", tree)))
    if dataclasses.is_dataclass(type(tree)):
        return type(tree)(*(blank(getattr(tree, f.name)) for f in dataclasses.fields(tree)))
    return None
