"""Optimizers: their state by parameter name, read and put back without a step or a cast.

A class's own `state_dict` and `load_state_dict` run where it has them. `Optimizer`'s do not: that
loader casts every tensor to its parameter's dtype, and garbles strings.
"""

import warnings
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import replace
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
    is_array,
    local,
    require_kind,
    text,
    walk,
)

from ..layouts import PARTIAL
from . import lowbit, ownership, partials, placing
from .contents import (
    Contents,
    from_attributes,
    from_state_dict,
    has_own,
    inner_optimizers,
    is_stock,
    layers,
    place_steps,
    set_attributes,
    staying_linked,
    to_state_dict,
    without_casts,
)
from .dtensors import device_of, is_dtensor_type, local_tensor
from .holders import WholeOptimizer, offloaded_copies, refresh
from .match_optimizer import match_optimizer
from .parameters import NamedParameter, in_model_order, name_parameters, spec_of
from .roles import STEP, Entry, Role, shard_rule
from .tensors import torch_dtype


class Optimizer(SelfMatching):
    """An optimizer whose `contents` can be keyed by parameter name."""

    state: OptimizerState
    has_owners = True  # whether only the optimizer's own code knows which ranks step a parameter

    @classmethod
    def open(cls, optimizer: TorchOptimizer, owners: Owners) -> Live:
        """By parameter name; or as an object, if its state is not where PyTorch keeps it."""
        if (saver := _saver(optimizer)) is None:
            return cls(optimizer, owners, from_attributes(optimizer))
        own, state = saver.state_dict(), getattr(optimizer, "state", None)
        shows_all = all(inner.state is state for inner in inner_optimizers(saver).values())
        if shows_all and (contents := from_state_dict(optimizer, own)):
            return cls(optimizer, owners, contents)
        return WholeOptimizer(saver, own)

    def __init__(
        self,
        optimizer: TorchOptimizer,
        owners: Owners,
        contents: Contents,
        param_groups: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """`param_groups` are those of all ranks, if the optimizer has only this rank's."""
        self.optimizer, self.layers = optimizer, layers(optimizer)
        self.core = self.layers[-1]  # under any wrappers that only pass calls on
        self.is_stock = all(map(is_stock, self.layers))
        self.loader = next((o for o in self.layers if has_own(o, "load_state_dict")), None)
        # A class's own loader may clear the tensors that it holds before it reads the saved ones.
        self.fills_in_place = self.is_stock or not has_own(self.core, "load_state_dict")
        param_groups = param_groups or optimizer.param_groups
        self.parameters = parameters = [p for group in param_groups for p in group["params"]]
        if any(map(torch.nn.parameter.is_lazy, parameters)):
            raise TypeError(
                f"This {type(optimizer).__name__} has parameters of a lazy module, which have no "
                "shape yet. Run a forward pass first, or restore the model alone first."
            )
        self.sharded = [p for p in parameters if is_dtensor_type(type(p))]
        self.contents = contents if self.is_stock else self._changed(contents, partials.take_apart)
        if lowbit.is_low_bit_optimizer(self.core):
            lowbit.read_tables(local_tensor(x) for _, x in walk(list(contents.entries.values())))
        self.named, prefixes = name_parameters(parameters, owners())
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
            for group in param_groups
        ]
        groups = [
            options | {"params": [one.name for one in members]}
            for options, members in zip(self.contents.options, self.groups, strict=True)
        ]
        rest: dict[Any, Any] = {"param_groups": groups}
        if self.contents.other:
            rest["other"] = self.contents.other
        # SAM and its like step through an optimizer whose state their own state dict leaves out.
        inner = (pair for each in self.layers for pair in inner_optimizers(each).items())
        if hidden := {k: o for k, o in inner if getattr(o, "state", ()) is not optimizer.state}:
            rest["inner"] = hidden
        rest |= self.contents.extra
        meta = _describe(optimizer if contents.extra else self.core, self.named.keys(), owners())
        meta["owners"] = prefixes
        if contents.keys is not None:
            meta["state_dict"] = "converted" if contents.is_converted else "own"
        self.setup: dict[str, Any] = {}
        self.restored: dict[ownership.Key, str] = {}  # what `match` found of each entry's use here
        self.copies = [] if self.is_stock else offloaded_copies(optimizer, parameters)
        if not self.is_stock:
            meta |= self._note_layouts(entries, notes, rest)
            if self.has_owners and not self.sharded:
                self.setup = ownership.setup_of(meta["class"], (g["params"] for g in groups))
                self._note_statuses(notes)
        self.state = OptimizerState({"state": Group(entries, self.setup, notes), **rest}, meta)
        self.state._elsewhere = frozenset(n for n, one in self.by_name.items() if not one.holds)

    def _changed(self, contents: Contents, change: Any, *arguments: Any) -> Contents:
        """`contents`, after `change(tree, *arguments)` of all its parts if it is over DTensors."""
        if not self.sharded:
            return contents
        entries = {p: change(entry, *arguments) for p, entry in contents.entries.items()}
        rest = change([contents.other, contents.options, contents.extra], *arguments)
        return replace(contents, entries=entries, other=rest[0], options=rest[1], extra=rest[2])

    def _note_layouts(
        self, entries: Mapping[Any, Any], notes: Mapping[Any, dict[str, Any]], rest: Any
    ) -> dict[str, Any]:
        """Add to each parameter's note; and give the layouts in the `rest`, for the meta."""
        found: list[tuple[Path, Any, torch.Tensor | None]] = [
            (at, leaf, self.by_name[at[1]].parameter)
            for at, leaf in placing.arrays({"state": entries})
        ]
        found += [(at, leaf, None) for at, leaf in placing.arrays(rest)]
        # The notes of all ranks are joined, and the offsets of shards would differ between them.
        layouts = placing.layouts_of(found, with_views=self.has_owners and not self.sharded)
        by_name: dict[Hashable, dict[Path, placing.Layout]] = {}
        for at in [at for at in layouts if at[0] == "state"]:
            by_name.setdefault(at[1], {})[at[2:]] = layouts.pop(at)
        for name, mine in by_name.items():
            notes[name] |= placing.as_tables(mine)
        return placing.as_tables(layouts)

    def _note_statuses(self, notes: Mapping[Any, dict[str, Any]]) -> None:
        statuses = ownership.statuses(self.core, self.contents.entries) if self.setup else {}
        for (parameter, key), status in statuses.items():
            notes[self.named[parameter][0].name].setdefault("held", {})[key] = status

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
        entry = self.contents.entries.get(named.parameter, {})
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
        current: Any = len(key) == 1 and self.contents.entries.get(parameter, {}).get(key[0])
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
        current = current if self.fills_in_place else None
        if not lowbit.is_low_bit_optimizer(self.core):
            return current if _is_reusable(current, parameter, spec) else _moment(parameter, spec)
        if torch.is_tensor(current):
            return current
        return lowbit.new_moment(self.core, _with_data(parameter), key[0])

    def put(self, state: OptimizerState) -> TorchOptimizer:
        optimizer, contents = self.optimizer, self._contents_of(state)
        saver, form = _saver(optimizer), state.meta.get("state_dict")
        # A class whose state dict has narrower floats than it keeps may rely on PyTorch's cast.
        widen = form == "converted" or bool(saver and "class" not in state.meta)
        if saver and not form and state.meta.get("class") == self.state.meta["class"]:
            # Earlier releases saved the state as the class keeps it, not as its loader takes it.
            set_attributes(self.core, contents)
            self._load(saver.state_dict() | contents.extra, widen=False)
            set_attributes(self.core, contents)
        elif widen or self.loader:
            self._load(to_state_dict(optimizer, contents), widen)
        else:
            set_attributes(self.core, contents)
        place_steps(self.core)
        if self.setup:
            now = from_state_dict(optimizer, saver.state_dict()) if saver else None
            ownership.remember(
                self.core, (now or from_attributes(optimizer)).entries, self.restored
            )
        unnamed = (one.parameter for name, one in self.by_name.items() if type(name) is int)
        if self.has_model and any(local_tensor(parameter).is_meta for parameter in unnamed):
            warnings.warn(
                f"This {type(optimizer).__name__} has meta parameters that are not the model's, so "
                "it will not train them. to_empty makes new ones: leave that call out, or build "
                "the optimizer after it.",
                stacklevel=2,
            )
        return optimizer

    def _load(self, state_dict: dict[Any, Any], widen: bool) -> None:
        with staying_linked(self.optimizer), without_casts(self.optimizer, widen):
            (self.loader or self.core).load_state_dict(state_dict)

    def _contents_of(self, state: OptimizerState) -> Contents:
        options = [dict(saved) for saved in state["param_groups"]]
        other_class = state.meta.get("class") != self.state.meta["class"]
        if other_class or lowbit.is_low_bit_optimizer(self.core):
            for built, saved in zip(self.contents.options, options, strict=True):
                if "lr" in built:
                    saved["lr"] = _as_type_of(built["lr"], saved["lr"])
        known = "state", "param_groups", "other", "inner"
        extra = {k: v for k, v in state.items() if k not in known or k in self.contents.extra}
        other = {} if "other" in extra else dict(state.get("other", {}))
        entries = self.by_parameter(state["state"])
        contents = Contents(entries, other, options, extra, self.contents.keys)
        return contents if self.is_stock else self._changed(contents, partials.join, self.sharded)

    def after_restore(self) -> None:
        refresh(self.copies)


def _saver(optimizer: TorchOptimizer) -> TorchOptimizer | None:
    return next((each for each in layers(optimizer) if has_own(each, "state_dict")), None)


def _describe(
    optimizer: TorchOptimizer, ours: Set[int], owners: Sequence[tuple[Path, Any]]
) -> dict[str, Any]:
    """An optimizer's meta. Only torch.optim's own classes, which are known, have an "algorithm"."""
    kind = type(optimizer)
    options = set(map(str, getattr(optimizer, "defaults", ()))) - {"differentiable"}
    meta: dict[str, Any] = {"class": kind.__name__, "options": sorted(options)}
    if is_stock(optimizer):
        meta["algorithm"] = "Adam" if kind is torch.optim.AdamW else kind.__name__
    if isinstance(optimizer, torch.optim.LBFGS):
        meta["ordered"] = True
    for _, owner in owners:
        if isinstance(owner, ModelState) and owner.meta.get("replicated"):
            if any(id(member.parameter) in ours for member in owner.members.values()):
                meta["replicated"] = True
    return meta


def _note(named: NamedParameter, entry: Entry) -> dict[str, Any]:
    """What a restore must know of a parameter, and the role of each array of its state."""
    spec = named.spec
    note: dict[str, Any] = {"shape": list(spec.shape), "dtype": dtype_name(spec.dtype), "roles": {}}
    for key, leaf in walk(entry, is_array):
        if not is_array(leaf) or PARTIAL in key:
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
