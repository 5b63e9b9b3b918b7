"""Tells the formats apart by their content, and opens them."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from statetree.extend import CorruptError, Folder, Opaque, PathLike, StateTreeError, locate

from . import dcp, deepspeed, npz, orbax, ranks, safetensors, torch_save
from .archives import EMPTY_ZIP, ZIP, open_archive
from .files import File

# The files that stand for a Hugging Face folder, in the order in which transformers tries them.
_USUAL = safetensors.SINGLE, safetensors.INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"
# A variant, such as "fp16", may stand before or after any part of a name.
_INDEX = re.compile(r".*\.index(\.[^/]+)?\.json", re.IGNORECASE)
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)((?:\..+)?\.(?:safetensors|bin))", re.IGNORECASE)
_WHOLE = re.compile(r".*\.safetensors|(\w*pytorch|adapter)_model(\..+)?\.bin", re.IGNORECASE)
_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".npz")

# How other files begin, what they are, and what to do about it.
_UNPACK = "Unpack it first."
_CONVERT = "Load it with its own library, and save the arrays with statetree.save."
_OTHERS = {
    b"\x1f\x8b": ("compressed with gzip", _UNPACK),
    b"BZh": ("compressed with bzip2", _UNPACK),
    b"\xfd7zXZ": ("compressed with xz", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", _UNPACK),
    b"\x04\x22\x4d\x18": ("compressed with lz4", _UNPACK),
    b"\x89HDF": ("in HDF5", _CONVERT),
    b"GGUF": ("in GGUF", _CONVERT),
}


class Found(NamedTuple):
    format: str
    tree: Any
    metadata: dict[str, Any]


def open_path(path: PathLike) -> Found | None:
    """The file or folder of another format at `path`, or None if there is nothing of the kind."""
    file, folder = File.at(path), locate(path)
    try:
        names = [] if file else folder.names() or []
    except NotADirectoryError:
        return None
    if file:
        return _joined([file])
    if orbax.matches(folder, names):
        return _join([Found("orbax", *orbax.read(folder, names))], [folder.url])
    if deepspeed.matches(names):
        return Found("deepspeed", *deepspeed.read(folder, names))
    return _dcp(folder, names) or _weights_in(folder, names)


def open_files(paths: Sequence[PathLike]) -> Found:
    """One tree from files that were written one a rank."""
    files = []
    for path in paths:
        if (file := File.at(path)) is None:
            raise FileNotFoundError(f"There is no file at {locate(path)}, and a list holds files.")
        files.append(file)
    return _joined(files)


def _joined(files: Sequence[File]) -> Found:
    return _join([_file(file) for file in files], [file.url for file in files])


def _join(found: Sequence[Found], names: Sequence[str]) -> Found:
    return found[0]._replace(tree=ranks.join([each.tree for each in found], names))


def is_list_of_files(source: Any) -> bool:
    """Whether a list names checkpoint files, and is not a tree that happens to hold text."""
    return all(str(path).lower().endswith(_WEIGHTS) for path in source) or all(
        map(_is_file, source)
    )


def _is_file(path: PathLike) -> bool:
    try:
        return "://" not in str(path) and File.at(path) is not None
    except ValueError:
        return False


def _file(file: File) -> Found:
    head = file.head()
    if safetensors.matches(head):
        return Found("safetensors", *safetensors.read(file))
    if head.startswith(npz.NPY):
        if isinstance(array := npz.read_npy(file), Opaque):
            raise StateTreeError(f"{file} holds nothing but {array}.")
        return Found("npz", array, {})
    if head.startswith((ZIP, EMPTY_ZIP)):
        if npz.matches(archive := open_archive(file, file.stream())):
            return Found("npz", npz.read(file, archive), {})
        tree, metadata = torch_save.read_archive(file, archive)
    elif torch_save.is_stream(head):
        tree, metadata = torch_save.read(file), {}
    elif _INDEX.fullmatch(file.url):
        return _sharded(locate(file.url.rpartition("/")[0] or "."), file)
    else:
        raise _refusal(file, head)
    if isinstance(tree, Opaque):
        raise StateTreeError(
            f"{file} holds nothing but {tree}. If you trust the file, load it with torch and "
            "save the object's state_dict()."
        )
    return Found("torch", tree, metadata)


def _refusal(file: File, head: bytes) -> StateTreeError:
    """Why a file is not read. None of it is quoted, since it may be a link to any file."""
    if file.url.endswith((".distcp", dcp.METADATA, "statetree.json", orbax.TREE)):
        return StateTreeError(f"{file} is one file of a checkpoint. Open the folder that holds it.")
    if head[257:262] == b"ustar":
        return StateTreeError(
            f"{file} is a tar archive, which is not supported. If torch.save wrote it, in its "
            "oldest format, load it with torch and save it again. Otherwise unpack it first."
        )
    for start, (what, fix) in _OTHERS.items():
        if head.startswith(start):
            return StateTreeError(f"{file} is {what}, which is not supported. {fix}")
    is_pickle = head[0] == 0x80 and head[1:2] in (b"\2", b"\3", b"\4", b"\5")
    if len(head) < 16 and file.url.lower().endswith(_WEIGHTS):
        return file.truncated(f"it has {len(head)} bytes")
    return StateTreeError(
        f"{file} is a {'plain pickle' if is_pickle else 'file'}, and neither torch.save nor "
        "safetensors wrote it. Any other checkpoint is a folder."
    )


def _dcp(folder: Folder, names: list[str]) -> Found | None:
    by_rank = {int(match[1]): match[0] for match in map(dcp.BY_RANK.fullmatch, names) if match}
    if dcp.METADATA in names or by_rank:
        indexes = [dcp.METADATA] if dcp.METADATA in names else map(by_rank.get, sorted(by_rank))
        found = [Found("dcp", *dcp.read(folder, str(index))) for index in indexes]
        rest = _file(File(folder, dcp.LIGHTNING)).tree if dcp.LIGHTNING in names else None
        if isinstance(rest, dict):
            found = [each._replace(tree={**rest, **each.tree}) for each in found]
        return _join(found, [folder.url])
    if any(name.endswith(".distcp") for name in names):
        raise FileNotFoundError(
            f"{folder} is an unfinished DCP checkpoint: it has no {dcp.METADATA}. Its save was "
            "stopped, or a copy left out that hidden file."
        )
    return None


def _weights_in(folder: Folder, names: list[str]) -> Found | None:
    """The weights of a Hugging Face folder."""
    names = [name for name in names if not name.startswith(".")]  # such as macOS's "._model.bin"
    shards = [match for match in map(_SHARD.fullmatch, names) if match]
    choices = [name for name in _USUAL if name in names][:1] or _best(names)
    if len(choices) == 1:
        return _joined([File.named_by(folder, folder, choices[0])])
    if shards and not choices:
        return _join([_without_index(folder, shards)], [folder.url])
    files = choices or [name for name in names if name.lower().endswith(_WEIGHTS)]
    if files and not any(map(str.isdigit, names)):  # a run folder has a message of its own
        raise FileNotFoundError(
            f"{folder} is not a checkpoint, but holds {', '.join(files[:4])}. Name one file or, if "
            "they were written one a rank, list them all: statetree.open([files])."
        )
    return None


def _best(names: list[str]) -> list[str]:
    """The files that may stand for a folder. Of one model's, as transformers and diffusers do, this
    takes those with no variant, then safetensors."""
    found = [
        name
        for name in names
        if (_INDEX.fullmatch(name) and not re.search(r"\.(h5|msgpack)\.", name))
        or (_WHOLE.fullmatch(name) and not _SHARD.fullmatch(name))
    ]
    parts = {name: set(name.lower().split(".")[1:]) - {"index", "json"} for name in found}
    if len({name.partition(".")[0] for name in found}) == 1:
        found = [name for name in found if parts[name] <= {"safetensors", "bin"}] or found
        if len({frozenset(parts[name] - {"safetensors", "bin"}) for name in found}) == 1:
            found = [name for name in found if "safetensors" in parts[name]] or found
    return found


def _without_index(folder: Folder, shards: list[re.Match[str]]) -> Found:
    """Shards count themselves in their names, so a whole set needs no index."""
    lacking = f"{folder} has shards, such as {shards[0][0]}, but not their index (*.index.json)"
    if len({match.group(1, 3, 4) for match in shards}) > 1:
        raise FileNotFoundError(f"{lacking}, and they are not one set. List those to open.")
    if (count := int(shards[0][3])) != len({int(match[2]) for match in shards}):
        raise FileNotFoundError(
            f"{lacking}, and only {len(shards)} of the {count}. Its export or download was stopped."
        )
    tree: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    for match in shards:
        shard = _file(File.named_by(folder, folder, match[0]))
        is_part = "DCP_SHARDING_INFO" in shard.metadata
        if is_part or not isinstance(shard.tree, dict) or tree.keys() & shard.tree.keys():
            raise StateTreeError(f"{lacking}, and they split arrays, which is not supported.")
        tree, metadata = tree | shard.tree, metadata | shard.metadata
    return Found(shard.format, tree, metadata)


def _sharded(folder: Folder, index: File) -> Found:
    with index.parsing("its list of shards"):
        homes = dict(json.loads(index.whole())["weight_map"])
        names = dict.fromkeys(homes.values())
    if not homes or any(_INDEX.fullmatch(str(name)) for name in names):
        raise CorruptError(f"{index} does not list shards.")
    shards = {name: _file(File.named_by(index, folder, name)) for name in names}
    tree: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    for key, name in homes.items():
        if not isinstance(shards[name].tree, dict) or key not in shards[name].tree:
            raise CorruptError(f"{folder}/{name} lacks {key}, which {index} says it holds.", [key])
        tree[key] = shards[name].tree[key]
    for shard in shards.values():
        tree |= {key: leaf for key, leaf in shard.tree.items() if key not in tree}  # tied names
        metadata |= shard.metadata
    return Found(shard.format, tree, metadata)
