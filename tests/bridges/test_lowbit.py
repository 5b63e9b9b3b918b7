"""torchao's low-bit optimizers: codes come back bit for bit, and values wherever they cannot."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torchao.optim import AdamW4bit, AdamW8bit, AdamWFp8

import statetree as st
from tests.bridges.wrapped import gathered, mesh
from tests.ranks import on_ranks

KINDS = [AdamW8bit, AdamW4bit, AdamWFp8]
MOMENTS = ("exp_avg", "exp_avg_sq")
# What torchao quantizes depends on each rank's shard.
SHAPES = {
    "always": (192, 128),
    "not_on_3": (128, 64),
    "not_on_2": (130, 128),
    "on_one_of_3": (256, 64),
    "never": (5, 3),
}


class Weights(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape)))

    def forward(self, step):
        return sum((p.float() * (step + 1)).sin().sum() for p in self.parameters())


def build(kind, seed=0, shapes=SHAPES, dtype=torch.float32, over=None, axis=0, **options):
    torch.manual_seed(seed)
    model = Weights(shapes).to(dtype)
    if dist.is_initialized():
        over = over or mesh(dp=dist.get_world_size())
        fully_shard(model, mesh=over, shard_placement_fn=lambda _: Shard(axis))
    return {"model": model, "optim": kind(model.parameters(), lr=0.01, **options)}


def train(tree, steps):
    for step in steps:
        tree["model"](step).backward()
        tree["optim"].step()
        tree["optim"].zero_grad()
    return tree


def moments(tree):
    """This rank's part of each moment."""
    found = {}
    for name, parameter in tree["model"].named_parameters():
        for key, moment in tree["optim"].state[parameter].items():
            if key != "step":
                found[name, key] = moment._local_tensor if isinstance(moment, DTensor) else moment
    return found


def bits(tree):
    """This rank's weights and moments, with their types, as bytes."""
    weights = {n: getattr(p, "_local_tensor", p) for n, p in tree["model"].named_parameters()}
    found = {}
    for key, x in (weights | moments(tree)).items():
        parts = (x.codes, x.scale) if hasattr(x, "codes") else (x.detach(),)
        found[key] = type(x).__name__, [p.view(torch.uint8).numpy().tobytes() for p in parts]
    return found


def floats(moment):
    return (moment.dequantize() if hasattr(moment, "codes") else moment.float()).numpy().copy()


def whole_moments(tree):
    """Dequantized by torchao and gathered by hand, since `full_tensor` hangs on mixed shards."""
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, {key: floats(x) for key, x in moments(tree).items()})
    return {key: np.concatenate([share[key] for share in shares]) for key in shares[0]}


def assert_resumes(path, kind, **options):
    steady = train(build(kind, **options), range(2))
    st.save(steady, path)
    fresh = build(kind, seed=1, **options)
    with warnings.catch_warnings(action="error"):
        st.restore(fresh, path)
    assert any(hasattr(x, "codes") for x in moments(fresh).values())
    assert bits(fresh) == bits(steady)
    assert bits(train(fresh, range(2, 4))) == bits(train(steady, range(2, 4)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_plain_model_resumes_bit_for_bit(kind, dtype, path):
    assert_resumes(path, kind, dtype=dtype)


@pytest.mark.parametrize(("kind", "size"), [(AdamW8bit, 1), (AdamW4bit, 0.5), (AdamWFp8, 1)])
def test_the_checkpoint_is_about_as_small_as_the_state(kind, size, path):
    st.save(train(build(kind, shapes={"w": (1024, 512)}), [0])["optim"], path)
    stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    assert 1 < stored / (2 * 1024 * 512 * size) < 1.1


def test_values_codes_and_scales_are_read_without_torch(tmp_path):
    for kind in KINDS:
        tree = train(build(kind), range(2))
        st.save(tree, tmp_path / kind.__name__)
        x = moments(tree)["always", "exp_avg"]
        codes = x.codes.view(torch.uint8).flatten()
        np.savez(tmp_path / f"{kind.__name__}.npz", values=floats(x), codes=codes, scales=x.scale)
    script = """if True:
        import sys, numpy as np, statetree as st
        sys.modules["torch"] = None
        for path in sys.argv[1:]:
            state, truth = st.open(path)["optim"]["state"], np.load(path + ".npz")
            leaf = state["always"]["exp_avg"]
            assert leaf.dtype == np.float32 and np.array_equal(leaf, truth["values"])
            assert np.array_equal(leaf[7:90:3, 5], truth["values"][7:90:3, 5])
            (piece,) = leaf.quantized()
            assert np.array_equal(piece.codes[:].view(np.uint8), truth["codes"])
            assert np.array_equal(piece.scales, truth["scales"])
            assert state["never"]["exp_avg"].quantized() == []
    """
    paths = [tmp_path / kind.__name__ for kind in KINDS]
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_run_moves_from_adamw8bit_to_adamw_exactly(dtype, path):
    low = train(build(AdamW8bit, dtype=dtype), range(2))
    st.save(low, path)
    full = st.restore(build(torch.optim.AdamW, seed=1, dtype=dtype), path)
    for key, moment in moments(full).items():
        assert type(moment) is torch.Tensor
        assert torch.equal(moment, torch.from_numpy(floats(moments(low)[key])).to(dtype))
    train(low, [2]), train(full, [2])
    tolerance = 1e-5 if dtype is torch.float32 else 0.05
    assert torch.allclose(full["model"].always, low["model"].always, atol=tolerance)


def test_a_run_moves_from_adamw_to_adamw8bit_as_torchao_would_quantize_it(path):
    full = train(build(torch.optim.AdamW), range(2))
    st.save(full, path)
    with pytest.warns(UserWarning, match="quantized.*optim/state/always/exp_avg"):
        low = st.restore(build(AdamW8bit, seed=1), path)
    for (name, key), moment in moments(low).items():
        expected = low["optim"]._new_buffer(getattr(low["model"], name), key == "exp_avg")
        expected.copy_(moments(full)[name, key])
        assert type(moment) is type(expected)
        assert np.array_equal(floats(moment), floats(expected))
    train(low, [2]), train(full, [2])
    assert (low["model"].always - full["model"].always).abs().mean() < 1e-3


def test_another_width_or_block_size_is_quantized_anew(path):
    saved = train(build(AdamW8bit), range(2))
    st.save(saved, path)
    for target in (build(AdamW4bit), build(AdamW8bit, block_size=128)):
        with pytest.warns(UserWarning, match="quantized"):
            st.restore(target, path)
        expected = target["optim"]._new_buffer(target["model"].always, True)
        expected.copy_(moments(saved)["always", "exp_avg"].dequantize())
        assert np.array_equal(floats(moments(target)["always", "exp_avg"]), floats(expected))


def test_going_back_and_copying_in_memory_keep_the_codes(path):
    tree = train(build(AdamW4bit), range(2))
    st.save(tree, path)
    before = bits(tree)
    assert bits(st.restore(build(AdamW4bit, seed=1), st.capture(tree))) == before
    assert bits(st.restore(train(tree, [2]), path)) == before


def assert_bfloat16_comes_back(path):
    """Codes lie beside bfloat16 shards here. Uncompiled, torchao cannot step on such DTensors."""
    tree = build(AdamW8bit, dtype=torch.bfloat16)
    for p in tree["model"].parameters():
        tree["optim"].state[p]["exp_avg"] = moment = tree["optim"]._new_buffer(p.detach(), True)
        moment._local_tensor.copy_(p.detach().to_local().float())
    st.save(tree, path)
    assert bits(st.restore(build(AdamW8bit, seed=1, dtype=torch.bfloat16), path)) == bits(tree)
    for (name, key), values in whole_moments(tree).items():
        assert np.array_equal(st.open(path)["optim"]["state"][name][key], values)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """Checkpoints from 2 and from 3 ranks, each of which resumed there, with their true moments."""
    folder = tmp_path_factory.mktemp("lowbit")

    def run(rank, count):
        truth = {}
        for kind in KINDS:
            path = folder / f"{kind.__name__} on {count}"
            assert_resumes(path, kind)
            truth[kind.__name__, count] = whole_moments(train(build(kind), range(2)))
        assert_bfloat16_comes_back(folder / f"bfloat16 on {count}")
        return truth

    return folder, on_ranks(2, run, 2)[0] | on_ranks(3, run, 3)[0]


def test_adamw8bit_under_fsdp2_restores_into_a_fresh_optimizer_and_resumes_bit_for_bit(sharded):
    """The fixture resumes; here its checkpoints are held to torchao's own values."""
    folder, truth = sharded
    for (kind, count), expected in truth.items():
        state = st.open(folder / f"{kind} on {count}")["optim"]["state"]
        for (name, key), values in expected.items():
            assert np.array_equal(state[name][key], values), (kind, count, name, key)
    pieces = {name: len(entry["exp_avg"].quantized()) for name, entry in state.items()}
    assert pieces == {"always": 3, "not_on_3": 0, "not_on_2": 3, "on_one_of_3": 1, "never": 0}


def test_adamw8bit_under_fsdp2_resumes_at_another_rank_count_and_where_ranks_disagree(sharded):
    folder, truth = sharded

    def run(rank, count, saved_on):
        for kind in KINDS:
            tree, saved = build(kind, seed=1), truth[kind.__name__, saved_on]
            with warnings.catch_warnings(record=True, action="always") as caught:
                st.restore(tree, folder / f"{kind.__name__} on {saved_on}")
            warned = " ".join(str(warning.message) for warning in caught)
            assert "state/always/" not in warned
            assert ("state/not_on_3/exp_avg" in warned) == (count == 2)
            for (name, key), moment in moments(tree).items():
                values = torch.from_numpy(saved[name, key]).chunk(count)[rank]
                if hasattr(moment, "codes") and f"state/{name}/{key}" in warned:
                    step = {AdamW4bit: 0.25}.get(kind, 0.07) * values.abs().max().item()
                    assert np.allclose(floats(moment), values, atol=step), (kind, name, key)
                else:
                    assert np.array_equal(floats(moment), values), (kind, name, key)
            weights = gathered(train(tree, [2])["model"].always)
            assert np.allclose(weights, gathered(train(build(kind), range(3))["model"].always))

    on_ranks(3, run, 3, 2)
    on_ranks(2, run, 2, 3)


def test_saving_an_open_checkpoint_keeps_codes_as_codes(sharded, path):
    source = st.open(sharded[0] / "AdamW4bit on 3")
    st.save(source, path)
    for name, entry in st.open(path)["optim"]["state"].items():
        new, old = entry["exp_avg"], source["optim"]["state"][name]["exp_avg"]
        assert np.array_equal(new, old)
        assert [(p.box, p.codes[:].tobytes()) for p in new.quantized()] == [
            (p.box, p.codes[:].tobytes()) for p in old.quantized()
        ]


def assert_columns_come_back(path, kind):
    """Rows and columns that are cut between blocks have the same blocks."""
    shapes = {"w": (16, 2048)}
    by_axis = [train(build(kind, shapes=shapes, axis=axis), range(2)) for axis in (0, 1)]
    for axis, tree in enumerate(by_axis):
        st.save(tree, path / str(axis))
        with warnings.catch_warnings(action="error"):
            found = st.restore(build(kind, 1, shapes, axis=1 - axis), path / str(axis))
        assert bits(found) == bits(by_axis[1 - axis])


def test_codes_come_back_from_replicas_and_from_shards_of_columns(sharded, tmp_path):
    def run(rank):
        assert_resumes(tmp_path / "hsdp", AdamW8bit, over=mesh(copy=2, dp=2))
        st.save(st.open(sharded[0] / "AdamW8bit on 3"), tmp_path / "copy")
        for kind in KINDS:
            assert_columns_come_back(tmp_path / kind.__name__, kind)

    on_ranks(4, run)
    assert len(st.open(tmp_path / "hsdp")["optim"]["state"]["always"]["exp_avg"].quantized()) == 2
    copied = st.open(tmp_path / "copy")["optim"]["state"]["on_one_of_3"]["exp_avg"]
    assert np.array_equal(copied, sharded[1]["AdamW8bit", 3]["on_one_of_3", "exp_avg"])
    assert len(copied.quantized()) == 1
