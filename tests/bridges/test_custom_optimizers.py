"""Optimizers that keep, save or load their state in ways that torch's own do not."""

import enum
import io
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim

import statetree as st
from statetree.bridges import plain
from tests.training import build, mlp, snapshot, train, trained
from tests.trees import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Momentum(optim.Optimizer):
    def __init__(self, parameters, **options):
        super().__init__(parameters, {"lr": 0.1, **options})

    def direction(self, p, entry):
        return entry.setdefault("m", torch.zeros_like(p)).mul_(0.9).add_(p.grad)

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for group in self.param_groups:
            for p in group["params"]:
                p -= (group["lr"] * self.direction(p, self.state[p])).to(p.dtype)


class CopiesIn(Momentum):
    """Its state is views of one buffer, which its loader clears and then fills."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.members = self.param_groups[0]["params"]
        self.flat = torch.zeros(sum(p.numel() for p in self.members))
        for p, part in zip(
            self.members, self.flat.split([p.numel() for p in self.members]), strict=True
        ):
            self.state[p]["m"] = part.view_as(p)

    def step(self, closure):
        self.flat.mul_(0.9)
        super().step(closure)

    def direction(self, p, entry):
        return entry["m"].add_(p.grad)

    def load_state_dict(self, saved):
        self.flat.zero_()
        for i, p in enumerate(self.members):
            self.state[p]["m"].copy_(saved["state"][i]["m"])


class Renames(Momentum):
    """Saves its state in another form than it keeps, and leaves out what cannot be stored."""

    def direction(self, p, entry):
        entry["cache"] = lambda: None
        return super().direction(p, entry)

    def state_dict(self):
        own = super().state_dict()
        return own | {"state": {i: {"negated": -e["m"]} for i, e in own["state"].items()}}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        for entry in self.state.values():
            entry["m"] = -entry.pop("negated")


class Narrows(Momentum):
    """Saves half floats, and counts on PyTorch's loader to widen them."""

    def direction(self, p, entry):
        entry["m"] = (super().direction(p, entry) / 3).half().float()
        return entry["m"]

    def state_dict(self):
        own = super().state_dict()
        return own | {"state": {i: {"m": e["m"].half()} for i, e in own["state"].items()}}


class Hooked(Momentum):
    """Its own code is in hooks, and adds a key only once it has stepped."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.seen = {}
        self.register_state_dict_post_hook(lambda self, own: own | self.seen)
        self.register_load_state_dict_pre_hook(lambda self, own: self.seen.update(n=own["n"]))

    def direction(self, p, entry):
        self.seen["n"] = self.seen.get("n", 0) + 1
        return p.grad / self.seen["n"]


class Uncast(Momentum):
    """Its loader goes through PyTorch's, which would cast its counter and garble its text."""

    def direction(self, p, entry):
        entry["count"] = entry.get("count", torch.tensor(2**40)) + 1
        assert entry.setdefault("mode", "warm") == "warm"
        return p.grad / (entry["count"] % 2**40)

    def load_state_dict(self, saved):
        super().load_state_dict(saved)


class Bucketed(Momentum):
    """Makes one buffer at its first step, and keeps both that and its views in the state."""

    def step(self, closure):
        members = self.param_groups[0]["params"]
        if "flat" not in self.state:
            flat = self.state["flat"] = torch.zeros(sum(p.numel() for p in members))
            for p, part in zip(members, flat.split([p.numel() for p in members]), strict=True):
                self.state[p]["m"] = self.state[p]["same"] = part.view_as(p)
        self.state["flat"].mul_(0.9)
        super().step(closure)

    def direction(self, p, entry):
        entry["m"].add_(p.grad)
        return entry["same"]


class Factored(Momentum):
    """Uses the names of Adam's moments for other shapes."""

    def direction(self, p, entry):
        entry["exp_avg_sq"] = entry.get("exp_avg_sq", 0) + p.grad.square().sum()
        entry["sum"] = entry.get("sum", 0) + p.grad.sum(-1, keepdim=True)
        return (p.grad + entry["sum"]) / entry["exp_avg_sq"].sqrt()


class Norm(enum.Enum):
    SIGN, NONE = range(2)


class Projector:
    def __init__(self, grad):
        self.norm, self.basis = Norm.SIGN, torch.linalg.qr(grad.reshape(4, -1))[0]


class Projects(Momentum):
    """Makes a plain object at its first step, with an enum and a column-major basis."""

    def direction(self, p, entry):
        projector = entry["projector"] = entry.get("projector") or Projector(p.grad)
        assert projector.norm is Norm.SIGN and projector.basis.stride() == (1, 4)
        projected = projector.basis @ projector.basis.T @ p.grad.reshape(4, -1)
        return projected.reshape(p.shape)


class Wraps(optim.Optimizer):
    """Shares an inner optimizer's state and groups, and does not link them again on loading."""

    def __init__(self, parameters):
        self.inner = optim.Adam(parameters)
        self.state, self.param_groups = self.inner.state, self.inner.param_groups
        self.defaults, self.steps = self.inner.defaults, 0

    def step(self, closure):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)
        self.steps = int(saved["state"][0]["step"])


def maker(kind):
    def make():
        model = mlp()
        return {"model": model, "optim": kind(model.parameters())}

    return make


def through_checkpoint(old, path):
    st.save(old, path)
    return path


def through_file(old, path):
    torch.save({key: value.state_dict() for key, value in old.items()}, path)
    return path


def through_memory(old, _):
    torch.save({key: value.state_dict() for key, value in old.items()}, data := io.BytesIO())
    return torch.load(io.BytesIO(data.getvalue()), weights_only=False)


def assert_resumes_twice(make, through, folder, used=False):
    state = trained(make)
    for i in (1, 2):
        new = train(build(make, i), range(used))
        state = train(st.restore(new, through(state, folder / str(i))), range(3 * i, 3 * i + 3))
    assert_same(state["model"].state_dict(), trained(make, 9)["model"].state_dict())


@pytest.mark.parametrize("through", [through_checkpoint, through_file, through_memory])
@pytest.mark.parametrize(
    "kind", [CopiesIn, Renames, Narrows, Hooked, Uncast, Bucketed, Factored, Projects, Wraps]
)
def test_it_resumes_twice_into_a_new_optimizer_and_into_a_used_one(kind, through, tmp_path):
    for used in (False, True):
        (tmp_path / str(used)).mkdir()
        assert_resumes_twice(maker(kind), through, tmp_path / str(used), used)


def test_the_state_of_a_class_with_its_own_state_dict_is_keyed_by_name(path):
    st.save(old := trained(maker(Renames)), path)
    expected = -old["optim"].state[old["model"][2].bias]["m"]
    assert_same(st.load(path)["optim"]["state"]["2.bias"], {"negated": expected})


def test_state_that_was_saved_as_the_class_keeps_it_still_resumes(path, monkeypatch):
    """As the first release saved it."""
    old = trained(maker(Renames))
    for entry in old["optim"].state.values():
        del entry["cache"]
    with monkeypatch.context() as patch:
        patch.delattr(Renames, "state_dict")
        st.save(old, path)
    resumed = train(st.restore(build(maker(Renames), 1), path), range(3, 6))
    assert_same(snapshot(resumed), snapshot(trained(maker(Renames), 6)))


def test_a_view_that_surgery_changed_gets_its_own_values(path):
    st.save(old := trained(maker(Bucketed)), path)
    edited = st.tree.at(st.open(path), "optim/state/0.bias/m", apply=lambda x: x * 2)
    new = st.restore(build(maker(Bucketed), 1), edited)
    ours, theirs = (s["optim"].state[s["model"][0].bias] for s in (new, old))
    assert_same([ours["m"], ours["same"]], [theirs["m"] * 2, theirs["same"]])


def test_a_file_whose_positions_have_changed_is_refused(path):
    through_file(trained(maker(Momentum)), path)
    state = maker(lambda parameters: Momentum(list(parameters)[::-1]))()
    with pytest.raises(st.MismatchError, match="the shapes of its m are in another order"):
        st.restore(state, path)


def test_a_pickled_object_of_a_class_that_the_optimizer_does_not_supply_is_refused(path):
    old, new = trained(maker(Momentum)), build(maker(Momentum), 1)
    old["optim"].state[old["model"][0].bias]["odd"] = pytest.approx(1)
    before = snapshot(new)
    with pytest.raises(st.MismatchError, match="state/1/odd +saved as an opaque _pytest"):
        st.restore(new, through_file(old, path))
    assert_same(snapshot(new), before)


def test_a_state_dict_with_moments_of_other_shapes_converts():
    old = trained(maker(Factored))
    for optimizer in (old["optim"], None):
        state = plain.from_state_dict(old["optim"].state_dict(), old["model"], optimizer)
        assert state["state"]["0.weight"]["exp_avg_sq"].shape == ()
        back = plain.to_state_dict(state, old["model"], optimizer)
        assert [entry["sum"].shape for entry in back["state"].values()] == [(4, 1), (1,)] * 2


class Splits(optim.Optimizer):
    """Steps through a list of optimizers that its state dict leaves out."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.parts = [optim.Adam([p], 0.1) for p in self.param_groups[0]["params"]]

    def step(self, closure):
        closure()
        for part in self.parts:
            part.step()


def test_inner_optimizers_are_saved_and_a_file_that_lacks_them_is_warned_of(tmp_path):
    assert_resumes_twice(maker(Splits), through_checkpoint, tmp_path)
    with pytest.warns(UserWarning, match="no state for these inner optimizers.*optim/inner"):
        st.restore(maker(Splits)(), through_file(trained(maker(Splits)), tmp_path / "file"))


@pytest.fixture
def offloading(monkeypatch):
    """torchao's own class, with the streams and pinned memory of CUDA replaced."""
    from torchao.optim import cpu_offload

    idle = SimpleNamespace(synchronize=lambda: None, wait_stream=lambda _: None)
    idle.record_event = lambda: idle
    cuda = SimpleNamespace(
        Stream=lambda: idle, current_stream=lambda: idle, stream=lambda _: nullcontext()
    )

    class Torch:
        def __getattr__(self, name):
            return cuda if name == "cuda" else getattr(torch, name)

        def empty_like(self, tensor, **_):
            return torch.empty_like(tensor)

    monkeypatch.setattr(cpu_offload, "torch", Torch())
    monkeypatch.setattr(cpu_offload, "get_available_devices", lambda: ["cuda"])

    def make():
        model = mlp()
        optimizer = cpu_offload.CPUOffloadOptimizer(model.parameters(), minimal_size=10, lr=0.1)
        return {"model": model, "optim": optimizer}

    def run(state, steps):
        for step in steps:
            for group in state["optim"].param_groups:  # as a scheduler does
                group["lr"] = 0.1 / (1 + step)
            state["optim"].zero_grad()
            state["model"](torch.full((2, 4), step + 1.0)).square().mean().backward()
            state["optim"].step()
        return state

    return make, run


@pytest.mark.parametrize("through", [through_checkpoint, through_file])
def test_torchaos_cpu_offload_resumes_twice(through, offloading, tmp_path):
    make, run = offloading
    state = run(build(make, 0), range(3))
    for i in (1, 2):
        source = through(state, tmp_path / str(i))
        state = run(st.restore(build(make, i), source), range(3 * i, 3 * i + 3))
    assert_same(state["model"].state_dict(), run(build(make, 0), range(9))["model"].state_dict())


def test_an_offloading_optimizer_that_is_skipped_steps_the_restored_weights(offloading, path):
    make, run = offloading
    st.save(build(make, 0), path)
    resumed = run(st.restore(build(make, 1), path, only="model"), range(2))
    assert_same(resumed["model"].state_dict(), run(build(make, 0), range(2))["model"].state_dict())


def test_state_under_a_channels_last_weight_keeps_its_own_strides(path):
    def make():
        model = nn.Conv2d(2, 3, 2, bias=False).to(memory_format=torch.channels_last)
        return {"model": model, "optim": Momentum(model.parameters())}

    old, new = make(), make()
    weight = old["model"].weight.detach()
    state = {"alike": weight.clone(), "dense": weight.contiguous(), "gaps": torch.rand(6, 6).T[:2]}
    old["optim"].state[old["model"].weight] = state
    st.restore(new, through_checkpoint(old, path))
    found = new["optim"].state[new["model"].weight]
    assert_same(found, state)
    assert [x.stride() for x in found.values()] == [x.stride() for x in state.values()]
