"""Enums and plain objects, whose classes a checkpoint names and the reading program must have.

A name is looked up among the classes that the program has already defined. Nothing is imported,
and no constructor runs.
"""

import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, Flag
from typing import Any

_MAIN = ("__main__", "__mp_main__")  # one script, as it is run or as it is imported
_NOT_PLAIN = sys.stdlib_module_names - set(_MAIN) | {"torch", "jax", "numpy", "statetree"}
_HOOKS = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__del__")


def package(module: object) -> str:
    name = str(module).partition(".")[0]
    return _MAIN[0] if name in _MAIN else name


def is_own_package(module: object) -> bool:
    """Whether `module` is a user's or a third party's, rather than Python's or a framework's."""
    return package(module) not in _NOT_PLAIN


def subclasses(base: type) -> list[type]:
    """Every class below `base`. Of two namesakes with one base, the newer comes later."""
    found, seen = [base], {id(base)}
    for kind in found:
        direct: list[type] = type.__subclasses__(kind)
        new = [below for below in direct if id(below) not in seen]
        seen.update(map(id, new))
        found += new
    return found[1:]


def choose(namesakes: Iterable[type], module: str | None, qualname: str) -> type | None:
    """The class that was saved from `module`, or else the only one that it can have become."""
    found = {(kind.__module__, kind.__qualname__): kind for kind in namesakes}
    if (module, qualname) in found:
        return found[str(module), qualname]
    return next(iter(found.values())) if len(found) == 1 else None


class EnumValue:
    """A member of an enum that this program has not defined, with its `name` and `value`.

    It is no dataclass, since that would make it a node.
    """

    def __init__(self, module: str, qualname: str, name: str | None, value: Any) -> None:
        self.module, self.qualname, self.name, self.value = module, qualname, name, value

    @staticmethod
    def of(member: "Enum | EnumValue") -> "EnumValue":
        """The name stands in for a value that is neither an int nor a str."""
        if isinstance(member, EnumValue):
            return member
        kind, name, value = type(member), member._name_, member._value_
        return EnumValue(
            kind.__module__, kind.__qualname__, name, value if type(value) in (int, str) else name
        )

    @property
    def class_name(self) -> str:
        return self.qualname.rpartition(".")[2]

    def __eq__(self, other: object) -> bool:
        return type(other) is EnumValue and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.qualname, self.name))

    def __repr__(self) -> str:
        return f"{self.class_name}.{self.name}" if self.name else f"{self.class_name}({self.value})"

    def member_of(self, kind: type[Enum]) -> Enum | None:
        """The member with this name: `auto()` gives other values once a member is added."""
        members = kind.__members__
        if self.name is not None and self.name in members:
            return members[self.name]
        with suppress(KeyError, ValueError, TypeError):
            if self.name is None:  # no flag at all, or a value that a pickle gave
                return kind(self.value)
            if issubclass(kind, Flag):
                parts = self.name.split("|")
                return kind(sum(members[p].value if p in members else int(p, 0) for p in parts))
        return None

    def resolve(self) -> "Enum | EnumValue":
        """The member itself if its class is defined, else this stand-in."""
        kind: Any = getattr(sys.modules.get(self.module), "__dict__", {}).get(self.qualname)
        if not (isinstance(kind, type) and issubclass(kind, Enum)):
            kind = choose(filter(self._may_be_of, subclasses(Enum)), self.module, self.qualname)
        member = None if kind is None else self.member_of(kind)
        return self if member is None else member

    def _may_be_of(self, kind: type) -> bool:
        packages = {package(kind.__module__), package(self.module)}
        return kind.__name__ == self.class_name and (len(packages) == 1 or _MAIN[0] in packages)


def as_member_of(kind: type, saved: Any) -> Any:
    """`saved` as a member of `kind`, if it is one of an enum of that name; else as it is."""
    if type(saved) is kind or not (issubclass(kind, Enum) and isinstance(saved, Enum | EnumValue)):
        return saved
    if (value := EnumValue.of(saved)).class_name != kind.__name__:
        return saved
    member = value.member_of(kind)
    return value if member is None else member


def undefined_members(values: Iterable[Any]) -> Iterator[EnumValue]:
    """The stand-ins among `values`, and in the sets and tuples among them."""
    for value in values:
        if type(value) is EnumValue:
            yield value
        elif type(value) in (set, frozenset, tuple):
            yield from undefined_members(value)


def is_plain_class(kind: type) -> bool:
    """Whether an instance is no more than its attributes, as far as its class can tell."""
    return is_own_package(kind.__module__) and not any(
        hook in vars(base) for base in kind.__mro__[:-1] for hook in _HOOKS
    )


def attributes(obj: object) -> dict[Hashable, Any]:
    state: Any = object.__getstate__(obj)
    in_dict, in_slots = state if type(state) is tuple else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def with_attributes(kind: type, values: Mapping[Any, Any]) -> Any:
    """A new instance of a plain class."""
    obj: Any = object.__new__(kind)
    for name, value in values.items():
        if type(getattr(kind, name, None)).__name__ == "member_descriptor":  # a slot
            object.__setattr__(obj, name, value)
        else:
            vars(obj)[name] = value
    return obj
