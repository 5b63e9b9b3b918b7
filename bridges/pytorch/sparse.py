"""Sparse tensors, such as SGD's momentum of a sparse embedding, as a leaf type."""

from typing import Any

import torch

from statetree.extend import Live, LiveObject

NAME = "torch.sparse"


def is_sparse(obj: object) -> bool:
    return isinstance(obj, torch.Tensor) and obj.is_sparse


def take_apart(tensor: torch.Tensor) -> Live:
    # Not coalesced: that would add up duplicates in another order than training does.
    parts = {"indices": tensor._indices(), "values": tensor._values().detach()}
    state = parts | {"shape": tuple(tensor.shape), "coalesced": tensor.is_coalesced()}

    def put(saved: dict[str, Any]) -> torch.Tensor:
        with torch.no_grad():
            return tensor.copy_(make(saved))

    return LiveObject(state, {"class": NAME, "type": NAME}, put)


def make(state: dict[str, Any]) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        state["indices"],
        state["values"],
        state["shape"],
        is_coalesced=state["coalesced"],
        check_invariants=True,
    )
