"""The steps that make a save appear whole or not at all, the same on disks and object stores.

1. A mark is left in the folder. Its name lists the folders of arrays that the save is about to
   write and to replace, so whoever finds a dead save's mark knows what may be cleared.
2. The ranks write a new folder of arrays, and sync it.
3. The manifest is swapped in.
4. The old arrays are removed, and then the mark.
"""

import json
import re
import secrets
import warnings
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from ..errors import CorruptError, Damaged, StateTreeError
from ..format import manifest as manifests
from ..format.manifest import (
    HEAD_BYTES,
    MANIFEST,
    MAX_BYTES,
    SAVE_ID,
    Manifest,
    folder_name,
    generation_of,
)
from ..format.objects import ZARR_JSON
from .folder import Folder

_MARK = re.compile(r"unfinished-[0-9a-f]{32}((?:-\d{1,18})+)", re.ASCII)
_PACK = re.compile(r"packs/\d+/(\d+|index)", re.ASCII)
_OURS = re.compile(rf"arrays[.\d]*/((.+/)?zarr\.json|.+/c(/\d+)+|{_PACK.pattern})", re.ASCII)
_SCRATCH = ".json"  # after a mark's name: the manifest, before it is swapped in

# Folders of arrays that this process gave up while a write was stuck, which may yet land there.
_unsettled: set[tuple[str, int]] = set()


def marks(names: Iterable[str]) -> dict[str, list[int]]:
    """The marks among `names`, each with the generations of arrays that it lists."""
    found = ((name, _MARK.fullmatch(name)) for name in names)
    return {name: [int(n) for n in match[1][1:].split("-")] for name, match in found if match}


class Claim:
    """A folder, taken for one save. If it cannot be: FileExistsError, and nothing changes."""

    def __init__(
        self, folder: Folder, overwrite: bool, progress: Callable[[], None] = lambda: None
    ) -> None:
        self.folder, self.id, self._progress = folder, secrets.token_hex(16), progress
        self._version = folder.version(MANIFEST)
        try:
            names = folder.names()
        except NotADirectoryError:
            raise FileExistsError(
                f"{folder} is a file, or lies under one; a checkpoint is a folder."
            ) from None
        self._fresh, names = names is None, names or []
        self._stale = marks(names)
        self._old = _saved_generations(folder, names, self._stale)
        self._require_ours(names, overwrite)
        dead = {mark: ns for mark, ns in self._stale.items() if folder.holder(mark) == "dead"}
        freed = {n for listed in dead.values() for n in listed} - self._old
        # Even a dead save may have left a rank that still writes, so its folder is not used again,
        # but for the first, where plain Zarr readers look.
        taken = {n for mark, ns in self._stale.items() for n in ns if n or mark not in dead}
        taken |= {n for n in map(generation_of, names) if n is not None} - freed
        taken |= {n for address, n in list(_unsettled) if address == folder.address}
        self.generation = next(n for n in count(max(self._old, default=-1) + 1) if n not in taken)
        self.mark = "-".join(map(str, ["unfinished", self.id, self.generation, *sorted(self._old)]))
        self._started = self.committed = False
        try:
            folder.mark(self.mark)
            self._require_alone()
            self._clear(freed, dead)
        except BaseException:
            self.abandon()
            raise
        self._started = True

    def _require_ours(self, names: list[str], overwrite: bool) -> None:
        folder = self.folder
        if MANIFEST in names or self._old:
            if not (self._old or _has_our_manifest(folder)):
                raise FileExistsError(f"{folder} holds a {MANIFEST} that statetree did not write.")
            if not overwrite:
                raise FileExistsError(
                    f"{folder} already holds a checkpoint. Pass overwrite=True to replace it."
                )
        elif names and not self._stale:
            raise FileExistsError(
                f"{folder} is not a checkpoint, and holds other files ({', '.join(names[:3])}). "
                "statetree never deletes those, even with overwrite=True: save to a new or empty "
                "folder."
            )

    def _require_alone(self) -> None:
        """Of two saves that each leave a mark and then look, at least one sees the other."""
        folder, found = self.folder, marks(self.folder.names() or ())
        if self.mark not in found and sees(folder, self.mark):
            # tensorstore takes a listing that Google Cloud Storage refuses for an empty one.
            raise PermissionError(f"Could not list {folder}, which a save must be allowed to do.")
        others = found.keys() - {self.mark}
        if (
            self.mark not in found
            or others - self._stale.keys()
            or any(folder.holder(mark) == "alive" for mark in others)
            or folder.version(MANIFEST) != self._version
        ):
            raise self._rival()

    def _rival(self) -> FileExistsError:
        return FileExistsError(
            f"Another save is writing to {self.folder}. A folder takes one writing job; with "
            "several processes, initialize torch.distributed or give each its own path."
        )

    def commit(self, manifest: bytes) -> None:
        """Make the save visible. Everything that it wrote must be durable by now."""
        self.folder.stage(self.mark + _SCRATCH, manifest)
        if not sees(self.folder, self.mark):
            raise self._rival()
        self.committed = True  # if the swap fails we cannot tell, and must not clear its arrays
        if not self.folder.swap(MANIFEST, manifest, self._version, self.mark + _SCRATCH):
            self.committed = False
            raise self._rival()
        self._finish({self.generation})

    def remove(self) -> None:
        """Remove the checkpoint that is there, instead of replacing it."""
        self.folder.delete([MANIFEST])
        self._finish(set())
        self.folder.prune()

    def sweep(self) -> None:
        """Clear what dead saves left, and keep the checkpoint that is there."""
        self._finish(self._old)

    def _finish(self, keep: set[int]) -> None:
        listed = {n for generations in self._stale.values() for n in generations}
        try:
            self._clear((self._old | listed) - keep, [*self._stale, self.mark])
        except OSError as error:
            warnings.warn(f"Could not remove the old files of {self.folder}: {error}", stacklevel=2)
        finally:
            self.folder.release(self.mark)

    def abandon(self, writers_stopped: bool = True) -> None:
        """Give up, and clear what was written. The mark stays if more may yet be."""
        if not writers_stopped:
            _unsettled.add((self.folder.address, self.generation))
        try:
            if not self.committed:
                written = {self.generation} if self._started else set()
                self._clear(written - _committed(self.folder), [self.mark] * writers_stopped)
                if self._fresh:
                    self.folder.prune()
        except OSError:
            pass  # the mark tells the next save what to clear
        finally:
            self.folder.release(self.mark)

    def _clear(self, generations: Iterable[int], done: Iterable[str]) -> None:
        for name in map(folder_name, generations):
            keys = [key for key in self.folder.keys(name) if _OURS.fullmatch(key)]
            for at in range(0, len(keys), 500):
                self.folder.delete(keys[at : at + 500])
                self._progress()
            self.folder.prune(name)
        for mark in done:
            self.folder.release(mark)
            self.folder.delete([mark + _SCRATCH, mark])


def sees(folder: Folder, mark: str) -> bool:
    """Whether the mark is in this folder. It is not opened: closing it would drop its lock."""
    if folder.version(mark) is None:
        folder.refresh()
        return folder.version(mark) is not None
    return True


def _committed(folder: Folder) -> set[int]:
    try:
        manifest = read_manifest(folder)
    except StateTreeError:
        return set()
    return set() if manifest is None else {manifest.generation}


def _saved_generations(folder: Folder, names: list[str], stale: dict[str, list[int]]) -> set[int]:
    """The folders of arrays that belong to a checkpoint, even a damaged one, not to a dead save."""
    if MANIFEST in names and (found := _committed(folder)):
        return found
    listed = set() if MANIFEST in names else {n for ns in stale.values() for n in ns}
    generations = {generation_of(name) for name in names} - listed
    return {n for n in generations if n is not None and _is_our_group(folder, folder_name(n))}


def _is_our_group(folder: Folder, name: str) -> bool:
    if "statetree" in _attributes(folder, name):
        return True
    if folder.version(f"{name}/{ZARR_JSON}") is not None:
        return False
    # A copy that was cut short may lack the root's metadata. An array's own says where it belongs.
    keys = [key.removeprefix(f"{name}/") for key in folder.keys(name)]
    nodes = [key.rpartition("/")[0] for key in keys if key.endswith(f"/{ZARR_JSON}")]
    for node in sorted(nodes, key=lambda node: -node.count("/"))[:8]:
        if "statetree" in (said := _attributes(folder, f"{name}/{node}")):
            return said.get("key") == node
    return bool(keys) and all(map(_PACK.fullmatch, keys))


def _attributes(folder: Folder, node: str) -> dict[str, Any]:
    try:
        return dict(json.loads(folder.read(f"{node}/{ZARR_JSON}", 1 << 16) or b"")["attributes"])
    except (Damaged, LookupError, RecursionError, TypeError, ValueError):
        return {}


def has_arrays(folder: Folder, names: Iterable[str]) -> bool:
    """Whether `names` has a folder of arrays, but for one in which only others' files are left."""
    found = (folder.keys(name) for name in names if generation_of(name) is not None)
    return any(not keys or any(map(_OURS.fullmatch, keys)) for keys in found)


def _has_our_manifest(folder: Folder) -> bool:
    head = bytearray(len(manifests.MAGIC))
    try:
        folder.read_into(MANIFEST, 0, [head], None)
    except Damaged:
        return False
    return head == manifests.MAGIC


def read_manifest(folder: Folder) -> Manifest | None:
    """The folder's manifest, or None if it has none."""
    try:
        data = folder.read(MANIFEST, MAX_BYTES)
    except Damaged as fault:
        raise CorruptError(f"The manifest of {folder} is refused: {MANIFEST} {fault}.") from None
    return None if data is None else manifests.decode(data, folder)


def read_save_id(folder: Folder) -> str | None:
    """The id of the save in the folder, or None if there is none. Reads only the file's head."""
    if folder.version(MANIFEST) is None:
        return None
    head = bytearray(HEAD_BYTES)
    folder.read_into(MANIFEST, 0, [head], None)
    if match := SAVE_ID.search(head):
        return match[1].decode()
    raise Damaged("has no id")
