"""A folder that Hugging Face's `Trainer` wrote, such as `checkpoint-500`, as one tree."""

import json
import re
from collections.abc import Collection

from statetree.extend import Folder

from .detect import Found, open_path
from .files import File

_STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
# Under FSDP, accelerate writes the optimizer's file, and gives it another suffix.
_PARTS = {
    "optim": ("optimizer.pt", "optimizer.bin"),
    "scheduler": ("scheduler.pt",),
    "scaler": ("scaler.pt",),
}
_OTHER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin", "pytorch_model_fsdp.bin"


def engine_folder(names: Collection[str]) -> str | None:
    """Where DeepSpeed has put the master weights and the optimizer, if the run used it."""
    found = [name for name in names if re.fullmatch(r"global_step\d+", name)]
    return found[0] if len(found) == 1 else None


def read(folder: Folder, names: Collection[str]) -> Found | None:
    """The parts that the folder has, with the weights as "model"; None if it is no Trainer's."""
    if _STATE not in names and _ARGUMENTS not in names:
        return None

    def first_of(files: tuple[str, ...]) -> Found | None:
        return next((open_path(f"{folder.address}/{f}") for f in files if f in names), None)

    if (inner := engine_folder(names)) and (model := first_of((inner,))):
        tree = dict(model.tree)
    else:
        has_usual = any(name.startswith(("model.", "pytorch_model.")) for name in names)
        model = (None if has_usual else first_of(_OTHER_WEIGHTS)) or open_path(folder.address)
        if model is None:
            raise FileNotFoundError(f"{folder} is a Trainer's checkpoint, but has no weights.")
        tree = {"model": model.tree}
    tree |= {key: found.tree for key, files in _PARTS.items() if (found := first_of(files))}
    if _STATE in names:
        file = File(folder, _STATE)
        with file.parsing("the trainer's state"):
            tree["trainer_state"] = dict(json.loads(file.read(0, file.size)))
    return model._replace(tree=tree)
