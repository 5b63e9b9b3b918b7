"""Another library's Zarr array, which tensorstore reads and decodes."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import TYPE_CHECKING, TypeVar

from statetree.extend import Array, Box, CorruptError, Spec, ceil_div, copy, require_wanted, wait

from .arrays import Foreign
from .files import File

if TYPE_CHECKING:
    from tensorstore import Future, TensorStore

T = TypeVar("T")

_SMALL = 1 << 20  # a chunk that costs little to decode again
_KEPT_ARRAYS = 2
_DAMAGE = re.compile(r": (DATA_LOSS|FAILED_PRECONDITION|INVALID_ARGUMENT|OUT_OF_RANGE): ")


def request(start: Callable[[], "Future[T]"], name: str, index: File) -> T:
    """The result of a request for the array `name`, of the checkpoint that `index` describes.

    tensorstore's own words for damage are dropped: they may quote a linked file.
    """
    where = f"{name} of {index.url.rpartition('/')[0] or '.'}"
    try:
        result = wait(start, f"read {where}")
    except OSError as error:
        index.require_unchanged()
        if isinstance(error, FileNotFoundError):
            raise CorruptError(f"{where} is damaged: a file of it is missing.") from None
        if _DAMAGE.search(str(error)):
            raise CorruptError(f"{where} is damaged: its bytes cannot be decoded.") from None
        raise
    index.require_unchanged()
    return result


@dataclass
class _Decoded:
    unread: int  # elements
    values: Array | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class ChunkCache:
    """Large chunks that are being read piece by piece, and would be decoded anew for each piece.

    A chunk goes once as many elements have been read as it has, or two other arrays have come.
    """

    def __init__(self) -> None:
        self._arrays: dict[str, dict[Box, _Decoded]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return ChunkCache, ()

    def take(self, name: str, chunk: Box, part: Box, decode: Callable[[Box], Array]) -> Array:
        with self._lock:
            chunks = self._arrays[name] = self._arrays.pop(name, {})
            if len(self._arrays) > _KEPT_ARRAYS:
                del self._arrays[next(iter(self._arrays))]
            found = chunks.setdefault(chunk, _Decoded(chunk.size))
            found.unread -= part.size
            if found.unread <= 0:
                del chunks[chunk]
        with found.lock:
            if found.values is None:
                found.values = decode(chunk)
            values: Array = found.values[part.index(chunk)]
        return values


class ZarrArray(Foreign):
    def __init__(
        self, store: "TensorStore", name: str, kind: str, index: File, cache: ChunkCache
    ) -> None:
        self.spec, self.kind = Spec(store.shape, store.dtype.name), kind
        self._store, self._name, self._index, self._cache = store, name, index, cache
        self._chunk = tuple(n or 1 for n in store.chunk_layout.read_chunk.shape or ())

    @property
    def chunks(self) -> tuple[int, ...] | None:
        return self._chunk or None

    def read(self, box: Box, into: Array) -> None:
        is_small = prod(self._chunk) * self.dtype.itemsize <= _SMALL
        for chunk in [box] if is_small else self._touched(box):
            part = box.intersect(chunk) or box
            if part == chunk:
                values = self._decode(chunk)
            else:
                values = self._cache.take(self._name, chunk, part, self._decode)
            require_wanted()
            copy(into if part == box else into[part.index(box)], values)

    def check(self) -> None:
        """Decode every chunk."""
        for chunk in self._touched(Box.whole(self.shape)):
            self._decode(chunk)

    def _touched(self, box: Box) -> list[Box]:
        sides = zip(box.offset, box.stop, self._chunk, strict=True)
        starts = (range(start // n * n, ceil_div(stop, n) * n, n) for start, stop, n in sides)
        whole = Box.whole(self.shape)
        return [Box(offset, self._chunk).intersect(whole) or whole for offset in product(*starts)]

    def _decode(self, box: Box) -> Array:
        index = tuple(map(slice, box.offset, box.stop))
        return request(lambda: self._store[index].read(), self._name, self._index)
