"""What a Hugging Face Trainer logged, which it keeps in one list for the whole run."""

from typing import Any

LOG = "trainer_state/log_history/"


def logged_at(checkpoint: Any, step: int) -> dict[str, Any]:
    """The values that were logged at this very step, by name; none if no Trainer wrote it."""
    try:
        entries = [e for e in checkpoint["trainer_state"]["log_history"] if e["step"] == step]
        return {name: value for e in entries for name, value in e.items() if name != "step"}
    except (AttributeError, LookupError, TypeError):
        return {}


def best_step(checkpoint: Any) -> Any:
    """The step that the Trainer held to be its best when it wrote `checkpoint`, or None."""
    try:
        return checkpoint["trainer_state"]["best_global_step"]
    except (LookupError, TypeError):
        return None
