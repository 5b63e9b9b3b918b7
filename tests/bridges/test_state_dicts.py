"""`from_state_dict` and `to_state_dict`, against PyTorch's own dicts and loaders."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import statetree as st
from statetree.bridges import fsdp1, fsdp2, plain
from tests.bridges import flat_runs as runs
from tests.bridges.flat_runs import Net, assert_same, dict_type, job, local_dicts, own_dicts, train
from tests.ranks import on_ranks

BF16 = MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)


def from_dicts(bridge, dicts, state):
    pairs = zip(("model", "optim"), dicts, strict=True)
    return {key: bridge.from_state_dict(sd, state["model"], state["optim"]) for key, sd in pairs}


def to_dicts(bridge, tree, state, **options):
    convert = partial(bridge.to_state_dict, model=state["model"], optimizer=state["optim"])
    return convert(tree["model"], **options), convert(tree["optim"], **options)


class Plain:
    bridge, kind = plain, "full"

    def __init__(self, wrap=lambda model: model):
        self.wrap = wrap

    def own(self, state):
        return state["model"].state_dict(), state["optim"].state_dict()

    def load(self, state, dicts):
        state["model"].load_state_dict(dicts[0])
        state["optim"].load_state_dict(dicts[1])


class Fsdp1:
    bridge = fsdp1

    def __init__(self, kind, **options):
        self.kind, self.options = kind, options

    def wrap(self, model):
        return runs.fsdp1(model, **self.options)

    def own(self, state):
        return own_dicts(state, self.kind)

    def load(self, state, dicts):
        model, optimizer = state["model"], state["optim"]
        with dict_type(model, self.kind):
            if self.kind != "local":
                model.load_state_dict(dicts[0])
                FSDP.optim_state_dict_to_load(model, optimizer, dicts[1], load_directly=True)
                return
            optimizer.load_state_dict(dicts[1])
            if self.options.get("orig"):  # PyTorch cannot load its own dict here
                st.restore(model, fsdp1.from_state_dict(dicts[0], model))
            else:
                model.load_state_dict(dicts[0])


class Fsdp2:
    bridge = fsdp2

    def __init__(self, kind, wrap=runs.fsdp2):
        self.kind, self.wrap = kind, wrap
        self.options = dcp.StateDictOptions(full_state_dict=kind == "full")

    def own(self, state):
        return dcp.get_state_dict(state["model"], state["optim"], options=self.options)

    def load(self, state, dicts):
        dcp.set_model_state_dict(state["model"], dicts[0], options=self.options)
        dcp.set_optimizer_state_dict(state["model"], state["optim"], dicts[1], options=self.options)


def over_tensor_parallelism(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 5)),))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    parallelize_module(model.blocks[0], mesh["tp"], plan)
    return fully_shard(model, mesh=mesh["dp"])


FORMS = [
    Plain(),
    # Without the flag DDP regroups gradients after its first step, and adds in another order.
    Plain(partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True)),
    *(Fsdp1(kind, orig=orig) for kind in ("full", "sharded", "local") for orig in (False, True)),
    Fsdp1("sharded", mesh=(3,)),
    Fsdp2("full"),
    Fsdp2("sharded"),
]


def check_round_trip(form, train=train):
    """PyTorch's dicts come back from our state as they were, and its loaders resume from ours."""
    state, fresh = train(job(form.wrap(Net())), range(2)), job(form.wrap(Net(1)))
    own = form.own(state)
    for tree in (from_dicts(form.bridge, own, fresh), st.capture(state)):
        made = to_dicts(form.bridge, tree, fresh, kind=form.kind)
        assert_same(made, own)
        assert list(made[0]) == list(own[0]), (list(made[0]), list(own[0]))
    assert_same(own, form.own(state))
    form.load(fresh, made)
    assert_same(*(local_dicts(train(s, range(2, 3)))[0] for s in (state, fresh)))


def test_each_kind_equals_pytorchs_own_dict_and_its_loader_resumes_from_it():
    more = [Fsdp1("full", mixed_precision=BF16), Fsdp1("full", strategy="NO_SHARD")]
    on_ranks(3, lambda rank: [check_round_trip(form) for form in FORMS + more] and None)


def test_the_same_holds_on_two_dimensional_meshes():
    forms = [
        Fsdp1("sharded", strategy="HYBRID_SHARD", mesh=(2, 2), orig=True),
        Fsdp2("sharded", over_tensor_parallelism),
        Fsdp2("full", over_tensor_parallelism),
    ]

    def run(rank):  # the two ranks that share a layer must see one batch
        alike = partial(train, batch=lambda step: torch.arange(4) + step + rank // 2)
        for form in forms:
            check_round_trip(form, alike)

    on_ranks(4, run)


def test_any_from_composes_with_any_to(path):
    st.save(train(job(Net()), range(2)), path)

    def run(rank):
        states = [st.restore(job(form.wrap(Net(1))), path) for form in FORMS]
        own = [form.own(state) for form, state in zip(FORMS, states, strict=True)]
        trees = [from_dicts(f.bridge, *pair) for f, *pair in zip(FORMS, own, states, strict=True)]
        # Every reader with three writers, and so every writer with three readers.
        for i, tree in enumerate([*trees, st.open(path)]):
            for j in (j % len(FORMS) for j in (i + 1, i + 4, i + 7)):
                assert_same(to_dicts(FORMS[j].bridge, tree, states[j], kind=FORMS[j].kind), own[j])

    on_ranks(3, run)


def test_a_full_dict_on_rank_0_is_scattered_and_gathered_back(path):
    whole = train(job(Net()), range(2))
    dicts = whole["model"].state_dict(), whole["optim"].state_dict()

    def run(rank):
        for form in (FORMS[1], Fsdp1("full"), Fsdp1("full", orig=True), Fsdp2("full")):
            state = job(form.wrap(Net(1)))
            received, post = [], dist.batch_isend_irecv

            def counting(operations, received=received, post=post):
                received += [op.tensor.nbytes for op in operations if op.op is dist.irecv]
                return post(operations)

            with mock.patch.object(dist, "batch_isend_irecv", counting):
                tree = from_dicts(form.bridge, dicts if rank == 0 else (None, {}), state)
            size = 3 * sum(p.nbytes for p in whole["model"].parameters())
            if form.bridge is not plain and rank:
                assert 0 < sum(received) < 0.6 * size
            st.restore(state, tree)
            back = to_dicts(form.bridge, st.capture(state), state, rank0_only=True)
            own = form.own(state)
            assert_same(back, own if rank == 0 else (None, None))
            assert_same(to_dicts(plain, tree, whole), dicts)

    on_ranks(3, run)


def test_plain_dicts_need_no_ranks_and_keep_order_names_and_odd_state():
    model = Net()
    groups = [
        {"params": list(model.norm.named_parameters("norm"))[::-1], "lr": 0.5},
        {"params": list(model.blocks.named_parameters("blocks"))},
    ]
    state = train({"model": model, "optim": torch.optim.Adam(groups)}, range(1))
    optimizer = state["optim"]
    optimizer.state[model.norm.bias].update(label="x", none=None, past=[torch.ones(5), 2.5])
    optimizer.state["calls"] = 3
    own = copy.deepcopy(optimizer.state_dict())
    for given in (optimizer, None):  # without the optimizer, the groups' param_names serve
        converted = plain.from_state_dict(optimizer.state_dict(), model, given)
        assert converted["param_groups"][0]["params"] == ["norm.bias", "norm.weight"]
        assert_same(plain.to_state_dict(converted, model, optimizer), own)
    named = plain.to_state_dict(converted, model, kind="named")
    assert_same(named["state"]["norm.bias"], own["state"][0])
    assert_same(plain.to_state_dict(plain.from_state_dict(named, model), model, optimizer), own)
    named["state"]["norm.bias"]["exp_avg"].fill_(9)
    assert_same(optimizer.state_dict(), own)


def test_a_model_dict_may_come_from_other_wrappers_an_old_version_or_lora():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    own = model.state_dict()
    for prefix in ("module.", "_orig_mod."):
        state = plain.from_state_dict({prefix + key: value for key, value in own.items()}, model)
        assert_same(plain.to_state_dict(state, model), own)
    assert plain.to_state_dict(state, model)._metadata == own._metadata
    compiled = torch.compile(model)
    assert_same(plain.to_state_dict(state, compiled), compiled.state_dict())
    del own["1.num_batches_tracked"]
    own._metadata["1"]["version"] = 1
    model.load_state_dict(plain.to_state_dict(plain.from_state_dict(own, model), model))
    model[1].requires_grad_(False)
    trainable = plain.to_state_dict(st.capture(model).trainable(), model)
    assert list(plain.from_state_dict(trainable, model)) == ["0.weight", "0.bias"]


def test_a_dict_that_fits_no_kind_or_another_model_gets_an_error_that_says_what_was_found():
    state, other = train(job(Net()), range(1)), job(Net())
    weights, moments = state["model"].state_dict(), state["optim"].state_dict()
    other["model"].norm = nn.LayerNorm(6)
    other = job(other["model"])
    two_groups = torch.optim.SGD([{"params": [p]} for p in nn.Linear(1, 1).parameters()])
    untied = weights | {"head.weight": weights["head.weight"] + 1}
    for sd, target, error, words in [
        ({"model": weights, "epoch": 3}, state, st.MismatchError, "a dict of 'model', 'epoch'"),
        (weights, other, st.MismatchError, r"norm.weight: found float32\[5\].*has \[6\]"),
        (moments, other, st.MismatchError, r"norm.weight: its exp_avg(_sq)? is float32\[5\]"),
        (weights | {"x": 1}, state, st.MismatchError, "It has 'x'"),
        (untied, state, st.MismatchError, "head.weight: is tied to embed.weight"),
        (moments, job(nn.Linear(1, 1)), st.MismatchError, "lists 11 parameters.*has 2"),
        (two_groups.state_dict(), {"model": Net()}, st.MismatchError, "Pass its optimizer"),
        (None, state, ValueError, "None or {}"),
        ("weights.pt", state, TypeError, "found a str"),
        (weights, {"model": state["optim"]}, TypeError, "is the model, not a AdamW"),
    ]:
        with pytest.raises(error, match=words):
            plain.from_state_dict(sd, target["model"], target.get("optim"))
    tree = st.capture(state)
    for key in tree:
        with pytest.raises(st.MismatchError, match="norm.weight"):
            plain.to_state_dict(tree[key], other["model"], other["optim"])
    with pytest.raises(ValueError, match='"full" or "sharded", not'):
        fsdp2.to_state_dict(tree["model"], state["model"], kind="local")
    with pytest.raises(ValueError, match="needs a model under FSDP1"):
        fsdp1.to_state_dict(tree["model"], state["model"], kind="sharded")


def test_a_dict_from_another_rank_count_is_refused_with_both_counts():
    forms = [form for form in FORMS if form.kind != "full" and form is not FORMS[8]]

    def run(rank):
        pair = dist.new_group([0, 1])
        two = dist.DeviceMesh.from_group(pair, "cpu") if rank < 2 else None
        for form in forms:
            own = None, None
            if rank < 2 and form.bridge is fsdp1:
                small = job(runs.fsdp1(Net(), process_group=pair, **form.options))
                with dict_type(train(small, range(1))["model"], form.kind):
                    weights = small["model"].state_dict()
                    moments = small["optim"].state_dict()
                    if form.kind == "sharded":
                        moments = FSDP.optim_state_dict(small["model"], small["optim"], group=pair)
                own = weights, moments
            elif rank < 2:
                own = Plain().own(train(job(fully_shard(Net(), mesh=two)), range(1)))
            state = job(form.wrap(Net()))
            for sd in own:
                with pytest.raises(st.MismatchError, match="on 2 ranks.*over 3.*statetree.save"):
                    form.bridge.from_state_dict(sd, state["model"], state["optim"])

    on_ranks(3, run)


def test_a_batch_among_some_ranks_is_never_the_first_call_of_a_group():
    """NCCL would hang: it sets a group up in its first call, and waits there for every rank."""

    def run(rank):
        def calls_of(model):
            calls = mock.Mock()
            calls.attach_mock(mock.Mock(wraps=dist.all_reduce), "all_reduce")
            calls.attach_mock(mock.Mock(wraps=dist.batch_isend_irecv), "batch")
            with mock.patch.multiple(
                dist, all_reduce=calls.all_reduce, batch_isend_irecv=calls.batch
            ):
                full = fsdp2.to_state_dict(st.capture(model), model, rank0_only=True)
            assert rank or torch.equal(full["weight"], linear().weight)
            return [name for name, *_ in calls.mock_calls]

        def linear():
            torch.manual_seed(0)
            return nn.Linear(3, 2, bias=False)  # the third rank holds no row, and sends nothing

        everyone = calls_of(fully_shard(linear(), mesh=init_device_mesh("cpu", (3,))))
        part = DeviceMesh("cpu", [[0, 1]], mesh_dim_names=("copy", "dp"))
        return everyone, calls_of(fully_shard(linear(), mesh=part)) if rank < 2 else []

    assert on_ranks(3, run) == [(["all_reduce", "batch"], [])] * 2 + [(["all_reduce"], [])]
