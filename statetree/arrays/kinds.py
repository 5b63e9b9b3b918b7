"""The array-kind protocol: all that the core needs to know about a framework's arrays."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .. import late
from ..sharding.box import Box
from ..sharding.spec import Spec
from ..tree.nodes import ARRAY_TYPES
from .source import Array, copy

Copy = tuple[Array, Any]  # an array on the host, and a part's data or a slice of it


class Part(NamedTuple):
    """A region that this process holds, and its `data`: a sliceable local array, or `Coded`."""

    region: Box
    data: Any


class Survey(NamedTuple):
    """A quick look at many arrays. Each list has an item for each."""

    keys: list[Hashable]  # equal for those that differ only in their data
    memories: list[Hashable]  # the first item of its `identity`
    data: list[Any]  # its local data


class ArrayKind(ABC):
    """One framework's arrays. From `view` on, the methods take a part's data, or a slice of it."""

    name: str
    over_ranks = True  # False if its shardings are over the devices of one process, which has all
    mutable = True  # False if restoring makes new arrays, so that one may stand for two values

    def accepts(self, array: Any) -> bool:
        """False for an object of an array's type that a bridge takes apart instead."""
        return True

    @abstractmethod
    def spec(self, array: Any) -> Spec:
        """The global spec; TypeError for an array that cannot be stored."""

    def parts(self, array: Any) -> list[Part]:
        return [Part(Box.whole(tuple(array.shape)), array)]

    def describe(self, array: Any) -> tuple[Spec, list[Part]]:
        """The spec and the parts. A kind overrides this where it can find both more quickly."""
        return self.spec(array), self.parts(array)

    def survey(self, arrays: list[Any]) -> Survey | None:
        """Of arrays of one type, if it spares a save describing more than one of each key."""
        return None

    @abstractmethod
    def identity(self, array: Any) -> tuple[Hashable, ...]:
        """Equal for arrays that are tied. The first item is equal for those that share memory."""

    def has_data(self, array: Any) -> bool:
        return True

    @abstractmethod
    def empty(self, spec: Spec, like: Any = None) -> Any:
        """A new array to fill, of the shape and dtype of `spec`.

        It is on the device of `like` and, if that has the same shape, sharded as it is.
        """

    @abstractmethod
    def writable(self, array: Any) -> Any:
        """`array`, made ready to be filled, or a new array to take its place if it cannot be."""

    def filled(self, array: Any) -> Any:
        """The array to hand to the user, given one from `empty` or `writable` that is now full."""
        return array

    @abstractmethod
    def view(self, data: Any) -> Array | None:
        """A NumPy view of the data's own memory, or None if it has to be staged."""

    def to_host(self, copies: Sequence[Copy]) -> None:
        """Copy each data into its host array, which may have another dtype."""
        for values, data in copies:
            copy(values, np.asarray(data))

    def copier(self, arrays: list[Array]) -> Callable[[list[Any]], object]:
        """`to_host` for data that is on the host, and is copied into `arrays` again and again."""
        return lambda data: self.to_host(list(zip(arrays, data, strict=True)))

    def from_host(self, copies: Sequence[Copy]) -> None:
        """Copy each host array into its data."""
        for values, data in copies:
            copy(data, values)

    def is_on_device(self, data: Any) -> bool:
        """Whether the data is on an accelerator for which `pin` and `hashes` work."""
        return False

    def pin(self, memory: Array, data: Any) -> Callable[[], object] | None:
        """Pin host memory for copies of `data`; give the function that undoes it, if it worked."""
        return None

    def hashes(self, arrays: Sequence[Any]) -> list[Any]:
        """For each array, a short one on its device that depends on all of its values."""
        raise NotImplementedError


class NumPyKind(ArrayKind):
    name = "numpy"

    def spec(self, array: Array) -> Spec:
        if type(array) not in (np.ndarray, np.memmap):
            raise TypeError(f"a {type(array).__name__} would lose what it adds to a plain array")
        return Spec(array.shape, array.dtype)

    def identity(self, array: Array) -> tuple[Hashable, ...]:
        owner: Any = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        return id(owner), array.ctypes.data, array.shape, array.strides, array.dtype

    def empty(self, spec: Spec, like: Any = None) -> Array:
        return np.empty(spec.shape, spec.dtype)

    def writable(self, array: Array) -> Array:
        expanded = any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True))
        return (
            np.empty(array.shape, array.dtype) if expanded or not array.flags.writeable else array
        )

    def view(self, data: Array) -> Array:
        return data


NUMPY = NumPyKind()

TAKEN_APART: set[type] = set()  # subclasses of arrays that their users have registered


@lru_cache(maxsize=256)
def _kind_of_type(cls: type) -> ArrayKind | None:
    if issubclass(cls, np.ndarray):
        return NUMPY
    kinds = (framework.kind_of(cls) for framework in late.frameworks())
    if found := next((kind for kind in kinds if kind is not None), None):
        ARRAY_TYPES.add(cls)
    return found


def kind_of(array: Any) -> ArrayKind | None:
    if type(array) in TAKEN_APART:
        return None
    kind = _kind_of_type(type(array))  # type: ignore[arg-type]
    return kind if kind is not None and kind.accepts(array) else None


def require_kind(array: Any) -> ArrayKind:
    kind = kind_of(array)
    if kind is None:
        raise TypeError(f"Expected a tensor or an array, got {type(array).__name__}.")
    return kind


def survey(leaves: list[Any]) -> Survey:
    """What their kinds can say of `leaves` at little cost, with None for each of the others."""
    by_type: defaultdict[type, list[int]] = defaultdict(list)
    for number, leaf in enumerate(leaves):
        by_type[type(leaf)].append(number)
    unknown: list[Any] = [None] * len(leaves)
    found = Survey(unknown, unknown.copy(), unknown.copy())
    for numbers in by_type.values():
        kind = kind_of(leaves[numbers[0]])
        if kind and (some := kind.survey([leaves[number] for number in numbers])):
            keys, memories, data = found
            for n, key, memory, local in zip(numbers, *some, strict=True):
                keys[n], memories[n], data[n] = key, memory, local
    return found


def kind_named(name: str) -> ArrayKind | None:
    """The kind that a checkpoint calls `name`, importing its framework; None if not installed."""
    if name not in late.FRAMEWORKS:
        return NUMPY
    try:
        __import__(name)
    except ImportError:
        return None
    return late.module(late.FRAMEWORKS[name]).KIND  # type: ignore[no-any-return]
