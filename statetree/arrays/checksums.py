"""Checksums of local arrays, by which ranks compare their replicas without sending them."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from fastcrc.crc32 import iscsi

from ..sharding.box import Box, blocks
from . import staging
from .coding import Coded
from .jobs import BLOCK
from .kinds import ArrayKind, require_kind
from .local import LocalArray, as_local
from .source import Array, Source

ON_DEVICE = 1 << 32  # set in the checksums that a device made, which are not the host's
_SMALL = 1024  # elements: so few are quicker to copy than to hash


def crc32c(values: Array, start: int = 0) -> int:
    data: Any = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return iscsi(data, start)


def checksums(groups: Sequence[Sequence[Any]], on_device: bool = True) -> list[int]:
    """One checksum for each group of parts' data. A device hashes its own, and is waited for once.

    With `on_device=False` all are copied to the host instead, a block at a time.
    """
    arrays = [
        (number, array)
        for number, group in enumerate(groups)
        for data in group
        for array in ((data.codes, data.scales) if isinstance(data, Coded) else (data,))
    ]
    small: dict[int, Any] = {}
    large: dict[ArrayKind, list[int]] = {}
    for i, (_, array) in enumerate(arrays):
        if prod(array.shape) <= _SMALL:
            small[i] = array
        elif on_device and (kind := require_kind(array)).is_on_device(array):
            large.setdefault(kind, []).append(i)
    hashed: dict[int, Any] = {}
    for kind, listed in large.items():
        hashed.update(zip(listed, kind.hashes([arrays[i][1] for i in listed]), strict=True))
    wanted = small | hashed
    fetched = dict(zip(wanted, staging.host_values(list(wanted.values())), strict=True))

    sums = [0] * len(groups)
    for i, (number, array) in enumerate(arrays):
        total = sums[number] % ON_DEVICE
        for values in [fetched[i]] if i in fetched else _blocks(array):
            total = crc32c(values, total)
        sums[number] = total | sums[number] & ON_DEVICE | ON_DEVICE * (i in hashed)
    return sums


def _blocks(array: Any) -> Any:
    held = as_local(array)
    return map(held.take, blocks(Box.whole(held.spec.shape), BLOCK // held.spec.dtype.itemsize))


def compared_data(source: Source, region: Box | None = None) -> list[Any]:
    """The local arrays whose checksum stands for `region`. Of a lazy array, only its start does."""
    if not isinstance(source, LocalArray):
        return [source.take(next(blocks(Box.whole(source.spec.shape), _SMALL)))]
    # A flat shard that is the whole array is stored in the array's own shape.
    exact = [part.data for part in source.parts if part.region == region]
    return exact or [part.data for part in source.parts]
