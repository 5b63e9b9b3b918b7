"""Plain objects inside the state of a live one, such as the projector that GaLore keeps.

They are saved as their attributes. The checkpoint names their class, but only the tree that is
restored can supply it: see `Suppliers`.
"""

import secrets
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from ..tree.classes import attributes, choose, is_own_package, is_plain_class, package, subclasses
from ..tree.nodes import children, is_stateful, walk
from ..tree.plain import is_long
from ..tree.states import ObjectState

_PROCESS = secrets.token_hex(4)


def is_plain_object(obj: Any) -> bool:
    """A copy of an object that refers to a model or an optimizer would be cut off from it."""
    return (
        is_plain_class(type(obj))
        and not is_stateful(obj)
        and children(obj) is None
        and not any(is_stateful(leaf) for _, leaf in walk(attributes(obj), is_long))
    )


def object_state(obj: Any) -> ObjectState:
    kind = type(obj)
    names = {"class": kind.__name__, "module": kind.__module__, "qualname": kind.__qualname__}
    return ObjectState(attributes(obj), names)


def mark_shared(state: ObjectState, obj: Any) -> ObjectState:
    """Note that `obj` stands at several paths, so that it comes back as one object."""
    state.meta["shared"] = f"{_PROCESS}{id(obj):x}"
    return state


@dataclass
class Suppliers:
    """The live objects whose state is being matched, outermost first, and the classes they supply.

    An object supplies the classes of its own package, and those that its module has imported by
    name. So do the objects that it wraps. Packages such as torch and Python's own supply none.
    """

    stack: list[Any] = field(default_factory=list)
    _defined: dict[str, list[type]] = field(default_factory=dict)
    _found: dict[tuple[object, ...], type | None] = field(default_factory=dict)

    def find(self, name: str, module: str | None, qualname: str) -> type | None:
        """A plain class or, with no `module`, a dataclass or a namedtuple."""
        key = name, module, qualname, *map(id, self.stack)
        if self.stack and key not in self._found:
            for kind in () if self._defined else subclasses(object):
                self._defined.setdefault(kind.__name__, []).append(kind)
            modules = {base.__module__ for kind in _classes(self.stack) for base in kind.__mro__}
            fits = is_plain_class if module else _has_fields
            namesakes = filter(fits, self._defined.get(name, ()))
            supplied = [kind for kind in namesakes if any(_supplies(m, kind) for m in modules)]
            self._found[key] = choose(supplied, module, qualname)
        return self._found.get(key)


def _has_fields(kind: type) -> bool:
    return is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def _supplies(module: str, kind: type) -> bool:
    if not is_own_package(module):
        return False
    names = getattr(sys.modules.get(module), "__dict__", {})
    return package(kind.__module__) == package(module) or names.get(kind.__name__) is kind


def _classes(owners: Iterable[Any]) -> Iterator[type]:
    """The classes of `owners`, and of the stateful objects that those hold."""
    pending = list(owners)
    seen = set(map(id, pending))
    for owner in pending:
        if isinstance(owner, type):
            yield owner
            continue
        yield type(owner)
        for value in getattr(owner, "__dict__", {}).values():
            held = value.values() if isinstance(value, dict) else value
            for each in held if isinstance(value, dict | list | tuple) else [value]:
                if hasattr(type(each), "load_state_dict") and id(each) not in seen:
                    seen.add(id(each))
                    pending.append(each)
