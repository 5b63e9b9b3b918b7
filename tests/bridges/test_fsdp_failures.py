"""The failures of today's FSDP checkpointing that this library exists to end, on real ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import statetree as st
from statetree.bridges import fsdp1, plain
from tests.bridges import flat_runs as runs
from tests.bridges.flat_runs import Net, assert_same, job, local_dicts, own_dicts, train
from tests.ranks import on_ranks

KINDS = "full", "local", "sharded"


def converted(dicts, state):
    pairs = zip(("model", "optim"), dicts, strict=True)
    return {key: fsdp1.from_state_dict(sd, state["model"], state["optim"]) for key, sd in pairs}


@pytest.mark.parametrize("orig", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_100_batches_equal_50_a_checkpoint_of_each_dict_new_processes_and_50_more(orig, tmp_path):
    def first(rank):
        state = train(job(runs.fsdp1(Net(), orig)), range(50))
        for kind in KINDS:
            torch.save(own_dicts(state, kind, rank0_only=True), tmp_path / f"{kind}{rank}.pt")
        return local_dicts(train(state, range(50, 100)))

    def second(rank):
        results = []
        for kind in KINDS:
            state = job(runs.fsdp1(Net(1), orig))
            dicts = None, None
            if rank == 0 or kind != "full":
                dicts = torch.load(tmp_path / f"{kind}{rank}.pt", weights_only=False)
            st.save(converted(dicts, state), tmp_path / kind)
            st.restore(state, tmp_path / kind)
            results.append(local_dicts(train(state, range(50, 100))))
        return results

    for uninterrupted, resumed in zip(on_ranks(2, first), on_ranks(2, second), strict=True):
        assert_same(resumed, [uninterrupted] * len(KINDS))


def test_misuse_of_a_dict_gets_a_plain_error_on_every_rank_and_no_hang():
    def run(rank):
        state = train(job(runs.fsdp1(Net(), orig=True)), range(1))
        model, optimizer = state["model"], state["optim"]
        dicts = {kind: own_dicts(state, kind) for kind in KINDS}
        with pytest.raises(ValueError, match="No rank passed a state dict"):
            fsdp1.from_state_dict({} if rank else None, model)
        for unsharded in (Net(), nn.parallel.DistributedDataParallel(Net())):
            for sd in (*dicts["sharded"], dicts["local"][0]):
                with pytest.raises(st.MismatchError, match="but the Net is not sharded"):
                    fsdp1.from_state_dict(sd, unsharded)
        for sd in (*dicts["sharded"], *dicts["local"]):
            with pytest.raises(st.StateTreeError, match="but none on rank 1"):
                fsdp1.from_state_dict(None if rank else sd, model, optimizer)
        with pytest.raises(st.StateTreeError, match="full model dict on rank 0 and a sharded"):
            fsdp1.from_state_dict(dicts["sharded" if rank else "full"][0], model)
        with pytest.raises(st.MismatchError, match="no state of this Net"):
            fsdp1.from_state_dict(None if rank else nn.Linear(1, 1).state_dict(), model)
        with pytest.raises(st.MismatchError, match="wrapped as it was"):
            fsdp1.from_state_dict(dicts["local"][0], runs.fsdp1(Net(), nested=False))
        first = [dicts["local"][1]]
        dist.broadcast_object_list(first)
        with pytest.raises(st.MismatchError, match="On rank 1.*shards of another rank"):
            fsdp1.from_state_dict(first[0], model, optimizer)
        if rank == 0:
            with pytest.raises(TimeoutError, match="Rank 1 did not call from_state_dict"):
                fsdp1.from_state_dict(dicts["full"][0], model, timeout=0.3)
        dist.barrier()
        st.restore(state, converted(dicts["sharded"], state))  # the job goes on

    on_ranks(2, run)


def test_moments_that_pytorch_has_made_one_tensor_are_refused():
    def run(rank):
        state = train(job(runs.fsdp1(Net(), orig=True)), range(1))
        config = FullOptimStateDictConfig(offload_to_cpu=True)
        FSDP.set_state_dict_type(state["model"], StateDictType.FULL_STATE_DICT, None, config)
        sd = FSDP.optim_state_dict(state["model"], state["optim"])
        with pytest.raises(ValueError, match="offload_to_cpu=False"):
            fsdp1.from_state_dict(sd, state["model"])

    on_ranks(2, run)


def steps(optimizer):
    return [entry["step"] for entry in optimizer.state.values()]


def test_step_stays_a_tensor_live_and_saved_and_an_old_int_step_loads(tmp_path):
    whole = train(job(Net()), range(2))
    old = copy.deepcopy(whole["optim"].state_dict())
    for entry in old["state"].values():
        entry["step"] = 2

    def run(rank):
        for orig in (False, True):
            state, path = train(job(runs.fsdp1(Net(), orig)), range(2)), tmp_path / str(orig)
            live = steps(state["optim"])
            st.save(state, path)
            full = fsdp1.to_state_dict(st.capture(state)["optim"], *state.values())
            assert all(a is b for a, b in zip(steps(state["optim"]), live, strict=True))
            for entries in (full["state"], st.load(path)["optim"]["state"]):
                assert_same([e["step"] for e in entries.values()], [torch.tensor(2.0)] * 11)
            bare = st.restore(job(Net()), path)
            aged = job(runs.fsdp1(Net(), orig))
            source = fsdp1.from_state_dict(None if rank else old, *aged.values())
            st.restore(aged, {"optim": source}, only="optim")
            for one in (state, bare, aged):
                counts = steps(train(one, [2])["optim"])
                assert counts and all(torch.is_tensor(n) and n == 3 for n in counts)

    on_ranks(2, run)


class Noting(torch.optim.Optimizer):
    """Keeps plain values, a list of moments and a small vector for each parameter."""

    every = False  # whether it also keeps them for a parameter that has no gradient

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is None and not self.every:
                continue
            entry = self.state[p]
            if not entry:
                entry.update(scale=1.0, none=None, label="x", pair=(1, 2), seen=torch.zeros(4))
                entry["past"] = [torch.zeros_like(p), torch.zeros_like(p)]
            entry["scale"] *= 0.9
            entry["seen"] += 1
            if p.grad is not None:
                entry["past"] = [p.grad.clone(), entry["past"][0]]
                p -= self.param_groups[0]["lr"] * entry["scale"] * sum(entry["past"])


class NotingAll(Noting):
    every = True


def test_floats_none_and_other_plain_state_survive_every_wrapper(tmp_path):
    whole = train(job(Net(), Noting), range(2))
    st.save(whole, tmp_path / "0")
    wrappers = [
        runs.fsdp1,
        lambda model: runs.fsdp1(model, orig=True),
        runs.fsdp2,
        nn.parallel.DistributedDataParallel,
    ]

    def run(rank):
        for hop, wrap in enumerate(wrappers):
            state = st.restore(job(wrap(Net(1)), Noting), tmp_path / str(hop))
            st.save(state, tmp_path / str(hop + 1))
            for source in (
                st.capture(state)["optim"],
                fsdp1.from_state_dict(state["optim"].state_dict(), *state.values()),
            ):
                sd = plain.to_state_dict(source, *whole.values())
                assert_same(sd, whole["optim"].state_dict())
        # Also on the ranks that hold no part of a parameter, if the optimizer keeps it there.
        first = train(job(wrappers[1](Net()), NotingAll), range(2))
        assert any(not p.numel() and first["optim"].state[p] for p in first["model"].parameters())
        st.save(first, tmp_path / "all")
        second = st.restore(job(wrappers[1](Net(1)), NotingAll), tmp_path / "all")
        assert_same(local_dicts(second), local_dicts(first))

    on_ranks(3, run)
    assert_same(local_dicts(st.restore(job(Net(1), Noting), tmp_path / "4")), local_dicts(whole))


def test_parameters_that_cannot_share_a_value_in_a_flat_parameter_are_named(path):
    whole = train(job(Net(), Noting), range(1))
    whole["optim"].state[whole["model"].norm.bias]["scale"] = 0.5
    st.save(whole, path)
    words = "one scale, but that is 0.9 for embed.weight, norm.weight; 0.5 for norm.bias"

    def run(rank):
        state = job(runs.fsdp1(Net(1)), Noting)
        before = copy.deepcopy(local_dicts(state))
        with pytest.raises(st.MismatchError, match=words) as caught:
            st.restore(state, path)
        assert len(caught.value.misshapen) == 3
        assert_same(local_dicts(state), before)
        for kind in KINDS:
            with pytest.raises(st.MismatchError, match=words):
                fsdp1.to_state_dict(st.open(path)["optim"], *state.values(), kind=kind)
        apart = st.restore(job(runs.fsdp1(Net(1), orig=True), Noting), path)
        sd = plain.to_state_dict(st.capture(apart)["optim"], *whole.values())
        assert_same(sd, whole["optim"].state_dict())

    on_ranks(2, run)


def test_an_optimizer_dict_of_unknown_kind_loads_and_goes_on_to_another_world_size(tmp_path):
    def on_two(rank):
        state = train(job(runs.fsdp1(Net())), range(2))
        unknown = [own_dicts(state, kind)[1] for kind in KINDS]
        unknown.append(own_dicts(state, "full", rank0_only=True)[1])
        for i, sd in enumerate(unknown):
            fresh = job(runs.fsdp1(Net(1)))
            source = fsdp1.from_state_dict(sd, fresh["model"])
            st.restore(fresh, {"optim": source}, only="optim")
            assert_same(fresh["optim"].state_dict(), state["optim"].state_dict())
            st.save({"optim": source}, tmp_path / str(i))
        return unknown[0]

    def on_three(rank, expected):
        for i in range(4):
            state = job(runs.fsdp1(Net(1), orig=bool(i % 2)))
            st.restore(state, tmp_path / str(i), only="optim")
            assert_same(own_dicts(train(state, []))[1]["state"], expected["state"])

    on_ranks(3, on_three, on_ranks(2, on_two)[0])
