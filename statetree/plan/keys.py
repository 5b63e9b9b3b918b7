"""Folder names for the keys of a tree: readable where they can be, and distinct on any disk."""

from collections.abc import Hashable, Iterable
from urllib.parse import quote

_LONGEST_NAME = 120
_LONGEST_KEY = 700  # S3 allows 1,024 bytes, with the user's prefix


def names(keys: Iterable[Hashable]) -> list[str]:
    """One folder name for each of a node's keys.

    Text is percent-encoded. A name that is too long, or that an earlier one has but for case or
    for the key's type, is cut and ends in "~" and the key's position.
    """
    found, taken = [], set()
    for position, key in enumerate(keys):
        name = quote(str(key), safe="", errors="surrogatepass").replace("~", "%7E")
        if name.lower() == "zarr.json" or name.startswith("__"):
            name = f"%{ord(name[0]):02X}{name[1:]}"
        if name.endswith((".", ".__lock")):  # tensorstore keeps the second for itself
            name = f"{name[:-1]}%{ord(name[-1]):02X}"
        name = name or "%"
        if len(name) > _LONGEST_NAME or name.lower() in taken:
            name = f"{name[:_LONGEST_NAME]}~{position}"
        taken.add(name.lower())
        found.append(name)
    return found


def array_key(folders: tuple[str, ...], number: int) -> str:
    """Where the array with this number in the manifest is stored, under the folder of arrays."""
    key = "/".join(folders)
    return key if 0 < len(key) <= _LONGEST_KEY else f"~{number}"
