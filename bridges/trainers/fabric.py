"""Strategies for Lightning Fabric whose `fabric.save` and `fabric.load` use statetree's format.

Each takes the arguments of Fabric's strategy of the same name: `Fabric(strategy=DDPStrategy())`.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import statetree as st
from statetree.extend import PathLike, needs_extra, rebuild

from . import folders
from .plain import load_plain

with needs_extra("lightning"):
    from lightning.fabric.strategies import ddp, fsdp, model_parallel, single_device, strategy

__all__ = [
    "Checkpointing",
    "DDPStrategy",
    "FSDPStrategy",
    "ModelParallelStrategy",
    "SingleDeviceStrategy",
]

if TYPE_CHECKING:
    _Strategy = strategy.Strategy
else:
    _Strategy = object


class Checkpointing(_Strategy):
    """Switches a strategy of your own: `class Mine(Checkpointing, MyStrategy): ...`.

    The state is saved as by `statetree.save`, so `statetree.restore` reads it without Fabric. A
    checkpoint that Fabric wrote is still read by Fabric.
    """

    def save_checkpoint(
        self,
        path: PathLike,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        tree = st.capture(state)
        for key, wanted in (filter or {}).items():
            if isinstance(node := tree[key], Mapping):
                tree[key] = rebuild(node, {k: v for k, v in node.items() if wanted(k, v)})
        folders.save_over(self, tree, path, storage_options)

    def load_checkpoint(
        self, path: PathLike, state: Any = None, strict: bool = True, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """Fill `state`, and return the other entries; models and optimizers among them are lazy.

        Without `state`, everything is read whole.
        """
        first, is_ours = self.broadcast((path, folders.is_ours(path)))
        if not is_ours:
            return super().load_checkpoint(path, state, strict, *args, **kwargs)  # type: ignore[arg-type]
        saved, collective = st.open(first), self.world_size > 1  # type: ignore[attr-defined]
        if state is None or state == {}:
            return load_plain(saved.tree)  # type: ignore[no-any-return]
        if not isinstance(state, Mapping):  # fabric.load_raw
            st.restore(state, saved, strict=strict, collective=collective)
            return {}
        asked = {key: saved[key] for key in saved if key in state}
        st.restore(state, asked, strict=strict, collective=collective)
        rest = {key: saved[key] for key in saved if key not in state}
        large = st.ModelState | st.OptimizerState
        return rest | load_plain({k: v for k, v in rest.items() if not isinstance(v, large)})  # type: ignore[no-any-return]


class SingleDeviceStrategy(Checkpointing, single_device.SingleDeviceStrategy):
    """One device, such as `SingleDeviceStrategy("cuda:0")`."""


class DDPStrategy(Checkpointing, ddp.DDPStrategy):
    """DDP. The ranks share the work of writing."""


class FSDPStrategy(Checkpointing, fsdp.FSDPStrategy):
    """FSDP1. Nothing is gathered, whatever `state_dict_type` says."""


class ModelParallelStrategy(Checkpointing, model_parallel.ModelParallelStrategy):
    """FSDP2 and tensor parallelism. Nothing is gathered."""
