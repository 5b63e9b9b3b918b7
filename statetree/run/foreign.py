"""The steps that other tools wrote into a run folder. They are read, and never removed."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from .. import late
from ..errors import StateTreeError
from ..format.manifest import MANIFEST, generation_of
from ..restoring.open import Checkpoint, open
from ..storage.folder import Folder, locate
from ..storage.markers import find_markers

_SUFFIX = r"\.(?:pt|pth|ckpt|bin|safetensors|npz)(?:\.tar)?"
_STEP = re.compile(rf"(?i)(?:(?:global_?step|step|checkpoint)[-_=]?)?(\d+)({_SUFFIX})?", re.ASCII)
_WEIGHTS = re.compile(rf"(?i).+{_SUFFIX}")
_DCP_INDEX = re.compile(r"(__\d+)?\.metadata")
_TRAINER_STATE = "trainer_state.json"
_OTHER_INDEXES = {MANIFEST, _TRAINER_STATE, "_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"}
_UNSUPPORTED = re.compile(r"(?i).+\.(pkl|pickle|msgpack|h5|keras|eqx)")
_ONE_OF_MANY = re.compile(r"(?i)rank|shard|-of-|^\D*0+\D*$")
_SEARCHED = 32  # sub-folders, at most, that are looked into


class Foreign(NamedTuple):
    """`name` is that of a file or folder in the run's. `fault` says why it is not complete."""

    number: int
    name: str
    fault: str = ""


def step_number(name: str) -> int | None:
    """The step that a name such as `checkpoint-500` or `step_500.pt` stands for."""
    return int(match[1]) if (match := _STEP.fullmatch(name)) else None


def find_foreign(folder: Folder, names: Iterable[str]) -> list[Foreign]:
    """Those of `names` that are named like a step, and hold what looks like a checkpoint."""
    named = sorted((number, name) for name in names if (number := step_number(name)) is not None)
    found, is_trainers = [], False
    for number, name in named:
        child = folder.child(name)
        inside = _names(child)
        if inside is None:
            if _WEIGHTS.fullmatch(name) or _is_checkpoint_file(child):
                found.append(Foreign(number, name))
        elif find_markers(inside) and MANIFEST not in inside:
            continue  # a save of ours that has not finished
        elif _holds_checkpoint(child, inside):
            is_trainers |= _TRAINER_STATE in inside
            found.append(Foreign(number, name, _fault(child, inside, is_trainers)))
    return found


def open_foreign(path: str) -> Checkpoint:
    """Open a step with all of its state, where `open` would give only weights or want a file."""
    folder = locate(path)
    names = _names(folder) or []
    if MANIFEST in names or is_dcp(names):
        return open(path)
    if trainer := late.module("bridges.formats.trainer").read(folder, names):
        return Checkpoint(trainer.tree, folder.url, trainer.metadata, format=trainer.format)
    files = list(filter(_WEIGHTS.fullmatch, names))
    if len(files) == 1 and not _ONE_OF_MANY.search(files[0]):
        return open(f"{path}/{files[0]}")
    return open(path)


def is_dcp(names: Iterable[str]) -> bool:
    return any(map(_DCP_INDEX.fullmatch, names))


def other_checkpoints(folder: Folder, names: list[str]) -> list[str]:
    """Those of `names` that look like checkpoints, or like folders of them, whatever their name."""
    found = [name for name in names if _is_part(name) or _UNSUPPORTED.fullmatch(name)]
    for name in [name for name in names if name not in found][:_SEARCHED]:
        with suppress(PermissionError):
            child = folder.child(name)
            inside = _names(child) or []
            if any(map(_UNSUPPORTED.fullmatch, inside)) or _holds_checkpoint(child, inside):
                found.append(name)
    return found


def _names(folder: Folder) -> list[str] | None:
    try:
        return folder.names()
    except NotADirectoryError:
        return None


def _is_part(name: str) -> bool:
    is_index = name in _OTHER_INDEXES or name.endswith(".index.json") or is_dcp([name])
    return is_index or name.endswith(".distcp") or bool(_WEIGHTS.fullmatch(name))


def _holds_checkpoint(folder: Folder, names: list[str]) -> bool:
    """Some tools give each part of the state a sub-folder."""
    below = [name for name in names if generation_of(name) is None][:_SEARCHED]
    inner = (inner for name in below for inner in _names(folder.child(name)) or ())
    return any(map(_is_part, names)) or any(map(_is_part, inner))


def _is_checkpoint_file(file: Folder) -> bool:
    try:
        return late.module("bridges.formats").open_path(file.address) is not None
    except StateTreeError:
        return False


def _fault(folder: Folder, names: list[str], is_trainers: bool) -> str:
    """Each tool writes one file last."""
    if any(name.endswith(".distcp") for name in names) and not is_dcp(names):
        return f"{folder} has no .metadata: its save was stopped, or a copy left that file out."
    is_trainers |= {"training_args.bin", "optimizer.pt"} <= set(names)
    if is_trainers and not {_TRAINER_STATE, MANIFEST} & set(names) and not is_dcp(names):
        return f"{folder} has no {_TRAINER_STATE}, which the Trainer writes last."
    return ""
