"""The device code, on the stand-in of tests/device.py. tests/gpu has the tests for a real GPU."""

import contextlib
import logging
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import statetree as st
from statetree.arrays import staging
from statetree.bridges import plain
from statetree.storage.local import LocalFolder
from tests import device
from tests.ranks import on_ranks
from tests.trees import DTYPES, array_of, assert_same

pytestmark = device.needs_stand_in
FIRST, SECOND = "standin:0", "standin:1"


def on_devices(ranks=1):
    """Runs `test(machine, folder)` in new processes that have the stand-in."""

    def decorate(fn):
        def run(rank, folder):
            machine = device.install()
            wires = dist.FileStore(str(folder / "ranks"), ranks)
            dist.init_process_group(
                "cpu:gloo,standin:gloo", store=wires, rank=rank, world_size=ranks
            )
            fn(machine, folder)

        def test(tmp_path):
            on_ranks(ranks, run, tmp_path, group=False)

        test.__name__ = fn.__name__
        return test

    return decorate


def stepped(count, optimizer=torch.optim.AdamW, size=64, seed=0, **options):
    torch.manual_seed(seed)
    model = nn.ParameterList(torch.randn(size, 64) for _ in range(count)).to(FIRST)
    optim = optimizer(model.parameters(), **options)
    for parameter in model:
        parameter.grad = torch.randn(size, 64).to(FIRST)
    optim.step()
    return {"model": model, "optim": optim}


def on_cpu(state):
    dicts = {key: value.state_dict() for key, value in state.items()}
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), dicts)


def save_and_wait(tree, path, **options):
    st.save_async(tree, path, **options).result()


@on_devices()
def test_tensors_of_every_dtype_and_stride_round_trip_and_keep_their_device(machine, folder):
    old = [array_of(dtype, shape, 0, True) for dtype in DTYPES for shape in [(), (0,), (30, 7)]]
    old += [torch.randn(1500, 1500).t(), torch.randn(9, 5, dtype=torch.complex64)]
    tree = [tensor.to(SECOND) for tensor in old]
    tree[-1], old[-1] = tree[-1].conj(), old[-1].conj().resolve_conj()
    with pytest.raises(TypeError, match="can't convert standin"):
        tree[2].numpy()
    for save in (st.save, save_and_wait):
        for layout in ("directory", "packed"):
            save(tree, folder / "c", layout=layout, overwrite=True)
            assert_same(st.load(folder / "c"), old)
            like = [torch.empty_like(tensor, device=SECOND) for tensor in old]
            for found in (st.load(folder / "c", like=like), st.restore(like, folder / "c")):
                assert {str(tensor.device) for tensor in found} == {SECOND}
                assert_same([tensor.cpu() for tensor in found], old)
    assert machine.used == {1}  # no other device got a context, from any thread


@on_devices()
def test_work_queued_on_each_device_in_use_is_waited_for(machine, folder):
    tree = {name: torch.zeros(2000, device=name) for name in (FIRST, SECOND)}
    uses = {
        "save": lambda: st.save(tree, folder / "c", overwrite=True) or st.load(folder / "c"),
        "async": lambda: save_and_wait(tree, folder / "d") or st.load(folder / "d"),
        "export": lambda: st.export(tree, folder / "e.pt", "torch") or torch.load(folder / "e.pt"),
        "load": lambda: st.load(tree, like={name: torch.empty(2000) for name in tree}),
        "stats": lambda: {row["path"]: torch.tensor(row["mean"]) for row in st.stats(tree)},
    }
    with machine.side_streams():
        for value, (name, use) in enumerate(uses.items(), 1):
            for tensor in tree.values():
                machine.later(tensor, value)
            assert [x.eq(value).all() for x in use().values()] == [True, True], name
        for tensor in tree.values():
            machine.later(tensor, -1)
        st.restore(tree, folder / "c")
    assert all(tensor.cpu().eq(1).all() for tensor in tree.values())
    assert machine.used == {0, 1}


@on_devices()
def test_the_generator_of_each_device_in_use_comes_back(machine, folder):
    def draws():
        return [torch.rand(1, generator=each).item() for each in machine.generators]

    torch.zeros(1, device=FIRST), torch.zeros(1, device=SECOND)
    st.save(st.RNG(), folder / "c")
    expected = draws()
    st.restore(st.RNG(), folder / "c")
    assert [a == b for a, b in zip(draws(), expected, strict=True)] == [True, True, False, False]

    machine.set_device(2)  # the rank has the other pair of devices now
    st.restore(st.RNG(), folder / "c")
    assert draws()[2:] == expected[:2]
    machine.set_device(3)
    with pytest.warns(UserWarning, match="saved for standin:1 too"):
        st.restore(st.RNG(), folder / "c")
    assert draws()[3] == expected[0]


@on_devices()
def test_memory_that_cannot_be_pinned_costs_only_time(machine, folder):
    machine.can_pin, state = False, stepped(3, fused=True)
    with mock.patch.object(logging.getLogger("statetree"), "warning") as said:
        for save in (save_and_wait, st.save, save_and_wait):
            save(state, folder / "c", overwrite=True)
            found = st.restore(stepped(3, seed=1, fused=True), folder / "c")
            assert_same(on_cpu(found), on_cpu(state))
            state["optim"].step()  # which would raise the runtime's last error
    assert said.call_count == 1 and "ulimit -l" in said.call_args[0][0]
    assert machine.counts["pins"] == 2  # tried once for each buffer, not at each save


def waits_of_a_background_save(machine, state, path):
    with machine.counting() as counts:
        future = st.save_async(state, path)
        before = dict(counts)
        future.result()
    assert counts == before and not counts["pageable"]  # and the thread leaves the device alone
    return counts["waits"]


@on_devices()
def test_a_background_save_waits_for_the_device_a_constant_number_of_times(machine, folder):
    for count in (2, 100):
        state = stepped(count, fused=True)
        assert waits_of_a_background_save(machine, state, folder / str(count)) == 3
        found = st.restore(stepped(count, seed=1, fused=True), folder / str(count))
        assert_same(on_cpu(found), on_cpu(state))


@on_devices(2)
def test_replicas_and_flat_shards_add_no_wait_for_each_leaf(machine, folder):
    rank, grid = dist.get_rank(), st.Mesh({"dp": 2})
    for count in (2, 50):
        state = stepped(count, fused=True)
        state["model"].register_buffer("seen", torch.zeros(5000, device=FIRST))
        flat = st.FlatSharding(grid, 12)  # each lies wholly on rank 0
        state["flat"] = [
            st.Shard(torch.ones(12 - 12 * rank).to(FIRST), (3, 4), 12 * rank, sharding=flat)
            for _ in range(count)
        ]
        assert waits_of_a_background_save(machine, state, folder / str(count)) == 5


@on_devices()
def test_low_bit_state_adds_no_wait_for_each_leaf(machine, folder):
    AdamW8bit = pytest.importorskip("torchao.optim").AdamW8bit
    for count in (2, 20):
        model = nn.ParameterList(torch.randn(64, 64) for _ in range(count))
        optim = AdamW8bit(model.parameters())
        for parameter in model:
            parameter.grad = torch.randn(64, 64)
        optim.step()
        expected = optim.state[model[1]]["exp_avg"].dequantize()
        for parameter in model:
            for key in ("exp_avg", "exp_avg_sq"):
                optim.state[parameter][key] = optim.state[parameter][key].to(FIRST)
        tree, path = {"model": model, "optim": optim}, folder / str(count)
        assert waits_of_a_background_save(machine, tree, path) == 3
        assert_same(st.load(path)["optim"]["state"]["1"]["exp_avg"], expected)


@on_devices()
def test_save_and_restore_reuse_one_small_pinned_buffer(machine, folder):
    tree = [torch.randn(1 << 20).to(FIRST) for _ in range(24)]  # more than the buffer holds
    like = [torch.empty_like(tensor) for tensor in tree]
    with machine.counting() as counts:
        for name in "ab":
            st.save(tree, folder / name)
            st.restore(like, folder / name)
    assert counts["to_host"] == counts["to_device"] == 2 * 24 << 22
    assert counts["pageable"] == 0
    assert counts["pins"] == 1 and list(machine.pinned.values()) == [staging.BUFFER]
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(tree, like, strict=True))


@on_devices()
def test_copies_go_on_while_storage_is_busy(machine, folder):
    tree = [torch.randn(2 << 20).to(FIRST) for _ in range(4)]

    @contextlib.contextmanager
    def first_call_waits_for_a_copy(method):
        real, first, overlapped = getattr(LocalFolder, method), threading.Lock(), []

        def slow(self, key, *rest):
            if "/c/" in key and first.acquire(False):
                for _ in range(1000):
                    if machine.counts["copies"] > 1:
                        overlapped.append(key)
                        break
                    threading.Event().wait(0.01)
            return real(self, key, *rest)

        with mock.patch.object(LocalFolder, method, slow), machine.counting():
            yield
        assert overlapped

    with first_call_waits_for_a_copy("write"):
        st.save(tree, folder / "c")
    with first_call_waits_for_a_copy("read_into"):
        st.restore(tree, folder / "c")


@on_devices()
def test_a_staged_restore_makes_the_requests_of_a_direct_one(machine, folder):
    st.save(old := [torch.randn(100) for _ in range(1000)], folder / "c", layout="packed")
    requests = {}
    for where in ("cpu", FIRST):
        like = [torch.zeros(100, device=where) for _ in old]
        with mock.patch.object(
            LocalFolder, "read_into", autospec=True, side_effect=LocalFolder.read_into
        ) as read:
            with machine.counting() as counts:
                st.restore(like, folder / "c")
        requests[where] = read.call_count
        assert_same([tensor.cpu() for tensor in like], old)
    assert requests[FIRST] == requests["cpu"] < 10 and counts["waits"] == 2


@on_devices(2)
def test_an_unsharded_copy_is_compared_on_the_device(machine, folder):
    rank = dist.get_rank()
    torch.manual_seed(0)
    ema = {str(i): torch.randn(1000, 1000).to(FIRST) for i in range(4)}
    with machine.counting() as counts:
        st.save(ema, folder / "c")
    assert 8_000_000 <= counts["to_host"] < 8_001_000  # the half that this rank writes

    def changes(x):
        flipped, swapped, bit = x.clone(), x.clone(), x.clone()
        flipped[-1, -2:] *= -1
        swapped[5, [0, 1]] = x[5, [1, 0]]
        bit.view(torch.uint8)[777, 0] ^= 1
        return flipped, swapped, bit

    for dtype in (torch.float64, torch.bfloat16):
        same = torch.randn(1100, 1000).to(dtype)
        for other in changes(same):
            with pytest.raises(st.StateTreeError, match="ema is not sharded, yet holds different"):
                st.save({"ema": (other if rank else same).to(FIRST)}, folder / "d")
        # Neither the order in memory nor the device matters.
        for other in (same.t().contiguous().t().to(SECOND), same):
            st.save({"ema": other if rank else same.to(FIRST)}, folder / "e", overwrite=True)
            assert_same(st.load(folder / "e")["ema"], same)


@on_devices(2)
def test_an_offloaded_fsdp2_model_from_the_meta_device_gets_host_memory(machine, folder):
    def build():
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))

    torch.manual_seed(0)
    saved = build()
    optim = torch.optim.AdamW(saved.parameters(), fused=True)
    saved(torch.randn(3, 4)).square().sum().backward()
    optim.step()
    st.save({"model": saved, "optim": optim}, folder / "c")

    def on_meta():
        with torch.device("meta"):
            model = build()
        mesh = init_device_mesh("standin", (2,))
        for layer in model[:2]:
            fully_shard(layer, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
        return fully_shard(model, mesh=mesh)  # the last layer is not offloaded

    def places(named):
        return {name: getattr(x, "_local_tensor", x).device.type for name, x in named.items()}

    model = on_meta()
    optim = torch.optim.AdamW(model.parameters())
    st.restore({"model": model, "optim": optim}, folder / "c")
    expected = {
        name: "cpu" if name[0] in "01" and name.endswith(("weight", "bias")) else "standin"
        for name in saved.state_dict()
    }
    assert places(model.state_dict()) == expected
    for name, parameter in model.named_parameters():
        assert set(places(optim.state[parameter]).values()) == {expected[name]}
        rows = saved.get_parameter(name).chunk(2)[dist.get_rank()]
        assert torch.equal(parameter._local_tensor.cpu(), rows)

    loaded = st.load(folder / "c", like={"model": st.capture(on_meta())})["model"]
    assert places(loaded)["0.weight"] == "cpu" and places(loaded)["2.weight"] == "standin"


@on_devices()
def test_a_state_dict_is_made_after_the_work_that_is_queued(machine, folder):
    model = nn.Sequential(nn.Linear(2000, 2000), nn.Linear(2000, 2000))
    model.to(FIRST)
    with machine.side_streams():
        machine.later(model[1].weight.detach(), 7)
        assert plain.to_state_dict(st.capture(model), model)["1.weight"].eq(7).all()
