"""Finds the values that a cast to a narrower float has made infinite."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ..arrays.jobs import BLOCK, Job
from ..arrays.local import is_array
from ..arrays.source import Source, overflowed
from ..arrays.staging import host_values
from ..sharding.box import Box, blocks
from ..sharding.spec import DType, is_float
from ..tree.paths import Path
from .reads import Destination


def overflow_jobs(casts: Iterable[Destination], found: set[Path]) -> Iterator[Job]:
    """Jobs that search filled arrays. A source is read again only where they are not finite."""
    for fill, _, array in casts:
        if not _is_narrower(array.spec.dtype, fill.source.spec.dtype):
            continue
        for region, data in array.parts:
            for box in blocks(region, BLOCK // 16) if region.size and is_array(data) else ():
                part = data[box.index(region)] if region.shape else data
                check = partial(_check, fill.source, box, array.flat, part, fill.path, found)
                yield Job(box.size * 16, check)


def _is_narrower(wanted: DType, saved: DType) -> bool:
    """bfloat16 is not narrower than float32: it has the same exponents."""
    if not (is_float(wanted) or wanted.kind == "c"):
        return False
    limits: Any = ml_dtypes.finfo
    return float(limits(wanted).max) < float(limits(saved).max) / 1.5


def _check(source: Source, box: Box, flat: bool, data: Any, path: Path, found: set[Path]) -> None:
    if path not in found and not np.isfinite(values := host_values([data])[0]).all():
        if overflowed(values, source.take(box, flat)):
            found.add(path)
