"""NumPy's `.npy` files, and the zip archives of them that `savez` and `savez_compressed` write."""

import io
import zipfile
from typing import Any

import numpy as np

from statetree.extend import CorruptError, Opaque, Spec, as_dtype

from ..layouts import c_strides
from .archives import Deflated, Entry
from .arrays import Storage, Strided, Unread
from .files import File

NPY = b"\x93NUMPY"
_PREFIX = 12  # bytes that hold the version and the length of the header
_LONGEST_HEADER = 10_000  # NumPy's own limit; only records with many fields have more


def matches(archive: zipfile.ZipFile) -> bool:
    names = archive.namelist()
    is_torchs = any(name.endswith("/data.pkl") for name in names)
    return not names or (not is_torchs and any(name.endswith(".npy") for name in names))


def read(file: File, archive: zipfile.ZipFile) -> dict[str, Any]:
    """The arrays under the names that `numpy.load` gives them."""
    entries = (entry for entry in archive.infolist() if not entry.is_dir())
    return {entry.filename.removesuffix(".npy"): _member(file, entry) for entry in entries}


def read_npy(file: File) -> Any:
    return _array(Storage(file, 0, file.size))


def _member(file: File, entry: zipfile.ZipInfo) -> Any:
    if not entry.filename.endswith(".npy"):
        return Opaque("file", "it is not an array")
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return Opaque("NumPy array", "it is encrypted, or compressed otherwise than NumPy does")
    if entry.compress_type:
        packed = Entry(file, entry.header_offset, entry.compress_size)
        return _array(Deflated(packed, entry.file_size, entry.CRC))
    return _array(Entry(file, entry.header_offset, entry.file_size, entry.CRC))


def _array(storage: Storage) -> Any:
    with storage.file.parsing("the header of an array"):
        prefix = storage.read(0, _PREFIX)
        if not prefix.startswith(NPY):
            raise CorruptError(f"{storage.file} is damaged: an array has no header.")
        version = prefix[6]
        width = 2 if version == 1 else 4
        length = int.from_bytes(prefix[8 : 8 + width], "little")
        if version not in (1, 2) or length > _LONGEST_HEADER:
            return Unread("NumPy array", "it holds records, or its format is too new", storage)
        start, headers = 8 + width + length, np.lib.format
        parse = headers.read_array_header_1_0 if version == 1 else headers.read_array_header_2_0
        shape, is_fortran, saved = parse(io.BytesIO(storage.read(8, start - 8)))
        if saved.kind in "SU" and not shape:
            return np.ndarray((), saved, storage.read(start, saved.itemsize)).item()
        try:
            spec = Spec(shape, as_dtype(saved.name))
        except TypeError:
            hint = ", which is all that NumPy records of bfloat16" * (saved == "V2")
            return Unread("NumPy array", f"its dtype is {saved}{hint}", storage)
        strides = c_strides(spec.shape[::-1])[::-1] if is_fortran else None
        offset, odd = divmod(start, saved.itemsize)
        if odd:
            return Unread("NumPy array", "its data is not aligned as NumPy aligns it", storage)
        array = Strided(spec, storage, offset, strides, frozenset(["swap"] * (not saved.isnative)))
    array.kind = "numpy"
    return array
