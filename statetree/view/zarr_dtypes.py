"""Teaches zarr-python bfloat16 and the float8 types, which tensorstore knows and it does not."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from zarr.core.dtype.common import DataTypeValidationError, HasItemSize
from zarr.dtype import ZDType, data_type_registry

from ..sharding.spec import ML_DTYPES, DType


@dataclass(frozen=True, kw_only=True)
class _SmallFloat(ZDType[Any, Any], HasItemSize):
    native: ClassVar[DType]

    @classmethod
    def from_native_dtype(cls, dtype: Any) -> Self:
        return cls._from_json_v3(dtype.name)

    def to_native_dtype(self) -> DType:
        return self.native

    @classmethod
    def _from_json_v2(cls, data: Any) -> Self:
        raise DataTypeValidationError(f"Zarr v2 has no {cls.native}")

    @classmethod
    def _from_json_v3(cls, data: Any) -> Self:
        if data != cls.native.name:
            raise DataTypeValidationError(f"{data!r} is not {cls.native}")
        return cls()

    def to_json(self, zarr_format: Any) -> Any:
        return self.native.name

    def _check_scalar(self, data: object) -> bool:
        return isinstance(data, int | float | np.generic)

    def cast_scalar(self, data: Any) -> Any:
        return self.native.type(float(data))

    def default_scalar(self) -> Any:
        return self.cast_scalar(0)

    def from_json_scalar(self, data: Any, *, zarr_format: Any) -> Any:
        return self.cast_scalar(data)

    def to_json_scalar(self, data: Any, *, zarr_format: Any) -> Any:
        return "NaN" if np.isnan(float(data)) else float(data)

    @property
    def item_size(self) -> int:
        return self.native.itemsize


def register_dtype(dtype: DType) -> None:
    """Make `dtype` known to zarr, unless it is already."""
    if dtype.name in ML_DTYPES and dtype.name not in data_type_registry.contents:
        facts = {"native": dtype, "dtype_cls": type(dtype), "_zarr_v3_name": dtype.name}
        data_type_registry.register(dtype.name, type(dtype.name, (_SmallFloat,), facts))
