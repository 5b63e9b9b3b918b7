"""Users' own types, and the one place where the core reaches the bridges.

A bridge is imported only once its framework has been: nothing here loads torch or JAX unasked.
"""

import dataclasses
import enum
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .arrays.kinds import NUMPY, ArrayKind
from .live import Bridge, Live
from .tree.codec import class_name
from .tree.nodes import is_stateful
from .tree.states import ObjectState

if TYPE_CHECKING:
    from .checkpoint.world import World

T = TypeVar("T")

# Framework: the bridge module with its `kind_of(type)`, `KIND`, `BRIDGES` and `MAKERS`.
_FRAMEWORKS = {"torch": ".bridges.pytorch", "jax": ".bridges.jax"}

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, dict, list, tuple})

CLASSES: dict[str, type[Any]] = {}  # dataclasses and namedtuples that loading rebuilds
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

    A dataclass, namedtuple or enum needs no functions: `register(cls)` lets `load` rebuild it.
    For a dataclass or namedtuple that was renamed, `name` is the old name.
    """
    _check_registration(cls, name, get=get, set=set, make=make)
    if get is None and set is None and make is None:
        if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"):
            CLASSES[class_name(cls)] = CLASSES[name or class_name(cls)] = cls
            return cls
        if issubclass(cls, enum.Enum):
            get, make = attrgetter("value"), cls
    if get is None or (set is None and make is None):
        raise TypeError(f"To register {cls.__name__}, pass get= and either set= or make=.")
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

    return LiveObject(state, {"class": class_name(type(obj))}, put)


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
def extra(name: str) -> Iterator[None]:
    """Around the imports of an integration: if one is missing, the error says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed: pip install 'statetree[{name}]'",
            name=error.name,
        ) from None


def _frameworks() -> list[Any]:
    return [_bridge(module) for name, module in _FRAMEWORKS.items() if sys.modules.get(name)]


@cache
def _bridge(module: str) -> Any:
    return import_module(module, __package__)


def bridge_of(obj: Any) -> Bridge | None:
    """The bridge for a live object, or None for anything else."""
    if type(obj) in _PLAIN:
        return None
    for cls in type(obj).__mro__ if _USERS else ():
        # `make` would turn a subclass into its base, so only `set` is inherited.
        if (recipe := _USERS.get(cls)) and (cls is type(obj) or recipe.set):
            return Bridge(bool, lambda obj, _: _open_user(recipe, obj))
    for bridges in (*(framework.BRIDGES for framework in _frameworks()), _FALLBACKS):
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
    if dot and framework in _FRAMEWORKS and kind_named(framework):
        return _bridge(_FRAMEWORKS[framework]).MAKERS.get(name)  # type: ignore[no-any-return]
    return None


@lru_cache(maxsize=256)
def _kind_of_type(cls: type) -> ArrayKind | None:
    if issubclass(cls, np.ndarray):
        return NUMPY
    kinds = (framework.kind_of(cls) for framework in _frameworks() if cls not in _PLAIN)
    return next((kind for kind in kinds if kind is not None), None)


def kind_of(array: Any) -> ArrayKind | None:
    if type(array) in _USERS:  # a subclass of an array that its user takes apart
        return None
    kind = _kind_of_type(type(array))  # type: ignore[arg-type]
    return kind if kind is not None and kind.accepts(array) else None


def require_kind(array: Any) -> ArrayKind:
    kind = kind_of(array)
    if kind is None:
        raise TypeError(f"Expected a tensor or an array, got {type(array).__name__}.")
    return kind


def kind_named(name: str) -> ArrayKind | None:
    """The kind that a checkpoint calls `name`, importing its framework; None if not installed."""
    if name not in _FRAMEWORKS:
        return NUMPY
    try:
        import_module(name)
    except ImportError:
        return None
    return _bridge(_FRAMEWORKS[name]).KIND  # type: ignore[no-any-return]


def torch_bridge() -> Any:
    """The module `bridges.pytorch` if torch has been imported, else None."""
    return _bridge(_FRAMEWORKS["torch"]) if sys.modules.get("torch") else None


def distributed(group: Any = None) -> "World | None":
    """The ranks of torch.distributed's `group`, or None if there is no process group."""
    bridge = torch_bridge()
    world = bridge and bridge.world(group)
    if world is None and group is not None:
        raise ValueError("group= was given, but torch.distributed is not initialized.")
    return world  # type: ignore[no-any-return]


def formats() -> Any:
    """The package `bridges.formats`, which reads and writes other libraries' files."""
    return _bridge(".bridges.formats")
