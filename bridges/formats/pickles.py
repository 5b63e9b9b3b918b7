"""Pickles, read without importing or calling anything that they name, and written likewise.

Reading has two steps. `parse` turns every class and call into an inert `Record`. Then `Reader`
builds values from the records that are on its allow-list, and makes the others opaque leaves.
"""

import datetime
import pathlib
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial
from typing import IO, Any

import numpy as np

from statetree.extend import MAX_DEPTH, InlineArray, Opaque, Spec, TorchValue, as_dtype, versioned
from statetree.extend import EnumValue, ObjectState

STORAGE = "storage"  # the name of the records of persistent ids

_MOVED = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
}
_MOST_NODES = 20_000_000  # a few bytes of pickle can nest one list in itself to any size


class Record:
    """A call that a pickle asked for, and what it then did to the result. One subclass a name."""

    name: str
    find: Callable[[str], type["Record"]]
    args: tuple[Any, ...]
    state: Any = None
    added: Any = ()  # `(key, value)` pairs or list items

    def __new__(cls, *args: Any, **_: Any) -> Any:
        if cls.name == "builtins.getattr" and isinstance(args[0], type):  # a nested class
            return cls.find(f"{name_of(args[0])}.{args[1]}")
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
        return type("Record", (Record,), {"name": name, "find": staticmethod(find)})

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return find(f"{_MOVED.get(module, module)}.{name}")

        def persistent_load(self, saved: Any) -> Any:
            if saved[0] == "module":  # the oldest files keep a class with its source code
                return saved[1]
            if storages is not None:
                storages[saved[2]] = saved[1], saved[4]
            return find(STORAGE)(*saved)

    return Unpickler(stream, encoding="utf-8").load()


class Unreadable(Exception):
    """A record is on the allow-list, but not in this form. Takes the arguments of `Opaque`."""


class Reader:
    """Builds values from what `parse` gave. `allowed` adds to the list of plain values below."""

    def __init__(self, allowed: Mapping[str, Callable[[Any, Record], Any]]) -> None:
        self._allowed = {**_VALUES, **allowed}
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
            raise ValueError("its tree is too deep or too large")
        self._above.add(id(node))
        try:
            return self._build(node)
        except Unreadable as why:
            return Opaque(*why.args)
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
        """An enum is pickled as a call with its value, and a plain object as its attributes."""
        module, _, last = name.rpartition(".")
        if record.state is None and [type(arg) for arg in record.args] in ([int], [str]):
            return EnumValue(module, last, None, record.args[0])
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


def _dtype(read: Reader, record: Record) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(str(record.args[0]))
    if dtype.kind not in "biufcSU":
        raise Unreadable("NumPy value", f"its dtype is {dtype}")
    return dtype.newbyteorder(record.state[1])


def _scalar(read: Reader, record: Record) -> Any:
    dtype, data = _dtype(read, record.args[0]), read(record.args[1])
    return np.frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type()


def _array(read: Reader, record: Record) -> InlineArray:
    if record.state:
        _, shape, kind, is_fortran, data = record.state
    else:
        data, kind, shape, is_fortran = *record.args[:3], record.args[3] == "F"
    dtype = _dtype(read, kind)
    if dtype.kind in "SU":
        raise Unreadable("NumPy array", "it holds text")
    values = np.frombuffer(read(data), dtype).reshape(shape, order="F" if is_fortran else "C")
    return InlineArray(Spec(shape, as_dtype(dtype.name)), "numpy", values)


_TIMES = datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone
_VALUES: dict[str, Callable[[Reader, Record], Any]] = {
    **{
        f"{kind.__module__}.{kind.__name__}": _called(kind)
        for kind in (set, frozenset, complex, range, Decimal, *_TIMES)
    },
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
    "collections.deque": lambda read, record: deque(read(list(record.added)), *record.args[1:]),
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


@dataclass(frozen=True, eq=False)
class Call:
    """What `dumps` writes as a call of `name`, or as the bare name if there are no `args`."""

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    entries: Mapping[Any, Any] | None = None


def instance(name: str, state: Any) -> Call:
    """An object that is made without its `__init__`, and then given `state`."""
    return Call(name, None, state)


def dumps(value: Any, replace: Callable[[Any], Any] = lambda value: value) -> bytes:
    """A pickle that may name what is not imported, as `Call`s. `replace` sees each value first."""

    def pairs(entries: Mapping[Any, Any]) -> Iterator[bytes]:
        for pair in entries.items():
            yield from (*emit(pair[0]), *emit(pair[1]), pickle.SETITEM)

    def emit(value: Any) -> Iterator[bytes]:
        value = replace(value)
        if type(value) is Call:
            yield from call(value)
        elif type(value) is dict:
            yield from (pickle.EMPTY_DICT, *pairs(value))
        elif type(value) in (list, tuple):
            is_list = type(value) is list
            yield pickle.EMPTY_LIST * is_list + pickle.MARK
            for item in value:
                yield from emit(item)
            yield pickle.APPENDS if is_list else pickle.TUPLE
        else:
            yield pickle.dumps(value, 2)[2:-1]

    def call(value: Call) -> Iterator[bytes]:
        if value.name == STORAGE:
            yield from (*emit(value.args), pickle.BINPERSID)
            return
        yield pickle.GLOBAL + "{0}\n{2}\n".format(*value.name.rpartition(".")).encode()
        if value.args is not None:
            yield from (*emit(value.args), pickle.REDUCE, *pairs(value.entries or {}))
        elif value.state is not None:
            yield pickle.EMPTY_TUPLE + pickle.NEWOBJ
        if value.state is not None:
            yield from (*emit(value.state), pickle.BUILD)

    return b"".join([pickle.PROTO, b"\x02", *emit(value), pickle.STOP])
