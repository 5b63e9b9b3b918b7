"""Low-bit arrays: codes with one scale per block of the flattened piece. NumPy decodes them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..sharding.box import Box, Shape, ceil_div, flat_span
from ..sharding.spec import DType, Spec, as_dtype
from ..tree.values import from_base64, to_base64
from .jobs import Job, run_jobs
from .source import Array, Source, copy, span_jobs


@dataclass(frozen=True)
class Coding:
    """A value is `table[code] * scale` in float32; without a table, the code is a float8_e4m3fn.

    `table` holds little-endian float32s. Two 4-bit codes share a byte, the first in the high bits.
    """

    bits: int
    block: int
    table: bytes | None

    def __post_init__(self) -> None:
        if self.bits not in (4, 8) or type(self.block) is not int or not 0 < self.block <= 1 << 20:
            raise ValueError(f"codes of {self.bits} bits in blocks of {self.block} are unknown")
        if self.block * self.bits % 8 or (
            self.bits != 8 if self.table is None else len(self.table) != 4 << self.bits
        ):
            raise ValueError("the table of a low-bit array does not fit its codes")

    @property
    def dtype(self) -> DType:
        """The dtype of the stored codes."""
        return as_dtype("float8_e4m3fn" if self.table is None else "uint8")

    def spans(self, span: Box) -> tuple[Box, Box]:
        """The ranges of codes and of scales for the whole blocks that `span` touches."""
        first, stop = span.offset[0] // self.block, ceil_div(span.stop[0], self.block)
        width = self.block * self.bits // 8
        return Box.between(first * width, stop * width), Box.between(first, stop)

    def decode(self, codes: Array, scales: Array) -> Array:
        if self.bits == 4:
            codes = np.stack([codes >> 4, codes & 15], axis=-1)
        if self.table is None:
            values = codes.astype(np.float32)
        else:
            values = np.frombuffer(self.table, "<f4")[codes]
        with np.errstate(all="ignore"):
            scaled: Array = values.reshape(len(scales), self.block) * scales[:, None]
        return scaled.reshape(-1)

    def to_json(self) -> dict[str, Any]:
        table = None if self.table is None else to_base64(self.table)
        return {"bits": self.bits, "block": self.block, "table": table}

    @staticmethod
    def from_json(doc: Mapping[str, Any]) -> "Coding":
        table = None if doc["table"] is None else from_base64(doc["table"])
        return Coding(doc["bits"], doc["block"], table)


@dataclass(frozen=True)
class Coded:
    """A rank's low-bit data, as an array kind reports it: 1-D views of its codes and its scales.

    `encode` turns whole blocks of float32 values into NumPy codes and scales.
    """

    coding: Coding
    codes: Any
    scales: Any
    encode: Callable[[Array], tuple[Array, Array]]


class CodedPiece(NamedTuple):
    """The low-bit data of one `box` of an array, flattened: `codes` and `scales` are 1-D.

    Element i is `table[code i] * scales[i // coding.block]`.
    """

    box: Box
    coding: Coding
    codes: Source
    scales: Source

    @property
    def table(self) -> Array | None:
        """The float32 that each code stands for; None if the codes are float8 values."""
        return None if self.coding.table is None else np.frombuffer(self.coding.table, "<f4")

    def jobs(self, box: Box, into: Array) -> Iterator[Job]:
        """Decode `box`, which lies in this piece."""
        return span_jobs(self.box.shape, box.within(self.box), into, self._read_span)

    def _read_span(self, span: Box, into: Array) -> None:
        codes, scales = self.coding.spans(span)
        values = self.coding.decode(self.codes.take(codes), self.scales.take(scales))
        skip = span.offset[0] % self.coding.block
        copy(into, values[skip : skip + span.size])

    def shared_blocks(self, box: Box, coding: Coding) -> tuple[Box, Box] | None:
        """The blocks that a piece of `coding` at `box` shares: as flat ranges here and there."""
        both = self.box.intersect(box)
        if both is None or coding != self.coding:
            return None
        here, there = (flat_span(both.within(outer), outer.shape) for outer in (self.box, box))
        block = coding.block
        if not here.size == there.size == both.size or (here.offset[0] - there.offset[0]) % block:
            return None
        skip = -here.offset[0] % block
        size = (both.size - skip) // block * block
        if size <= 0:
            return None
        return Box((here.offset[0] + skip,), (size,)), Box((there.offset[0] + skip,), (size,))


def column_copies(
    region: Box, data: Coded, pieces: Iterable[CodedPiece]
) -> list[tuple[Box, Any, Source]]:
    """How to fill `data` at `region` from pieces that are cut between other columns than it is.

    That takes every cut to lie between blocks; otherwise the list is empty. Each item is a box, the
    view of `data`'s codes or scales that it goes to, and the source that has it.
    """
    block, pieces = data.coding.block, list(pieces)
    shared = [piece.box.intersect(region) or region for piece in pieces]
    cuts = (n for box in (region, *(p.box for p in pieces)) for n in (box.offset, box.shape))
    if (
        all(piece.box.shape[1:] == region.shape[1:] for piece in pieces)
        or any(piece.coding != data.coding for piece in pieces)
        or any(cut[-1] % block for cut in cuts)
        or sum(box.size for box in shared) < region.size
    ):
        return []
    copies: list[tuple[Box, Any, Source]] = []
    for piece, both in zip(pieces, shared, strict=True):
        for source, target, per in (
            (piece.codes, data.codes, 8 // data.coding.bits),
            (piece.scales, data.scales, block),
        ):
            saved, wanted, box = (_narrowed(box, per) for box in (piece.box, region, both))
            view = target.reshape(wanted.shape)[box.index(wanted)]
            copies.append((box.within(saved), view, _Folded(source, saved.shape)))
    return copies


def _narrowed(box: Box, per: int) -> Box:
    """`box` in an array that has one column for every `per` of the first."""
    return Box(*((*sides[:-1], sides[-1] // per) for sides in box))


class _Folded(Source):
    """A 1-D source, seen in `shape`."""

    def __init__(self, flat: Source, shape: Shape) -> None:
        self.flat, self.spec = flat, Spec(shape, flat.spec.dtype)

    def read(self, box: Box, into: Array) -> None:
        run_jobs(span_jobs(self.spec.shape, box, into, self.flat.read))
