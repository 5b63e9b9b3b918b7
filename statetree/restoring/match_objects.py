"""Matches enums and plain objects: the checkpoint names their classes, and the tree has them."""

from collections.abc import Iterable
from dataclasses import is_dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from ..live.objects import is_plain_object
from ..live.registry import maker
from ..tree.classes import EnumValue, as_member_of, attributes, undefined_members
from ..tree.configs import config_of, field_classes
from ..tree.opaque import Opaque
from ..tree.paths import Path
from ..tree.states import ObjectState
from .steps import ABSENT, Keep, MakeObject, NewObject, Step

if TYPE_CHECKING:
    from .match import Allocate, Matcher

NOT_REGISTERED = "Their types are not registered, so these are loaded as their state"


def replace_object(
    matcher: "Matcher",
    old: Any,
    source: ObjectState,
    path: Path,
    allocate: "Allocate | None",
    kind: type | None = None,
) -> Step:
    """A new object with the saved attributes. `kind` is its class, if that is known already."""
    name, module, qualname = (str(source.meta.get(k)) for k in ("class", "module", "qualname"))
    is_alike = type(old).__name__ == name and is_plain_object(old)
    before = ObjectState(attributes(old)) if is_alike else ABSENT
    if not matcher.selected(source, path):
        return Keep(old)
    kind = kind or (type(old) if is_alike else matcher.suppliers.find(name, module, qualname))
    make = None if kind else maker(name)
    if not (kind or make):
        if matcher.pure:
            matcher.warn(NOT_REGISTERED, path)
            return matcher.replace_children(before, source, dict(source), path, allocate)
        fix = f"statetree.register({name}, get=vars, make=...)"
        why = f"saved as a {module}.{qualname}, a class that the tree does not supply; use {fix}"
        matcher.misfit(path, why)
        return Keep(old)
    matcher.suppliers.stack.append(kind or object)
    state = matcher.replace_children(before, source, dict(source), path, allocate)
    matcher.suppliers.stack.pop()
    if kind is None:
        return MakeObject(make, state)  # type: ignore[arg-type]
    return NewObject(kind, state, source.meta.get("shared"))


def unpickled(matcher: "Matcher", old: Any, source: Opaque) -> Any:
    """The contents of a pickled enum or plain object, if the tree has its class; else `source`."""
    if not matcher.suppliers.stack and not isinstance(old, Enum):
        return source
    contents = source.contents
    if isinstance(contents, EnumValue):
        member = as_member_of(type(old), contents)
        member = member if isinstance(member, Enum) else contents.resolve()
        return member if isinstance(member, Enum) else source
    if not isinstance(contents, ObjectState):
        return source
    name, module, qualname = (contents.meta[key] for key in ("class", "module", "qualname"))
    is_alike = type(old).__name__ == name and is_plain_object(old)
    return contents if is_alike or matcher.suppliers.find(name, module, qualname) else source


def members_fit(matcher: "Matcher", values: Iterable[Any], path: Path) -> bool:
    """Whether the program has each enum member among `values`. `load` goes on without."""
    for member in undefined_members(values):
        if matcher.pure:
            text = "Their enums are not defined, so these have stand-ins with a name and a value"
            matcher.warn(text, path)
            break
        matcher.misfit(path, f"saved with {member} of {member.module}, which is not defined here")
        return False
    return True


def lend_classes(nodes: Iterable[Any], classes: dict[str, type[Any]]) -> None:
    """Add to `classes` those of `nodes` that can be built from their fields."""
    for kind in set(map(type, nodes)):
        if kind.__name__ not in classes and _is_built_from_fields(kind):
            for each in filter(_is_built_from_fields, field_classes(kind)):
                classes.setdefault(each.__name__, each)


def _is_built_from_fields(kind: type) -> bool:
    is_namedtuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_namedtuple or is_dataclass(kind) or config_of(kind) is not None
