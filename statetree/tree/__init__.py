"""Pure functions over trees, in memory and lazy alike. None of them changes its arguments."""

from .functions import (
    at,
    combine,
    glob,
    map,
    map_with_path,
    partition,
    rename,
    select,
)

__all__ = ["at", "combine", "glob", "map", "map_with_path", "partition", "rename", "select"]
