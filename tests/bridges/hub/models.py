"""Tiny random models of transformers, and what the tests compare of them."""

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

TEXT = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
# Over ten experts, so that "10" must sort after "2"; and a number that no world size divides.
EXPERTS = 11
IMAGE = 63  # the token

ARCHITECTURES = {
    "gpt2": lambda: tf.GPT2LMHeadModel(
        tf.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2)
    ),
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, tie_word_embeddings=True)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**TEXT, num_local_experts=EXPERTS)),
    "qwen3_moe": lambda: tf.Qwen3MoeForCausalLM(
        tf.Qwen3MoeConfig(
            **TEXT, num_experts=EXPERTS, num_experts_per_tok=2, moe_intermediate_size=8
        )
    ),
    "olmoe": lambda: tf.OlmoeForCausalLM(
        tf.OlmoeConfig(**TEXT, num_experts=EXPERTS, num_experts_per_tok=2)
    ),
    "gpt_neox": lambda: tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**TEXT)),
    "llava": lambda: tf.LlavaForConditionalGeneration(
        tf.LlavaConfig(
            vision_config=tf.CLIPVisionConfig(**VISION),
            text_config=tf.LlamaConfig(**TEXT),
            image_token_index=IMAGE,
            image_seq_length=4,
        )
    ),
    "gemma3": lambda: tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(
            vision_config=tf.SiglipVisionConfig(**VISION),
            text_config=tf.Gemma3TextConfig(
                **TEXT, head_dim=8, layer_types=["sliding_attention", "full_attention"]
            ),
            mm_tokens_per_image=4,
            image_token_index=IMAGE,
        )
    ),
}


def cases(names, *usual):
    """`names` as parameters, of which only the `usual` run in `make test`."""
    return [n if n in usual else pytest.param(n, marks=pytest.mark.integration) for n in names]


def randomized(model, seed=0):
    """Norms start as ones and biases as zeros, which would hide a mix-up among them."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(0.3 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def build(name):
    return randomized(ARCHITECTURES[name]())


def on_meta(name):
    with torch.device("meta"):
        return ARCHITECTURES[name]().eval()


def logits(model):
    inputs = {"input_ids": torch.arange(3, 27)[None]}
    if hasattr(getattr(model, "module", model).config, "vision_config"):
        inputs["input_ids"][0, 1:5] = IMAGE
        inputs["pixel_values"] = torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)
    with torch.no_grad():
        return model(**inputs).logits


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    for module in list(model.modules()):
        if isinstance(module, tf.modeling_layers.GradientCheckpointingLayer):
            fully_shard(module)
    return fully_shard(model)


def loaded(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def files(folder):
    """The tensors of a folder, as safetensors' own reader gives them."""
    return {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}


def assert_equal(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name
