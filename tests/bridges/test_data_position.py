"""The place in the data, and other state of a data-parallel rank, under another parallelism."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import BatchSampler, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import statetree as st
from tests.ranks import on_ranks

SAMPLERS = DistributedSampler, StatefulDistributedSampler


def make(rank, size, count=96, sampler=DistributedSampler, batch=4, seed=0, **options):
    data = list(range(count))
    sampler = sampler(data, size, rank, seed=seed)
    sampler.set_epoch(1)
    if options.pop("batch_sampler", False):
        return StatefulDataLoader(data, batch_sampler=BatchSampler(sampler, batch, False))
    if options.get("num_workers"):
        options["multiprocessing_context"] = "fork"
    return StatefulDataLoader(data, batch_size=batch, sampler=sampler, **options)


def take(loader, batches=None):
    found = itertools.islice(loader, batches)
    return [sample for batch in found for sample in torch.as_tensor(batch).reshape(-1).tolist()]


def assert_carries_over(before, after, stop, **how):
    """A sampler is told its rank, so one process can stand for all of them."""
    old = [make(rank, before, **how) for rank in range(before)]
    seen = {sample for loader in old for sample in take(loader, stop)}
    saved = st.capture({"loader": old[0]})
    whole = [take(make(rank, after, **how)) for rank in range(after)]
    new = [st.restore({"loader": make(r, after, **how)}, saved)["loader"] for r in range(after)]
    rest = [take(loader) for loader in new]
    assert len(set(map(len, rest))) == 1  # or a rank would hang in the last step
    assert all(
        mine == all_[len(all_) - len(mine) :] for mine, all_ in zip(rest, whole, strict=True)
    )
    if len(seen) < len({x for rank in range(before) for x in take(make(rank, before, **how))}):
        assert seen.union(*rest) >= set().union(*whole)
        repeated = len(seen) - sum(map(len, whole)) + sum(map(len, rest))
        assert repeated < after * (how.get("batch", 4) or 1)
    else:
        assert not any(rest)
    assert [take(loader) for loader in new] == whole  # the next epoch is complete


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    "how", [{}, {"count": 50}, {"count": 50, "drop_last": True}, {"batch": None, "count": 9}]
)
def test_no_sample_is_skipped_and_less_than_a_global_batch_is_repeated(sampler, how):
    for before, after in [(2, 3), (3, 2), (4, 1), (1, 5)]:
        for stop in {1, 2, len(make(0, before, **how)) - 1, len(make(0, before, **how))}:
            assert_carries_over(before, after, stop, sampler=sampler, **how)


def test_the_position_carries_over_with_workers_and_with_a_batch_sampler():
    def run(_):
        assert_carries_over(3, 2, 3, batch_sampler=True, sampler=StatefulDistributedSampler)
        assert_carries_over(2, 1, 5, num_workers=2, snapshot_every_n_steps=3, count=60)

    on_ranks(1, run, group=False)


def test_a_second_change_in_one_epoch_and_another_batch_size_lose_nothing(tmp_path):
    seen, saved = set(), None
    for turn, (size, batch, stop) in enumerate([(2, 4, 5), (3, 2, 0), (4, 3, 2), (2, 5, None)]):
        loaders = [make(rank, size, batch=batch) for rank in range(size)]
        for loader in loaders:
            if saved:
                st.restore({"loader": loader}, saved)
            seen.update(take(loader, stop) if stop != 0 else ())
        st.save({"loader": loaders[0]}, saved := tmp_path / str(turn))
    assert seen == set(range(96))


class Reversed(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize("then, now", [({"sampler": Reversed},) * 2, ({}, {"seed": 1})])
def test_an_order_that_is_not_known_is_refused_at_another_size(then, now):
    take(loader := make(0, 2, **then), 3)
    with pytest.raises(st.MismatchError, match='size of 2, which is 3 now.*resize="keep"'):
        st.restore({"loader": make(0, 3, **now)}, {"loader": loader})


class Stream:
    """Keeps its state as torchtitan's loaders do."""

    def __init__(self, dp_rank, at=0):
        self.key, self.at = f"dp_rank_{dp_rank}", at

    def state_dict(self):
        return {"version": 1, self.key: {"at": self.at, "buffer": torch.full((3,), self.at)}}

    def load_state_dict(self, state):
        assert set(state) == {"version", self.key}
        self.at = state[self.key]["at"]
        assert state[self.key]["buffer"].tolist() == [self.at] * 3


class Holder:
    def __init__(self, inner):
        self.inner = inner

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def by_slices(rank, size):
    return StatefulDataLoader(list(range(96))[rank::size], batch_size=4)


def tree_of(mesh, at):
    """What the data-parallel rank of `mesh` holds after `at` batches."""
    rank, size = mesh.get_local_rank(), mesh.size()
    loaders = make(rank, size, num_workers=1), by_slices(rank, size)
    for loader in loaders if at else ():
        take(loader, at)
    own = at * (rank + 1)
    return {
        "loader": loaders[0],
        "slices": st.PerRank(loaders[1], group=mesh),
        "own": st.PerRank({"n": own, "x": torch.full((2,), own)}, group=mesh.get_group()),
        "stream": Stream(rank, own),
        "nested": Holder(Stream(rank, own)),
        "plain": {f"dp_rank_{rank}": own},
    }


def assert_resumes(mesh, path):
    rank, size, tree = mesh.get_local_rank(), mesh.size(), tree_of(mesh, 0)
    with warnings.catch_warnings(action="error", category=UserWarning):
        st.restore(tree, path)
    assert take(tree["loader"]) == take(make(rank, size))[20:]
    assert take(tree["slices"].value) == take(by_slices(rank, size))[20:]
    own = 5 * (rank + 1)
    assert tree["own"].value["n"] == own and tree["own"].value["x"].tolist() == [own] * 2
    assert tree["stream"].at == tree["nested"].inner.at == own
    assert tree["plain"] == {f"dp_rank_{rank}": own}


def test_state_of_a_data_parallel_rank_survives_other_tensor_parallelism(tmp_path):
    def on_two(rank):
        torch.manual_seed(rank)  # the seeds of the loaders' workers differ
        st.save(tree_of(init_device_mesh("cpu", (2,)), 5), tmp_path / "2")
        seen = take(loader := by_slices(rank, 2), 5)
        st.save({"loader": loader}, tmp_path / "bare")
        dcp.save({"stream": Stream(rank, 7 + rank)}, checkpoint_id=tmp_path / "dcp")
        assert seen + take(
            st.restore([by_slices(rank, 2)], [st.open(tmp_path / "bare")["loader"]])[0]
        ) == take(by_slices(rank, 2))
        return take(make(rank, 2), 5)

    def on_four(rank):
        dp = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["dp"]
        swapped = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "dp"))["dp"]
        assert_resumes(dp, tmp_path / "2")
        st.save(tree_of(dp, 5), tmp_path / "2x2")
        assert_resumes(swapped, tmp_path / "2x2")
        stream = st.restore({"stream": Stream(rank // 2)}, tmp_path / "dcp")["stream"]
        assert stream.at == 7 + rank // 2

        # Four data-parallel ranks are another size, though the world's is the same.
        everyone = init_device_mesh("cpu", (4,))
        with pytest.raises(st.MismatchError) as refused:
            st.restore(tree_of(everyone, 0), tmp_path / "2x2")
        assert set(refused.value.misshapen) == {"slices", "own", "stream", "nested/inner", "plain"}
        total = st.PerRank(0, lambda saved: [one["n"] for one in saved], group=everyone)
        assert st.restore({"own": total}, tmp_path / "2x2", only="own*")["own"].value == [5, 10]
        st.save({"stream": Stream(rank)}, tmp_path / "4")
        with pytest.raises(st.MismatchError, match="dp_rank_3 +saved for a data-parallel rank"):
            st.restore({"stream": Stream(rank // 2)}, tmp_path / "4")

        st.save({"x": st.PerRank(torch.tensor([rank]), group=dp)}, tmp_path / "unequal")
        same = st.restore({"x": st.PerRank(None, group=dp)}, tmp_path / "unequal")
        assert same["x"].value.item() == rank
        with pytest.raises(st.StateTreeError, match="size of x's group: 4 on rank 0; 2 on"):
            st.save({"x": st.PerRank(0, group=dp if rank else everyone)}, tmp_path / "no")
        with pytest.raises(ValueError, match="one dimension"):
            st.PerRank(0, group=init_device_mesh("cpu", (2, 2)))

        with pytest.raises(st.MismatchError, match='by 2 ranks.*not known for 4.*resize="keep"'):
            st.restore({"loader": by_slices(rank, 4)}, tmp_path / "bare")
        kept = st.restore({"loader": st.PerRank(by_slices(rank, 4), "keep")}, tmp_path / "bare")
        assert take(kept["loader"].value) == take(by_slices(rank, 4))
        return take(st.restore({"loader": make(rank, 4)}, tmp_path / "2", only="loader*")["loader"])

    def on_two_again(rank):
        assert_resumes(init_device_mesh("cpu", (2,)), tmp_path / "2x2")
        with pytest.warns(UserWarning, match="differed between ranks with the same"):
            tree = st.restore({"x": st.PerRank(None, group=dist.group.WORLD)}, tmp_path / "unequal")
        assert tree["x"].value.item() == 2 * rank

    samples = sum(on_ranks(2, on_two) + on_ranks(4, on_four), [])
    assert set(samples) == set(range(96)) and len(samples) == 96 + 8
    on_ranks(2, on_two_again)


def test_per_rank_refuses_what_is_no_group():
    with pytest.raises(TypeError, match="process group or a 1-D device mesh, got 'dp'"):
        st.PerRank(0, group="dp")
    with pytest.raises(ValueError, match="not in the group"):
        st.PerRank(0, group=dist.GroupMember.NON_GROUP_MEMBER)
