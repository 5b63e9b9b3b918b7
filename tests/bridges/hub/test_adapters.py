"""PEFT models, against PEFT's own `save_pretrained` and `from_pretrained`."""

import json
import subprocess
import sys
import warnings

import peft
import pytest
import torch

import statetree as st
from tests.ranks import on_ranks

from .models import assert_equal, build, cases, files, logits, on_meta, sharded

pytestmark = pytest.mark.filterwarnings("error::UserWarning:statetree|tests")


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | options)


KINDS = {
    "lora": lambda: lora(task_type="CAUSAL_LM"),
    "dora": lambda: lora(use_dora=True),
    "head": lambda: lora(modules_to_save=["lm_head"]),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "o_proj"]),
    "experts": lambda: lora(target_parameters=["mlp.experts.gate_up_proj"]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
}


def trained(model):
    """As if it had been: a new adapter changes nothing."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.copy_(0.3 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def tuned(config):
    return trained(peft.get_peft_model(build("mixtral"), config))


def reloaded(folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return peft.PeftModel.from_pretrained(build("mixtral"), folder)


def settings(folder):
    found = json.loads((folder / "adapter_config.json").read_text())
    return {key: sorted(x) if isinstance(x, list) else x for key, x in found.items()}


@pytest.mark.parametrize("kind", cases(KINDS, "lora", "head"))
def test_an_adapter_exports_as_peft_saves_it_and_restores_from_there(kind, path, tmp_path):
    model, out, theirs = tuned(KINDS[kind]()), tmp_path / "out", tmp_path / "theirs"
    st.save({"model": model, "step": 1}, path)
    st.export(path, out, "huggingface")
    model.save_pretrained(theirs)
    assert_equal(files(out), files(theirs))
    assert settings(out) == settings(theirs)
    assert torch.equal(logits(reloaded(out)), logits(model))
    new = peft.get_peft_model(build("mixtral"), KINDS[kind]()).eval()
    assert not torch.equal(logits(new), logits(model))
    st.restore(new, theirs, only=list(st.capture(new).trainable()))
    assert torch.equal(logits(new), logits(model))


def test_the_trainable_weights_alone_export_with_no_torch_and_no_peft(path, tmp_path):
    st.save(st.capture(model := tuned(lora())).trainable(), path)
    program = f"""
import sys
sys.modules.update(torch=None, transformers=None, peft=None)
from statetree.cli import main
sys.exit(main(["convert", "{path}", "out", "--to", "huggingface"]))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert torch.equal(logits(reloaded(tmp_path / "out")), logits(model))


@pytest.mark.integration
def test_lora_under_fsdp2_starts_from_the_hub_and_exports(tmp_path):
    build("mixtral").save_pretrained(tmp_path / "base")
    (model := tuned(lora())).save_pretrained(tmp_path / "adapter")

    def run(rank):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        new = peft.get_peft_model(on_meta("mixtral"), lora()).eval()
        layers = new.base_model.model.model.layers
        layers[0] = checkpoint_wrapper(layers[0])
        st.restore(sharded(new), tmp_path / "base", skip="*.lora_*")
        st.restore(new, tmp_path / "adapter", only="*.lora_*")
        st.save(new, tmp_path / "ckpt")
        return logits(new)

    assert all(torch.equal(found, logits(model)) for found in on_ranks(2, run))
    st.export(tmp_path / "ckpt", tmp_path / "out", "huggingface")
    assert_equal(files(tmp_path / "out"), files(tmp_path / "adapter"))


def test_each_further_adapter_gets_a_folder_of_its_name(tmp_path):
    model = tuned(lora())
    model.add_adapter("other", lora(r=3))
    model.set_adapter("other")
    trained(model).save_pretrained(tmp_path / "theirs")
    for overwrite in (False, True):
        st.export(model, tmp_path / "out", "huggingface", overwrite=overwrite)
    for name in ("", "other"):
        assert_equal(files(tmp_path / "out" / name), files(tmp_path / "theirs" / name))
    with pytest.warns(UserWarning, match=r"no weights of these adapters: \['default']"):
        st.export(st.capture(model).trainable(), tmp_path / "one", "huggingface")
    assert torch.equal(logits(reloaded(tmp_path / "one/other")), logits(model))


def test_an_adapter_added_by_transformers_exports_too(tmp_path):
    model = build("mixtral")
    model.add_adapter(lora())
    st.export(trained(model), tmp_path, "huggingface")
    assert torch.equal(logits(reloaded(tmp_path)), logits(model))


def test_a_vocabulary_that_was_resized_goes_into_the_adapters_file(tmp_path):
    (base := build("mixtral")).save_pretrained(tmp_path / "base")
    base = type(base).from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(70, mean_resizing=False)
    (model := peft.get_peft_model(base, lora())).save_pretrained(tmp_path / "theirs")
    st.export(model, tmp_path / "out", "huggingface")
    assert "base_model.model.lm_head.weight" in files(tmp_path / "out")
    assert_equal(files(tmp_path / "out"), files(tmp_path / "theirs"))


def test_a_merged_model_exports_whole_and_replaces_its_adapter(tmp_path):
    st.export(model := tuned(lora()), tmp_path, "huggingface")
    st.export(merged := model.merge_and_unload(), tmp_path, "huggingface", overwrite=True)
    assert not list(tmp_path.glob("adapter*"))
    assert torch.equal(logits(type(merged).from_pretrained(tmp_path)), logits(merged))


def test_an_adapter_that_is_partial_or_computed_is_refused(path, tmp_path):
    st.save(tuned(lora()), path, skip="*.1.self_attn.v_proj.lora_B*")
    with pytest.raises(st.MismatchError, match="lacks these of the adapter.*v_proj.lora_B"):
        st.export(path, tmp_path / "out", "huggingface")
    model = tuned(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(st.StateTreeError, match="PrefixTuningConfig.*call its save_pretrained"):
        st.export(model, tmp_path / "out", "huggingface")
    assert not (tmp_path / "out").exists()
