"""Writes pickles that name torch's classes and functions, without importing torch."""

import pickle
import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any

from .pickles import STORAGE

# What `torch.load` takes by default, of all that a plain value's pickle may name.
_WEIGHTS_ONLY = {
    "_codecs encode",
    *(f"__builtin__ {name}" for name in ("set", "complex", "bytearray")),
}


@dataclass(frozen=True, eq=False)
class Call:
    """What `dump` writes as a call of `name`, or as the bare name if there are no `args`."""

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    entries: Iterable[tuple[Any, Any]] = ()


@dataclass(frozen=True, eq=False)
class Pairs:
    """What `dump` writes as a dict. The pairs may be made as they are written."""

    entries: Iterable[tuple[Any, Any]]


def instance(name: str, state: Any) -> Call:
    """An object that is made without its `__init__`, and then given `state`."""
    return Call(name, None, state)


def dump(value: Any, out: IO[bytes], replace: Callable[[Any], Any] = lambda value: value) -> None:
    """Write a pickle, piece by piece. `replace` sees each value first."""
    write = out.write

    def pairs(entries: Iterable[tuple[Any, Any]]) -> None:
        for key, item in entries:
            emit(key)
            emit(item)
            write(pickle.SETITEM)

    def emit(value: Any) -> None:
        value = replace(value)
        if type(value) is Call:
            call(value)
        elif type(value) in (dict, Pairs):
            write(pickle.EMPTY_DICT)
            pairs(value.items() if type(value) is dict else value.entries)
        elif type(value) in (list, tuple):
            is_list = type(value) is list
            write(pickle.EMPTY_LIST * is_list + pickle.MARK)
            for item in value:
                emit(item)
            write(pickle.APPENDS if is_list else pickle.TUPLE)
        else:
            write(pickle.dumps(value, 2)[2:-1])

    def call(value: Call) -> None:
        if value.name == STORAGE:
            emit(value.args)
            write(pickle.BINPERSID)
            return
        write(pickle.GLOBAL + "{0}\n{2}\n".format(*value.name.rpartition(".")).encode())
        if value.args is not None:
            emit(value.args)
            write(pickle.REDUCE)
            pairs(value.entries)
        elif value.state is not None:
            write(pickle.EMPTY_TUPLE + pickle.NEWOBJ)
        if value.state is not None:
            emit(value.state)
            write(pickle.BUILD)

    write(pickle.PROTO + b"\x02")
    emit(value)
    write(pickle.STOP)


def is_weights_only(value: Any) -> bool:
    """Whether `torch.load` takes this plain value without being told to run any pickle."""
    return not any(
        code.name == "LONG4" or (code.name == "GLOBAL" and argument not in _WEIGHTS_ONLY)
        for code, argument, _ in pickletools.genops(pickle.dumps(value, 2))
    )
