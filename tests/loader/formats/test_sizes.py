"""The memory of a quantised config alone, held to files in the scheme and to what its makers say that it takes."""

import json
from dataclasses import replace

import pytest

import enginecheck
from enginecheck.cli import invoke
from tests.loader.formats.files import write
from tests.loader.formats.twins import SCHEMES, compressed_block, quantised_llama

LLAMA_70B = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "hidden_size": 8192}
LLAMA_70B |= {"intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
TABLE, ATTENTION, FFN = 128256 * 8192, 80 * 8192 * (2 * 8192 + 2 * 1024), 80 * 3 * 8192 * 28672
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "block_name_to_quantize": "model.layers"}
MIXED = {f"model.layers.{layer}.mlp": {"quant_algo": "W4A16_NVFP4"} for layer in range(80)}
AS_STORED = replace(enginecheck.load_target("builtin"), runtime="mlx")  # the native kernels widen some scales


def weights(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return enginecheck.check(folder, config_only=True, **options).memory.weights


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_config_tells_the_size_of_its_files(scheme, tmp_path):
    config, tensors, _, _ = quantised_llama(scheme)
    # compressed-tensors keeps scales in the model's own type.
    tensors |= {name: each.astype("f4") for name, each in tensors.items() if name.endswith(".weight_scale")}
    stored = enginecheck.check(write(tmp_path, tensors, config)).memory.weights
    assert weights(tmp_path, config) == stored


@pytest.mark.parametrize(
    ("block", "embedding", "attention", "ffn", "head"),  # bits a value
    [
        (NF4, 16, 4.5, 4.5, 16),
        (NF4 | {"bnb_4bit_use_double_quant": True}, 16, 4.127, 4.127, 16),
        (NF4 | {"llm_int8_skip_modules": ["self_attn", ".*self_attn"]}, 16, 16, 4.5, 4.5),
        ({"load_in_8bit": True}, 16, 8, 8, 16),
        ({"bits": 4, "group_size": 64}, 4.5, 4.5, 4.5, 4.5),
        ({"bits": 3, "group_size": 32, "lm_head": {"bits": 6}, "model.embed_tokens": False}, 16, 4, 4, 6.5),
        ({"bits": 4, "group_size": 32, "mode": "mxfp4"}, 4.25, 4.25, 4.25, 4.25),
        (NVFP4, 16, 4.5, 4.5, 16),
        (NVFP4 | {"ignore": ["lm_head", "*self_attn*"]}, 16, 16, 4.5, 16),
        (NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}, 16, 16, 4.5, 16),
        (compressed_block("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16), 16, 4.5, 4.5, 16),
        (compressed_block("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32), 16, 4.25, 4.25, 16),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, 16, 4.156, 4.156, 16),
        ({"quant_method": "gptq", "bits": 8, "dynamic": {"-:.*attn.*": {}}, "lm_head": True}, 16, 16, 8.19, 8.19),
        (AUTO_ROUND | {"extra_config": {".*self_attn.*": {"bits": 16}}}, 16, 16, 4.156, 16),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 16, 8, 8, 16),
    ],
)
def test_each_scheme_takes_its_bits_but_for_the_modules_that_it_leaves_out(
    block, embedding, attention, ffn, head, tmp_path
):
    bits = TABLE * (embedding + head) + ATTENTION * attention + FFN * ffn
    stored = weights(tmp_path, LLAMA_70B | {"quantization_config": block}, target=AS_STORED)
    assert stored == pytest.approx(bits / 8, rel=1e-3)


def test_mxfp4_is_only_for_the_experts(tmp_path):
    """openai/gpt-oss-20b, whose weights its model card gives as 12.8 GiB."""
    config = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
    found = weights(tmp_path, config | {"quantization_config": {"quant_method": "mxfp4"}})
    assert found == pytest.approx(12.8 * 2**30, rel=0.005)


def test_a_list_may_spell_modules_as_transformers_holds_them(tmp_path):
    config = {"model_type": "gemma3", "text_config": {"num_hidden_layers": 2}}
    found = [
        weights(tmp_path, config | {"quantization_config": NVFP4 | {"ignore": names}})
        for names in (["language_model.model.layers.0*"], ["model.language_model.layers.0*"], [])
    ]
    assert found[0] == found[1] > found[2]


def test_a_scheme_beside_the_config_counts(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}'
    )
    assert weights(tmp_path, LLAMA_70B) == pytest.approx(4 * TABLE + ATTENTION + FFN, rel=1e-3)


@pytest.mark.parametrize(("memory", "code"), [("1GiB", 1), ("36GiB", 1), ("48GiB", 0)])
def test_the_limit_holds_for_a_config_alone(memory, code, tmp_path):
    weights(tmp_path, LLAMA_70B | {"quantization_config": {"quant_method": "awq", "bits": 4}})
    assert invoke([str(tmp_path), "--config-only", "--isolated", "--memory", memory]) == code


def test_a_scheme_of_unknown_size_is_not_guessed(tmp_path):
    write(tmp_path, {}, LLAMA_70B | {"quantization_config": {"quant_method": "aqlm"}})
    report = enginecheck.check(tmp_path, config_only=True, memory="1TiB")
    assert (report.memory, report.admitted) == (None, False)
