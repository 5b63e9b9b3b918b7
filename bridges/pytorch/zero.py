"""`ZeroRedundancyOptimizer` and fairscale's `OSS`: each parameter's state lives whole on one rank.

Both list every parameter in their own groups, and keep the state in an inner optimizer over this
rank's share. The checkpoint is that of the inner optimizer's class over all parameters.
"""

from dataclasses import replace
from typing import Any

from torch.optim import Optimizer as TorchOptimizer

from statetree.extend import OptimizerState, Owners

from .contents import from_attributes, from_state_dict, has_own, options_of
from .optimizers import Optimizer
from .parameters import NamedParameter

_CLASSES = {("torch", "ZeroRedundancyOptimizer"), ("fairscale", "OSS")}
_MEMBERS = "params", "param_names"


def is_zero(obj: object) -> bool:
    return isinstance(obj, TorchOptimizer) and any(
        (kind.__module__.partition(".")[0], kind.__name__) in _CLASSES for kind in type(obj).__mro__
    )


class Zero(Optimizer):
    has_owners = False

    def __init__(self, zero: Any, owners: Owners) -> None:
        inner = getattr(zero, "optim", None)
        if not isinstance(inner, TorchOptimizer):
            raise TypeError(
                f"{type(zero).__name__} with overlap_with_ddp=True cannot be saved or restored: "
                "its state does not exist until DDP has run, and is not a torch.optim optimizer's."
            )
        self.zero = zero
        self.mine = {id(p) for group in inner.param_groups for p in group["params"]}
        own = from_state_dict(inner, inner.state_dict()) if has_own(inner, "state_dict") else None
        options = list(map(options_of, zero.param_groups))
        contents = replace(own or from_attributes(inner), options=options)
        super().__init__(inner, owners, contents, zero.param_groups)

    def holds(self, named: NamedParameter) -> bool:
        return id(named.parameter) in self.mine

    def put(self, state: OptimizerState) -> TorchOptimizer:
        super().put(state)
        for ours, inner in zip(self.zero.param_groups, self.zero.optim.param_groups, strict=True):
            ours.update({key: value for key, value in inner.items() if key not in _MEMBERS})
        return self.zero  # type: ignore[no-any-return]
