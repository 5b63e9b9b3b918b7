"""Replicas that differ: by rounding, as under tensor parallelism, or by more."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import statetree as st
from tests.bridges.wrapped import Job, mesh
from tests.ranks import Ranks
from tests.saving.simulated import on_threads
from tests.storage import reader

two, four = Ranks(2), Ranks(4)
SMALL_OBJECTS = {"memory": 1 << 20}  # so that holders would share the writing of one array


def values(dtype=torch.float32):
    return torch.randn(600, 500, generator=torch.Generator().manual_seed(0)).to(dtype)


def last_bit_flipped(x, where=...):
    bits = x.clone().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])
    bits[where] ^= 1
    return bits.view(x.dtype)


def replicated(x):
    return DTensor.from_local(x, mesh(tp=2), [Replicate()], run_check=False)


def warnings_of(work):
    with warnings.catch_warnings(record=True, action="always") as caught:
        work()
    return [str(each.message) for each in caught]


def in_a_run(tree, path, **options):
    with st.Run(path.parent / "run", **options) as run:
        run.save(1, tree)
    return run.path(1)


SAVES = (
    st.save,
    lambda *arguments, **options: st.save_async(*arguments, **options).result(),
    in_a_run,
)


@two
def test_rounding_is_saved_as_the_first_holders_values_with_one_warning(rank, folder):
    first = {str(dtype): values(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)}
    first["one element"] = values()
    second = {name: last_bit_flipped(x) for name, x in first.items()}
    second["one element"] = last_bit_flipped(values(), (599, 498))
    tree = {name: replicated(x) for name, x in (second if rank else first).items()}
    tree["equal"] = replicated(first.setdefault("equal", values()))
    for i, save in enumerate(SAVES):
        for layout in ("directory", "packed"):
            path = folder / f"{i}{layout}" / "c"
            with warnings.catch_warnings(record=True, action="always") as caught:
                path = save(tree, path, layout=layout, **SMALL_OBJECTS) or path
            (said,) = [str(each.message) for each in caught]
            assert "one element" in said and "rounding" in said and "equal" not in said
            st.verify(path)
            found = st.load(path)
            assert all(torch.equal(found[name], first[name]) for name in first)


@two
def test_a_larger_difference_is_refused_unless_the_first_holders_values_are_asked_for(rank, folder):
    def changed(index, change):
        x = values()
        x[index] = change(x[index])
        return x

    others = [values() * 1.01, values().flip(0), -values()]
    others += [changed((333, 7), lambda x: x + 1), changed((1, 1), lambda x: x * torch.nan)]
    for other in others:
        tree = {"w": replicated(other if rank else values())}
        with pytest.raises(st.StateTreeError, match='w .*more than rounding.*replicas="first"'):
            st.save(tree, folder / "c")
        assert not (folder / "c").exists()
    for i, save in enumerate(SAVES):
        path = folder / str(i) / "c"
        with pytest.raises(st.StateTreeError, match='replicas="first"'):
            save(tree, path)
        with pytest.warns(UserWarning, match="replicas of w differ between ranks; the first"):
            path = save(tree, path, replicas="first", **SMALL_OBJECTS) or path
        assert torch.equal(st.load(path)["w"], values())
    with pytest.raises(ValueError, match='replicas is "check" or "first"'):
        st.save(tree, folder / "c", replicas="last")


@two
def test_integers_are_never_rounded(rank, folder):
    with pytest.raises(st.StateTreeError, match='replicas="first"'):
        st.save(replicated(torch.full((9,), 10**9 + rank)), folder / "c")


@two
def test_ddp_declares_its_replicas_and_a_bare_copy_does_not(rank, folder):
    job = Job.new("ddp")
    weight = job.model.module.embed.weight
    first = weight.detach().clone()
    weight.data = last_bit_flipped(first) if rank else first
    assert len(warnings_of(lambda: st.save(job.tree, folder / "c"))) == 1
    assert torch.equal(st.load(folder / "c")["model"]["embed.weight"], first)
    with pytest.raises(st.StateTreeError, match='embed.weight is not sharded.*replicas="first"'):
        st.save(job.model.module, folder / "d")
    with pytest.warns(UserWarning, match="embed.weight differ"):
        st.save(job.model.module, folder / "d", replicas="first")
    assert torch.equal(st.load(folder / "d")["embed.weight"], first)


@two
def test_state_that_each_rank_keeps_is_not_dropped(rank, folder):
    model = nn.BatchNorm1d(3)
    model.running_mean += rank
    tree = {"model": model, "own": st.PerRank(torch.full((3,), rank))}
    assert warnings_of(lambda: st.save(tree, folder / "c", replicas="first")) == []
    found = st.load(folder / "c")
    assert found["model"]["running_mean"][0] == found["own"].value[0] == rank


@four
def test_each_shard_comes_from_its_own_first_holder_and_other_readers_find_it(rank, folder):
    rows = values().chunk(2)[rank // 2]
    mine = last_bit_flipped(rows) if rank == 3 else rows.clone()
    tree = {"w": DTensor.from_local(mine, mesh(dp=2, tp=2), [Shard(0), Replicate()])}
    for layout in ("directory", "packed"):
        with pytest.warns(UserWarning, match="rounding"):
            st.save(tree, folder / layout, layout=layout, **SMALL_OBJECTS)
        assert np.array_equal(reader.read(folder / layout)["w"], values().numpy())
        assert torch.equal(st.restore(tree, folder / layout)["w"].full_tensor(), values())
        mine.copy_(last_bit_flipped(rows) if rank == 3 else rows)
        dist.barrier()


def test_an_unsharded_array_must_agree_in_every_element(path):
    def save(rank):
        with pytest.raises(st.StateTreeError, match="x is not sharded.*ranks 0-1 and on rank 2"):
            st.save({"x": np.eye(1, 9999, 4321)[0] * (rank == 2)}, path)

    on_threads(3, save)
