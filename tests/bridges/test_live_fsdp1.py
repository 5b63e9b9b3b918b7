"""FSDP1 as a live object, against uninterrupted training and FSDP1's own full dicts."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, StateDictType

import statetree as st
from tests.bridges.flat_runs import (
    Net,
    assert_same,
    batch,
    fsdp1,
    job,
    local_dicts,
    own_dicts,
    train,
)
from tests.ranks import on_ranks

BF16 = MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)


def ignoring(model, **options):
    return fsdp1(model, ignored_states=[model.norm], **options)


def freezing(model, orig):
    (model.blocks[0].up if orig else model.blocks[0]).requires_grad_(False)
    return fsdp1(model, orig)


def recomputing(model, orig):
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    return fsdp1(model, orig)


def hybrid_by_groups(model, orig):
    rows, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    columns, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    return fsdp1(model, orig, strategy="HYBRID_SHARD", process_group=(rows, columns))


MODES = {
    3: {
        "nested": fsdp1,
        "root only": partial(fsdp1, nested=False),
        "SHARD_GRAD_OP": partial(fsdp1, strategy="SHARD_GRAD_OP"),
        "NO_SHARD": partial(fsdp1, strategy="NO_SHARD"),
        "mixed precision": partial(fsdp1, mixed_precision=BF16),
        "frozen": freezing,
        "recomputed": recomputing,
    },
    4: {
        "HYBRID_SHARD": partial(fsdp1, strategy="HYBRID_SHARD", mesh=(2, 2)),
        "HYBRID_SHARD by groups": hybrid_by_groups,
    },
}


def same_batch(step):
    return torch.randint(11, (4,), generator=torch.Generator().manual_seed(step))


def resumes(build, path, batch=batch):
    """Save after 2 steps, restore into new objects, and compare after 2 more. Gives the first."""
    first = train(build(0), range(2), batch)
    st.save(first, path)
    second = st.restore(build(1), path)
    assert_same(*(local_dicts(train(state, range(2, 4), batch)) for state in (first, second)))
    return first


def assert_holds_the_full_dicts(path, state):
    weights, optimizer = own_dicts(state)
    saved = st.load(path)
    assert list(saved["model"]) == list(Net().state_dict())
    saved_weights = dict(saved["model"]) | {"shift": saved["model"]["shift"].float()}
    assert_same(saved_weights, dict(weights))
    moments = {name: entry for name, entry in optimizer["state"].items() if entry}
    assert_same({name: dict(entry) for name, entry in saved["optim"]["state"].items()}, moments)


@pytest.mark.parametrize("count", [3, 4])
def test_every_mode_resumes_bit_for_bit_and_stores_what_fsdp_would_gather(count, tmp_path):
    def run(rank):
        for name, wrap in MODES[count].items():
            for orig in (False, True):
                path = tmp_path / f"{name} {orig}"
                state = resumes(lambda seed, w=wrap, o=orig: job(w(Net(seed), orig=o)), path)
                st.save(state, path, overwrite=True)
                assert_holds_the_full_dicts(path, state)

    on_ranks(count, run)


def test_a_checkpoint_moves_between_plain_and_flat_at_any_rank_count(tmp_path):
    plain = train(job(Net()), range(3))
    st.save(plain, tmp_path / "0")

    def run(rank, hops):
        for hop, options in hops.items():
            state = st.restore(job(fsdp1(Net(1), **options)), tmp_path / str(hop - 1))
            st.save(state, tmp_path / str(hop))

    on_ranks(2, run, {1: {}, 2: {"orig": True}, 3: {"nested": False}})
    on_ranks(1, run, {4: {}, 5: {"orig": True}})
    on_ranks(3, run, {6: {"orig": True}, 7: {}})
    back = st.restore(job(Net(1)), tmp_path / "7")
    assert_same(*(local_dicts(train(state, range(3, 5))) for state in (plain, back)))


def test_nothing_is_gathered_or_copied_and_the_dict_type_stays(tmp_path):
    def run(rank):
        for orig in (False, True):
            state = train(job(fsdp1(Net(), orig)), range(1))
            model, names = state["model"], [n for n, _ in state["model"].named_parameters()]
            FSDP.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
            settings = copy.deepcopy(FSDP.get_state_dict_type(model))
            moments = [e["exp_avg"].data_ptr() for e in state["optim"].state.values()]
            sent = dist.group.WORLD._get_sequence_number_for_group()
            st.save(state, tmp_path / str(orig))
            st.restore(state, tmp_path / str(orig))
            tree = st.capture(state)
            assert dist.group.WORLD._get_sequence_number_for_group() == sent > 0
            assert FSDP.get_state_dict_type(model) == settings
            assert [name for name, _ in model.named_parameters()] == names
            assert [e["exp_avg"].data_ptr() for e in state["optim"].state.values()] == moments
            leaf = tree["model"]["blocks.0.up.weight"]
            assert isinstance(leaf, st.Shard) and leaf.shape == (7, 5)
            assert tree["model"]["head.weight"] is tree["model"]["embed.weight"]
            leaf.data.fill_(3)
            assert (own_dicts(state)[0]["blocks.0.up.weight"] == 3).all()

    on_ranks(2, run)


def test_a_restore_after_an_evaluation_pass_is_not_hidden_by_the_unsharded_copy(path):
    st.save(Net(), path)

    def run(rank):
        for options in ({}, {"orig": True, "strategy": "SHARD_GRAD_OP"}):
            for target in (lambda model: model, st.capture):
                for grad in (False, True):
                    model = fsdp1(Net(1), **options)
                    with torch.set_grad_enabled(grad):
                        model(batch(0))
                        st.restore(target(model), path)
                        assert torch.equal(model(batch(0)), Net()(batch(0)))

    on_ranks(2, run)


class Odd(nn.Module):
    """A one-element parameter, channels-last weights, BatchNorm, extra state, a child "module"."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.gain = nn.Parameter(torch.rand(1))
        self.module = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        self.norm, self.calls = nn.BatchNorm2d(5), 0

    def forward(self, x):
        self.calls += 1
        return self.norm(self.module(x)).relu() * self.gain / self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def images(step):
    return torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(int(batch(step).sum())))


class Rebinding(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p.data = p.data - 0.1 * p.grad


def test_odd_models_and_optimizers_resume(tmp_path):
    def run(rank):
        for orig in (False, True):
            for strategy in ("FULL_SHARD", "NO_SHARD"):
                path = tmp_path / f"{strategy} {orig}"
                wrap = partial(fsdp1, orig=orig, strategy=strategy)
                state = resumes(lambda seed, w=wrap: job(w(Odd(seed))), path, images)
                st.save(state, path, overwrite=True)
                bare = st.restore(job(Odd(1)), path)["model"]
                assert_same(dict(bare.state_dict()), dict(own_dicts(state)[0]))
            build = lambda seed, o=orig: job(ignoring(Net(seed), orig=o))  # noqa: E731
            resumes(build, tmp_path / f"ignored {orig}", same_batch)
            for kind in (torch.optim.Adagrad, torch.optim.NAdam, torch.optim.Adafactor):
                first = train(job(fsdp1(Net(), orig), kind), range(2))
                st.save(first, path, overwrite=True)
                second = st.restore(job(fsdp1(Net(1), orig), kind), path)
                assert_same(*(local_dicts(train(s, range(2, 4)))[0] for s in (first, second)))
        resumes(lambda seed: job(fsdp1(Net(seed), True), Rebinding), tmp_path / "rebinding")

    on_ranks(2, run)


def test_a_skipped_member_of_a_flat_parameter_keeps_its_values(path):
    st.save(train(job(Net()), range(3)), path)

    def run(rank):
        state = train(job(fsdp1(Net(1))), range(1))
        before = copy.deepcopy(own_dicts(state))
        st.restore(state, path, skip="*norm.bias*")
        weights, optimizer = own_dicts(state)
        saved = st.load(path)
        assert_same(weights["norm.bias"], before[0]["norm.bias"])
        assert_same(weights["norm.weight"], saved["model"]["norm.weight"])
        kept = before[1]["state"]["norm.bias"] | {"step": torch.tensor(3.0)}
        assert_same(optimizer["state"]["norm.bias"], kept)
        assert_same(optimizer["state"]["norm.weight"], dict(saved["optim"]["state"]["norm.weight"]))

        fresh = job(fsdp1(Net(1)))
        with pytest.warns(UserWarning, match="zeros.*norm.bias"):
            st.restore(fresh, path, skip="*norm.bias*")
        assert not own_dicts(fresh)[1]["state"]["norm.bias"]["exp_avg"].any()

    on_ranks(2, run)


def test_what_cannot_be_named_without_a_gather_is_refused_in_plain_words(tmp_path, path):
    st.save(train(job(Net(), torch.optim.Adafactor), range(1)), tmp_path / "factored")

    def run(rank):
        for orig in (False, True):
            state = train(job(fsdp1(Net(), orig)), range(1))
            model = state["model"]
            with pytest.raises(ValueError, match="Put the wrapped model in the same tree"):
                st.save(state["optim"], path)
            for inner in (model.module, model.norm):
                with pytest.raises(ValueError, match="flattened by an FSDP wrapper around it"):
                    st.save(inner, path)
            with FSDP.summon_full_params(model), pytest.raises(ValueError, match="summon_full"):
                st.save(model, path)
            with pytest.raises(st.MismatchError, match="factored|flat parameter"):
                st.restore(job(fsdp1(Net(), orig), torch.optim.Adafactor), tmp_path / "factored")

            def double(module, entries, prefix, _):
                entries[prefix + "weight"] = entries[prefix + "weight"] * 2

            st.save(model, tmp_path / str(orig))
            with model.norm.register_load_state_dict_pre_hook(
                lambda m, e, p, *_: double(m, e, p, 0)
            ):
                with pytest.raises(TypeError, match="hook changes norm.weight"):
                    st.restore(model, tmp_path / str(orig))
            model.norm.register_state_dict_post_hook(double)
            with pytest.raises(TypeError, match="hook computes norm.weight"):
                st.save(model, path)
        assert not path.exists()

    on_ranks(2, run)
