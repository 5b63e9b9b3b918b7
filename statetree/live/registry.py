"""Finds the bridge for a live object: a user's own, a framework's, or one for any `state_dict`."""

import dataclasses
import enum
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from .. import late
from ..arrays.kinds import TAKEN_APART, kind_named
from ..tree.codec import class_name
from ..tree.configs import NAMESPACES, config_of
from ..tree.nodes import is_stateful
from ..tree.states import ObjectState
from .protocol import Bridge, Live

T = TypeVar("T")

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, dict, list, tuple})

# The dataclasses, namedtuples and configs that loading rebuilds.
CLASSES: dict[str, type[Any]] = {class_name(kind): kind for kind in NAMESPACES}
_USERS: dict[type, "_Recipe"] = {}


@dataclasses.dataclass(frozen=True)
class _Recipe:
    name: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object] | None
    make: Callable[[Any], Any] | None


def register(
    cls: type[T],
    *,
    get: Callable[[T], Any] | None = None,
    set: Callable[[T, Any], object] | None = None,
    make: Callable[[Any], T] | None = None,
    name: str | None = None,
) -> type[T]:
    """Teach statetree a type of your own. Returns `cls`, so it also serves as a decorator.

    `get(obj)` gives the object's state as a tree. Restoring calls `set(obj, state)` to fill the
    object in place (a bridge), or `make(state)` to build a new one (a leaf type, which `load` can
    build too). Checkpoints know a leaf type by `name`, the class's by default.

    A dataclass, namedtuple, pydantic model or enum needs no functions: `register(cls)` lets `load`
    rebuild it. For one that was renamed, `name` is the old name.
    """
    _check_registration(cls, name, get=get, set=set, make=make)
    if get is None and set is None and make is None:
        if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields") or config_of(cls):
            CLASSES[class_name(cls)] = CLASSES[name or class_name(cls)] = cls
            return cls
        if issubclass(cls, enum.Enum):
            get, make = attrgetter("value"), cls
    if get is None or (set is None and make is None):
        raise TypeError(f"To register {cls.__name__}, pass get= and either set= or make=.")
    TAKEN_APART.add(cls)
    _USERS.pop(cls, None)  # the latest registration of a name wins
    _USERS[cls] = _Recipe(name or class_name(cls), get, set, make)
    return cls


def _check_registration(cls: object, name: object, **functions: object) -> None:
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, got {cls!r}.")
    if cls in _PLAIN or cls is np.ndarray:
        raise TypeError(f"statetree stores {cls.__name__} itself. Register a class of your own.")
    if not isinstance(name, str | None):
        raise TypeError(f"name= takes a str, got {name!r}.")
    for argument, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{argument}= takes a function, got {function!r}.")


class LiveObject(Live):
    """An object whose state is whatever a function gives, and is replaced as a whole."""

    def __init__(self, state: Any, meta: dict[str, Any], put: Callable[[Any], Any]) -> None:
        self.state = ObjectState.of(state, meta)
        self._put = put

    def put(self, state: ObjectState) -> Any:
        return self._put(state.unwrap())


def in_place(obj: Any, state: Any, set: Callable[[Any], object]) -> LiveObject:
    """`obj` as a live object that `set(state)` fills."""

    def put(state: Any) -> Any:
        set(state)
        return obj

    live = LiveObject(state, {"class": class_name(type(obj))}, put)
    live.lends_arrays = True
    return live


def _open_user(recipe: _Recipe, obj: Any) -> Live:
    if recipe.set is not None:
        live = in_place(obj, recipe.get(obj), partial(recipe.set, obj))
    else:
        live = LiveObject(recipe.get(obj), {"class": recipe.name}, recipe.make)  # type: ignore[arg-type]
    if recipe.make is not None:
        live.state.meta["type"] = recipe.name
    return live


_FALLBACKS = (
    Bridge(is_stateful, lambda obj, _: in_place(obj, obj.state_dict(), obj.load_state_dict)),
    Bridge(
        lambda obj: type(obj) is random.Random,
        lambda obj, _: in_place(obj, obj.getstate(), obj.setstate),
    ),
    Bridge(
        lambda obj: type(obj).__name__ == "RandomState" and isinstance(obj, np.random.RandomState),
        lambda obj, _: in_place(obj, obj.get_state(legacy=False), obj.set_state),
    ),
    Bridge(
        lambda obj: type(obj).__name__ == "Generator" and isinstance(obj, np.random.Generator),
        lambda obj, _: in_place(
            obj, obj.bit_generator.state, partial(setattr, obj.bit_generator, "state")
        ),
    ),
)


@contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Around the imports of an integration: if one is missing, the error says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed: pip install 'statetree[{name}]'",
            name=error.name,
        ) from None


def bridge_of(obj: Any) -> Bridge | None:
    """The bridge for a live object, or None for anything else."""
    if type(obj) in _PLAIN:
        return None
    for cls in type(obj).__mro__ if _USERS else ():
        # `make` would turn a subclass into its base, so only `set` is inherited.
        if (recipe := _USERS.get(cls)) and (cls is type(obj) or recipe.set):
            return Bridge(bool, lambda obj, _: _open_user(recipe, obj))
    for bridges in (*(framework.BRIDGES for framework in late.frameworks()), _FALLBACKS):
        for bridge in bridges:
            if bridge.matches(obj):
                return bridge
    return None


def maker(name: object) -> Callable[[Any], Any] | None:
    """The function that builds the leaf type that a checkpoint calls `name`, if one is known."""
    if not isinstance(name, str):
        return None
    for recipe in reversed(_USERS.values()):
        if recipe.name == name and recipe.make:
            return recipe.make
    framework, dot, _ = name.partition(".")  # a bridge's own types are named like "torch.sparse"
    if dot and framework in late.FRAMEWORKS and kind_named(framework):
        return late.module(late.FRAMEWORKS[framework]).MAKERS.get(name)  # type: ignore[no-any-return]
    return None
