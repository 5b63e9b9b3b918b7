"""safetensors: a JSON header and raw arrays, in one file or in shards with an index."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from statetree.extend import Opaque, Source, Spec, dtype_name

from .arrays import Storage, Strided, contents
from .files import File

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

_DTYPES = {
    **{f"{sign or 'i'}{n}".upper(): f"{sign}int{n}" for sign in ("", "u") for n in (8, 16, 32, 64)},
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_TAGS = {name: tag for tag, name in _DTYPES.items()}
_FRAMEWORKS = "pt", "tf", "flax", "mlx", "np"  # what a header's "format" may be
_METADATA = "__metadata__"
_LONGEST_HEADER = 100_000_000  # the format's own limit


def matches(head: bytes) -> bool:
    return (
        head[8:].lstrip().startswith(b"{") and int.from_bytes(head[:8], "little") <= _LONGEST_HEADER
    )


def read(file: File) -> tuple[dict[str, Any], dict[str, Any]]:
    """A file's arrays by name, and its metadata."""
    start = 8 + int.from_bytes(file.read(0, 8), "little")
    file.require(start)
    with file.parsing("its header"):
        header = json.loads(file.read(8, start - 8))
        metadata = dict(header.pop(_METADATA, None) or {})
        kind = "numpy" if metadata.get("format") == "np" else "torch"
        file.require(start + max((e["data_offsets"][1] for e in header.values()), default=0))
        arrays = {name: _array(file, start, entry, kind) for name, entry in header.items()}
        # safetensors' own `save_model` notes a tie as {the dropped name: the stored one}.
        for name, stored in list(metadata.items()):
            if stored in header and name not in header and name != "format":
                arrays[name] = arrays[metadata.pop(name)]
    return arrays, metadata


def _array(file: File, start: int, entry: Mapping[str, Any], kind: str) -> Any:
    if entry["dtype"] not in _DTYPES:
        return Opaque("tensor", f"NumPy has no dtype for {entry['dtype']}")
    spec, (first, stop) = Spec(entry["shape"], _DTYPES[entry["dtype"]]), entry["data_offsets"]
    if first < 0 or stop - first != spec.nbytes:
        raise ValueError(f"an array {spec} is said to have {stop - first:,} bytes")
    array = Strided(spec, Storage(file, start + first, spec.nbytes))
    array.kind = kind
    return array


def check(arrays: Mapping[str, Source]) -> None:
    """Raise for an array that the format cannot hold."""
    for name, source in arrays.items():
        if dtype_name(source.spec.dtype) not in _TAGS or name == _METADATA:
            raise TypeError(f"safetensors cannot hold {name}, an array {source.spec}.")
        if not _is_utf8(name):
            raise ValueError(f"safetensors cannot hold the name {name!r}, which is not UTF-8.")


def header_metadata(
    metadata: Mapping[Any, Any], arrays: Mapping[str, Source], note: Callable[[str, Any], None]
) -> dict[str, str]:
    """A checkpoint's metadata as the text that a header holds. `note` is told of each change."""
    kept = {"format": "pt"}  # transformers refuses a file without this
    for key, value in metadata.items():
        name, written = str(key), value if type(value) is str else _json(value)
        if (
            (name == "format" and written not in _FRAMEWORKS)
            or (name in arrays or written in arrays)  # it would be taken for a tie
            or not _is_utf8(name + written)
        ):
            note("A safetensors header cannot hold this metadata", key)
            continue
        if type(key) is not str or type(value) is not str:
            note("A safetensors header holds only text, so this metadata is written as JSON", key)
        kept[name] = written
    return kept


def _json(value: Any) -> str:
    try:
        return json.dumps(value, default=str)
    except TypeError:  # a key that JSON does not have
        return json.dumps(str(value))


def _is_utf8(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)


def write_folder(
    arrays: Mapping[str, Source],
    metadata: Mapping[str, str],
    limit: int,
    folder: Path,
    advance: Callable[[int], None],
) -> None:
    """Shards of up to `limit` bytes, or of one array, and their index."""
    shards: list[dict[str, Source]] = [{}]
    homes: dict[int, dict[str, Source]] = {}
    size = total = 0
    for name, source in arrays.items():
        if id(source) not in homes:
            if size and size + source.spec.nbytes > limit:
                shards, size = [*shards, {}], 0
            homes[id(source)] = shards[-1]
            size, total = size + source.spec.nbytes, total + source.spec.nbytes
        homes[id(source)][name] = source
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE
        files |= dict.fromkeys(write(shard, metadata, folder / file, advance), file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def write(
    arrays: Mapping[str, Source],
    metadata: Mapping[str, str],
    path: Path,
    advance: Callable[[int], None],
) -> list[str]:
    """Write one file, and give the names that it stores: of tied ones, only the first."""
    first: dict[int, str] = {}
    metadata = dict(metadata)
    for name, source in arrays.items():
        if first.setdefault(id(source), name) != name:
            metadata[name] = first[id(source)]
    # The widest elements come first, so that every array is aligned.
    names = sorted(first.values(), key=lambda name: -arrays[name].spec.dtype.itemsize)
    entries, at = {}, 0
    for name in names:
        spec = arrays[name].spec
        span = at, (at := at + spec.nbytes)
        tag = _TAGS[dtype_name(spec.dtype)]
        entries[name] = {"dtype": tag, "shape": spec.shape, "data_offsets": span}
    in_order = {_METADATA: metadata, **{name: entries[name] for name in first.values()}}
    header = json.dumps(in_order, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _LONGEST_HEADER:
        raise ValueError(
            f"A safetensors header has at most {_LONGEST_HEADER:,} bytes, and this one needs "
            f"{len(header):,}. Export a folder with a smaller max_shard_size, or less metadata."
        )
    with open(path, "wb") as out:
        out.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            for block in contents(arrays[name]):
                advance(out.write(block))
    return list(first.values())
