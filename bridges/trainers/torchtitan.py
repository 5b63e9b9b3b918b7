"""torchtitan's `CheckpointManager`, with statetree checkpoints.

    config.checkpointer = CheckpointManager.Config(interval=500)

The steps keep torchtitan's names and keys, so its own DCP checkpoints resume from the same folder.
"""

import inspect
import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from statetree.extend import MANIFEST, MismatchError, locate, needs_extra

from .. import dcp
from ..formats.dcp import METADATA
from . import folders

with needs_extra("torchtitan"):
    import torchtitan


def _unsupported(what: object) -> str:
    return (
        f"statetree's CheckpointManager is for torchtitan 0.4, and does not fit torchtitan "
        f"{getattr(torchtitan, '__version__', '')}: {what}. pip install 'statetree[torchtitan]'"
    )


try:
    from torchtitan.components import checkpointer
    from torchtitan.components.checkpointer.base import purge_thread
except ImportError as error:
    raise ImportError(_unsupported(error)) from error

__all__ = ["CheckpointManager"]

# The methods of torchtitan's manager that are overridden or called here, with their arguments.
_METHODS = {
    "dcp_save": "state_dict checkpoint_id async_mode enable_garbage_collection to_hf",
    "_load_checkpoint": "states checkpoint_id from_hf from_quantized",
    "_is_resumable_checkpoint": "checkpoint_dir",
    "_purge_stale_checkpoints": "saving_step staging_dir_prefix",
    "_flattened_model_states_sd": "state_dict",
    "_create_checkpoint_id": "step folder",
    "_parse_step": "dirname",
    "_should_purge": "",
    "_is_purge_exempt": "step",
}
_NEW_DATA = (
    "torchtitan's data loader resumes only at the data-parallel size that saved it. To go on with "
    'the data from its start, set exclude_from_loading=["dataloader"].'
)


class CheckpointManager(checkpointer.CheckpointManager):  # type: ignore[misc]
    """Stands in for torchtitan's manager, and takes the same configuration.

    Both values of `async_mode` that save in the background use `statetree.save_async`.
    `keep_latest_k` counts and removes only statetree's steps. Hugging Face folders are still read
    and written by torchtitan.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(checkpointer.CheckpointManager.Config):  # type: ignore[misc]
        """Builds this manager in place of torchtitan's."""

    def __init__(self, config: Config, **components: Any) -> None:
        _require_methods()
        # torchtitan would make a gloo group for background saves, and a thread that deletes.
        quiet = replace(config, **{"async_mode": "disabled", "keep_latest_k": 0})
        super().__init__(quiet, **components)
        if not hasattr(self, "_storage"):
            raise RuntimeError(_unsupported("its manager has no _storage"))
        locate(self.folder)  # refuses a kind of URL that statetree cannot write to
        self._storage = _Storage()
        if config.async_mode != "disabled":
            self.async_mode = checkpointer.AsyncMode.ASYNC
        self.keep_latest_k = config.keep_latest_k
        if self.keep_latest_k:
            self.purge_queue: queue.Queue[str | None] = queue.Queue()
            work = self.purge_queue, self._storage.remove
            self.purge_thread = threading.Thread(target=purge_thread, args=work, daemon=True)
            self.purge_thread.start()

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: Any,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> Future[None] | None:
        if to_hf:
            arguments = state_dict, checkpoint_id, async_mode, enable_garbage_collection, to_hf
            return super().dcp_save(*arguments)  # type: ignore[no-any-return]
        if async_mode != checkpointer.AsyncMode.DISABLED:
            return dcp.async_save(state_dict, checkpoint_id=checkpoint_id)
        dcp.save(state_dict, checkpoint_id=checkpoint_id)
        return None

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        if from_hf:
            options = {"from_hf": from_hf, "from_quantized": from_quantized}
            super()._load_checkpoint(states, checkpoint_id, **options)
            return
        state_dict = self._flattened_model_states_sd(states)  # the model's keys are at the top
        try:
            dcp.load(state_dict, checkpoint_id=checkpoint_id)
        except (MismatchError, ValueError) as error:
            if "dataloader.dp_rank_" in str(error) or "data-parallel degree" in str(error):
                error.add_note(_NEW_DATA)
            raise
        if checkpointer.MODEL in states:
            states[checkpointer.MODEL].load_state_dict(state_dict)

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        return any(self._storage.isfile(f"{checkpoint_dir}/{n}") for n in (MANIFEST, METADATA))

    def _purge_stale_checkpoints(
        self, *, saving_step: int, staging_dir_prefix: str | None = None
    ) -> None:
        """As torchtitan does before a save, leave room for it among the `keep_latest_k`."""
        if not self._should_purge():
            return
        steps = set(map(self._parse_step, self._storage.listdir(self.folder))) - {None, saving_step}
        paths = {step: self._create_checkpoint_id(step) for step in sorted(steps)}
        ours = [step for step, path in paths.items() if folders.is_ours(path)]
        whole = [step for step in ours if self._storage.isfile(f"{paths[step]}/{MANIFEST}")]
        kept = whole[1 - self.keep_latest_k :]  # torchtitan refuses a keep_latest_k of 1
        for step in ours:
            if step not in kept and not (step in whole and self._is_purge_exempt(step)):
                self.purge_queue.put(paths[step])


class _Storage:
    """torchtitan's `CheckpointStorage`, on the disks and buckets that statetree reaches."""

    def isdir(self, path: str) -> bool:
        try:
            return locate(path).names() is not None
        except NotADirectoryError:
            return False

    def isfile(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return locate(folder).version(name) is not None

    def listdir(self, path: str) -> list[str]:
        return locate(path).names() or []

    def remove(self, path: str) -> None:
        if folders.is_ours(path):  # it may have been queued twice
            folders.remove(path)


def _require_methods() -> None:
    """A method that had moved would leave torchtitan's own code to save, unnoticed."""
    for name, arguments in _METHODS.items():
        method = getattr(checkpointer.CheckpointManager, name, None)
        if method is None or list(inspect.signature(method).parameters)[1:] != arguments.split():
            wanted = f"{name}({', '.join(arguments.split())})"
            raise RuntimeError(_unsupported(f"its manager has no method {wanted}"))
