"""The dtypes that can be stored, as NumPy dtypes, and which may be cast to which."""

from functools import lru_cache
from typing import Any

import numpy as np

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
