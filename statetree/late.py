"""The one late-bound lookup, and so the only exception to the order of imports.

The core reaches the bridges through it, and values reach the code that displays them. A bridge is
imported only once its framework has been: nothing here loads torch or JAX unasked.
"""

import sys
from functools import cache
from importlib import import_module
from typing import Any

# The bridge of each framework, with its `kind_of(type)`, `KIND`, `BRIDGES` and `MAKERS`.
FRAMEWORKS = {"torch": "bridges.pytorch", "jax": "bridges.jax"}


@cache
def module(name: str) -> Any:
    """A module of statetree, such as "view.html"."""
    return import_module(f"statetree.{name}")


def frameworks() -> list[Any]:
    """The bridges of the frameworks that have been imported."""
    return [module(bridge) for name, bridge in FRAMEWORKS.items() if sys.modules.get(name)]


def torch_bridge() -> Any:
    """The module `bridges.pytorch` if torch has been imported, else None."""
    return module(FRAMEWORKS["torch"]) if sys.modules.get("torch") else None


def synchronize() -> None:
    """Wait for the work that this thread has queued on accelerators."""
    if bridge := torch_bridge():
        bridge.synchronize()
