"""A run with dropout and shuffled data resumes bit for bit, wherever in an epoch it stopped."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import statetree as st
from tests.bridges.wrapped import mesh
from tests.ranks import on_ranks

DATA = torch.arange(12 * 4.0).reshape(12, 4).sin()
STEPS = 8  # over two epochs


def build(seed, loader, shard=lambda model: model):
    torch.manual_seed(seed)
    model = shard(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1)))
    return {
        "rng": st.RNG(),
        "loader": st.PerRank(loader()),
        "model": model,
        "optim": torch.optim.Adam(model.parameters()),
        "step": 0,
        "epoch": 0,
    }


def train(state, folder=None):
    """The losses from `state["step"]` on. With `folder`, it saves at every chance."""
    loader, losses = state["loader"].value, []

    def save(name):
        if folder:
            st.save(state, folder / f"{state['step']} {name}")

    while True:
        save("between epochs")
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(state["epoch"])
        for batch in loader:
            loss = state["model"](batch).square().mean()
            loss.backward()
            state["optim"].step()
            state["optim"].zero_grad()
            losses.append(loss.item())
            state["step"] += 1
            if state["step"] == STEPS:
                return losses
            if state["step"] in (2, 3, 4):
                save("in an epoch")
        state["epoch"] += 1


def assert_resumes(folder, seed, *how):
    losses = train(build(seed, *how))
    assert train(build(seed, *how), folder) == losses  # saving changes nothing
    names = sorted(path.name for path in folder.iterdir())
    assert len(names) == 6
    for name in names:
        state = st.restore(build(99, *how), folder / name)
        step = state["step"]
        assert train(state) == losses[step:], name


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_shuffled_run_resumes_at_any_point(own_generator, tmp_path):
    def loader():
        seed = torch.initial_seed()
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        return StatefulDataLoader(DATA, batch_size=4, shuffle=True, generator=generator)

    assert_resumes(tmp_path, 0, loader)


def test_a_run_with_workers_resumes_at_any_point(tmp_path):
    def loader():
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        return StatefulDataLoader(DATA, batch_size=4, shuffle=True, **options)

    on_ranks(1, lambda rank: assert_resumes(tmp_path, 0, loader), group=False)


def test_a_save_right_after_a_restore_holds_the_same_position(tmp_path):
    def loader():
        return StatefulDataLoader(DATA, batch_size=4, shuffle=True)

    losses = train(build(0, loader), tmp_path)
    st.save(st.restore(build(1, loader), tmp_path / "4 in an epoch"), tmp_path / "again")
    assert train(st.restore(build(2, loader), tmp_path / "again")) == losses[4:]


def test_a_subclass_with_a_state_of_its_own_resumes_in_an_epoch(tmp_path):
    class Nested(StatefulDataLoader):
        def state_dict(self):
            return {"inner": super().state_dict()}

        def load_state_dict(self, state):
            super().load_state_dict(state["inner"])

    def loader():
        return Nested(DATA, batch_size=4, shuffle=True)

    losses = train(build(0, loader), tmp_path)
    assert train(st.restore(build(1, loader), tmp_path / "4 in an epoch")) == losses[4:]


def test_each_rank_resumes_its_own_data_and_dropout_under_fsdp2(tmp_path):
    def run(rank):
        for sampler in (DistributedSampler, StatefulDistributedSampler):
            assert_resumes(
                tmp_path / sampler.__name__,
                rank,
                lambda: StatefulDataLoader(DATA, batch_size=2, sampler=sampler(DATA)),  # noqa: B023
                lambda model: fully_shard(model, mesh=mesh(dp=2)),
            )

    on_ranks(2, run)
