"""Optimizers: their state by parameter name, read and put back without a step or a cast.

`Optimizer.load_state_dict` is not used for the state, because it casts every tensor to its
parameter's dtype and garbles strings.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer as TorchOptimizer

from statetree.arrays.held import hold, is_array
from statetree.live import Live, LiveOptimizer, Owners, Slot
from statetree.registry import in_place, require_kind
from statetree.sharding.dtypes import as_dtype, dtype_name
from statetree.sharding.spec import Shard, Spec
from statetree.tree.nodes import walk
from statetree.tree.paths import Path, text
from statetree.tree.states import Group, ModelState, OptimizerState

from . import lowbit
from .dtensors import is_dtensor_type, local_tensor
from .parameters import Named, name_parameters
from .tensors import default_device, torch_dtype


def open_optimizer(optimizer: TorchOptimizer, owners: Owners) -> Live:
    if type(optimizer).state_dict is TorchOptimizer.state_dict:
        return Optimizer(optimizer, owners)
    own = optimizer.state_dict()
    if not (isinstance(own, dict) and {"state", "param_groups"} <= own.keys()):
        return in_place(optimizer, own, optimizer.load_state_dict)
    return Optimizer(
        optimizer, owners, {k: v for k, v in own.items() if k not in ("state", "param_groups")}
    )


class Optimizer(LiveOptimizer):
    """`extra` holds the keys that a subclass adds to its state dict."""

    def __init__(
        self, optimizer: TorchOptimizer, owners: Owners, extra: Mapping[str, Any] | None = None
    ) -> None:
        self.optimizer, self.extra = optimizer, dict(extra or {})
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.named, prefixes = name_parameters(parameters, owners())
        self.places: dict[Hashable, tuple[Any, Named, dict[str, Any]]] = {}
        self.groups, groups = [], []
        entries, notes = {}, {}
        for group in optimizer.param_groups:
            slots = []
            for parameter in group["params"]:
                for named in self.named[id(parameter)]:
                    name = named.names[0]
                    self.places[name] = parameter, named, group
                    slots.append(
                        Slot(
                            tuple(named.names),
                            hold(named.member.leaf, (name,)).spec,
                            self.holds(parameter, named),
                        )
                    )
                    if entry := self.entry(parameter, named):
                        entries[name], notes[name] = entry, _note(slots[-1].spec, parameter, entry)
            self.groups.append(slots)
            groups.append(group | {"params": [slot.names[0] for slot in slots]})
            groups[-1].pop("param_names", None)
        ours = {id(p) for p in parameters}
        other = {key: value for key, value in optimizer.state.items() if not torch.is_tensor(key)}
        if any(
            torch.is_tensor(key) and id(key) not in ours and value
            for key, value in optimizer.state.items()
        ):
            raise ValueError(
                f"{type(optimizer).__name__} has state for a tensor that is in none of its groups."
            )
        meta: dict[str, Any] = {"class": type(optimizer).__name__, "owners": prefixes}
        meta["options"] = sorted(
            set(map(str, getattr(optimizer, "defaults", ()))) - {"differentiable"}
        )
        if isinstance(optimizer, torch.optim.LBFGS):
            meta["ordered"] = True
        if any(
            isinstance(o, ModelState)
            and o.meta.get("replicated")
            and any(id(m.parameter) in ours for m in o.members.values())
            for _, o in owners()
        ):
            meta["replicated"] = True
        parts = {"state": Group(entries, notes=notes), "param_groups": groups}
        self.state = OptimizerState(parts | ({"other": other} if other else {}) | self.extra, meta)

    # A bridge whose parameters are not the model's own tensors overrides these three, and `make`.

    def holds(self, parameter: Any, named: Named) -> bool:
        return True

    def entry(self, parameter: Any, named: Named) -> dict[Any, Any]:
        """The state of one named parameter, in terms of its global shape."""
        return dict(self.optimizer.state.get(parameter) or {})

    def by_parameter(self, entries: Mapping[Hashable, dict[Any, Any]]) -> dict[Any, dict[Any, Any]]:
        """The reverse of `entry`, for all parameters at once."""
        return {self.places[name][0]: entry for name, entry in entries.items()}

    def make(self, slot: Slot, key: Path, spec: Spec, role: str, kind: str) -> Any:
        parameter, _, group = self.places[slot.names[0]]
        current = (self.optimizer.state.get(parameter) or {}).get(key[0]) if len(key) == 1 else None
        if kind != "torch" and not torch.is_tensor(current):
            return None
        if role == "elementwise":
            if lowbit.is_low_bit_optimizer(self.optimizer):
                return (
                    current
                    if torch.is_tensor(current)
                    else lowbit.new_moment(self.optimizer, _with_data(parameter), key[0])
                )
            if _is_reusable(current, parameter, spec):
                return current
            return _moment(parameter, spec)
        if is_dtensor_type(type(current)) and tuple(current.shape) == spec.shape:  # type: ignore[union-attr]
            return require_kind(current).empty(spec, current)
        on_host = key == ("step",) and not (group.get("capturable") or group.get("fused"))
        device = torch.device("cpu") if on_host else _device(parameter)
        return torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=device)

    def put(self, state: OptimizerState) -> TorchOptimizer:
        optimizer = self.optimizer
        groups, live = optimizer.param_groups, optimizer.state
        if self.extra:
            optimizer.load_state_dict(
                optimizer.state_dict() | {key: state[key] for key in self.extra}
            )
        other_class = state.meta.get("class") != type(optimizer).__name__
        for group, saved in zip(groups, state["param_groups"], strict=True):
            options = {key: value for key, value in saved.items() if key != "params"}
            if "lr" in group and (other_class or lowbit.is_low_bit_optimizer(optimizer)):
                options["lr"] = _as_type_of(group["lr"], options["lr"])
            group.update(options)
        entries = self.by_parameter(state["state"])
        live.clear()
        live.update(entries | dict(state.get("other", {})))
        # The optimizer's own upgrades, such as an old int `step`, live in __setstate__.
        optimizer.__setstate__({"state": live, "param_groups": groups})
        return optimizer


def _note(spec: Spec, parameter: Any, entry: dict[Any, Any]) -> dict[str, Any]:
    """What a restore must know of a parameter, and the role of each array of its state."""
    note: dict[str, Any] = {"shape": list(spec.shape), "dtype": dtype_name(spec.dtype), "roles": {}}
    for key, leaf in walk(entry):
        if not is_array(leaf) or getattr(leaf, "is_sparse", False):
            continue
        shape = tuple(leaf.shape)
        is_whole = spec.sharding is not None and not (
            is_dtensor_type(type(leaf)) or isinstance(leaf, Shard)
        )
        if shape == spec.shape and key != ("step",) and not is_whole:
            role = "elementwise"
        else:
            role = (
                "local"
                if is_whole and shape and shape == tuple(local_tensor(parameter).shape)
                else "replicated"
            )
        if is_whole and shape and spec.sharding:  # it may turn out to differ between ranks
            note["sharding"] = spec.sharding.to_json()
        note["roles"][text(key)] = role
    return note


def _device(parameter: Any) -> torch.device:
    if not local_tensor(parameter).is_meta:
        return local_tensor(parameter).device
    return (
        torch.device(parameter.device_mesh.device_type)
        if is_dtensor_type(type(parameter))
        else default_device()
    )


def _with_data(parameter: Any) -> Any:
    """The parameter or, if it is still on the meta device, a tensor as it is going to be."""
    is_meta = local_tensor(parameter).is_meta
    return _moment(parameter, Spec(parameter.shape, parameter.dtype)) if is_meta else parameter


def _moment(parameter: Any, spec: Spec) -> torch.Tensor:
    if is_dtensor_type(type(parameter)):
        return require_kind(parameter).empty(spec, parameter)  # type: ignore[no-any-return]
    # Fused kernels need a moment to have its parameter's strides.
    strides = torch.empty_strided(parameter.shape, parameter.stride(), device="meta")
    return torch.empty_like(strides, dtype=torch_dtype(spec.dtype), device=_device(parameter))


def _is_reusable(current: Any, parameter: Any, spec: Spec) -> bool:
    if not torch.is_tensor(current) or current.is_sparse or as_dtype(current.dtype) != spec.dtype:
        return False
    mine, theirs = hold(current).spec, hold(parameter).spec
    shares_memory = (
        require_kind(current).identity(current)[0] == require_kind(parameter).identity(parameter)[0]
    )
    return (mine.shape, mine.sharding) == (theirs.shape, theirs.sharding) and not shares_memory


def _as_type_of(built: Any, saved: Any) -> Any:
    """Some optimizers need a tensor for their learning rate, and some a float."""
    if torch.is_tensor(built) == torch.is_tensor(saved):
        return saved
    return torch.full_like(built, saved) if torch.is_tensor(built) else float(saved)
