"""The `checkpoint-N` folders of a Trainer's `output_dir`. Only rank 0 looks at them.

statetree's are whole once they have a manifest. The stock Trainer's are read, and never removed.
"""

import json
import logging
import re
import shutil
import warnings
from itertools import count
from pathlib import Path

from statetree.extend import MANIFEST, find_markers, generation_of

from .. import folders

log = logging.getLogger("statetree")

STATE = "trainer_state.json"
_NAME = re.compile(r"checkpoint-(\d+)", re.ASCII)
_STOCK_FILE = re.compile(
    r"(pytorch_|adapter_)?model([-._].*)?\.(safetensors|bin)"
    r"|(adapter_)?config\.json|training_args\.bin|optimizer\.(pt|bin)|trainer_state\.json"
)


def step_folder(output_dir: str, step: int) -> Path:
    return Path(output_dir, f"checkpoint-{step}")


def is_committed(folder: str | Path) -> bool:
    return Path(folder, MANIFEST).is_file()


def choose(output_dir: str, asked: str | bool) -> str | None:
    """The folder to resume from, or None if the run was stopped in its first save.

    `get_last_checkpoint` gives the highest folder even if its save was stopped. So that one, like
    `True`, stands for the highest that is whole.
    """
    if asked is True:
        if not (found := _steps(Path(output_dir))):
            raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")
    else:
        folder = Path(str(asked))
        if _is_whole(folder) or "://" in str(asked):
            return str(asked)
        found = _steps(folder.parent)
        if found[-1:] != [folder]:
            raise _not_whole(folder)
    stopped = []
    while found and not _is_whole(found[-1]):
        stopped.append(found.pop())
    if not found and (strange := [folder for folder in stopped if not _is_begun(folder)]):
        raise _not_whole(strange[0])
    if stopped:
        where = f"resumes from {found[-1]}" if found else "starts from its beginning"
        warn(f"The save to {', '.join(map(str, stopped))} did not finish, so training {where}.")
    return str(found[-1]) if found else None


def make_room(folder: Path) -> None:
    """Create the folder of a save, at once, since subclasses write files of their own into it."""
    if not folders.is_ours(folder) and any(map(_STOCK_FILE.fullmatch, _names(folder))):
        names = (folder.with_name(f"replaced-{n}-{folder.name}") for n in count(1))
        aside = folder.rename(next(name for name in names if not name.exists()))
        warn(f"statetree did not write {folder}, so it has been moved to {aside}, not overwritten.")
    folder.mkdir(parents=True, exist_ok=True)


def remove_stopped(current: Path) -> None:
    """Remove what stopped saves left beside `current`, which may be filling the disk."""
    for folder in _steps(current.parent):
        if folder != current and _is_begun(folder):
            _remove(folder)


def remove_old(newest: Path, limit: int | None, best: str | None) -> None:
    """Keep `limit` of our checkpoints, and `newest` and `best` in any case."""
    if limit is None or limit <= 0:
        return
    ours = list(filter(is_committed, _steps(newest.parent)))
    after = ours.index(newest) + 1
    oldest_first = ours[after:] + ours[:after]  # higher steps are left from an earlier attempt
    kept = {newest.name, Path(best or newest).name}
    for folder in [one for one in oldest_first if one.name not in kept][
        : max(len(ours) - limit, 0)
    ]:
        _remove(folder)


def warn(text: str) -> None:
    log.warning("%s", text)  # logged too, as training scripts often silence warnings
    warnings.warn(text, stacklevel=3)


def _remove(folder: Path) -> None:
    """Callbacks' files go first: left alone by a kill, they would look like a stock checkpoint."""
    if folder.is_symlink():  # to a checkpoint that lives elsewhere
        return
    try:
        for name in _names(folder) if is_committed(folder) else ():
            if name != MANIFEST and generation_of(name) is None and not find_markers([name]):
                file = folder / name
                shutil.rmtree(file) if file.is_dir() and not file.is_symlink() else file.unlink()
        folders.remove(folder)
    except OSError as error:
        log.warning("Could not remove %s: %s", folder, error)


def _steps(output_dir: Path) -> list[Path]:
    named = ((_NAME.fullmatch(name), output_dir / name) for name in _names(output_dir))
    return [path for _, path in sorted((int(m[1]), p) for m, p in named if m and p.is_dir())]


def _names(folder: Path) -> list[str]:
    return [file.name for file in folder.iterdir()] if folder.is_dir() else []


def _is_begun(folder: Path) -> bool:
    """Whether a save of ours has begun there, and not finished."""
    names = _names(folder)
    return not names or (MANIFEST not in names and bool(find_markers(names)))


def _is_whole(folder: Path) -> bool:
    names = _names(folder)
    if MANIFEST in names or find_markers(names):
        return MANIFEST in names
    return read_state(folder) is not None  # the stock Trainer writes it last


def read_state(folder: str | Path) -> dict[str, object] | None:
    try:
        return dict(json.loads(Path(folder, STATE).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def _not_whole(folder: Path) -> FileNotFoundError:
    why = f"it has neither a {MANIFEST} nor a whole {STATE}"
    return FileNotFoundError(
        f"Training cannot resume from {folder}: {why if folder.is_dir() else 'no such folder'}. "
        "Pass resume_from_checkpoint=True for the last whole checkpoint, or None to start afresh."
    )
