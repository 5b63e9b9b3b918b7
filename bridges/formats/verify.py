"""`verify` for other formats: every byte is read, and checked where the format has a checksum."""

from typing import Any

from statetree.extend import CorruptError, shown, walk

from .arrays import Foreign, Unread
from .flat import Unnamed
from .zarr_arrays import ZarrArray


def verify(checkpoint: Any) -> None:
    faults: dict[str, CorruptError] = {}
    sound = set()
    for path, node in walk(checkpoint):
        for _, leaf in walk(node.parts if isinstance(node, Unnamed) else node):
            try:
                if isinstance(leaf, ZarrArray):
                    leaf.check()
                for storage in leaf.storages() if isinstance(leaf, Foreign | Unread) else ():
                    if storage not in sound:
                        storage.check()
                        sound.add(storage)
            except CorruptError as error:
                faults[shown(path)] = error
    if faults:
        lines = [f"  {path}: {error}" for path, error in list(faults.items())[:20]]
        title = f"{len(faults)} of the leaves of {checkpoint.path} cannot be read:"
        raise CorruptError("\n".join([title, *lines]), faults)
