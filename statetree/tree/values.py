"""Plain values that are not nodes, to and from tagged JSON. Nothing here imports what it reads."""

import base64
import datetime
import json
import math
import pathlib
import struct
import sys
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any

import numpy as np

from ..sharding.spec import ML_DTYPES, as_dtype
from .classes import EnumValue

Doc = Any  # a JSON value
MAX_VALUES = 24_000_000  # JSON values of any kind in one manifest
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


class Unstorable(Exception):
    """The value is of no type that this codec knows."""


def dumps(doc: Doc) -> bytes:
    return _ENCODER.encode(doc).encode()


def to_base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


class TorchValue:
    """A torch dtype, device or size, read in a process that has not imported torch.

    It is no dataclass, since that would make it a node.
    """

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    def __eq__(self, other: object) -> bool:
        return type(other) is TorchValue and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.name, self.value))

    def __repr__(self) -> str:
        return f"torch.{self.value}" if self.name == "dtype" else f"torch.{self.name}({self.value})"

    def resolve(self) -> Any:
        """The value itself if torch is imported, else this stand-in."""
        torch = sys.modules.get("torch")
        if torch is None:
            return self
        if self.name == "dtype":
            dtype = vars(torch).get(self.value)
            return dtype if isinstance(dtype, torch.dtype) else self
        try:
            return (torch.device if self.name == "device" else torch.Size)(self.value)
        except RuntimeError:
            return self


def _numpy_dtype(name: str) -> np.dtype[Any]:
    dtype = as_dtype(name) if name in ML_DTYPES else np.dtype(np.dtype(name).str)
    if dtype.hasobject:
        raise ValueError("object dtypes are never stored")
    return dtype


def _numpy_dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.name in ML_DTYPES:
        return str(dtype.name)
    if dtype.kind not in "biufcSUmM":
        raise Unstorable
    return dtype.str


def _numpy_scalar(value: list[str]) -> Any:
    dtype = _numpy_dtype(value[0])
    return np.frombuffer(from_base64(value[1]), dtype)[0] if dtype.itemsize else dtype.type()


def _float_bits(value: float) -> str:
    return struct.pack(">d", value).hex()


def _bits_float(bits: str) -> Any:
    return struct.unpack(">d", bytes.fromhex(bits))[0]


def _iso(value: datetime.datetime | datetime.time) -> str:
    if not isinstance(value.tzinfo, datetime.timezone | None):
        raise Unstorable  # ISO 8601 keeps a zone's offset, and would lose its rules
    return value.isoformat()


# type: (tag, to JSON, from JSON)
_CODECS: dict[type, tuple[str, Callable[[Any], Doc], Callable[[Any], Any]]] = {
    int: ("int", hex, lambda v: int(v, 16)),
    float: ("float", _float_bits, _bits_float),
    complex: (
        "complex",
        lambda v: [_float_bits(v.real), _float_bits(v.imag)],
        lambda v: complex(*map(_bits_float, v)),
    ),
    bytes: ("bytes", to_base64, from_base64),
    bytearray: ("bytearray", to_base64, lambda v: bytearray(from_base64(v))),
    range: (
        "range",
        lambda v: [hex(n) for n in (v.start, v.stop, v.step)],
        lambda v: range(*(int(n, 16) for n in v)),
    ),
    Fraction: (
        "fraction",
        lambda v: [hex(v.numerator), hex(v.denominator)],
        lambda v: Fraction(int(v[0], 16), int(v[1], 16)),
    ),
    Decimal: ("decimal", str, Decimal),
    type(pathlib.Path()): ("path", str, pathlib.Path),
    pathlib.PurePosixPath: ("posix_path", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: ("windows_path", str, pathlib.PureWindowsPath),
    datetime.datetime: ("datetime", _iso, datetime.datetime.fromisoformat),
    datetime.time: ("time", _iso, datetime.time.fromisoformat),
    datetime.date: ("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.timedelta: (
        "timedelta",
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda v: datetime.timedelta(*v),
    ),
}
_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{tag: read for tag, _, read in _CODECS.values()},
    "set": lambda v: set(map(decode_value, v)),
    "frozenset": lambda v: frozenset(map(decode_value, v)),
    "key": lambda v: tuple(map(decode_value, v)),
    "numpy.dtype": _numpy_dtype,
    "numpy.type": lambda v: _numpy_dtype(v).type,
    "numpy.scalar": _numpy_scalar,
    "torch.dtype": lambda v: TorchValue("dtype", str(v)).resolve(),
    "torch.device": lambda v: TorchValue("device", str(v)).resolve(),
    "torch.Size": lambda v: TorchValue("Size", tuple(map(int, v))).resolve(),
}


def encode_value(value: Any) -> Doc:
    """`value` as JSON. Subclasses of known types are `Unstorable`: they would lose their class."""
    kind = type(value)
    if (
        value is None
        or kind is bool
        or (kind is int and abs(value) < 1 << 53)
        or (kind is float and math.isfinite(value))
    ):
        return value
    if kind is str:
        # JSON would join two lone surrogates into one character.
        if value.isascii() or json.loads(json.dumps(value)) == value:
            return value
        return {"type": "str", "value": to_base64(value.encode("utf-8", "surrogatepass"))}
    if isinstance(value, Enum | EnumValue):
        return _member(EnumValue.of(value))
    tag, doc = _tagged(value)
    return {"type": tag, "value": doc}


def _member(member: EnumValue) -> Doc:
    """An int or a str with one more field, which a reader that knows no enums ignores."""
    names = [member.module, member.qualname, member.name]
    if type(member.value) is int:
        return {"type": "int", "value": hex(member.value), "enum": names}
    data = str(member.value).encode("utf-8", "surrogatepass")
    return {"type": "str", "value": to_base64(data), "enum": names}


def _tagged(value: Any) -> tuple[str, Doc]:
    kind = type(value)
    if kind in _CODECS:
        tag, write, _ = _CODECS[kind]
        return tag, write(value)
    if kind in (set, frozenset):
        docs = list(map(encode_value, value))
        return kind.__name__, sorted(docs, key=str if set(map(type, docs)) == {int} else dumps)
    if kind is tuple:  # only as a key or in a set; elsewhere a tuple is a node
        return "key", [encode_value(item) for item in value]
    if isinstance(value, np.dtype):
        return "numpy.dtype", _numpy_dtype_name(value)
    if isinstance(value, np.generic):
        data = value.tobytes()[: value.dtype.itemsize]
        return "numpy.scalar", [_numpy_dtype_name(value.dtype), to_base64(data)]
    if kind is type and value in np.sctypeDict.values():
        return "numpy.type", _numpy_dtype_name(np.dtype(value))
    if kind is TorchValue:
        return f"torch.{value.name}", list(value.value) if value.name == "Size" else value.value
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
        return f"torch.{kind.__name__}", str(value).removeprefix("torch.")
    if kind.__module__ == "torch" and kind.__name__ == "Size":
        return "torch.Size", list(value)
    raise Unstorable


def decode_value(doc: Doc) -> Any:
    if type(doc) is list:
        raise ValueError("a list stands where a single value belongs")
    if type(doc) is not dict:
        return doc
    if "enum" in doc:
        module, qualname, name = doc["enum"]
        value = decode_value({"type": doc["type"], "value": doc["value"]})
        return EnumValue(str(module), str(qualname), name and str(name), value).resolve()
    if doc["type"] == "str":
        return from_base64(doc["value"]).decode("utf-8", "surrogatepass")
    if doc["type"] not in _DECODERS:
        raise ValueError(f"there is no value of type {doc['type']!r}")
    return _DECODERS[doc["type"]](doc["value"])
