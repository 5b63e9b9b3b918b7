import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file, save_model

import statetree as st
from tests.ranks import on_ranks

from .models import assert_same, build, bytes_read


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    return GPT2LMHeadModel(config).eval()


def test_a_file_of_any_dtype_loads_whatever_it_is_called(path):
    names = "bool uint8 int16 uint32 int64 float16 bfloat16 float64 complex64 float8_e5m2".split()
    saved = {name: torch.arange(6).reshape(2, 3).to(getattr(torch, name)) for name in names}
    saved |= {"single": torch.tensor(1.5), "empty": torch.zeros(0, 2)}
    save_file(saved, path, {"note": "hello"})
    assert_same(st.load(path), saved)
    assert st.open(path).metadata == {"note": "hello"}


def test_ties_that_save_model_dropped_are_back(path):
    save_model(build(), path)
    assert_same(st.load(path), build().state_dict())


def test_a_sharded_folder_restores_and_its_damage_is_named(path):
    model = tiny_gpt2()
    model.save_pretrained(path, max_shard_size="10kB")
    new = tiny_gpt2().requires_grad_(False)
    for parameter in new.parameters():
        parameter.zero_()
    assert_same(st.restore(new, path).state_dict(), model.state_dict())
    shards, index = sorted(path.glob("*.safetensors")), path / "model.safetensors.index.json"
    assert set(st.open(shards)) == set(st.open(index)) == set(st.open(path))
    whole, shard = shards[1].read_bytes(), shards[1]
    for data, why in [
        (whole[:-1], "is truncated"),
        (whole[:20], "is truncated"),
        (whole[:9] + b"?" + whole[10:], "is damaged"),
        (shards[0].read_bytes(), "lacks transformer"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ]:
        shard.write_bytes(data)
        with pytest.raises(st.CorruptError, match=f"{shard.name} {why}"):
            st.open(path)
    shard.unlink()
    with pytest.raises(st.CorruptError, match=f"{shard.name} is missing"):
        st.open(path)
    index.write_text(json.dumps({"weight_map": {"w": "/etc/w.safetensors"}}))
    with pytest.raises(st.CorruptError, match="not in its folder"):
        st.open(path)
    index.unlink()
    with pytest.raises(FileNotFoundError, match="not their index"):
        st.open(path)


def test_a_folder_of_links_to_torch_shards_opens(tmp_path, path):
    path.mkdir()
    for name in "ab":
        torch.save({name: torch.ones(2)}, tmp_path / name)
        (path / f"{name}.bin").symlink_to(tmp_path / name)
    index = {"weight_map": {"a": "a.bin", "b": "b.bin"}}
    (path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert_same(st.load(path), {"a": torch.ones(2), "b": torch.ones(2)})


def test_distilgpt2_restores_into_fsdp2_on_the_meta_device_each_rank_reading_its_slices():
    from huggingface_hub import snapshot_download

    try:
        wanted = ["config.json", "model.safetensors"]
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", False):  # the one download
            folder = snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)
    except Exception as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be had from the Hugging Face hub: {error!r}")

    def restore(rank):
        from torch.distributed.fsdp import fully_shard
        from transformers import GPT2Config, GPT2LMHeadModel

        with torch.device("meta"):
            model = GPT2LMHeadModel(GPT2Config.from_pretrained(folder)).eval()
        for module in (*model.transformer.h, model):
            fully_shard(module)
        before = bytes_read()
        st.restore(model, folder, skip="*.attn.bias")  # masks that transformers no longer keeps
        read = bytes_read() - before
        held = sum(parameter.to_local().nbytes for parameter in model.parameters())
        with torch.no_grad():
            return read / held, model(torch.arange(8)[None]).logits

    from transformers import GPT2LMHeadModel

    with torch.no_grad():
        expected = GPT2LMHeadModel.from_pretrained(folder)(torch.arange(8)[None]).logits
    for share, logits in on_ranks(2, restore):
        assert 1 <= share < 1.05
        torch.testing.assert_close(logits, expected, rtol=1e-5, atol=1e-4)
