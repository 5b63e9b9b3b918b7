"""Calls a user's function on lazy leaves, for one call of a tree function."""

import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import StateTreeError
from ..sharding.box import Box
from ..sharding.spec import Spec
from ..tree.nodes import transform
from .computed import Computed, sources
from .lazy import (
    Constant,
    Deferring,
    EditedArray,
    InlineArray,
    LazyArray,
    checksum,
    inline,
    is_storable,
    kind_among,
    loaded,
)
from .source import Array, Source

KEPT = 64 << 20  # bytes of computed leaves that one call of a tree function holds on to

_NEEDS_VALUES = AttributeError, TypeError  # to write to them, say, or to hand them to torch


class Mapper:
    """Keeps results lazy.

    A function that reads its leaves gives NumPy arrays, or edits that hold some. The first `KEPT`
    bytes of those are held, and the others computed again when they are read, a leaf at a time.
    """

    def __init__(self) -> None:
        self._deferring = Deferring()
        self._kept = 0
        self._repeats: bool | None = None  # whether the function gives the same values again
        self._function: _Function | None = None

    def __call__(self, fn: Callable[..., Any], name: Sequence[str], leaves: Sequence[Any]) -> Any:
        result, held = _compute(self._deferring, fn, name, leaves)
        if held > 1024 and self._kept >= KEPT:
            self._function = self._function or _Function(fn)
            again = _Recomputed(self._function, name, leaves, result)
            if self._repeats is None:
                self._repeats = again.is_same(_compute(Deferring(), fn, name, leaves)[0])
            if self._repeats:
                return again
        self._kept += held
        return result

    def on_subtree(self, fn: Callable[[Any], Any], node: Any) -> Any:
        try:
            # On containers of its own: it may change them before it fails.
            return self._deferring.run(fn, transform(node, lambda _, leaf: leaf))
        except _NEEDS_VALUES:
            pass
        try:
            return fn(transform(node, lambda _, leaf: leaf))
        except _NEEDS_VALUES:
            return fn(transform(node, lambda _, leaf: loaded([leaf])[0]))

    @staticmethod
    def same(a: Any, b: Any) -> bool:
        """Whether two results are the same edit of the same arrays."""
        if not (isinstance(a, LazyArray) and isinstance(b, LazyArray)):
            return False
        first, second = (
            (x.expected, x.read_from)
            if type(x) is _Recomputed
            else (_fingerprint(x), _read_from(x))
            for x in (a, b)
        )
        return first == second


def _compute(
    deferring: Deferring, fn: Callable[..., Any], name: Sequence[str], leaves: Sequence[Any]
) -> tuple[Any, int]:
    """The result, and the bytes of it that the function computed from values that it read."""
    reads = deferring.reads
    try:
        result = deferring.run(fn, *name, *leaves)
    except _NEEDS_VALUES:
        result = fn(*name, *loaded(leaves))
    if isinstance(result, np.generic) and all(np.ndim(leaf) == 0 for leaf in leaves):
        result = np.asarray(result)
    if type(result) is np.ndarray and is_storable(result):
        return inline(result, kind_among(leaves)), result.nbytes
    if isinstance(result, EditedArray) and deferring.reads > reads:
        return result, sum(x.spec.nbytes for x in sources(result.source) if type(x) is Constant)
    return result, 0


def _parts(array: LazyArray) -> list[Source]:
    return sources(array.source if isinstance(array, EditedArray) else array)


def _fingerprint(array: LazyArray) -> Hashable:
    """The operations that make `array`, and the values that it holds: the same in any process."""
    parts = _parts(array)
    numbers = {id(source): i for i, source in enumerate(parts)}

    def describe(source: Source) -> Hashable:
        if isinstance(source, Computed):
            return repr(source.operation), tuple(numbers[id(x)] for x in source.operands)
        return checksum(source.values) if isinstance(source, InlineArray) else None

    return tuple((str(source.spec), describe(source)) for source in parts)


def _read_from(array: LazyArray) -> list[int]:
    return [id(x) for x in _parts(array) if not isinstance(x, Computed | InlineArray)]


class _Function:
    """A mapped function, with its latest results."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.recent: OrderedDict[object, LazyArray] = OrderedDict()
        self.computing = threading.RLock()
        self._pickled: bytes | None = None

    def pickled(self) -> bytes:
        """Empty if it cannot be pickled. A lambda takes cloudpickle, which dask brings along."""
        if self._pickled is None:
            self._pickled = b""  # also while it is under way: the function may refer to its results
            with suppress(Exception):
                try:
                    from cloudpickle import dumps
                except ImportError:
                    dumps = pickle.dumps
                self._pickled = dumps(self.fn)
        return self._pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return _Function, (_Pickled(self.pickled()),)


class _Pickled:
    """Is unpickled as the object that `data` holds."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


class _Recomputed(LazyArray):
    """A result that was let go of, to bound memory, and is computed again when it is read."""

    def __init__(
        self, function: _Function, name: Sequence[str], leaves: Sequence[Any], result: LazyArray
    ) -> None:
        self.spec, self.kind = Spec(result.shape, result.dtype), result.kind
        self.expected, self.read_from = _fingerprint(result), _read_from(result)
        self._function, self._name, self._leaves, self._key = function, name, leaves, object()

    def is_same(self, result: Any) -> bool:
        return isinstance(result, LazyArray) and _fingerprint(result) == self.expected

    def read(self, box: Box, into: Array) -> None:
        function = self._function
        with function.computing:
            if (result := function.recent.get(self._key)) is None:
                if len(function.recent) > 1:  # a thread may still be at the end of the last leaf
                    function.recent.popitem(last=False)
                result, _ = _compute(Deferring(), function.fn, self._name, self._leaves)
                if not self.is_same(result):
                    raise StateTreeError(
                        "A function that was mapped over lazy leaves gave other values when it was "
                        "run again. Seed its randomness for each leaf, or map it over load(source)."
                    )
                function.recent[self._key] = result
        result.read(box, into)

    def __copy__(self) -> "_Recomputed":
        other = object.__new__(_Recomputed)
        vars(other).update(vars(self))
        return other

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The function travels with the leaf if it can, and else the values do."""
        if self._function.pickled():
            return super().__reduce_ex__(protocol)
        ties = None, {"_tied_names": getattr(self, "_tied_names", ())}
        return InlineArray, (self.spec, self.kind, np.asarray(self)), ties
