"""Optimizers and schedulers in one process."""

import copy
import inspect
import warnings

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import statetree as st
from tests.training import (
    adam,
    assert_resumes,
    batch,
    build,
    by_name,
    loss_of,
    mlp,
    snapshot,
    train,
    trained,
)
from tests.trees import assert_same
from tests.versions import torch_from

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLASSES = [
    kind
    for kind in vars(optim).values()
    if inspect.isclass(kind) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
]


def plain():
    return adam(mlp())


def with_optimizer(kind, **options):
    def make():
        if kind is optim.SparseAdam or options.get("sparse"):
            model = nn.Embedding(9, 4, sparse=True)
        else:
            bias = kind.__name__ != "Muon"  # it takes only matrices
            model = nn.Sequential(nn.Linear(4, 4, bias), nn.Tanh(), nn.Linear(4, 4, bias))
        given = {key: copy.deepcopy(value) for key, value in options.items() if key != "sparse"}
        return {"model": model, "optim": kind(model.parameters(), **{"lr": 0.01, **given})}

    return make


def any_loss(state, step):
    if isinstance(state["model"], nn.Embedding):
        return state["model"](torch.tensor([step, 2, 2, 8])).square().mean()
    return loss_of(state, step)


VARIANTS = [
    *((kind, {}) for kind in CLASSES),
    *((k, {"foreach": True}) for k in CLASSES if "foreach" in inspect.signature(k).parameters),
    *((kind, {"fused": True}) for kind in (optim.Adam, optim.AdamW, optim.Adagrad)),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.SGD, {"momentum": 0.9, "fused": True}),
    (optim.SGD, {"momentum": 0.9, "sparse": True}),
    (optim.RMSprop, {"momentum": 0.9, "centered": True}),
    (optim.AdamW, {"amsgrad": True}),
    (optim.Adam, {"lr": torch.tensor(0.01)}),
    (optim.Adam, {"lr": torch.tensor(0.01), "betas": (torch.tensor(0.9), torch.tensor(0.99))}),
    (optim.LBFGS, {"line_search_fn": "strong_wolfe", "max_iter": 3, "history_size": 4}),
]


@pytest.mark.parametrize(
    "kind, options", VARIANTS, ids=["-".join([k.__name__, *o]) for k, o in VARIANTS]
)
def test_every_optimizer_of_torch_resumes(kind, options, path):
    options = {"max_iter": 2, **options} if kind is optim.LBFGS else options
    assert_resumes(with_optimizer(kind, **options), path, loss=any_loss)


def test_a_new_optimizer_gets_all_state_with_no_step_no_gradient_and_no_hook(path):
    old, new, fired = trained(plain), build(plain, 1), []
    st.save(old, path)
    for when in ("step", "state_dict", "load_state_dict"):
        for side in ("pre", "post"):
            getattr(new["optim"], f"register_{when}_{side}_hook")(lambda *_: fired.append(1))
    st.restore(new, path)
    assert not fired
    assert all(p.grad is None for p in new["model"].parameters())
    assert_same(by_name(new), by_name(old))


def test_state_saved_before_the_first_step_restores_to_none_and_then_counts_one(path):
    st.save(build(plain, 0), path)
    used = st.restore(trained(plain), path)
    assert not used["optim"].state
    train(used, [0])
    assert_same(snapshot(used), snapshot(trained(plain, 1)))


def test_gradients_on_the_parameters_stay_as_they_were(path):
    old, new = trained(plain), trained(plain, 1)
    before, grads = (
        snapshot(old),
        [[p.grad.clone() for p in s["model"].parameters()] for s in (old, new)],
    )
    st.save(old, path)
    st.restore(new, path)
    assert_same([[p.grad for p in s["model"].parameters()] for s in (old, new)], grads)
    assert_same([snapshot(old), snapshot(new)], [before, before])


def test_frozen_and_unused_parameters_and_an_empty_group_resume_without_state(path):
    def make():
        model = mlp()
        model[0].weight.requires_grad_(False)
        model.unused = nn.Parameter(torch.randn(3))
        groups = [{"params": model.parameters()}, {"params": [], "lr": 0.5}]
        return {"model": model, "optim": optim.Adam(groups)}

    state = assert_resumes(make, path)
    stateful = [n for n, p in state["model"].named_parameters() if p in state["optim"].state]
    assert stateful == list(st.open(path)["optim"]["state"]) == ["0.bias", "2.weight", "2.bias"]


class Odd(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "name": "odd"})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        self.state["calls"] = self.state.get("calls", 0) + 1
        self.state[7] = {"norms": torch.randn(2)}
        for p in self.param_groups[0]["params"]:
            entry = self.state[p]
            entry.setdefault("history", []).append(p.grad.clone())
            entry["count"] = entry.get("count", torch.tensor(2**40 + 1000)) + 1
            entry["mask"] = (p > 0).to(torch.int64)
            entry["sketch"] = p.grad.float().flatten()[:3].clone()
            entry["moment"] = entry.get("moment", 0) + p.grad.float()
            entry["host"] = p.grad.float().numpy().copy()
            entry.update(step=len(entry["history"]), rate=0.25, nothing=None, mode="warm")
            p -= (entry["moment"] * entry["rate"] + entry["history"][0]).to(p.dtype)
        self.state[7]["norms"] = entry["sketch"][:2] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_custom_state_comes_back_with_its_values_types_and_dtypes(dtype, path):
    def make():
        model = mlp().to(dtype)
        return {"model": model, "optim": Odd(model.parameters())}

    assert_resumes(make, path)
    fresh = st.restore(make(), path)
    assert_same(snapshot(fresh), snapshot(trained(make)))
    assert fresh["optim"].state[fresh["model"][0].bias]["moment"].dtype == torch.float32


def test_step_stays_a_tensor_and_the_optimizer_steps_right_after_a_save(path):
    state = trained(plain)
    st.save(state, path)
    assert_same(st.load(path)["optim"]["state"]["0.bias"]["step"], torch.tensor(3.0))
    assert_same(snapshot(train(state, [3])), snapshot(trained(plain, 4)))


def test_an_int_step_of_an_old_pytorch_loads_and_adam_steps_on_from_it(path):
    old = trained(plain)
    for entry in old["optim"].state.values():
        entry["step"] = int(entry["step"])
    st.save(old, path)
    assert_same(st.load(path)["optim"]["state"]["0.bias"]["step"], 3)
    resumed = train(st.restore(build(plain, 1), path), [3])
    assert_same(snapshot(resumed), snapshot(trained(plain, 4)))


def test_moments_follow_a_parameter_that_changed_its_dtype(path):
    old = trained(plain)
    st.save(old, path)
    new = st.restore(adam(mlp().bfloat16()), path)
    entry, saved = (s["optim"].state[s["model"][0].bias] for s in (new, old))
    assert_same([entry["exp_avg"], entry["step"]], [saved["exp_avg"].bfloat16(), saved["step"]])
    train(new, [3])


def test_state_follows_the_name_when_parameters_of_one_shape_change_places(path):
    def backwards():
        model = mlp()
        return {"model": model, "optim": optim.Adam(list(model.parameters())[::-1], 0.01)}

    assert_resumes(plain, path, into=backwards, view=by_name)


def two_groups(first, rates):
    model = mlp()
    named = dict(model.named_parameters())
    groups = [[p for n, p in named.items() if (n in first) == mine] for mine in (True, False)]
    listed = [{"params": ps, "lr": rate} for ps, rate in zip(groups, rates, strict=True)]
    return {"model": model, "optim": optim.Adam(listed)}


def test_parameters_that_moved_between_groups_are_named_or_keep_their_state(path):
    old = trained(lambda: two_groups({"0.weight", "0.bias"}, (0.1, 0.2)))
    st.save(old, path)
    new = two_groups({"0.weight", "2.bias"}, (0.3, 0.4))
    before = snapshot(new)
    with pytest.raises(
        st.MismatchError, match="saved in parameter group 1, and now in group 0"
    ) as e:
        st.restore(new, path)
    assert sorted(e.value.misshapen) == ["optim/state/0.bias", "optim/state/2.bias"]
    assert_same(snapshot(new), before)
    with pytest.warns(UserWarning, match="optim/state/2.bias"):
        st.restore(new, path, strict=False)
    assert_same(by_name(new), by_name(old))
    assert_same(snapshot(new)["optim"]["param_groups"], before["optim"]["param_groups"])


def test_saved_group_keys_come_back_and_the_others_keep_their_defaults(path):
    old, new = trained(plain), build(plain, 1)
    old["optim"].param_groups[0].update(initial_lr=0.5, lr=0.25)
    del old["optim"].param_groups[0]["maximize"]
    new["optim"].param_groups[0].update(newer="default", maximize=True)
    st.save(old, path)
    group = st.restore(new, path)["optim"].param_groups[0]
    assert [group[k] for k in ("initial_lr", "lr", "newer", "maximize")] == [
        0.5,
        0.25,
        "default",
        True,
    ]


def test_one_optimizer_over_two_modules_and_a_bare_parameter_resumes(path):
    def make():
        encoder, decoder, scale = mlp(), mlp(), nn.Parameter(torch.randn(()))
        everything = [*encoder.parameters(), *decoder.parameters(), scale]
        return {
            "encoder": encoder,
            "decoder": decoder,
            "scale": scale,
            "optim": optim.NAdam(everything),
        }

    def loss(state, step):
        return (state["decoder"](state["encoder"](batch(step))) * state["scale"]).square().mean()

    assert_resumes(make, path, loss=loss)
    assert {"encoder.0.weight", "decoder.0.weight", "scale"} < set(st.open(path)["optim"]["state"])


def test_two_optimizers_over_one_module_resume(path):
    def make():
        model = mlp()
        first, second = (
            optim.Adam(model[0].parameters()),
            optim.SGD(model[2].parameters(), 0.1, 0.9),
        )
        return {"first": first, "model": model, "second": second}

    assert_resumes(make, path)
    assert list(st.open(path)["second"]["state"]) == ["2.weight", "2.bias"]


def test_a_parameter_found_nowhere_is_keyed_by_position_and_its_shape_is_checked(path):
    old, new = trained(plain), build(plain, 1)
    st.save(old["optim"], path)
    assert list(st.open(path)["state"]) == [0, 1, 2, 3]
    st.restore(new["optim"], path)
    assert_same(snapshot(new)["optim"], snapshot(old)["optim"])
    with pytest.raises(
        st.MismatchError, match=r"state/0 +its exp_avg was saved as float32\[4, 4\]"
    ):
        st.restore(optim.Adam(list(mlp().parameters())[::-1]), path)
    with pytest.raises(st.MismatchError, match="had 4 parameters and now has 2"):
        st.restore(optim.Adam(mlp()[2].parameters()), path, strict=False)


SCHEDULERS = {
    "SequentialLR": lambda o: lr.SequentialLR(
        o, [lr.LinearLR(o, 0.1, total_iters=2), lr.CosineAnnealingLR(o, 5)], [4]
    ),
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [2, 4, 4]),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.1, total_steps=10),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2),
    "LambdaLR": lambda o: lr.LambdaLR(o, lambda step: 1 / (1 + step)),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=3),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
}


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_same_learning_rates_follow_wherever_the_scheduler_stands(name, first, path):
    if not torch_from("2.9"):  # its SequentialLR sets off this warning by itself
        warnings.filterwarnings("ignore", "The epoch parameter in")

    def make():
        state = adam(mlp()) if first else with_optimizer(optim.Adam, lr=torch.tensor(0.01))()
        scheduler = {"sched": SCHEDULERS[name](state["optim"])}
        return scheduler | state if first else state | scheduler

    group = make()["optim"].param_groups[0]
    if name == "SequentialLR" and not first and group["lr"] is group["initial_lr"]:
        pytest.skip("needs a SequentialLR that keeps a tensor lr apart from its initial value")
    assert_resumes(make, path)


def test_a_grad_scaler_resumes(path):
    def make():
        return plain() | {"scaler": torch.amp.GradScaler("cpu", growth_interval=2)}

    def run(state, steps):
        for step in steps:
            state["optim"].zero_grad()
            state["scaler"].scale(loss_of(state, step)).backward()
            state["scaler"].step(state["optim"])
            state["scaler"].update()
        return state

    st.save(run(build(make, 0), range(3)), path)
    resumed = run(st.restore(build(make, 1), path), range(3, 6))
    assert resumed["scaler"].get_scale() == 2.0**19
    assert_same(snapshot(resumed), snapshot(run(build(make, 0), range(6))))


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adamax, optim.RAdam])
def test_the_state_of_another_algorithm_is_refused(kind, path):
    st.save(trained(plain), path)
    with pytest.raises(st.MismatchError, match=f"saved from Adam, whose state {kind.__name__}"):
        st.restore(with_optimizer(kind)(), path)


def test_adamw_takes_the_state_of_adam(path):
    st.save(old := trained(plain), path)
    assert_same(by_name(st.restore(with_optimizer(optim.AdamW)(), path)), by_name(old))


def test_lbfgs_refuses_its_parameters_in_another_order(path):
    st.save(trained(with_optimizer(optim.LBFGS, max_iter=2)), path)
    model = mlp()
    with pytest.raises(st.MismatchError, match="has changed its place"):
        st.restore({"model": model, "optim": optim.LBFGS(list(model.parameters())[::-1])}, path)


class Counting(optim.Adam):
    """Keeps something beside its state, as many optimizers outside PyTorch do."""

    steps = 0

    def step(self, closure):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        return super().step(closure)

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        super().load_state_dict(state)


class Around(optim.Optimizer):
    """Shows the state of an inner optimizer as its own, as Lookahead does."""

    def __init__(self, parameters, lr):
        self.inner = optim.Adam(parameters, lr)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure):
        return self.inner.step(closure)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Deriving(optim.Adam):
    """Works out an attribute from what it has loaded."""

    steps = 0

    def step(self, closure):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        return super().step(closure)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = max((int(entry["step"]) for entry in self.state.values()), default=0)


class Hiding(optim.Optimizer):
    """Steps through an optimizer that its state dict leaves out, as SAM does."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {})
        self.base = optim.Adam(self.param_groups, lr)
        self.param_groups = self.base.param_groups

    def step(self, closure):
        return self.base.step(closure)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


@pytest.mark.parametrize("kind", [Counting, Around, Deriving, Hiding])
def test_an_optimizer_with_state_or_loading_code_of_its_own_resumes(kind, path):
    assert_resumes(with_optimizer(kind), path)


def test_an_optimizer_that_to_empty_has_cut_off_from_its_model_is_warned_of(path):
    st.save(trained(plain), path)
    with torch.device("meta"):
        state = plain()
    state["model"].to_empty(device="cpu")
    with pytest.warns(UserWarning, match="will not train them"):
        st.restore(state, path)


def test_an_optimizer_over_a_lazy_module_says_what_to_do_first(path):
    st.save(adam(nn.Linear(3, 2)), path)
    state = adam(nn.LazyLinear(2))
    with pytest.raises(TypeError, match="restore the model alone first"):
        st.restore(state, path)
    st.restore(state["model"], st.open(path)["model"])
    st.restore(state, path)


def test_one_step_tensor_in_the_source_becomes_one_for_each_parameter():
    old = trained(plain)
    shared = torch.tensor(3.0)
    for entry in old["optim"].state.values():
        entry["step"] = shared
    resumed = train(st.restore(build(plain, 1), st.capture(old)), [3])
    assert_same(snapshot(resumed), snapshot(trained(plain, 4)))


def test_numpy_arrays_that_surgery_put_in_become_tensors(path):
    st.save(old := trained(plain), path)
    edited = st.tree.at(st.open(path), "optim/state/*/*", apply=np.asarray)
    assert_same(snapshot(st.restore(build(plain, 1), edited)), snapshot(old))


def test_state_restored_in_inference_mode_can_be_stepped(path):
    st.save(trained(plain), path)
    new = build(plain, 1)
    with torch.inference_mode():
        st.restore(new, path)
    assert_same(snapshot(train(new, [3])), snapshot(trained(plain, 4)))


def test_a_parameter_that_only_one_optimizer_has_is_a_mismatch_that_skip_ends(path):
    def with_head():
        model = mlp().append(nn.Linear(4, 2))
        return adam(model)

    st.save(old := trained(plain), path)
    with pytest.raises(st.MismatchError) as error:
        st.restore(with_head(), path)
    assert sorted(error.value.missing) == [
        *("model/3.bias", "model/3.weight", "optim/state/3.bias", "optim/state/3.weight")
    ]
    found = by_name(st.restore(with_head(), path, skip="*/3.*"))
    assert found.pop("3.bias")[1] == found.pop("3.weight")[1] == {}
    assert_same(found, by_name(old))
