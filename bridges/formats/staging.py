"""Where an export is written, so that it appears whole and replaces only what it was asked to."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from statetree.extend import fsync

_SCRATCH = ".unfinished-export-"


@contextmanager
def new_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`."""
    if path.is_dir():
        raise FileExistsError(f"{path} is a folder, and this export is one file. Name the file.")
    if path.exists() and not (overwrite and path.is_file()):
        raise FileExistsError(f"{path} already exists. Pass overwrite=True to replace it.")
    with _scratch(path.parent) as scratch:
        yield scratch / path.name
        fsync(scratch / path.name)
        if not overwrite and path.exists():
            raise FileExistsError(f"{path} was created while the export ran, and was left alone.")
        os.replace(scratch / path.name, path)


@contextmanager
def new_folder(
    path: Path, overwrite: bool, ours: re.Pattern[str], companions: re.Pattern[str] | None = None
) -> Iterator[Path]:
    """A folder to write, whose files then take the place of those in `path` that match `ours`.

    No other file is touched. There may be others only beside ours, or beside one of `companions`.
    """

    def old_files() -> list[str]:
        names = sorted(n for n in os.listdir(path) if not n.startswith(_SCRATCH))
        old = list(filter(ours.fullmatch, names))
        if old and not overwrite:
            raise FileExistsError(
                f"{path} already holds {old[0]}. Pass overwrite=True to replace it."
            )
        if names and not old and not (companions and any(map(companions.fullmatch, names))):
            raise FileExistsError(
                f"{path} holds other files ({', '.join(names[:3])}). Export to a new folder."
            )
        return old

    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, and this export is a folder.")
    if path.exists():
        old_files()
    with _scratch(path) as scratch:
        yield scratch
        new = sorted(os.listdir(scratch), key=_is_index)
        for name in new:
            fsync(scratch / name)
        # Readers start from the index: it goes first and comes last, so they never see a mixture.
        for name in sorted(old_files(), key=_is_index, reverse=True):
            os.unlink(path / name)
        for name in new:
            if _is_index(name):
                fsync(path)
            os.replace(scratch / name, path / name)


def _is_index(name: str) -> bool:
    return name.endswith((".metadata", ".index.json"))


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A hidden folder in `parent`. After a failure, no folder that was made for it is left."""
    made = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=parent))
    try:
        yield scratch
        for folder in (parent, *(folder.parent for folder in made)):
            fsync(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
