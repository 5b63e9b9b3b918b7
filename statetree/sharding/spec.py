"""Arrays without data, their dtypes, and one rank's part of an array."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from numbers import Integral
from operator import index as as_int
from typing import Any

import numpy as np

from .. import late
from .box import Box, Shape
from .shardings import BoxSharding, Sharding

DType = np.dtype[Any]

_NUMPY = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
ML_DTYPES = (
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)


@lru_cache(maxsize=256)
def as_dtype(dtype: Any) -> DType:
    """The NumPy dtype for a name, or for a NumPy, torch or JAX dtype; TypeError if unstorable."""
    name = str(dtype).removeprefix("torch.")
    if name not in _NUMPY and name not in ML_DTYPES and not str(dtype).startswith("torch."):
        name = np.dtype(dtype).name
    if name in ML_DTYPES:
        import ml_dtypes

        small: DType = np.dtype(getattr(ml_dtypes, name))
        return small
    if name not in _NUMPY:
        raise TypeError(f"arrays of dtype {dtype} cannot be stored")
    return np.dtype(name)


@lru_cache(maxsize=256)
def dtype_name(dtype: DType) -> str:
    """`dtype.name`, which NumPy works out anew, slowly, on each use."""
    return str(dtype.name)


def is_float(dtype: DType) -> bool:
    return "float" in dtype_name(dtype)


def can_cast(saved: DType, wanted: DType) -> bool:
    """Floats cast to floats, complex to complex, and integers to integers that hold them."""
    if saved == wanted or (is_float(saved) and is_float(wanted)):
        return True
    if saved.kind in "iu" and wanted.kind in "iu":
        return bool(np.can_cast(saved, wanted))
    return saved.kind == wanted.kind == "c"


class Immutable:
    """Stands for an array, but has no memory to share. `tree/ties.py` says when two are tied."""

    __slots__ = ("_tied_names",)


@dataclass(frozen=True, init=False, slots=True)
class Spec(Immutable):
    """An array without data: its global shape, its dtype, and where its parts live.

    >>> Spec((50257, 768), "float32")
    Spec(float32[50257, 768])
    """

    shape: Shape
    dtype: DType
    sharding: Sharding | None

    def __init__(self, shape: Sequence[int], dtype: Any, sharding: Sharding | None = None) -> None:
        shape = tuple(map(as_int, shape))
        if min(shape, default=0) < 0:
            raise ValueError(f"A shape cannot be negative, got {shape}.")
        if sharding is not None:
            if not isinstance(sharding, Sharding):
                raise TypeError(f"Expected a sharding such as NamedSharding, got {sharding!r}.")
            sharding.check(shape)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "sharding", sharding)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        return f"Spec({self})" if self.sharding is None else f"Spec({self}, {self.sharding})"

    def _repr_html_(self) -> str:
        return str(late.module("view.drawing").spec_html(self))


@dataclass(frozen=True, init=False, eq=False, slots=True)
class Shard:
    """This rank's part of a global array of `shape`, for code that shards by hand.

    `data` is a tensor or NumPy array, and `offset` the index of its first element. An integer
    offset with 1-D data means a range of the flattened array. Where the ranks follow a regular
    `sharding`, giving it spares them from exchanging their boxes.

    >>> import numpy as np
    >>> Shard(np.zeros((3, 4), "float32"), (7, 4), (3, 0))
    Shard(float32[7, 4] at [3:6, 0:4])
    """

    data: Any
    shape: Shape
    offset: Shape | int
    sharding: Sharding | None

    def __init__(
        self,
        data: Any,
        shape: Sequence[int],
        offset: Sequence[int] | int,
        *,
        sharding: Sharding | None = None,
    ) -> None:
        if not hasattr(data, "shape") or not hasattr(data, "dtype"):
            raise TypeError(f"A Shard's data is a tensor or an array, not {type(data).__name__}.")
        place = int(offset) if isinstance(offset, Integral) else tuple(map(as_int, offset))  # type: ignore[arg-type]
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "shape", tuple(map(as_int, shape)))
        object.__setattr__(self, "offset", place)
        object.__setattr__(self, "sharding", sharding)
        if self.flat and len(data.shape) != 1:
            raise ValueError(
                f"Data of shape {tuple(data.shape)} needs one offset per axis, got {offset}."
            )
        region, space = self.region, (prod(self.shape),) if self.flat else self.shape
        sides = zip(region.offset, region.shape, space, strict=False)
        is_inside = all(0 <= at <= at + n <= length for at, n, length in sides)
        if not (is_inside and len(region.offset) == len(region.shape) == len(space)):
            BoxSharding({0: [region]}, flat=self.flat).check(
                self.shape
            )  # raises, and names the box

    @property
    def flat(self) -> bool:
        return isinstance(self.offset, int)

    @property
    def region(self) -> Box:
        """Where `data` lies in the array or, if the shard is flat, in the flattened array."""
        offset = (self.offset,) if isinstance(self.offset, int) else self.offset
        return Box(offset, tuple(self.data.shape))

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.data.dtype, self.sharding)

    def with_data(self, data: Any) -> "Shard":
        """A shard in the same place that holds `data`."""
        if tuple(data.shape) != tuple(self.data.shape):
            raise ValueError(f"Data of shape {tuple(data.shape)} cannot take the place of {self}.")
        return Shard(data, self.shape, self.offset, sharding=self.sharding)

    def __repr__(self) -> str:
        return f"Shard({self.spec} at {'flat ' * self.flat}{self.region})"
