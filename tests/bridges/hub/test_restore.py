"""A folder that `save_pretrained` wrote, restored into a live model."""

import warnings

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import statetree as st
from tests.ranks import Ranks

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
    sharded,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
on_two = Ranks(2)


def hub(name, folder, **options):
    (model := build(name)).save_pretrained(folder, **options)  # on rank 0
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    return model


@pytest.mark.parametrize("name", cases(ARCHITECTURES, "mixtral", "gemma3"))
def test_a_meta_model_gives_the_logits_of_from_pretrained(name, path):
    kind, model = type(hub(name, path, max_shard_size="20kB")), on_meta(name)
    before = torch.get_rng_state()
    st.restore(model, path)
    assert torch.equal(torch.get_rng_state(), before)
    expected = loaded(kind, path)
    assert torch.equal(logits(model), logits(expected))
    assert_equal(dict(model.named_buffers()), dict(expected.named_buffers()))
    assert_equal(dict(model.named_parameters()), dict(expected.named_parameters()))


@on_two
def test_under_fsdp2_each_goes_from_the_hub_to_a_checkpoint_and_back(rank, folder):
    warnings.filterwarnings("error", module="statetree|tests")
    for name in ARCHITECTURES:
        own = folder / f"{name}-hub"
        kind, model = type(hub(name, own)), sharded(on_meta(name))
        st.restore(model, own)
        assert torch.equal(logits(model), logits(loaded(kind, own))), name
        st.save({"model": model}, folder / name)
        if rank == 0:
            st.export(folder / name, folder / f"{name}-out", "huggingface")
            assert_equal(files(folder / f"{name}-out"), files(own))
            assert torch.equal(logits(loaded(kind, folder / f"{name}-out")), logits(build(name)))


@on_two
def test_a_rank_reads_only_its_own_experts(rank, folder):
    from statetree.bridges.formats.files import File

    config = tf.MixtralConfig(**TEXT | {"intermediate_size": 512}, num_local_experts=8)
    whole = randomized(tf.MixtralForCausalLM(config))
    whole.save_pretrained(folder)
    torch.distributed.barrier()
    with torch.device("meta"):
        model = sharded(tf.MixtralForCausalLM(config).eval())
    source, counts, read_into = st.open(folder), [], File.read_into
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(File, "read_into", lambda *a: counts.append(len(a[2])) or read_into(*a))
        st.restore(model, source)
    assert sum(counts) == sum(p.nbytes for p in whole.parameters()) // 2
    assert torch.equal(logits(model), logits(whole))


@on_two
def test_other_wrappers_take_the_hubs_layout_too(rank, folder):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import FullyShardedDataParallel

    expected = logits(hub("mixtral", folder))
    for wrap in (
        torch.nn.parallel.DistributedDataParallel,
        lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    ):
        model = ARCHITECTURES["mixtral"]().eval()
        model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
        assert torch.equal(logits(st.restore(wrap(model), folder)), expected)


@on_two
def test_pipeline_stages_each_take_their_own_layers(rank, folder):
    whole, stage = hub("mixtral", folder), on_meta("mixtral")
    stage.model.layers[1 - rank] = None
    st.restore(stage, folder)
    assert_equal(stage.model.layers[rank].state_dict(), whole.model.layers[rank].state_dict())
    whole, stage = hub("llama", folder / "tied"), on_meta("llama")
    setattr(*((stage.model, "embed_tokens") if rank else (stage, "lm_head")), None)
    st.restore(stage, folder / "tied")
    assert torch.equal((stage.lm_head or stage.model.embed_tokens).weight, whole.lm_head.weight)


def test_our_own_checkpoint_fills_the_buffers_that_it_does_not_hold(path):
    st.save(model := build("gemma3"), path)
    with torch.inference_mode(), torch.device("meta"):
        new = st.restore(on_meta("gemma3"), path)
    assert torch.equal(logits(new), logits(model))


def test_a_buffer_that_transformers_does_not_compute_stays_on_meta_and_is_named(path):
    hub("llama", path)
    model = on_meta("llama")
    model.model.register_buffer("mine", torch.ones(3, dtype=int, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match=r"still on the meta device: model\.mine\.$"):
        st.restore(model, path)


def test_buffers_that_to_empty_left_uninitialized_are_named_and_not_touched(path):
    hub("llama", path)
    model = on_meta("llama").to_empty(device="cpu")
    model.tie_weights()
    model.model.rotary_emb.inv_freq.fill_(7)
    with pytest.warns(UserWarning, match=r"model\.rotary_emb\.inv_freq.*If to_empty\(\) made"):
        st.restore(model, path)
    assert (model.model.rotary_emb.inv_freq == 7).all()
    st.restore(build("llama").bfloat16().float(), path)  # which gives no warning


def test_a_tie_that_the_model_has_lost_is_filled_on_both_sides_and_named(path):
    expected, model = logits(hub("llama", path)), on_meta("llama")
    model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    with pytest.warns(UserWarning, match=r"ties lm_head.weight to .*call tie_weights\(\)"):
        assert torch.equal(logits(st.restore(model, path)), expected)
    st.restore(model, path, skip="lm_head.*")


def test_the_model_keeps_its_dtype(path):
    hub("mixtral", path)
    with torch.device("meta"):
        config = tf.AutoConfig.from_pretrained(path)
        model = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    expected = tf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    assert torch.equal(logits(st.restore(model, path)), logits(expected))


def test_any_source_in_either_layout_gives_the_same_weights(path, tmp_path):
    model = hub("mixtral", path)
    torch.save(model.state_dict(), tmp_path / "own.pt")
    st.save(st.open(path), tmp_path / "copy")
    for source in (files(path), tmp_path / "own.pt", tmp_path / "copy", model):
        with torch.inference_mode():
            assert_equal(st.restore(on_meta("mixtral"), source).state_dict(), model.state_dict())
    assert_equal(st.load(path, like=on_meta("mixtral")), model.state_dict())


def test_a_model_inside_another_module_is_converted_under_its_prefix(path):
    model, outer = hub("gpt_neox", path), torch.nn.ModuleDict({"lm": on_meta("gpt_neox")})
    st.restore(outer, {"lm": st.open(path).tree})
    assert torch.equal(logits(outer["lm"]), logits(model))


def test_a_base_model_and_one_with_a_head_take_each_others_folders(path):
    model = build("mixtral")
    model.model.save_pretrained(path / "base")
    with pytest.warns(UserWarning, match=r"meta device: lm_head\.weight\.$"):
        new = st.restore(on_meta("mixtral"), path / "base", skip="lm_head.*")
    assert_equal(new.model.state_dict(), model.model.state_dict())
    model.save_pretrained(path / "whole")
    base = st.restore(on_meta("mixtral").model, path / "whole", skip="lm_head.*")
    assert_equal(base.state_dict(), model.model.state_dict())


def test_only_goes_by_the_models_names_and_skip_by_both(path):
    saved, model = hub("mixtral", path), ARCHITECTURES["mixtral"]()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    with pytest.raises(st.MismatchError, match="block_sparse_moe.*matches no path"):
        st.restore(model, path, only=["*block_sparse_moe*", "*norm*"])
    st.restore(model, path, skip=["*block_sparse_moe*", "*.mlp.*"])
    st.restore(model, path, only="*.0.mlp.*")
    kept = {name: x for name, x in before.items() if ".1.mlp." in name}
    assert_equal(model.state_dict(), saved.state_dict() | kept)


def test_what_the_model_says_to_ignore_is_no_mismatch_and_may_still_be_skipped(path):
    model = hub("llama", path)
    old = files(path) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    for skip in (None, "*.inv_freq"):
        assert torch.equal(logits(st.restore(on_meta("llama"), old, skip=skip)), logits(model))


EXPERT = "model.layers.0.block_sparse_moe.experts.{}.w2.weight"
DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda d: d.pop(EXPERT.format(10)), rf"{DOWN} +saved float32\[10, 16, 24\]"),
        (lambda d: d.pop(EXPERT.format(3)), rf"{DOWN} +saved float32\[10, 16, 24\]"),
        (lambda d: d.update({EXPERT.format(3): torch.ones(2)}), rf"{DOWN} .*MergeModulelist"),
        (lambda d: d.update({DOWN: torch.ones(11, 16, 24)}), rf"{DOWN} .*saved twice"),
        (lambda d: d.update({EXPERT.format(0) + "_scale_inv": torch.ones(1)}), "_scale_inv +in"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused_and_nothing_changes(path, change, message):
    hub("mixtral", path)
    change(tensors := files(path))
    save_file(tensors, path / "other.safetensors")
    with pytest.raises(st.MismatchError, match=message):
        st.restore(model := on_meta("mixtral"), path / "other.safetensors")
    assert all(x.is_meta for x in (*model.parameters(), *model.buffers()))


def test_a_state_dict_of_the_model_is_not_converted_by_a_rule_that_keeps_names(monkeypatch):
    from transformers import conversion_mapping as mapping
    from transformers.core_model_loading import Transpose, WeightConverter

    rule = WeightConverter("q_proj.weight", "q_proj.weight", [Transpose()])
    monkeypatch.setattr(mapping, "get_model_conversion_mapping", lambda _: [rule])
    state = build("llama").state_dict()
    with pytest.warns(UserWarning, match="from_pretrained would convert model.layers.0.self_attn"):
        assert_equal(st.restore(on_meta("llama"), state).state_dict(), state)


def test_a_name_that_moved_in_transformers_is_an_error_only_where_it_is_needed(path, monkeypatch):
    from statetree.bridges.pytorch.hub import versions

    model = hub("mixtral", path)
    monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    with pytest.raises(st.StateTreeError, match=r"rename_source_key.*tested with 5\.\d+ to 5\.\d+"):
        st.restore(on_meta("mixtral"), path)
    assert torch.equal(logits(st.restore(on_meta("mixtral"), model.state_dict())), logits(model))
    monkeypatch.setattr(versions, "installed", lambda: "4.57.1")  # which has no such rules
    with pytest.warns(UserWarning, match="4.57.1.*names are taken as they are"):
        st.restore(model, model.state_dict() | {"more": torch.ones(1)}, only="*.weight")
