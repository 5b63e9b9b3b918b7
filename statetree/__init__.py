"""Save training state on N ranks, resume on M, and read any slice.

The names in `__all__`, `statetree.tree` and the documented modules of `statetree.bridges` are
public. Every other module is private.
"""

from typing import TYPE_CHECKING, Any

from . import late, tree
from .errors import CorruptError, MismatchError, StateTreeError
from .live.registry import register
from .sharding.mesh import Mesh, P
from .sharding.ranks import PerRank
from .sharding.shardings import BoxSharding, FlatSharding, NamedSharding
from .sharding.spec import Shard, Spec
from .tree.states import ModelState, OptimizerState

if TYPE_CHECKING:
    from .arrays.lazy import LazyArray
    from .live.capture import capture
    from .live.rng import RNG
    from .restoring.export import export
    from .restoring.open import Checkpoint, abstract, open
    from .restoring.restore import load, restore
    from .restoring.verify import verify
    from .run.run import Run
    from .saving.save import save
    from .saving.save_async import save_async
    from .view import plot
    from .view.diff import diff
    from .view.stats import stats

__version__ = "0.2.0"

__all__ = [
    "RNG",
    "BoxSharding",
    "Checkpoint",
    "CorruptError",
    "FlatSharding",
    "LazyArray",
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
    "abstract",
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
    "Checkpoint": "restoring.open",
    "LazyArray": "arrays.lazy",
    "RNG": "live.rng",
    "Run": "run.run",
    "abstract": "restoring.open",
    "capture": "live.capture",
    "diff": "view.diff",
    "export": "restoring.export",
    "load": "restoring.restore",
    "open": "restoring.open",
    "plot": "view.plot",
    "restore": "restoring.restore",
    "save": "saving.save",
    "save_async": "saving.save_async",
    "stats": "view.stats",
    "verify": "restoring.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'statetree' has no attribute {name!r}")
    module = late.module(_LAZY[name])
    found = globals()[name] = module if name == "plot" else getattr(module, name)
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
