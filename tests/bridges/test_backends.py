"""One job on each backend. Its ranks are spawned, since CUDA does not survive a fork."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import statetree as st


def job(rank, count, device, folder):
    from statetree.bridges import fsdp2
    from statetree.bridges.pytorch.versions import enable_fsdp2_on_cpu

    enable_fsdp2_on_cpu()
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = {"cpu": "gloo", "cuda": "nccl"}[device]
    dist.init_process_group(backend, f"file://{folder}/ranks", rank=rank, world_size=count)
    mesh = init_device_mesh(device, (count,))

    def build(seed):
        torch.manual_seed(seed)
        model = fully_shard(nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.2)), mesh=mesh)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters()), "rng": st.RNG()}

    def train(state):
        for _ in range(3):
            state["model"](torch.randn(4, 5, device=device)).square().sum().backward()
            state["optim"].step()
            state["optim"].zero_grad()
        return state["model"][0].weight.full_tensor().cpu()

    state = build(0)
    train(state)
    st.save(state, folder / "now")
    future = st.save_async(state, folder / "later")
    expected = train(state)
    future.result()
    for name in ("now", "later"):
        assert torch.equal(train(st.restore(build(1), folder / name)), expected)
    full = fsdp2.to_state_dict(st.capture(state["model"]), state["model"])
    assert torch.equal(full["0.weight"].cpu(), expected)
    dist.destroy_process_group()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fsdp2_resumes_bit_for_bit_from_a_save_and_a_background_save(device, tmp_path):
    count = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    if not count:
        pytest.skip("needs a CUDA device")
    torch.multiprocessing.spawn(job, (count, device, tmp_path), count)
    assert not st.diff(tmp_path / "now", tmp_path / "later")
