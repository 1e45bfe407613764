"""The faults of tests/checks/test_cases.py in other families, and what published files hold beside their weights."""

import json

import numpy as np
import pytest

from enginecheck import Format, UnreadTensor, check, load
from enginecheck.cli import invoke
from tests.loader.formats.files import write
from tests.loader.formats.twins import quantised_llama
from tests.support import (
    LLAMA_CPP_TOLERANCE,
    REMOVE,
    copy_gguf,
    copy_safetensors,
    read_config,
    read_tensors,
    recorded,
    relative_error,
)

LANGUAGE = ("gpt2", "mixtral", "gemma3", "qwen3_5_moe")
ONE = np.ones(1, "f4")


def lora(tensors):
    matrices = [name.removesuffix(".weight") for name, value in tensors.items() if value.ndim == 2]
    return {f"{name}.lora_{side}.weight": np.ones((2, 2), "f4") for name in matrices for side in "AB"}


def under_peft(name):
    return "base_model.model." + name.replace("proj.weight", "proj.base_layer.weight")


# Each gives the arguments of `copy_safetensors`, and has the code and words of the one refusal.
FAULTS = {
    "compiled": (lambda _: {"rename": lambda name: f"_orig_mod.{name}"}, "program.wrapper-prefix", "_orig_mod."),
    "half merged": (lambda _: {"rename": under_peft}, "program.wrapper-prefix", "base_layer."),
    "unmerged": (lambda t: {"tensors": lora(t), "rename": under_peft}, "program.adapter", "merge"),
    "adapter": (lambda t: {"tensors": dict.fromkeys(t, REMOVE) | lora(t)}, "program.adapter", "LoRA"),
    "ZeRO-3": (lambda t: {"tensors": dict.fromkeys(t, ONE[:0])}, "program.not-gathered", "not gathered"),
    "FSDP": (
        lambda t: {"tensors": dict.fromkeys(t, REMOVE) | {"_fsdp_wrapped_module._flat_param": ONE}},
        "program.not-gathered",
        "not gathered",
    ),
    "other names": (lambda _: {"rename": lambda name: name.replace(".", "/")}, "tensor.missing", "another scheme"),
    "custom code": (
        lambda _: {"config": {"auto_map": {"AutoModelForVision2Seq": "modeling.Magic"}}},
        "program.custom-code",
        "Magic",
    ),
    "other aliases": (
        lambda _: {"config": {"attribute_map": {"tie_word_embeddings": "mine"}, "mine": True}},
        "program.stray-key",
        "attribute_map",
    ),
    "another config": (
        lambda _: {"config": {"configuration_files": ["config.4.0.0.json"]}},
        "program.stray-key",
        "config.4.0.0.json",
    ),
}


def command(capsys, *arguments):
    code = invoke([*map(str, arguments), "--strict", "--format", "json"])
    return code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", LANGUAGE)
def test_one_cause_is_one_refusal(tmp_path, capsys, name, fault):
    edit, code, words = FAULTS[fault]
    status, report = command(capsys, copy_safetensors(name, tmp_path, **edit(read_tensors(name))))
    assert (status, [each["code"] for each in report["refusals"]]) == (1, [code])
    assert words in report["refusals"][0]["message"]


def test_adapter_tensors_beside_a_whole_model_can_be_waived(tmp_path):
    folder = copy_safetensors("llama", tmp_path, tensors=lora(read_tensors("llama")))
    assert [each.code for each in check(folder).refusals] == ["program.adapter"]
    assert check(folder, ignore=["*.lora_*"]).admitted


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen3_5_moe"])
def test_more_layers_than_the_list_of_their_kinds(tmp_path, name):
    key = "text_config.num_hidden_layers" if "text_config" in read_config(name) else "num_hidden_layers"
    (refusal,) = check(copy_safetensors(name, tmp_path, config={key: 9})).refusals
    assert "9 layers are declared and 2 found" in refusal.message


def test_a_copy_of_the_family_s_own_aliases(tmp_path):
    aliases = {"hidden_size": "n_embd", "max_position_embeddings": "n_positions"}
    aliases |= {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
    assert check(copy_safetensors("gpt2", tmp_path, config={"attribute_map": aliases})).admitted


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "qwen3_5_text"])
def test_a_rope_for_each_kind_of_layer_in_a_family_that_has_one(tmp_path, name):
    config = {"rope_parameters.full_attention": {"rope_type": "default", "rope_theta": 70.0}}
    assert [each.key for each in check(copy_safetensors(name, tmp_path, config=config)).refusals] == ["rope_parameters"]


def test_a_wrapper_with_a_score_head(tmp_path):
    folder = copy_safetensors("gemma3", tmp_path, tensors={"language_model.score.weight": np.ones((1, 32), "f4")})
    assert [each.code for each in check(folder).refusals] == ["program.classifier"]


def test_own_classes_for_other_tasks(tmp_path):
    tasks = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification")
    mapped = {f"AutoModel{task}": f"modeling_phi3.Phi3{task}" for task in tasks}
    report = check(copy_safetensors("phi3", tmp_path, config={"auto_map": mapped}))
    assert (report.refusals, report.warnings) == ((), ())


def test_a_mapped_tokenizer_does_not_hide_another_class(tmp_path):
    config = {"architectures": ["MagicForCausalLM"], "auto_map": {"AutoTokenizer": ["tokenization.Mine", None]}}
    report = check(copy_safetensors("llama", tmp_path, config=config))
    assert [each.code for each in report.warnings] == ["config.other-class"]


@pytest.mark.parametrize("last", [0, 0.5])
def test_the_biases_of_early_autogptq_must_all_be_zero(tmp_path, last):
    config, tensors, *_ = quantised_llama("gptq")
    scales = {name: value for name, value in tensors.items() if name.endswith(".scales")}
    biases = {name.replace("scales", "bias"): np.zeros(value.shape[1], "f2") for name, value in scales.items()}
    biases[max(biases)][-1] = last
    refusals = check(write(tmp_path, tensors | biases, config)).refusals
    assert (UnreadTensor(max(biases)) in refusals, bool(refusals)) == (bool(last), bool(last))


def test_zero_biases_of_a_float_model_are_unread(tmp_path):
    bias = "model.layers.0.self_attn.o_proj.bias"
    assert check(copy_safetensors("llama", tmp_path, tensors={bias: np.zeros(32, "f4")})).refusals == (
        UnreadTensor(bias),
    )


def test_an_unused_tensor_that_the_reference_loads_must_hold_weights(tmp_path):
    stored = read_tensors("gemma4_text")
    last = f"model.layers.{read_config('gemma4_text')['num_hidden_layers'] - 1}.self_attn."
    gain = stored[f"{last}q_norm.weight"]
    name = f"{last}k_norm.weight"
    assert name not in stored
    assert check(copy_safetensors("gemma4_text", tmp_path, tensors={name: gain})).admitted
    folder = copy_safetensors("gemma4_text", tmp_path, tensors={name: gain.astype("i4")})
    assert check(folder).refusals == (Format(name, "I32"),)


def as_llama_cpp(name, path):
    with load(path) as engine:
        assert relative_error(engine.logits(recorded(name).ids), recorded(name).llama_cpp) < LLAMA_CPP_TOLERANCE


MAMBA = {f"granite.ssm.{key}": 4 for key in ("conv_kernel", "state_size", "group_count", "inner_size")}


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        ("llama", {"llama.tensor_data_layout": "Meta AI original pth", "llama.pooling_type": 0}),
        ("llama", {"llama.attention.layer_norm_epsilon": 0.5, "llama.rope.freq_base_swa": 70.0}),
        ("qwen3", {"qwen3.pooling_type": 3, "qwen3.attention.rope_pattern": [False, True]}),
        ("qwen2", {"qwen2.rope.dimension_sections": [1, 1, 2, 0]}),
        ("qwen3_moe", {"qwen3moe.expert_gating_func": 2}),
        ("starcoder2", {"starcoder2.attention.sliding_window": 4}),
        ("granite", MAMBA | {"granite.expert_count": 0, "granite.expert_shared_feed_forward_length": 40}),
    ],
)
def test_keys_that_converters_write_and_llama_cpp_does_not_act_on(tmp_path, name, metadata):
    as_llama_cpp(name, copy_gguf(name, tmp_path, metadata=metadata))


def test_a_gemma3_too_shallow_for_a_layer_without_a_window(tmp_path):
    upper = {name: REMOVE for name in read_tensors("gemma3_text", "gguf") if name.startswith("blk.5.")}
    metadata = {"gemma3.block_count": 5, "gemma3.attention.sliding_window_pattern": 6}
    assert check(copy_gguf("gemma3_text", tmp_path, metadata=metadata, tensors=upper)).refusals == ()


def test_a_reranker(tmp_path):
    metadata = {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
    path = copy_gguf("qwen3", tmp_path, metadata=metadata, tensors={"cls.output.weight": np.ones((2, 32), "f4")})
    assert [each.code for each in check(path).refusals] == ["program.classifier"]


def test_scales_that_only_round(tmp_path):
    names = ("blk.0.attn_q.input_scale", "blk.1.attn_k.k_scale", "blk.1.attn_v.v_scale")
    tensors = dict.fromkeys(names, 2 * ONE) | {"blk.0.ffn_up_exps.input_scale": np.ones(4, "f4")}
    as_llama_cpp("mixtral", copy_gguf("mixtral", tmp_path, tensors=tensors))


@pytest.mark.parametrize(
    "name", ["mine.input_scale", "blk.0.attn_norm.input_scale", "blk.2.attn_k.k_scale", "blk.0.attn_q.k_scale"]
)
def test_scales_that_llama_cpp_does_not_load(tmp_path, name):
    assert check(copy_gguf("llama", tmp_path, tensors={name: ONE})).refusals == (UnreadTensor(name),)


def test_a_tower_packed_into_the_gguf(tmp_path):
    tower = {f"v.blk.{layer}.attn_{part}.weight": ONE for layer in range(4) for part in "qkv"}
    (refusal,) = check(copy_gguf("qwen3", tmp_path, tensors=tower)).refusals
    assert "a tower of 12 tensors" in refusal.message
