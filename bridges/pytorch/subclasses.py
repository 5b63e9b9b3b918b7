"""Wrapper tensor subclasses, such as quantized weights, taken apart by `__tensor_flatten__`.

Only the subclass knows what values its inner tensors stand for. So those and its attributes are
stored as they are, and they restore only into the same class.
"""

import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch

from statetree.extend import LiveObject, bridge_of, encode, is_array, walk

from . import lowbit

NAME = "torch.subclass"


def is_wrapper(obj: Any) -> bool:
    """Whether `obj` is taken apart here. DTensors and low-bit optimizer state are arrays."""
    return _wraps(type(obj)) and not (obj.is_nested or lowbit.is_coded(obj))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _wraps(kind: type) -> bool:
    return (
        hasattr(kind, "__tensor_flatten__")
        and issubclass(kind, torch.Tensor)
        and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        and not any(base.__name__ == "DTensor" for base in kind.__mro__)
    )


class Wrapper(LiveObject):
    def __init__(self, tensor: Any) -> None:
        names, attributes = tensor.__tensor_flatten__()
        _require_storable(attributes, type(tensor))
        state = {
            "class": _name(type(tensor)),
            "shape": tuple(tensor.shape),
            "stride": tuple(tensor.stride()),
            "attributes": attributes,
            "tensors": {name: getattr(tensor, name) for name in names},
        }
        super().__init__(state, {"class": type(tensor).__name__, "type": NAME}, self._become)
        self.tensor = tensor

    def misfit(self, saved: Mapping[Any, Any]) -> str | None:
        found, wanted = _outline(saved), _outline(self.state)
        return None if found == wanted else f"saved {found}, wanted {wanted}"

    def _become(self, saved: dict[str, Any]) -> Any:
        """A wrapper has no storage of its own: it is the attributes of its instance."""
        vars(self.tensor).update(vars(_unflatten(type(self.tensor), saved)))
        return self.tensor


def make(state: dict[str, Any]) -> Any:
    """The tensor, if its class has been imported: a checkpoint never causes an import."""
    for kind in _subclasses(torch.Tensor):
        if _name(kind) == state["class"] and hasattr(kind, "__tensor_unflatten__"):
            return _unflatten(kind, state)
    warnings.warn(
        f"The tensor subclass {state['class']} has not been imported, so a tensor of it is loaded "
        "as a dict of its inner tensors and attributes.",
        stacklevel=2,
    )
    return state


def _unflatten(kind: Any, state: Mapping[str, Any]) -> torch.Tensor:
    tensor: torch.Tensor = kind.__tensor_unflatten__(
        dict(state["tensors"]), state["attributes"], torch.Size(state["shape"]), state["stride"]
    )
    return tensor


def _outline(state: Mapping[Any, Any]) -> str:
    shape = list(state.get("shape", ()))
    return f"a {state.get('class')}{shape} of {', '.join(sorted(state.get('tensors', ())))}"


def _require_storable(attributes: Any, kind: type) -> None:
    for _, leaf in walk(attributes):
        try:
            if not is_array(leaf) and bridge_of(leaf) is None:
                encode(leaf)
        except TypeError:
            name = type(leaf).__name__
            raise TypeError(
                f"The tensor subclass {kind.__name__} keeps a {name} beside its tensors, which "
                f"cannot be stored without pickle. Say how to store it: statetree.register({name}, "
                "get=..., make=...)."
            ) from None


def _name(kind: type) -> str:
    """The class with its top-level package, which tells namesakes apart and survives moves."""
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package.endswith("main__") else f"{package}.{kind.__name__}"


def _subclasses(kind: type[Any]) -> Iterator[type]:
    for subclass in reversed(kind.__subclasses__()):  # of a class defined twice, the later one
        yield subclass
        yield from _subclasses(subclass)
