"""The one late-bound lookup, and so the only exception to the order of imports.

The core reaches the bridges through it, and values reach the code that displays them. A bridge is
imported only once its framework has been: nothing here loads torch or JAX unasked.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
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


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with the module `name` once its package is imported: now, if it has been."""

    def run() -> None:
        try:
            callback(import_module(name))
        except Exception as error:  # it must not break the import of someone else's package
            warnings.warn(f"statetree could not register with {name}: {error!r}", stacklevel=2)

    package = name.partition(".")[0]
    if sys.modules.get(package):
        return run()
    _WATCHER.waiting.setdefault(package, []).append(run)
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


class _ImportWatcher:
    """An import hook. It finds nothing itself, and only learns when a package has been loaded."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], None]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for finder in (
            sys.meta_path[sys.meta_path.index(self) + 1 :] if name in self.waiting else ()
        ):
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                spec.loader = spec.loader and _WatchedLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _WatchedLoader:
    """Stands in for a package's loader until that runs. A mere `find_spec` never runs it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for run in _WATCHER.waiting.pop(module.__name__, ()):
            run()


_WATCHER = _ImportWatcher()
