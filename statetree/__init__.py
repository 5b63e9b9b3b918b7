"""Save training state on N ranks, resume on M, and read any slice.

The names in `__all__`, `statetree.tree` and the documented modules of `statetree.bridges` are
public. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import tree
from .errors import CorruptError, MismatchError, StateTreeError
from .registry import register
from .sharding.mesh import Mesh, P
from .sharding.ranks import PerRank
from .sharding.shardings import BoxSharding, FlatSharding, NamedSharding
from .sharding.spec import Shard, Spec
from .tree.states import ModelState, OptimizerState

if TYPE_CHECKING:
    from .checkpoint.capture import capture
    from .checkpoint.export import export
    from .checkpoint.open import open
    from .checkpoint.restore import load, restore
    from .checkpoint.rng import RNG
    from .checkpoint.run import Run
    from .checkpoint.save import save
    from .checkpoint.save_async import save_async
    from .checkpoint.verify import verify
    from .view import plot
    from .view.diff import diff
    from .view.stats import stats

__version__ = "0.1.0"

__all__ = [
    "RNG",
    "BoxSharding",
    "CorruptError",
    "FlatSharding",
    "Mesh",
    "MismatchError",
    "ModelState",
    "NamedSharding",
    "OptimizerState",
    "P",
    "PerRank",
    "Run",
    "Shard",
    "Spec",
    "StateTreeError",
    "capture",
    "diff",
    "export",
    "load",
    "open",
    "plot",
    "register",
    "restore",
    "save",
    "save_async",
    "stats",
    "tree",
    "verify",
]

# Imported on first use, to keep `import statetree` quick.
_LAZY = {
    "RNG": ".checkpoint.rng",
    "Run": ".checkpoint.run",
    "capture": ".checkpoint.capture",
    "diff": ".view.diff",
    "export": ".checkpoint.export",
    "load": ".checkpoint.restore",
    "open": ".checkpoint.open",
    "plot": ".view.plot",
    "restore": ".checkpoint.restore",
    "save": ".checkpoint.save",
    "save_async": ".checkpoint.save_async",
    "stats": ".view.stats",
    "verify": ".checkpoint.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'statetree' has no attribute {name!r}")
    module = import_module(_LAZY[name], __name__)
    found = globals()[name] = module if name == "plot" else getattr(module, name)
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
