"""The buffers that no checkpoint holds, such as `inv_freq`, as `from_pretrained` computes them."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from statetree.extend import first_few

from .. import names
from ..tensors import ORDINARY, TENSOR
from .models import hollow, outermost
from .versions import installed


def initialize(tree: names.Modules, device: Callable[[], torch.device]) -> None:
    """Fill those on the meta device. Any other is the user's, and is only checked."""
    for prefix, model in outermost(tree, with_peft=False).items():
        buffers: dict[str, Any] = {
            start + name: tensor
            for start, _, module in names.walk(model)
            for name, tensor in module._buffers.items()
            if name in module._non_persistent_buffers_set and type(tensor) in ORDINARY
        }
        try:
            values = _computed(model, buffers) if buffers else {}
        except Exception as error:  # the restore goes on, and names what is left on meta
            if any(tensor.is_meta for tensor in buffers.values()):
                text = f"transformers {installed()} could not initialize the model's buffers"
                warnings.warn(f"{text} ({type(error).__name__}: {error}).", stacklevel=2)
            continue
        odd = [prefix + k for k, x in values.items() if not _is_meta_or_close(buffers[k], x)]
        for name, value in values.items():
            if buffers[name].is_meta:
                TENSOR.materialize(buffers[name], device())
                with torch.inference_mode(False):
                    buffers[name].detach().copy_(value)
        if odd:
            warnings.warn(
                "These buffers are in no checkpoint, and do not hold what the model's config "
                f"gives: {first_few(odd, 4)}. If to_empty() made them, they are uninitialized: "
                "restore the model while it is still on the meta device.",
                stacklevel=2,
            )


def _computed(model: Any, buffers: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The buffers that the model's own code sets: they come out the same from any start."""
    first = {
        k: x for k, x in _initialized(model, buffers, 0).items() if x.shape == buffers[k].shape
    }
    if all(not buffers[k].is_meta and _is_meta_or_close(buffers[k], x) for k, x in first.items()):
        return {}  # as in most resumes: there is nothing to fill or to report
    second = _initialized(model, buffers, 1)
    return {name: value for name, value in first.items() if torch.equal(value, second[name])}


def _initialized(model: Any, buffers: Mapping[str, Any], start: int) -> dict[str, torch.Tensor]:
    with (
        torch.inference_mode(False),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(start)
        made = {id(x): torch.full(x.shape, start, dtype=x.dtype) for x in buffers.values()}
        twin = hollow(model, made)
        for module in twin.modules():
            module._is_hf_initialized = True
        for name in buffers:  # a buffer may be set by any module above it
            parts = name.split(".")
            for depth in range(len(parts)):
                twin.get_submodule(".".join(parts[:depth]))._is_hf_initialized = False
        twin.initialize_weights()
        return {name: twin.get_buffer(name) for name in buffers}


def _is_meta_or_close(buffer: Any, value: torch.Tensor) -> bool:
    # The model may have been cast to 16 bits and back.
    return buffer.is_meta or torch.allclose(buffer.cpu().to(value.dtype), value, 1e-2, 1e-3)
