"""Optimizers: their state by parameter name, read and put back without a step or a cast.

`Optimizer.load_state_dict` is not used for the state, because it casts every tensor to its
parameter's dtype and garbles strings.
"""

import warnings
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any

import torch
from torch.optim import Optimizer as TorchOptimizer

from statetree.extend import (
    Group,
    Live,
    Matcher,
    ModelState,
    OptimizerState,
    Owners,
    Path,
    SelfMatching,
    Shard,
    Spec,
    Step,
    dtype_name,
    identity,
    in_place,
    is_array,
    local,
    require_kind,
    text,
    walk,
)

from . import lowbit
from .dtensors import device_of, is_dtensor_type, local_tensor
from .match_optimizer import match_optimizer
from .parameters import NamedParameter, in_model_order, name_parameters, spec_of
from .roles import STEP, Entry, Role, shard_rule
from .tensors import torch_dtype


class Optimizer(SelfMatching):
    """`extra` holds the keys that a subclass adds to its state dict."""

    state: OptimizerState

    @classmethod
    def open(cls, optimizer: TorchOptimizer, owners: Owners) -> Live:
        """By parameter name; or as an object, if its state is not where PyTorch keeps it."""
        state = getattr(optimizer, "state", None)
        inner = _inner(optimizer).values()
        extra = {}
        if type(optimizer).state_dict is not TorchOptimizer.state_dict:
            own = optimizer.state_dict()
            is_usual = isinstance(own, dict) and {"state", "param_groups"} <= own.keys()
            if not is_usual or state is None or any(other.state is not state for other in inner):
                return in_place(optimizer, own, optimizer.load_state_dict)
            extra = {
                key: value for key, value in own.items() if key not in ("state", "param_groups")
            }
        for other in () if extra else inner:
            if _shares(other, optimizer):
                return cls.open(other, owners)  # a wrapper that only passes calls on
        return cls(optimizer, owners, extra)

    def __init__(
        self, optimizer: TorchOptimizer, owners: Owners, extra: Mapping[str, Any] | None = None
    ) -> None:
        self.optimizer, self.extra = optimizer, dict(extra or {})
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if any(map(torch.nn.parameter.is_lazy, parameters)):
            raise TypeError(
                f"This {type(optimizer).__name__} has parameters of a lazy module, which have no "
                "shape yet. Run a forward pass first, or restore the model alone first."
            )
        if lowbit.is_low_bit_optimizer(optimizer):
            lowbit.read_tables(local_tensor(x) for _, x in walk(list(optimizer.state.values())))
        self.named, prefixes = name_parameters(parameters, owners())
        # The optimizer whose upgrades apply: the one that a wrapper shares its state with, if any.
        self.core = next(
            (o for o in _inner(optimizer).values() if _shares(o, optimizer)), optimizer
        )
        models = [owner for _, owner in owners() if isinstance(owner, ModelState)]
        self.has_model = bool(models)
        self.by_name = {one.name: one for p in parameters for one in self.named[id(p)]}
        entries, notes = {}, {}
        for name, one in self.by_name.items():
            one.holds = self.holds(one)
            if entry := self.entry(one):
                entries[name], notes[name] = entry, _note(one, entry)
        self.groups = [
            in_model_order((self.named[id(p)] for p in group["params"]), models)
            for group in optimizer.param_groups
        ]
        groups = [
            {key: value for key, value in group.items() if key != "param_names"}
            | {"params": [one.name for one in members]}
            for group, members in zip(optimizer.param_groups, self.groups, strict=True)
        ]
        parts = {"state": Group(entries, notes=notes), "param_groups": groups}
        if other := _other_state(optimizer, self.named.keys()):
            parts["other"] = other
        # SAM and its like step through an optimizer whose state their own state dict leaves out.
        if inner := {k: o for k, o in _inner(optimizer).items() if o.state is not optimizer.state}:
            parts["inner"] = inner
        meta = _describe(optimizer, self.named.keys(), owners()) | {"owners": prefixes}
        self.state = OptimizerState(parts | self.extra, meta)
        self.state._elsewhere = frozenset(n for n, one in self.by_name.items() if not one.holds)

    def match(self, matcher: Matcher, source: Any, path: Path) -> Step | None:
        return match_optimizer(matcher, self, source, path)

    # A bridge whose parameters are not the model's own tensors overrides these five.

    def refuses(self, entries: Mapping[Hashable, Entry]) -> dict[Hashable, str]:
        """The parameters whose saved `entries` this optimizer cannot take, each with the reason."""
        return {}

    def holds(self, named: NamedParameter) -> bool:
        return True

    def entry(self, named: NamedParameter) -> dict[Any, Any]:
        """The state of one named parameter, in terms of its global shape."""
        entry = self.optimizer.state.get(named.parameter, {})
        if not isinstance(entry, Mapping):
            raise TypeError(
                f"{type(self.optimizer).__name__} keeps a {type(entry).__name__} as the state of "
                f"{named.name}, where a dict belongs."
            )
        return dict(entry)

    def by_parameter(self, entries: Mapping[Hashable, dict[Any, Any]]) -> dict[Any, dict[Any, Any]]:
        """The reverse of `entry`, for all parameters at once."""
        return {self.by_name[name].parameter: entry for name, entry in entries.items()}

    def make(self, named: NamedParameter, key: Path, spec: Spec, role: Role, kind: str) -> Any:
        """The array to fill for the entry at `key` of a parameter's state; None to load it whole.

        `kind` is that of the array when it was saved. The live entry may be handed out.
        """
        parameter = named.parameter
        current: Any = len(key) == 1 and (self.optimizer.state.get(parameter) or {}).get(key[0])
        if kind != "torch" and not torch.is_tensor(current):
            return None
        with torch.inference_mode(False):  # or the next step could not change it
            if role == "elementwise":
                return self._moment(parameter, key, spec, current)
            if is_dtensor_type(type(current)) and tuple(current.shape) == spec.shape:
                return require_kind(current).empty(spec, current)
            device = torch.device("cpu") if key == STEP else device_of(parameter)
            return torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=device)

    def _moment(self, parameter: torch.Tensor, key: Path, spec: Spec, current: Any) -> Any:
        if not lowbit.is_low_bit_optimizer(self.optimizer):
            return current if _is_reusable(current, parameter, spec) else _moment(parameter, spec)
        if torch.is_tensor(current):
            return current
        return lowbit.new_moment(self.optimizer, _with_data(parameter), key[0])

    def put(self, state: OptimizerState) -> TorchOptimizer:
        optimizer, entries = self.optimizer, self.by_parameter(state["state"])
        self._set(state, entries)
        if self.extra or type(optimizer).load_state_dict is not TorchOptimizer.load_state_dict:
            # A subclass's own loading code sees the saved state; then what that cast is set anew.
            extra = {key: state[key] for key in self.extra}
            optimizer.load_state_dict(optimizer.state_dict() | extra)
            self._set(state, entries)
        unnamed = (one.parameter for name, one in self.by_name.items() if type(name) is int)
        if self.has_model and any(local_tensor(parameter).is_meta for parameter in unnamed):
            warnings.warn(
                f"This {type(optimizer).__name__} has meta parameters that are not the model's, so "
                "it will not train them. to_empty makes new ones: leave that call out, or build "
                "the optimizer after it.",
                stacklevel=2,
            )
        return optimizer

    def _set(self, state: OptimizerState, entries: Mapping[Any, dict[Any, Any]]) -> None:
        optimizer = self.optimizer
        groups, live = optimizer.param_groups, optimizer.state
        other_class = state.meta.get("class") != type(optimizer).__name__
        for group, saved in zip(groups, state["param_groups"], strict=True):
            options = {key: value for key, value in saved.items() if key != "params"}
            if "lr" in group and (other_class or lowbit.is_low_bit_optimizer(optimizer)):
                options["lr"] = _as_type_of(group["lr"], options["lr"])
            group.update(options)
        live.clear()
        live.update({key: dict(entry) for key, entry in entries.items()})
        live.update(state.get("other", {}))
        # The optimizer's own upgrades, such as an old int `step`, live in __setstate__.
        self.core.__setstate__({"state": live, "param_groups": groups})
        _place_steps(optimizer)


def _describe(
    optimizer: TorchOptimizer, ours: Set[int], owners: Sequence[tuple[Path, Any]]
) -> dict[str, Any]:
    """An optimizer's meta. Only torch.optim's own classes, which are known, have an "algorithm"."""
    kind = type(optimizer)
    options = set(map(str, getattr(optimizer, "defaults", ()))) - {"differentiable"}
    meta: dict[str, Any] = {"class": kind.__name__, "options": sorted(options)}
    if kind.__module__.startswith("torch.optim."):
        meta["algorithm"] = "Adam" if kind is torch.optim.AdamW else kind.__name__
    if isinstance(optimizer, torch.optim.LBFGS):
        meta["ordered"] = True
    for _, owner in owners:
        if isinstance(owner, ModelState) and owner.meta.get("replicated"):
            if any(id(member.parameter) in ours for member in owner.members.values()):
                meta["replicated"] = True
    return meta


def _other_state(optimizer: TorchOptimizer, ours: Set[int]) -> dict[Any, Any]:
    """The state under keys that are not parameters."""
    other: dict[Any, Any] = {}
    for key, value in optimizer.state.items():
        if not torch.is_tensor(key):
            other[key] = value
        elif id(key) not in ours and value:
            name = type(optimizer).__name__
            raise ValueError(f"{name} has state for a tensor that is in none of its groups.")
    return other


def _place_steps(optimizer: TorchOptimizer) -> None:
    """Fused and capturable steps count on the device. Those options are the saved ones by now."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") or group.get("capturable") else ():
            entry = optimizer.state.get(parameter) or {}
            if torch.is_tensor(entry.get("step")):
                device = device_of(parameter)
                entry["step"] = entry["step"].to(device, non_blocking=device.type != "cpu")


def _note(named: NamedParameter, entry: Entry) -> dict[str, Any]:
    """What a restore must know of a parameter, and the role of each array of its state."""
    spec = named.spec
    note: dict[str, Any] = {"shape": list(spec.shape), "dtype": dtype_name(spec.dtype), "roles": {}}
    for key, leaf in walk(entry, is_array):
        if not is_array(leaf):
            continue
        shape = tuple(leaf.shape)
        # Whether it is an ordinary array beside a sharded parameter.
        is_whole = (
            bool(spec.sharding) and not isinstance(leaf, Shard) and not spec_of(leaf).sharding
        )
        # Not `is_elementwise`: format 1 records a 0-d parameter's other scalars as elementwise.
        if shape == spec.shape and key != STEP and not is_whole:
            role = "elementwise"
        elif is_whole and shape and shape == tuple(local_tensor(named.parameter).shape):
            role = "local"
        else:
            role = "replicated"
        note["roles"][text(key)] = role
        if is_whole and shape and spec.sharding:  # it may turn out to differ between ranks
            note["sharding"] = shard_rule(spec)
        if (kind := require_kind(local(leaf)).name) != "torch":
            note.setdefault("kinds", {})[text(key)] = kind
    return note


def _with_data(parameter: torch.Tensor) -> torch.Tensor:
    """The parameter or, if it is still on the meta device, a tensor as it is going to be."""
    is_meta = local_tensor(parameter).is_meta
    return _moment(parameter, Spec(parameter.shape, parameter.dtype)) if is_meta else parameter


def _moment(parameter: torch.Tensor, spec: Spec) -> torch.Tensor:
    if is_dtensor_type(type(parameter)):
        return require_kind(parameter).empty(spec, parameter)  # type: ignore[no-any-return]
    dtype, device = torch_dtype(spec.dtype), device_of(parameter)
    if parameter.is_contiguous():
        return torch.empty(parameter.shape, dtype=dtype, device=device)
    # Fused kernels need a moment to have its parameter's strides.
    strides = torch.empty_strided(parameter.shape, parameter.stride(), device="meta")
    return torch.empty_like(strides, dtype=dtype, device=device)


def _is_reusable(current: Any, parameter: torch.Tensor, spec: Spec) -> bool:
    if not (torch.is_tensor(current) and is_array(current)):
        return False
    shares_memory = is_array(parameter) and identity(current)[0] == identity(parameter)[0]
    wanted = Spec(spec.shape, spec.dtype, spec_of(parameter).sharding)
    return spec_of(current) == wanted and not shares_memory


def _as_type_of(built: Any, saved: Any) -> Any:
    """Some optimizers need a tensor for their learning rate, and some a float."""
    if torch.is_tensor(built) == torch.is_tensor(saved):
        return saved
    return torch.full_like(built, saved) if torch.is_tensor(built) else float(saved)


def _inner(optimizer: TorchOptimizer) -> dict[str, TorchOptimizer]:
    return {k: value for k, value in vars(optimizer).items() if isinstance(value, TorchOptimizer)}


def _shares(inner: TorchOptimizer, outer: TorchOptimizer) -> bool:
    return inner.state is getattr(outer, "state", None) and inner.param_groups is outer.param_groups
