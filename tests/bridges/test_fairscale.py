"""fairscale's FSDP as a live object, and the optimizer dict that it gathers."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch import nn

import statetree as st
from statetree.bridges import fsdp1, plain
from tests.bridges import flat_runs as runs
from tests.bridges.flat_runs import Net, assert_same, batch, job, local_dicts, train
from tests.ranks import on_ranks
from tests.versions import needs, torch_from

pytest.importorskip("fairscale", reason="fairscale is not installed")
trains = needs(torch_from("2.8"), "gloo's reduce_scatter, for fairscale on a CPU (torch 2.8)")


def fairscale(model, nested=True, **options):
    """fairscale's FSDP on a CPU, where its calls on CUDA streams must do nothing."""
    os.environ["ENABLE_NCCL_BASE_COLLECTIVES"] = "0"
    from fairscale.nn import FullyShardedDataParallel
    from fairscale.nn.data_parallel import fully_sharded_data_parallel as source

    source.enable_nccl_base_collectives = False
    source.ReduceScatterBucketer.__init__.__globals__["enable_nccl_base_collectives"] = False
    if not isinstance(torch.cuda.current_stream, mock.Mock):
        torch.cuda.current_stream = torch.cuda.synchronize = mock.Mock()
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.Tensor.record_stream = lambda tensor, stream: None

    def wrap(module):
        return FullyShardedDataParallel(module, compute_device=torch.device("cpu"), **options)

    if nested:
        model.blocks = nn.Sequential(*map(wrap, model.blocks))
    model = wrap(model)
    model._lazy_init()
    model._streams.update(
        dict.fromkeys(("all_gather", "post_backward"), torch.cuda.current_stream())
    )
    return model


@trains
def test_it_resumes_bit_for_bit_and_its_checkpoint_serves_a_bare_model(tmp_path):
    def run(rank):
        for i, options in enumerate([{}, {"nested": False}, {"flatten_parameters": False}]):
            first, path = train(job(fairscale(Net(), **options)), range(2)), tmp_path / str(i)
            st.save(first, path)
            bare = st.restore(job(Net(1)), path)["model"]
            assert_same(dict(bare.state_dict()), dict(first["model"].state_dict()))
            second = job(fairscale(Net(1), **options))
            with torch.no_grad():
                second["model"](batch(0))  # this leaves gathered weights behind
            st.restore(second, path)
            assert_same(*(local_dicts(train(state, range(2, 4))) for state in (first, second)))

    on_ranks(3, run)


@trains
def test_its_gathered_optimizer_dict_is_named_from_a_bare_or_a_wrapped_model(tmp_path):
    def run(rank):
        for nested in (True, False):
            state, path = train(job(fairscale(Net(), nested)), range(2)), tmp_path / str(nested)
            st.save(state, path)
            expected = train(st.restore(job(Net()), path), [2])
            # fairscale gathers into one buffer, and counts on `cpu` to copy each result out of it.
            with mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):
                gathered = state["model"].gather_full_optim_state_dict(state["optim"])
            for other in (state["model"], runs.fsdp1(Net()), runs.fsdp2(Net())):
                source = fsdp1.from_state_dict(gathered, other)
                bare = st.restore(job(Net()), path, only="model")
                bare["optim"].load_state_dict(plain.to_state_dict(source, *bare.values()))
                assert_same(local_dicts(train(bare, [2])), local_dicts(expected))
            if rank == 0:
                bare = st.restore(job(Net()), path, only="model", collective=False)
                source = {"optim": plain.from_state_dict(gathered, bare["model"])}
                st.restore(bare, source, only="optim", collective=False)
                assert_same(local_dicts(train(bare, [2])), local_dicts(expected))

    on_ranks(2, run)


def test_a_gathered_dict_whose_names_cannot_be_told_is_refused():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    sd = {
        "state": {i: {"step": 1, "exp_avg": torch.full((2, 2), float(i))} for i in range(3)},
        "param_groups": [{"params": [0, 1, 2]}],
        "param_id_map": {0: 0, 1: 0, 2: 1},  # any one of the layers may be the inner unit
    }
    with pytest.raises(st.MismatchError, match="several ways"):
        plain.from_state_dict(sd, model)
    with pytest.raises(st.MismatchError, match="lists 3 parameters, and the Net has 11"):
        plain.from_state_dict(sd, Net())
