"""Lazy leaves: sources that a person can use as they would a NumPy array.

Indexing, arithmetic and NumPy's functions give NumPy values. Inside the tree functions, those in
`edits.py` give further lazy leaves instead, which compute just the boxes that are read from them.
"""

import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from fastcrc.crc32 import iscsi as crc32c
from numpy.lib.mixins import NDArrayOperatorsMixin

from .. import late
from ..sharding.box import Box, Shape
from ..sharding.spec import DType, Immutable, Spec, as_dtype
from ..tree.paths import Path, first_few, text
from . import edits, indexing
from .computed import sources
from .jobs import BLOCK, Job
from .kinds import kind_named
from .source import Array, Source, copy, row_chunk, widened

if TYPE_CHECKING:
    from .coding import CodedPiece

T = TypeVar("T")

_deferring: "ContextVar[Deferring | None]" = ContextVar("deferring", default=None)

# NumPy's methods that a lazy leaf offers too. Unless they are edits, they read the whole array.
_METHODS = frozenset(
    "all any argmax argmin clip cumprod cumsum dot flatten max mean min prod ravel reshape round "
    "squeeze std sum swapaxes tobytes tolist trace transpose var view".split()
)
# The functions and methods that accumulate, beside their "nan" forms and all of `np.linalg`.
_SUMS = frozenset(
    "average bincount convolve corrcoef correlate cov cumprod cumsum cumulative_prod "
    "cumulative_sum dot einsum histogram histogram2d histogram_bin_edges histogramdd inner mean "
    "median percentile prod ptp quantile std sum tensordot trace trapezoid trapz var vdot".split()
)
_ELEMENTS = 64  # single ones that a mapped function may read of its edits
_EXACT = np.maximum, np.minimum, np.fmax, np.fmin  # ufuncs whose reductions pick an element


class LazyArray(Source, Immutable, NDArrayOperatorsMixin):
    """An array of an opened checkpoint. It is read only when indexed, and only in that part.

    Any NumPy index works, and gives NumPy values. `shape`, `dtype` and `spec` read nothing. The
    class is public for annotations and `isinstance`.

    Example:
        ```python
        leaf = statetree.open("run/100")["model"]["fc.weight"]
        corner, whole = leaf[:2, :2], leaf[...]
        ```
    """

    __slots__ = ("_paths",)
    _paths: list[Path]  # where it stands in a checkpoint of another format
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

    @property
    def chunks(self) -> Shape | None:
        """The shape of the parts that are cheapest to read: of a stored array, its chunks."""
        return row_chunk(self.spec)

    @property
    def T(self) -> Any:
        return self.transpose()

    def astype(self, dtype: Any) -> "LazyArray":
        """A lazy leaf of these values in `dtype`: a name, or a NumPy, torch or JAX dtype."""
        if (dtype := as_dtype(dtype)) == self.dtype:
            return self
        return EditedArray(edits.cast(_source_of(self), dtype), self.kind)

    to = astype  # so that one function maps over tensors and lazy leaves alike

    def to_torch(self, index: Any = ...) -> Any:
        """`leaf[index]` as a tensor on the CPU, in the leaf's dtype: bfloat16 and float8 too."""
        if (kind := kind_named("torch")) is None:
            raise ImportError("to_torch needs PyTorch: pip install 'statetree[torch]'.")
        values = np.asarray(_read(self, index))
        tensor = kind.empty(Spec(values.shape, values.dtype))
        copy(np.asarray(kind.view(tensor)), values)
        return tensor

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
        return (row for span in spans for row in _read(self, span))

    def __getitem__(self, key: Any) -> Any:
        part = _edited(edits.getitem, [self], key) if _is_slicing(key) else None
        if part is None or part.ndim:
            return _read(self, key) if part is None else part
        if isinstance(self, EditedArray) and (deferring := _deferring.get()):
            deferring.count_element()
        return _read(self, key)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A lazy array cannot be had without reading it into a copy.")
        return np.asarray(_read(self, ...), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        written = operands[:1] if method == "at" else options.get("out", ())
        if any(isinstance(array, LazyArray) for array in written):
            raise TypeError("A lazy array is read-only; np.asarray(leaf) gives a copy to change.")
        edit: Callable[..., Source] | None = None
        if method == "__call__" and not any(isinstance(x, list | tuple) for x in operands):
            if ufunc is np.matmul and not options:
                edit = edits.matmul
            elif ufunc.nout == 1 and not ufunc.signature and options.keys() <= {"dtype"}:
                edit = partial(edits.elementwise, ufunc)
        if (result := _edited(edit, operands, **options)) is not None:
            return result
        sums = method in ("reduce", "accumulate", "reduceat") and ufunc not in _EXACT
        return _call(getattr(ufunc, method), operands, options, sums)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        edit, count = edits.FUNCTIONS.get(function, (None, 0))
        if (result := _edited(edit, args[:count], *args[count:], **options)) is not None:
            return result
        numpys = partial(np.empty(0).__array_function__, function, (np.ndarray,))
        if function.__name__.removeprefix("nan") in _SUMS or "linalg" in function.__module__:
            return _call(lambda *args, **options: numpys(args, options), args, options, True)
        return numpys(args, options)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"A lazy array has no {name!r}; np.asarray(leaf) reads it.")

        def method(*args: Any, **options: Any) -> Any:
            if (result := _edited(edits.METHODS.get(name), [self], *args, **options)) is not None:
                return result
            return _call(getattr(np.ndarray, name), (self, *args), options, name in _SUMS)

        return method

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

    def _saved_as(self) -> str:
        """Its path in the checkpoint, or those of a tie, for a title. Empty if it has none."""
        return " = ".join(map(text, getattr(self, "_paths", ())))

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


class Constant(InlineArray):
    """A NumPy array that is part of an edit."""

    @property
    def chunks(self) -> None:
        return None  # any box is as quick as another

    def take(self, region: Box, flat: bool = False) -> Array:
        return np.asarray(self.values[region.index(Box.whole(self.shape))])


class EditedArray(LazyArray):
    """The lazy leaf that one of `edits.py`'s functions gives."""

    def __init__(self, source: Source, kind: str) -> None:
        self.source, self.kind = source, kind
        self.spec = Spec(source.spec.shape, source.spec.dtype)

    @property
    def chunks(self) -> Shape | None:
        return self.source.chunks

    @property
    def threads(self) -> int:
        return self.source.threads

    def read(self, box: Box, into: Array) -> None:
        self.source.read(box, into)

    def jobs(self, region: Box, into: Array, flat: bool = False) -> Iterable[Job]:
        return self.source.jobs(region, into, flat)

    def take(self, region: Box, flat: bool = False) -> Array:
        return self.source.take(region, flat)

    def probe(self) -> None:
        self.source.probe()

    def _saved_as(self) -> str:
        leaves = [x for x in sources(self.source) if isinstance(x, LazyArray)]
        names = [name for leaf in leaves if (name := leaf._saved_as())]
        return f"edit of {first_few(sorted(names), 2)}" if names else ""


class Deferring:
    """Runs functions so that their edits of lazy leaves are lazy, and counts their `reads`."""

    def __init__(self) -> None:
        self.reads = self._elements = 0
        self._constants: WeakValueDictionary[Hashable, Constant] = WeakValueDictionary()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        context, self._elements = copy_context(), 0
        context.run(_deferring.set, self)
        return context.run(function, *arguments)

    def count_element(self) -> None:
        """`torch.tensor(x.T)` would read each element by itself. The error gets it real arrays."""
        self._elements += 1
        if self._elements > _ELEMENTS:
            raise TypeError("A lazy array is being read an element at a time; use np.asarray(x).")

    def operand(self, value: Any) -> Any:
        """`value` as `edits.py` takes it. An array that many leaves use is copied once."""
        if isinstance(value, LazyArray):
            return _source_of(value)
        if isinstance(value, list | tuple):
            return type(value)(map(self.operand, value))
        if type(value) is np.ndarray and is_storable(value):
            known = self._constants.get(key := (value.shape, value.dtype, checksum(value)))
            if known is None or not np.array_equal(_bytes(known.values), _bytes(value)):
                known = Constant(Spec(value.shape, value.dtype), "numpy", np.array(value))
            self._constants[key] = known
            return known
        if not isinstance(value, np.generic | int | float | complex):
            raise edits.NotLazy
        return value


def lazily(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, in which edits of lazy leaves are lazy, as they are in `tree.map`.

    For example, `lazily(lambda: np.stack([expert.T for expert in experts]))`.
    """
    return Deferring().run(function, *arguments)


def _edited(
    edit: Callable[..., Source] | None, arrays: Sequence[Any], *args: Any, **options: Any
) -> LazyArray | None:
    """`edit(*arrays, *args, **options)` as a lazy leaf; None if this is to give NumPy values."""
    if edit is None or (deferring := _deferring.get()) is None or {"out", "casting"} & {*options}:
        return None
    leaves = [x for each in arrays for x in (each if isinstance(each, list | tuple) else [each])]
    if not any(isinstance(x, LazyArray) for x in leaves):
        return None
    try:
        source = edit(*map(deferring.operand, arrays), *args, **options)
    except edits.NotLazy:
        return None
    return EditedArray(source, kind_among(leaves))


def _source_of(array: LazyArray) -> Source:
    return array.source if isinstance(array, EditedArray) else array


def _read(array: LazyArray, key: Any) -> Any:
    if deferring := _deferring.get():
        deferring.reads += 1
    return indexing.read(array, key)


def _call(function: Any, args: Sequence[Any], options: Mapping[str, Any], sums: bool) -> Any:
    """`function` of the values. If it `sums`, narrow floats are float32 for it."""
    named = dict(zip(options, loaded(options.values(), sums), strict=True))
    return function(*loaded(args, sums), **named)


def loaded(operands: Iterable[Any], widen: bool = False) -> list[Any]:
    def load(x: Any) -> Any:
        if isinstance(x, LazyArray):
            return widened(np.asarray(x)) if widen else np.asarray(x)
        return type(x)(map(load, x)) if widen and type(x) in (list, tuple) else x

    return [load(x) for x in operands]


def is_storable(values: Array) -> bool:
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


def kind_among(operands: Sequence[Any]) -> str:
    return next(x.kind for x in operands if isinstance(x, LazyArray))


def inline(values: Array, kind: str) -> InlineArray:
    """A leaf over a copy: the caller may change its array, and a view would hold all its base."""
    return InlineArray(Spec(values.shape, values.dtype), kind, np.array(values))


def checksum(values: Array) -> int:
    return crc32c(_bytes(values))


def _bytes(values: Array) -> Any:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
