"""`export`: a tree in another library's format."""

import os
import re
from pathlib import Path
from typing import Any

from .. import late
from ..sharding.spec import DType, as_dtype, is_float
from ..storage.folder import PathLike, locate
from ..storage.local import LocalFolder
from .open import Checkpoint, resolve

FORMATS = ("safetensors", "torch", "dcp", "huggingface")

_SUFFIXES = {
    ".safetensors": "safetensors",
    ".dcp": "dcp",
    **dict.fromkeys((".pt", ".pth", ".bin", ".torch", ".pt.tar", ".pth.tar"), "torch"),
}
# These promise a format that is not written here. Any other dot may just be part of a name.
_OTHER_SUFFIXES = re.compile(
    r"\.(np[yz]|h5|hdf5?|keras|onnx|gguf|ggml|msgpack|flax|orbax|pb|tflite|mlmodel|mlpackage|nemo"
    r"|engine|pt[2el]|jit|torchscript|pdparams|distcp|safetensor|sft|pkl|pickle|joblib|mat|nc|zarr"
    r"|json|ya?ml|csv|txt|parquet|arrow|zip|tar|tgz|gz|bz2|xz|zst|lz4|7z)$"
)


def export(
    source: Any,
    path: PathLike,
    to: str,
    *,
    dtype: Any = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
) -> None:
    """Write `source`, a path or any tree, to the local `path` in another format.

    `to` is one of:

    - "safetensors": a folder of shards of up to `max_shard_size` with their index, or one file if
      `path` ends in ".safetensors". It holds the tree's model, with each tie stored once; a tree
      without one gives all its arrays, under dotted paths.
    - "torch": one file for `torch.load`.
    - "dcp": a folder for `torch.distributed.checkpoint.load`.
    - "huggingface": a folder for `from_pretrained`, with the model's config and the hub's names.
      This needs transformers. A PEFT model gives a folder for `PeftModel.from_pretrained`.

    A warning names whatever the format cannot express. A checkpoint's metadata is kept.

    `dtype` casts the floating-point arrays that have one axis or more. This needs no process group
    or model, and no torch except for transformers. It holds a few blocks of one array at a time.
    The result appears whole or not at all, and replaces an earlier one only with `overwrite=True`.
    """
    if to not in FORMATS:
        raise ValueError(f'to is "safetensors", "torch", "dcp" or "huggingface", got {to!r}.')
    folder = locate(path)
    if not isinstance(folder, LocalFolder):
        raise ValueError(f"export writes to a local path. Export there, and copy that to {folder}.")
    cast, limit = None if dtype is None else _float(dtype), _bytes(max_shard_size)
    tree = resolve(source)
    metadata = tree.metadata if isinstance(tree, Checkpoint) else {}
    origin = tree.path if isinstance(tree, Checkpoint) else None
    write = late.module("bridges.formats").write
    write(tree, metadata, _place(folder), to, cast, limit, overwrite, origin)


def format_named_by(destination: str) -> str:
    """The format that a path's suffix promises, for `statetree convert`."""
    name = destination.rstrip("/").lower()
    for suffix, found in _SUFFIXES.items():
        if name.endswith(suffix):
            return found
    if other := _OTHER_SUFFIXES.search(name):
        raise ValueError(
            f"{destination} ends in {other[0]}, a format that convert does not write. End it in "
            ".safetensors or .pt, or choose the format with --to."
        )
    return "statetree"


def _place(folder: LocalFolder) -> Path:
    """A link to a file is itself replaced: what it leads to may be a cache's only copy."""
    named = Path(os.path.expanduser(folder.url))
    if named.is_symlink() and not named.is_dir():
        return named.parent.resolve() / named.name
    return Path(folder.root)


def _float(dtype: Any) -> DType:
    try:
        if is_float(found := as_dtype(dtype)):
            return found
    except TypeError:
        pass
    raise ValueError(f'dtype is a floating-point type such as "bfloat16", got {dtype!r}.')


def _bytes(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not match or not float(match[1]):
        raise ValueError(f'max_shard_size is a number of bytes or text like "5GB", got {size!r}.')
    power = " KMGT".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
