"""Optimizers whose state only some ranks step, or that make DTensors of their own."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate

import statetree as st
from tests.bridges.test_custom_optimizers import Hooked, Momentum, Renames
from tests.ranks import Ranks
from tests.training import mlp, snapshot, train
from tests.trees import assert_same

two_ranks = Ranks(2)


class Owned(Momentum):
    """Each rank steps its own parameters and sends them to the others, as Muon does."""

    def __init__(self, parameters, eager=False):
        super().__init__(parameters)
        for p in self.param_groups[0]["params"] if eager else ():
            self.state[p]["m"] = torch.zeros_like(p)

    def owner(self, i):
        return i % dist.get_world_size()

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for i, p in enumerate(self.param_groups[0]["params"]):
            if self.owner(i) == dist.get_rank():
                entry = self.state[p]
                entry["step"] = entry.get("step", 0) + 1
                entry.setdefault("m", torch.zeros_like(p)).data.mul_(0.9).add_(p.grad)
                p -= 0.1 * entry["m"] / entry["step"]
            dist.broadcast(p.data, self.owner(i))


class OwnedOtherwise(Owned):
    def owner(self, i):
        return 1 - super().owner(i)


class OwnedByOne(Owned):
    def owner(self, i):
        return 1


def build(kind, wrap=nn.parallel.DistributedDataParallel, seed=0, **options):
    torch.manual_seed(seed)
    model = wrap(mlp())
    return {"model": model, "optim": kind(model.parameters(), **options)}


def weights(state):
    return [getattr(p, "full_tensor", p.detach)() for p in state["model"].state_dict().values()]


def resumed(state, new, path):
    st.save(state, path)
    return st.restore(new, path)


@two_ranks
def test_each_rank_gets_back_just_the_state_that_it_had(rank, folder):
    for n, (kind, eager) in enumerate([(Owned, False), (Owned, True), (OwnedByOne, False)]):
        state = build(kind, eager=eager)
        for i in range(3):
            train(state, range(2 * i, 2 * i + 2))
            state = resumed(state, build(kind, seed=1, eager=eager), folder / f"{n}-{i}")
        state = resumed(state, build(kind, seed=1, eager=eager), folder / f"{n}-without-a-step")
        assert_same(snapshot(state), snapshot(train(build(kind, eager=eager), range(6))))


@two_ranks
def test_owned_state_resumes_again_and_again_under_other_owners(rank, folder):
    state = train(build(Owned), range(2))
    # A number stands for that many steps, and a class for a restore into one.
    done, schedule = 2, [OwnedOtherwise, OwnedOtherwise, 2, OwnedOtherwise, 1, OwnedByOne, 2, Owned]
    for i, each in enumerate(schedule):
        if isinstance(each, int):
            train(state, range(done, done := done + each))
        else:
            state = resumed(state, build(each, seed=1), folder / str(i))
    train(state, range(done, done + 2))
    st.save_async(state, folder / "last").result()
    truth = train(build(Owned), range(done + 2))
    assert_same(weights(state), weights(truth))
    saved = st.load(folder / "last")["optim"]["state"]
    for name, p in truth["model"].module.named_parameters():
        if p in truth["optim"].state:
            assert_same(saved[name], truth["optim"].state[p])


@two_ranks
def test_replicas_that_all_step_and_that_differ_are_still_refused(rank, folder):
    state = train(resumed(train(build(Momentum), [0]), build(Momentum), folder / "0"), [1])
    next(iter(state["optim"].state.values()))["m"] += rank
    with pytest.raises(st.StateTreeError, match="0.weight/m is not sharded, yet holds different"):
        st.save(state, folder / "1")


@two_ranks
def test_zero_runs_the_own_code_of_its_inner_class(rank, folder):
    class Inner(Renames):
        def step(self, closure=None):
            super().step(closure or (lambda: None))

    def make(seed):
        return build(ZeroRedundancyOptimizer, seed=seed, optimizer_class=Inner)

    state = train(resumed(train(make(0), range(2)), make(1), folder / "0"), range(2, 4))
    assert_same(weights(state), weights(train(make(0), range(4))))
    assert list(st.open(folder / "0")["optim"]["state"]["0.bias"]) == ["negated"]


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


class RowScaled(Momentum):
    """Makes a scale for each row at its first step, and DTensors in every other place too."""

    def direction(self, p, entry):
        square = p.grad.square()
        rows = square.mean(1, keepdim=True) if p.ndim == 2 else square
        entry["rows"] = entry.get("rows", 1) + rows
        group, key = self.param_groups[0], f"last{p.ndim}"
        self.state[key] = self.state.get(key, 0) * 0.5 + rows
        group[key] = group.get(key, 0) * 0.5 + p.grad
        return (p.grad + group[key]) / (entry["rows"] + self.state[key]).sqrt()


class Gathers(Momentum):
    """Keeps state of its parameter's shape on every rank, and sums that are not yet reduced."""

    def direction(self, p, entry):
        whole = p.grad.redistribute(placements=[Replicate()])
        entry.setdefault("whole", torch.zeros_like(whole)).add_(whole)
        entry["plain"] = entry.get("plain", 0) + whole.to_local()
        entry["total"] = p.grad.sum(0) + entry["total"] if "total" in entry else p.grad.sum(0)
        entry["norm"], last = p.grad.norm(), entry.get("norm", 1)
        return (entry["whole"] + entry["total"]) * last * float(entry["plain"].sum())


class Slow(optim.Optimizer):
    """Has a state dict of its own form, with state that it makes at its first step."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.fast, self.slow = optim.Adam(self.param_groups[0]["params"], 0.1), []

    @torch.no_grad()
    def step(self, closure):
        self.fast.step(closure)
        members = self.param_groups[0]["params"]
        self.slow = self.slow or [p.detach().clone() for p in members]
        for p, slow in zip(members, self.slow, strict=True):
            p.copy_(slow.lerp_(p, 0.5))

    def state_dict(self):
        return {"slow": self.slow, "fast": self.fast.state_dict()}

    def load_state_dict(self, saved):
        self.slow = saved["slow"]
        self.fast.load_state_dict(saved["fast"])


def placements(state):
    leaves = st.tree.leaves(state["optim"].state_dict())
    return [getattr(leaf, "placements", None) for leaf in leaves if torch.is_tensor(leaf)]


@two_ranks
def test_dtensors_that_an_optimizer_makes_lazily_come_back_placed_as_they_were(rank, folder):
    for kind in (RowScaled, Gathers, Slow, Hooked):
        truth = train(build(kind, sharded), range(4))
        old = train(build(kind, sharded), range(2))
        st.save(old, ours := folder / kind.__name__)
        files = [folder / f"{kind.__name__}{i}.pt" for i in range(2)]
        torch.save({key: value.state_dict() for key, value in old.items()}, files[rank])
        dist.barrier()
        for source in (ours, st.open(files)):
            for steps in (0, 1):
                new = st.restore(train(build(kind, sharded, 1), range(steps)), source)
                assert placements(new) == placements(old)
                assert_same(weights(train(new, range(2, 4))), weights(truth))


@two_ranks
def test_such_state_moves_between_ddp_and_fsdp2(rank, folder):
    class Rows(Momentum):
        def direction(self, p, entry):
            entry["rows"] = entry.get("rows", 1) + p.grad.reshape(4, -1).square().mean(1)
            return p.grad / entry["rows"].reshape(-1, *p.shape[1:] and (1,))

    ddp = nn.parallel.DistributedDataParallel
    for kind in (Rows, Slow):
        state = train(build(kind), range(2))
        state = train(resumed(state, build(kind, sharded, 1), folder / f"a{kind.__name__}"), [2, 3])
        state = train(resumed(state, build(kind, ddp, 2), folder / f"b{kind.__name__}"), [4, 5])
        torch.testing.assert_close(weights(state), weights(train(build(kind), range(6))))


@two_ranks
def test_a_partial_dtensor_is_refused_without_its_mesh(rank, folder):
    st.save(train(build(Gathers, sharded), range(2)), folder / "0")
    with pytest.raises(st.MismatchError, match=r"0.weight/total +was a Partial DTensor on a mesh"):
        st.restore(build(Gathers), folder / "0")


@two_ranks
def test_any_object_gets_back_a_dtensor_that_it_has_not_made_yet(rank, folder):
    class Average:
        shadow = None

        def state_dict(self):
            return {"shadow": self.shadow}

        def load_state_dict(self, saved):
            self.shadow = saved["shadow"]

    old, new = ({"average": Average(), "model": sharded(mlp())} for _ in range(2))
    shadow = old["average"].shadow = old["model"][0].weight.detach().sum(1)
    found = resumed(old, new, folder / "0")["average"].shadow
    assert isinstance(found, DTensor) and found.placements == shadow.placements
    assert_same(found.to_local(), shadow.to_local())
