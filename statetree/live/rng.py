"""`RNG()`: the process's random generators as one leaf of a tree."""

import random
from typing import Any

import numpy as np

from .. import late
from ..sharding.ranks import PerRank
from ..tree.pytrees import register_node


@register_node
class RNG(PerRank):
    """Python's, NumPy's and torch's global generators. Each rank gets its own back.

    At another rank count the generators stay as they are, with a warning.
    """

    warning = "Random generators were saved for {} ranks, so these stay as they are"

    def __init__(self) -> None:
        super().__init__(Generators(), resize="keep")

    def __repr__(self) -> str:
        return "RNG()"


class Generators:
    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        state = {
            "python": (version, np.array(words, np.uint32), gauss),
            "numpy": np.random.get_state(legacy=False),
        }
        bridge = late.torch_bridge()
        return state | (bridge.get_rng() if bridge else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(state["numpy"])
        if "torch" in state and (bridge := late.torch_bridge()):
            bridge.set_rng(state)
