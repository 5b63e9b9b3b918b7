"""Tells the formats apart by their content, and opens them."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from statetree.extend import CorruptError, Folder, Opaque, PathLike, StateTreeError, locate

from . import dcp, ranks, safetensors, torch_save
from .files import File

# The files that stand for a Hugging Face folder, in the order in which transformers tries them.
_USUAL = safetensors.SINGLE, safetensors.INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"
_INDEX = ".index.json"
_SHARD = re.compile(r".*-\d+-of-\d+\.(safetensors|bin)")
_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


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
    if trees := _dcp(folder, names):
        return Found("dcp", ranks.join(trees, [folder.url]), {})
    file = file or _weights_in(folder, names)
    return _joined([file]) if file else None


def open_files(paths: Sequence[PathLike]) -> Found:
    """One tree from files that were written one a rank."""
    files = []
    for path in paths:
        if (file := File.at(path)) is None:
            raise FileNotFoundError(f"There is no file at {locate(path)}, and a list holds files.")
        files.append(file)
    return _joined(files)


def _joined(files: Sequence[File]) -> Found:
    found = [_file(file) for file in files]
    return found[0]._replace(tree=ranks.join([f.tree for f in found], [f.url for f in files]))


def is_list_of_files(source: Any) -> bool:
    """Whether a list names checkpoint files, and is not a tree that happens to hold text."""
    return all(str(path).endswith(_WEIGHTS) for path in source) or all(map(_is_file, source))


def _is_file(path: PathLike) -> bool:
    try:
        return "://" not in str(path) and File.at(path) is not None
    except ValueError:
        return False


def _file(file: File) -> Found:
    head = file.head()
    if torch_save.matches(head):
        tree = torch_save.read(file)
        if isinstance(tree, Opaque):
            raise StateTreeError(
                f"{file} holds nothing but {tree}. If you trust the file, load it with torch and "
                "save the object's state_dict()."
            )
        return Found("torch", tree, {})
    if safetensors.matches(head):
        return Found("safetensors", *safetensors.read(file))
    if file.url.endswith(_INDEX):
        return _sharded(locate(file.url.rpartition("/")[0] or "."), file)
    if len(head) < 16 and file.url.endswith(_WEIGHTS):
        raise file.truncated(f"it has {len(head)} bytes")
    is_part = file.url.endswith((".distcp", dcp.METADATA, "statetree.json"))
    raise StateTreeError(
        f"{file} is one file of a checkpoint. Open the folder that holds it."
        if is_part
        else f"{file} is a file, and neither torch.save nor safetensors wrote it: it begins with "
        f"{head[:16]!r}. Any other checkpoint is a folder."
    )


def _dcp(folder: Folder, names: list[str]) -> list[Any]:
    """The tree of each of DCP's indexes in `folder`."""
    by_rank = {int(match[1]): match[0] for match in map(dcp.BY_RANK.fullmatch, names) if match}
    if dcp.METADATA in names or by_rank:
        indexes = [dcp.METADATA] if dcp.METADATA in names else map(by_rank.get, sorted(by_rank))
        trees = [dcp.read(folder, str(index)) for index in indexes]
        rest = _file(File(folder, dcp.LIGHTNING)).tree if dcp.LIGHTNING in names else None
        return [{**rest, **tree} if isinstance(rest, dict) else tree for tree in trees]
    if any(name.endswith(".distcp") for name in names):
        raise FileNotFoundError(
            f"{folder} is an unfinished DCP checkpoint: it has no {dcp.METADATA}. Its save was "
            "stopped, or a copy left out that hidden file."
        )
    return []


def _weights_in(folder: Folder, names: list[str]) -> File | None:
    """The file that stands for a Hugging Face folder."""
    shards = list(filter(_SHARD.fullmatch, names))
    choices = [name for name in _USUAL if name in names][:1]
    choices = choices or [
        n for n in names if n.endswith((_INDEX, ".safetensors")) and n not in shards
    ]
    if len(choices) == 1:
        return File.named_by(folder, folder, choices[0])
    if shards and not choices:
        raise FileNotFoundError(
            f"{folder} has shards, such as {shards[0]}, but not their index (*{_INDEX}). Its "
            "export or download was stopped."
        )
    files = choices or [name for name in names if name.endswith(_WEIGHTS)]
    if files and not any(map(str.isdigit, names)):  # a run folder has a message of its own
        raise FileNotFoundError(
            f"{folder} is not a checkpoint, but holds {', '.join(files[:4])}. Name one file or, if "
            "they were written one a rank, list them all: statetree.open([files])."
        )
    return None


def _sharded(folder: Folder, index: File) -> Found:
    with index.parsing("its list of shards"):
        homes = dict(json.loads(index.read(0, index.size))["weight_map"])
        names = dict.fromkeys(homes.values())
    if not homes or any(str(name).endswith(_INDEX) for name in names):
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
