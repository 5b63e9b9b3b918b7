"""Pickles, read without importing or calling anything that they name.

Reading has two steps. `parse` turns every class and call into an inert `Record`. Then `Reader`
builds values from the records that are on its allow-list, and makes the others opaque leaves.
"""

import datetime
import pathlib
import pickle
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from typing import IO, Any

import numpy as np

from statetree.extend import (
    MALFORMED,
    MAX_DEPTH,
    ML_DTYPES,
    EnumValue,
    InlineArray,
    ObjectState,
    Opaque,
    Spec,
    StateTreeError,
    TorchValue,
    as_dtype,
    versioned,
)

STORAGE = "storage"  # the name of the records of persistent ids

_MOVED = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
    "torch.distributed._shard.checkpoint.metadata": "torch.distributed.checkpoint.metadata",
}
# dill and cloudpickle define a class in the pickle itself, by a call that takes its name.
_MAKES_CLASS = re.compile(
    r"dill\._dill\._(create|load)_(type|namedtuple)"
    r"|cloudpickle\.cloudpickle\._(make_skeleton_(class|enum)|builtin_type)"
)
_MOST_NODES = 20_000_000  # a few bytes of pickle can nest one list in itself to any size


class Record:
    """A call that a pickle asked for, and what it then did to the result. One subclass a name."""

    name: str
    makes_class: bool
    find: Callable[[str], type["Record"]]
    args: tuple[Any, ...]
    state: Any = None
    added: Any = ()  # `(key, value)` pairs or list items

    def __new__(cls, *args: Any, **_: Any) -> Any:
        if cls.name == "builtins.getattr" and isinstance(args[0], type):  # a nested class
            return cls.find(f"{name_of(args[0])}.{args[1]}")
        if cls.makes_class:
            return cls.find(next(arg for arg in args if isinstance(arg, str)))
        record = super().__new__(cls)
        record.args = args
        return record

    def __call__(self, *args: Any) -> Any:
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def append(self, item: Any) -> None:
        self.added = self.added or []
        self.added.append(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.append((key, value))

    @property
    def fields(self) -> dict[str, Any]:
        """The attributes that were saved, slots too."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}


def name_of(node: Any) -> str:
    """The dotted name of a record or of a bare class; empty for a plain value."""
    return str(node.name) if isinstance(node, Record | type) else ""  # type: ignore[union-attr]


def parse(stream: IO[bytes], storages: dict[str, Any] | None = None) -> Any:
    """The next pickle in `stream`, as plain values and records.

    `storages` is given the class and the length of each torch storage, by key.
    """

    @cache
    def find(name: str) -> type[Record]:
        facts = {"name": name, "makes_class": bool(_MAKES_CLASS.fullmatch(name))}
        return type("Record", (Record,), facts | {"find": staticmethod(find)})

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return find(f"{_MOVED.get(module, module)}.{name}")

        def persistent_load(self, saved: Any) -> Any:
            if saved[0] == "module":  # the oldest files keep a class with its source code
                return saved[1]
            if storages is not None:
                storages[saved[2]] = saved[1], saved[4]
            return find(STORAGE)(*saved)

    # Python 2 had one type for text and for bytes. `_raw` gets the bytes back.
    return Unpickler(stream, encoding="utf-8", errors="surrogateescape").load()


class Unreadable(Exception):
    """A record is on the allow-list, but not in this form. Takes the arguments of `Opaque`."""


class Reader:
    """Builds values from what `parse` gave. `allowed` adds to the list of plain values below."""

    def __init__(self, where: object, allowed: Mapping[str, Callable[[Any, Record], Any]]) -> None:
        self._where, self._allowed = where, {**_VALUES, **allowed}
        self._above: set[int] = set()
        self._objects: dict[int, ObjectState] = {}
        self._nodes = 0

    def __call__(self, node: Any) -> Any:
        self._nodes += 1
        if node is None or type(node) in (bool, int, float, str, bytes, bytearray):
            return node
        if isinstance(node, type):
            return _constant(name_of(node))
        if id(node) in self._above:
            return Opaque(name_of(node) or type(node).__name__, "it contains itself")
        if len(self._above) >= MAX_DEPTH or self._nodes > _MOST_NODES:
            raise StateTreeError(
                f"{self._where} holds a tree of more than {MAX_DEPTH} levels or {_MOST_NODES:,} "
                "values, which is not supported."
            )
        self._above.add(id(node))
        try:
            return self._build(node)
        except Unreadable as why:
            return Opaque(*why.args)
        except MALFORMED:  # another version of its library may have saved it, so this is no damage
            name = name_of(node) or type(node).__name__
            return Opaque(name, "it was pickled in a form that is not supported")
        finally:
            self._above.remove(id(node))

    def _build(self, node: Any) -> Any:
        if type(node) is dict:
            return {self(key): self(value) for key, value in node.items()}
        if type(node) in (list, tuple, set, frozenset):
            return type(node)(map(self, node))
        if build := self._allowed.get(node.name):
            return build(self, node)
        is_indirect = node.name == "copyreg._reconstructor"
        name = name_of(node.args[0]) if is_indirect else node.name
        return Opaque(name).opened_by(partial(self._contents, name, node))

    def _contents(self, name: str, record: Record) -> Any:
        """An enum's value, a buffer's bytes, or a plain object's attributes."""
        module, _, last = name.rpartition(".")
        if record.state is None and [type(arg) for arg in record.args] in ([int], [str]):
            return EnumValue(module, last, None, record.args[0])
        if name == "_io.BytesIO" and type(record.state) is tuple:
            return self(record.state[0])
        parts = record.state if type(record.state) is tuple else (record.state,)
        if record.args or record.added or not all(type(x) in (dict, type(None)) for x in parts):
            return None
        if id(record) not in self._objects:
            meta = {"class": last, "module": module, "qualname": last, "shared": f"{id(record):x}"}
            self._objects[id(record)] = ObjectState(self(record.fields), meta)
        return self._objects[id(record)]


def _constant(name: str) -> Any:
    module, _, last = name.rpartition(".")
    if module == "torch" and last.startswith(("float", "bfloat", "int", "uint", "bool", "complex")):
        return TorchValue("dtype", last).resolve()
    if module == "ml_dtypes" and last in ML_DTYPES:
        return as_dtype(last).type
    if module == "numpy" and last in np.sctypeDict and np.dtype(last).kind in "biufc":
        return np.dtype(last).type
    # Python 3.11 may pickle the member of an enum as an attribute of its class.
    package, _, enum = module.rpartition(".")
    return Opaque(name).opened_by(partial(EnumValue, package, enum, last, last))


def _called(kind: Callable[..., Any]) -> Callable[[Reader, Record], Any]:
    def build(read: Reader, record: Record) -> Any:
        try:
            return kind(*read(record.args))
        except (ArithmeticError, TypeError, ValueError):
            raise Unreadable(record.name, "it is made of what is not on the allow-list") from None

    return build


def _entries(read: Reader, record: Record) -> dict[Any, Any]:
    given = record.args[0] if record.args and isinstance(record.args[0], list | dict) else ()
    return read(dict(given) | dict(record.added))  # type: ignore[no-any-return]


def _ordered(read: Reader, record: Record) -> Any:
    entries, versions = _entries(read, record), read(record.fields.get("_metadata"))
    return versioned(entries, versions) if isinstance(versions, dict) else OrderedDict(entries)


def _default(read: Reader, record: Record) -> Any:
    factories = {f"builtins.{kind.__name__}": kind for kind in (int, float, list, dict, set)}
    factory = factories.get(name_of(record.args[0])) if record.args else None
    return defaultdict(factory, _entries(read, record))


def _bytes(data: bytes | str = b"", encoding: str = "") -> bytes:
    return data.encode("latin1") if isinstance(data, str) else b"" + data


def _raw(data: bytes | str) -> bytes:
    return data.encode("utf-8", "surrogateescape") if isinstance(data, str) else data


def _time(kind: type) -> Callable[..., Any]:
    return lambda first, *rest: kind(_raw(first), *rest)


def _dtype(read: Reader, record: Record) -> np.dtype[Any]:
    kind = read(record.args[0])
    dtype: np.dtype[Any] = np.dtype(kind if isinstance(kind, type) else str(kind))
    if dtype.name in ML_DTYPES:
        return dtype
    if dtype.kind not in "biufcSU":
        raise Unreadable("NumPy value", f"its dtype is {dtype}")
    return dtype if record.state[1] in "<|" else dtype.newbyteorder(record.state[1])


def _scalar(read: Reader, record: Record) -> Any:
    dtype, data = _dtype(read, record.args[0]), _raw(read(record.args[1]))
    return np.frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type()


def _array(read: Reader, record: Record) -> InlineArray:
    axes = None
    if record.state:
        _, shape, kind, is_fortran, data = record.state
    else:
        data, kind, shape, is_fortran = *record.args[:3], record.args[3] == "F"
        axes = record.args[4] if record.args[3] == "K" else None
    dtype = _dtype(read, kind)
    if dtype.kind in "SU":
        raise Unreadable("NumPy array", "it holds text")
    values = np.frombuffer(_raw(read(data)), dtype).reshape(shape, order="F" if is_fortran else "C")
    values = values if axes is None else values.transpose(axes)
    return InlineArray(Spec(values.shape, as_dtype(dtype.name)), "numpy", values)


def _fraction(*args: Any) -> Fraction:
    """Not `Fraction(text)`, which would work out "1e999999999"."""
    return Fraction(*map(int, args[0].split("/") if isinstance(args[0], str) else args))


def _deque(read: Reader, record: Record) -> deque[Any]:
    given = record.args[0] if record.args else ()  # where Python 2 put the items
    return deque(read([*given, *record.added]), *record.args[1:])


_TIMES = datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone
_VALUES: dict[str, Callable[[Reader, Record], Any]] = {
    **{
        f"{kind.__module__}.{kind.__name__}": _called(kind)
        for kind in (set, frozenset, complex, range, Decimal)
    },
    **{f"datetime.{kind.__name__}": _called(_time(kind)) for kind in _TIMES},
    "fractions.Fraction": _called(_fraction),
    "builtins.xrange": _called(range),
    "builtins.bytes": _called(_bytes),
    "builtins.bytearray": _called(lambda *args: bytearray(_bytes(*args))),
    "_codecs.encode": _called(_bytes),
    "pathlib.PosixPath": _called(pathlib.Path),
    "pathlib.PurePosixPath": _called(pathlib.PurePosixPath),
    "pathlib.WindowsPath": _called(pathlib.PureWindowsPath),
    "pathlib.PureWindowsPath": _called(pathlib.PureWindowsPath),
    "collections.OrderedDict": _ordered,
    "collections.defaultdict": _default,
    "collections.Counter": lambda read, record: Counter(_entries(read, record)),
    "collections.deque": _deque,
    "argparse.Namespace": lambda read, record: read(record.fields),
    "lightning.fabric.utilities.data.AttributeDict": _entries,
    "lightning_fabric.utilities.data.AttributeDict": _entries,
    "pytorch_lightning.utilities.parsing.AttributeDict": _entries,
    "numpy.dtype": _dtype,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.multiarray._reconstruct": _array,
    "numpy._core.numeric._frombuffer": _array,
    "torch.Size": _called(lambda size: TorchValue("Size", tuple(map(int, size))).resolve()),
    "torch.device": _called(lambda *at: TorchValue("device", ":".join(map(str, at))).resolve()),
    "torch.torch_version.TorchVersion": _called(str),
}
