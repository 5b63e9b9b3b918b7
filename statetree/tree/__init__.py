"""Pure functions over trees, in memory and lazy alike. None of them changes its arguments."""

from .functions import (
    at,
    combine,
    flatten,
    glob,
    leaves,
    map,
    map_with_path,
    merge,
    partition,
    reduce,
    rename,
    select,
    unflatten,
)

__all__ = [
    "at",
    "combine",
    "flatten",
    "glob",
    "leaves",
    "map",
    "map_with_path",
    "merge",
    "partition",
    "reduce",
    "rename",
    "select",
    "unflatten",
]
