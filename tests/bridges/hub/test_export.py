"""`export(to="huggingface")`, against what `save_pretrained` writes."""

import json
import subprocess
import sys
import tracemalloc

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import statetree as st
from statetree.cli import main

from .models import (
    ARCHITECTURES,
    TEXT,
    assert_equal,
    build,
    cases,
    files,
    loaded,
    logits,
    on_meta,
    randomized,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("name", cases(ARCHITECTURES, "mixtral", "gemma3"))
def test_an_export_holds_what_save_pretrained_writes(name, path, out, tmp_path):
    model, theirs = build(name), tmp_path / "theirs"
    model.generation_config.max_new_tokens = 7
    st.save({"model": model, "optim": torch.optim.Adam(model.parameters()), "step": 3}, path)
    st.export(path, out, "huggingface", max_shard_size="20kB")
    model.save_pretrained(theirs)
    assert_equal(files(out), files(theirs))
    for file in ("config.json", "generation_config.json"):
        assert json.loads((out / file).read_text()) == json.loads((theirs / file).read_text())
    assert torch.equal(logits(loaded(type(model), out)), logits(model))


@pytest.mark.integration
def test_the_command_needs_nothing_but_the_checkpoint(path, out):
    st.Run(path).save(5, {"model": (model := build("mixtral"))})
    options = "--to", "huggingface", "--dtype", "bfloat16"
    done = subprocess.run(
        [sys.executable, "-m", "statetree", "convert", path, out, *options], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert_equal(loaded(tf.AutoModelForCausalLM, out).state_dict(), model.bfloat16().state_dict())


def test_a_live_model_exports_in_the_dtype_that_it_has_now(out):
    model = build("llava")
    model.config.dtype = model.config.text_config.dtype = torch.float32
    st.export(model.bfloat16(), out, "huggingface")
    assert_equal(loaded(type(model), out).state_dict(), model.state_dict())


def test_a_config_with_an_infinite_setting_exports(out):
    sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4}
    model = tf.Mamba2ForCausalLM(tf.Mamba2Config(vocab_size=64, num_hidden_layers=1, **sizes))
    assert model.config.time_step_limit[1] == float("inf")
    st.export(model, out, "huggingface")
    assert_equal(loaded(type(model), out).state_dict(), model.state_dict())


def test_a_cast_spares_what_the_model_keeps_in_float32(out, monkeypatch):
    monkeypatch.setattr(tf.MixtralForCausalLM, "_keep_in_fp32_modules_strict", ["mlp.gate."])
    st.export(build("mixtral"), out, "huggingface", dtype="bfloat16")
    exact = [name for name, x in files(out).items() if x.dtype == torch.float32]
    assert exact == [f"model.layers.{i}.block_sparse_moe.gate.weight" for i in (0, 1)]


def test_each_save_carries_the_config_of_its_moment(path, out):
    model, run = build("llama"), st.Run(path)
    run.save(1, {"model": model})
    model.config.use_cache = False
    run.save(2, {"model": model})
    for step, use_cache in ((1, True), (2, False)):
        st.export(run.open(step), out, "huggingface", overwrite=True)
        assert tf.AutoConfig.from_pretrained(out).use_cache is use_cache


def test_a_prefix_that_the_hubs_names_had_comes_back_after_a_resume(tmp_path, out):
    (model := build("llava")).save_pretrained(hub := tmp_path / "hub")
    old = {
        k.replace("vision_tower.", "vision_tower.vision_model."): x for k, x in files(hub).items()
    }
    save_file(old, hub / "model.safetensors", {"format": "pt"})
    for first in (st.restore(on_meta("llava"), hub), loaded(type(model), hub)):
        st.save(first, tmp_path / "1", overwrite=True)
        st.export(st.restore(on_meta("llava"), tmp_path / "1"), out, "huggingface", overwrite=True)
        assert_equal(files(out), old)


def test_ties_that_the_config_does_not_describe_survive(out):
    model = build("llama")
    model.lm_head.weight = torch.nn.Parameter(torch.randn(64, 16))
    model.model.layers[1].mlp = model.model.layers[0].mlp
    st.export(model, out, "huggingface")
    assert torch.equal(logits(loaded(type(model), out)), logits(model))


def test_a_model_inside_another_module_is_exported_alone(out):
    outer = torch.nn.ModuleDict({"lm": build("gpt_neox"), "value": torch.nn.Linear(2, 1, False)})
    with pytest.warns(UserWarning, match="model at lm, and leaves out: value.weight"):
        st.export(outer, out, "huggingface")
    assert torch.equal(logits(loaded(tf.AutoModelForCausalLM, out)), logits(outer["lm"]))


def test_a_users_subclass_loads_its_export(out):
    class Mine(tf.GPTNeoXForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.value = torch.nn.Linear(2, 1)

    model = randomized(Mine(tf.GPTNeoXConfig(**TEXT)))
    with pytest.warns(UserWarning, match="Mine is not a class of transformers"):
        st.export(model, out, "huggingface")
    assert_equal(loaded(Mine, out).state_dict(), model.state_dict())


def test_a_source_without_a_config_takes_the_one_beside_it_or_in_the_destination(tmp_path, out):
    (model := build("mixtral")).save_pretrained(hub := tmp_path / "hub")
    assert main(["convert", str(hub), str(tmp_path / "again"), "--to", "huggingface"]) == 0
    assert_equal(files(tmp_path / "again"), files(hub))
    torch.save({"model": model.state_dict(), "step": 1}, tmp_path / "old.pt")
    with pytest.raises(st.StateTreeError, match="has no config.*put a config.json"):
        st.export(tmp_path / "old.pt", out, "huggingface")
    assert not out.exists()
    model.config.save_pretrained(out)
    st.export(tmp_path / "old.pt", out, "huggingface")
    assert_equal(files(out), files(hub))


def test_what_from_pretrained_would_fill_at_random_is_refused(path, out):
    st.save(model := build("mixtral"), path, skip="*.1.mlp.experts.*")
    with pytest.raises(st.MismatchError, match="not a whole MixtralForCausalLM") as caught:
        st.export(path, out, "huggingface")
    assert len(caught.value.missing) == 2
    model.lm_head = torch.nn.Linear(16, 3, bias=False)
    with pytest.raises(st.MismatchError, match=r"lm_head.weight \(saved float32\[3, 16\]"):
        st.export(model, out, "huggingface")
    with pytest.raises(ValueError, match="from_pretrained takes float16"):
        st.export(build("gpt2"), out, "huggingface", dtype="float8_e4m3fn")
    assert not out.exists()


def test_a_rule_that_cannot_be_reversed_leaves_the_models_own_names(out, monkeypatch):
    def swapped(_, state):
        swap = {"model.norm.weight": (other := "model.layers.0.input_layernorm.weight")}
        return {(swap | {other: "model.norm.weight"}).get(k, k): x for k, x in state.items()}

    monkeypatch.setattr("transformers.core_model_loading.revert_weight_conversion", swapped)
    with pytest.warns(UserWarning, match="cannot reverse its rules for MixtralForCausalLM"):
        st.export(model := build("mixtral"), out, "huggingface")
    assert torch.equal(logits(loaded(type(model), out)), logits(model))


def test_an_earlier_export_is_replaced_only_on_request_and_a_tokenizer_stays(out):
    out.mkdir()
    (out / "tokenizer.json").write_text("{}")
    st.export(build("mixtral"), out, "huggingface", max_shard_size="20kB")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        st.export(model := build("gpt2"), out, "huggingface")
    st.export(model, out, "huggingface", overwrite=True)
    assert torch.equal(logits(loaded(tf.AutoModelForCausalLM, out)), logits(model))
    assert len(list(out.glob("*.safetensors"))) == 1 and (out / "tokenizer.json").exists()


def test_an_export_holds_a_small_part_of_one_array_at_a_time(path, out):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
    model = tf.MixtralForCausalLM(tf.MixtralConfig(**TEXT | sizes, num_local_experts=32))
    st.save(model, path)
    tracemalloc.start()
    try:
        st.export(path, out, "huggingface")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < model.model.layers[0].mlp.experts.gate_up_proj.nbytes / 4


def test_a_config_that_cannot_be_recorded_warns_and_still_saves(path, out):
    model = build("llama")
    model.config.mine = object()
    with pytest.warns(UserWarning, match="cannot record the config of this LlamaForCausalLM"):
        st.save(model, path)
    assert_equal(st.load(path), model.state_dict())
    with pytest.raises(st.StateTreeError, match="config could not be saved with it: TypeError"):
        st.export(path, out, "huggingface")


def test_a_missing_or_changed_transformers_is_named(path, out, monkeypatch):
    st.save(build("llama"), path)
    monkeypatch.delattr("transformers.core_model_loading.revert_weight_conversion")
    with pytest.raises(st.StateTreeError, match="revert_weight_conversion.*It is tested with"):
        st.export(path, out, "huggingface")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"pip install 'statetree\[transformers]'"):
        st.export(path, out, "huggingface")
