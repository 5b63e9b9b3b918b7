"""Lazy leaves: sources that a person can use as they would a NumPy array, and edits of them.

Indexing and arithmetic give NumPy values. Inside the tree functions they give further lazy leaves
instead, which compute just the boxes that are read from them: that is what makes surgery lazy.
"""

import operator
import threading
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from fastcrc.crc32 import iscsi as crc32c
from numpy.lib.mixins import NDArrayOperatorsMixin

from .. import late
from ..errors import StateTreeError
from ..sharding.box import Box, Shape
from ..sharding.spec import DType, Spec, as_dtype
from . import indexing
from .jobs import BLOCK
from .source import Array, Source, copy, overflowed

if TYPE_CHECKING:
    from .coding import CodedPiece

LARGE = indexing.LARGE
KEPT = 64 << 20  # bytes of computed leaves that one call of a tree function holds on to

_Fingerprint = tuple[Shape, DType, int]

_deferring = ContextVar("deferring", default=False)

# NumPy's methods that a lazy leaf offers too. They read the whole array.
_METHODS = frozenset(
    "all any argmax argmin clip flatten max mean min ravel reshape round squeeze std sum tobytes "
    "tolist transpose var view".split()
)


class LazyArray(Source, NDArrayOperatorsMixin):
    """An array of an opened checkpoint. It is read only when indexed, and only in that part.

    Any NumPy index works, and gives NumPy values. `shape`, `dtype` and `spec` read nothing. The
    class is public for annotations and `isinstance`.

    Example:
        ```python
        leaf = statetree.open("run/100")["model"]["fc.weight"]
        corner, whole = leaf[:2, :2], leaf[...]
        ```
    """

    __slots__ = ()
    __hash__ = object.__hash__

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    def astype(self, dtype: Any) -> "LazyArray":
        """A lazy leaf of these values in `dtype`: a name, or a NumPy, torch or JAX dtype."""
        dtype = as_dtype(dtype)
        return self if dtype == self.dtype else _Elementwise(partial(_cast, dtype), [self])

    to = astype  # so that one function maps over tensors and lazy leaves alike

    def quantized(self) -> "list[CodedPiece]":
        """The pieces stored as low-bit codes, each with its `box`, `codes`, `scales` and `table`.

        Empty for an array that is stored as plain values.
        """
        return list(self.coded(Box.whole(self.shape))) if self.size else []

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        step = max(1, BLOCK * len(self) // max(1, self.nbytes))
        spans = (slice(at, at + step) for at in range(0, len(self), step))
        return (row for span in spans for row in indexing.read(self, span))

    def __getitem__(self, key: Any) -> Any:
        if _deferring.get() and _is_slicing(key) and (part := _Sliced(self, key)).ndim:
            return part
        return indexing.read(self, key)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A lazy array cannot be had without reading it into a copy.")
        return np.asarray(indexing.read(self, ...), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        written = operands[:1] if method == "at" else options.get("out", ())
        if any(isinstance(array, LazyArray) for array in written):
            raise TypeError("A lazy array is read-only; np.asarray(leaf) gives a copy to change.")
        is_elementwise = method == "__call__" and ufunc.nout == 1 and not ufunc.signature
        if is_elementwise and options.keys() <= {"dtype"} and _can_defer(operands):
            return _Elementwise(partial(ufunc, **options), operands)
        options = dict(zip(options, _loaded(options.values()), strict=True))
        return getattr(ufunc, method)(*_loaded(operands), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.concatenate and options.keys() <= {"axis"} and len(args) < 3:
            axis = args[1] if len(args) > 1 else options.get("axis", 0)
            if axis is not None and isinstance(args[0], list | tuple) and _can_defer(args[0]):
                return _Joined(args[0], axis)
        return np.empty(0).__array_function__(function, (np.ndarray,), args, options)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"A lazy array has no {name!r}; np.asarray(leaf) reads it.")
        return lambda *args, **options: getattr(np.asarray(self), name)(*args, **options)

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"Only an array of one element is a single number, not {self.spec}.")
        return np.asarray(self).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex  # dask would otherwise pickle the whole checkpoint for a name

    def _mapper_(self) -> "_Mapper":
        """How the tree functions call a function on lazy leaves."""
        return _Mapper()

    def __repr__(self) -> str:
        return f"<lazy {self.spec}>"

    def _repr_html_(self) -> str:
        return str(late.module("view.drawing").spec_html(self.spec, repr(self)))


class InlineArray(LazyArray):
    """A lazy leaf whose values are already in memory."""

    __slots__ = ("kind", "spec", "values")

    def __init__(self, spec: Spec, kind: str, values: Array) -> None:
        self.spec, self.kind, self.values = spec, kind, values

    def read(self, box: Box, into: Array) -> None:
        copy(into, self.values[box.index(Box.whole(self.shape))])

    def __repr__(self) -> str:
        return f"<lazy {self.spec}{'' if self.shape else f' {self.values}'}>"


class _Elementwise(LazyArray):
    """`function` of operands that broadcast against each other."""

    def __init__(self, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        self._function = function
        self._operands = [_inline(x) if isinstance(x, np.ndarray) else x for x in operands]
        arrays = [x for x in self._operands if isinstance(x, LazyArray)]
        empty = [np.empty(0, x.dtype) if isinstance(x, LazyArray) else x for x in self._operands]
        self.spec = Spec(np.broadcast_shapes(*(x.shape for x in arrays)), function(*empty).dtype)
        self.kind = _kind(operands)

    def read(self, box: Box, into: Array) -> None:
        def part(x: LazyArray) -> Array:
            lead = self.ndim - x.ndim
            sides = zip(x.shape, box.offset[lead:], box.shape[lead:], strict=True)
            spans = [(0, 1) if length == 1 else (at, n) for length, at, n in sides]
            return x.take(Box(tuple(at for at, _ in spans), tuple(n for _, n in spans)))

        # NumPy 1 promotes a 0-d array by its value, and might compute in too narrow a dtype.
        operands = [
            np.atleast_1d(part(x)) if isinstance(x, LazyArray) else x for x in self._operands
        ]
        copy(into, np.asarray(self._function(*operands)).reshape(box.shape))


class _Sliced(LazyArray):
    """`source[key]`, for a key of integers, slices, `...` and None."""

    def __init__(self, source: LazyArray, key: Any) -> None:
        self._source, self.kind = source, source.kind
        self._picks, rest = indexing.split(key, source.shape)
        empty = np.broadcast_to(np.empty((), []), tuple(map(len, self._picks)))
        self.spec = Spec(np.shape(empty[rest]), source.dtype)
        free = [slice(None)] * (source.ndim - sum(isinstance(i, int | slice) for i in rest))
        at = rest.index(...) if ... in rest else len(rest)
        self._items = [*rest[:at], *free, *rest[at + 1 :]]

    def read(self, box: Box, into: Array) -> None:
        spans, axes = map(slice, box.offset, box.stop), iter(self._picks)
        picks = []
        for item in self._items:
            if isinstance(item, slice):
                picks.append(next(axes)[item][next(spans)][item])
            elif item is None:
                next(spans)
            else:
                picks.append(next(axes))
        copy(into, indexing.gather(self._source, picks)[tuple(self._items)])


class _Joined(LazyArray):
    """`np.concatenate(parts, axis)`."""

    def __init__(self, parts: Sequence[Any], axis: int) -> None:
        arrays = [x if isinstance(x, LazyArray) else _inline(x) for x in parts]
        ndim = arrays[0].ndim
        if not -ndim <= axis < ndim:
            raise np.exceptions.AxisError(axis, ndim)
        axis = operator.index(axis) % ndim
        # NumPy itself judges the shapes and finds the dtype, on arrays that take no memory.
        empty = [
            np.empty([0 if a == axis else n for a, n in enumerate(x.shape)], x.dtype)
            for x in arrays
        ]
        joined = np.concatenate(empty, axis)
        offset, self._parts = [0] * joined.ndim, []
        for array in arrays:
            self._parts.append((Box(tuple(offset), array.shape), array))
            offset[axis] += array.shape[axis]
        self.spec = Spec(tuple(map(max, offset, joined.shape)), joined.dtype)
        self.kind = _kind(parts)

    def read(self, box: Box, into: Array) -> None:
        for place, array in self._parts:
            if both := box.intersect(place):
                values = array.take(both.within(place))
                copy(into[both.index(box)], _cast(self.dtype, values))


class _Recomputed(LazyArray):
    """A result that was let go of, to bound memory, and is computed again when it is read."""

    def __init__(self, values: Array, kind: str, again: Callable[[], Array]) -> None:
        self.spec, self.kind, self._again = Spec(values.shape, values.dtype), kind, again

    def read(self, box: Box, into: Array) -> None:
        copy(into, self._again()[box.index(Box.whole(self.shape))])


class _Mapper:
    """Applies a function to lazy leaves, for one call of a tree function.

    A function that reads its leaves gives NumPy arrays. The first `KEPT` bytes of those are held,
    and the others computed again when they are read, a leaf at a time.
    """

    def __init__(self) -> None:
        self._kept = 0
        self._repeats: bool | None = None  # whether the function gives the same values again
        self._recent: OrderedDict[Callable[[], Array], Array] = OrderedDict()
        self._computing = threading.RLock()

    def __call__(self, function: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        compute = partial(_call_deferring, function, leaves)
        result = compute()
        if isinstance(result, np.generic) and all(np.ndim(leaf) == 0 for leaf in leaves):
            result = np.asarray(result)
        if type(result) is not np.ndarray or not _is_storable(result):
            return result
        if self._kept >= KEPT and result.nbytes > 1024:
            expected = _fingerprint(result)
            if self._repeats is None:
                self._repeats = _fingerprint(compute()) == expected
            if self._repeats:
                return _Recomputed(result, _kind(leaves), partial(self._again, compute, expected))
        self._kept += result.nbytes
        return _inline(result, _kind(leaves))

    def _again(self, compute: Callable[[], Array], expected: _Fingerprint) -> Array:
        with self._computing:
            if compute not in self._recent:
                if len(self._recent) > 1:  # a thread may still be at the end of the last leaf
                    self._recent.popitem(last=False)
                values = compute()
                if _fingerprint(values) != expected:
                    raise StateTreeError(
                        "A function that was mapped over lazy leaves gave other values when it was "
                        "run again. Seed its randomness for each leaf, or map it over load(source)."
                    )
                self._recent[compute] = values
            return self._recent[compute]


def _call_deferring(function: Callable[..., Any], leaves: Sequence[Any]) -> Any:
    context = copy_context()
    context.run(_deferring.set, True)
    try:
        return context.run(function, *leaves)
    except (AttributeError, TypeError):
        # It needs real arrays: to write to them, say, or to hand them to torch.
        return function(*_loaded(leaves))


def _can_defer(operands: Sequence[Any]) -> bool:
    return _deferring.get() and all(
        isinstance(x, LazyArray | np.generic | int | float | complex)
        or (type(x) is np.ndarray and _is_storable(x))
        for x in operands
    )


def _is_storable(values: Array) -> bool:
    try:
        return bool(as_dtype(values.dtype) == values.dtype)
    except TypeError:
        return False


def _is_slicing(key: Any) -> bool:
    """Whether `key` is a basic index, but not `[...]` or `[:]`, which ask for the values."""
    items = key if isinstance(key, tuple) else (key,)
    return all(
        item is None or item is ... or type(item) in (int, slice) or isinstance(item, np.integer)
        for item in items
    ) and any(item is not ... and item != slice(None) for item in items)


def _loaded(operands: Iterable[Any]) -> list[Any]:
    return [np.asarray(x) if isinstance(x, LazyArray) else x for x in operands]


def _kind(operands: Sequence[Any]) -> str:
    return next(x.kind for x in operands if isinstance(x, LazyArray))


def _inline(values: Any, kind: str = "numpy") -> InlineArray:
    """A leaf over a copy: the caller may change its array, and a view would hold all its base."""
    values = np.array(values)
    return InlineArray(Spec(values.shape, values.dtype), kind, values)


def _cast(dtype: DType, values: Array) -> Array:
    if values.dtype == dtype:
        return values
    result = np.empty(values.shape, dtype)
    copy(result, values)
    if "float" in dtype.name and dtype.itemsize < min(4, values.itemsize):
        if overflowed(result, values):
            text = f"Values too large for {dtype.name} became infinite or NaN."
            warnings.warn(text, RuntimeWarning, stacklevel=2)
    return result


def _fingerprint(values: Array) -> _Fingerprint:
    values = np.asarray(values)
    data: Any = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return values.shape, values.dtype, crc32c(data)
