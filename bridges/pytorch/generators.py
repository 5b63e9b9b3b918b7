"""torch's global random generators: the CPU's, and that of each device in use."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from .devices import accelerators, in_use


def get_rng() -> dict[str, Any]:
    """torch's generators. "cuda" is the current device's; "cuda_devices" has any others in use."""
    state: dict[str, Any] = {"torch": torch.get_rng_state()}
    for name, module in accelerators():
        if not module.is_initialized():
            continue
        current = module.current_device()
        state[name] = module.get_rng_state(current)
        if others := [index for index in in_use(name, module) if index != current]:
            states = {index: module.get_rng_state(index) for index in others}
            state[f"{name}_devices"] = {"current": current, "others": states}
    return state


def set_rng(state: Mapping[str, Any]) -> None:
    """A rank may have another device now. Then its other devices have moved along with that one."""
    torch.set_rng_state(state["torch"])
    for name, module in accelerators():
        if name not in state or not module.is_available():
            continue
        # This initializes CUDA. Left for later, an earlier `manual_seed` would override the state.
        current = module.current_device()
        module.set_rng_state(state[name], current)
        saved = state.get(f"{name}_devices", {"current": current, "others": {}})
        lost = []
        for index, generator in saved["others"].items():
            if 0 <= (now := index + current - saved["current"]) < module.device_count():
                module.set_rng_state(generator, now)
            else:
                lost.append(f"{name}:{index}")
        if lost:
            warnings.warn(
                f"Random generators were saved for {', '.join(lost)} too, for which this process "
                "has no device.",
                stacklevel=2,
            )
