"""The model is what the class in `architectures` computes. tests/oracle holds these same cases to transformers."""

import math

import numpy as np
import pytest

from enginecheck import MissingTensor, UnreadTensor, check, load
from enginecheck.families import trace_checkpoint
from enginecheck.loader import open_checkpoint
from tests.support import REMOVE, copy_safetensors, read_config, read_tensors, recorded, relative_error, tolerance

QWEN, LLAMA4 = "model.language_model.", "language_model.model."


def moved(old, new):
    return lambda name: new + name.removeprefix(old) if name.startswith(old) else name


def logits(folder, name):
    with load(folder, backend="numpy") as engine:
        return engine.logits(recorded(name).ids)


def assert_as_recorded(folder, name):
    assert relative_error(logits(folder, name), recorded(name).logits) < tolerance(read_tensors(name))


def codes(folder, **options):
    return [each.code for each in check(folder, **options).refusals]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        *((name, QWEN, new) for name in ("qwen3_5", "qwen3_5_moe") for new in ("model.", "")),
        ("qwen3_5", QWEN, "model.language_model.language_model.language_model."),
        ("qwen3_vl", QWEN, "model."),
        ("llama4", "language_model.", ""),
        ("llama", "model.", QWEN),
    ],
)
def test_names_that_the_class_leaves_random_are_refused_and_given_its_own(tmp_path, name, old, new):
    folder = copy_safetensors(name, tmp_path, rename=moved(old, new))
    (refusal,) = check(folder).refusals
    assert refusal.code == "program.wrapper-prefix"
    assert "leaves them random" in refusal.message
    assert trace_checkpoint(open_checkpoint(folder)).tensors.keys() == read_tensors(name).keys()


@pytest.mark.parametrize(("name", "stored"), [("llama4", "lm_head."), ("mistral3", "model.language_model.lm_head.")])
def test_a_head_that_the_class_leaves_random_is_refused_and_given_its_own_name(tmp_path, name, stored):
    folder = copy_safetensors(name, tmp_path, rename=moved("language_model.lm_head.", stored))
    assert codes(folder) == ["program.wrapper-prefix"]
    assert trace_checkpoint(open_checkpoint(folder)).tensors.keys() == read_tensors(name).keys()


def test_a_tower_saved_inside_the_text_model_is_given_its_own_names(tmp_path):
    def nested(name):
        return moved("model.visual.", f"{QWEN}visual.")(moved(QWEN, f"{QWEN}language_model.language_model.")(name))

    traced = trace_checkpoint(open_checkpoint(copy_safetensors("qwen3_5", tmp_path, rename=nested)))
    assert traced.tensors.keys() == read_tensors("qwen3_5").keys()


@pytest.mark.parametrize(
    ("name", "old", "new", "architectures"),
    [
        ("qwen3_5", QWEN, "language_model.", None),
        ("qwen3_5", QWEN, "model.", ["Qwen3_5ForCausalLM"]),
        ("qwen3_5", QWEN, "model.", REMOVE),
        ("llama4", "language_model.", "", ["Llama4ForCausalLM"]),
        ("gemma3", LLAMA4, "model.language_model.model.", None),
        *((name, "", "model.", None) for name in ("llama", "qwen3_5", "qwen3_vl", "gemma4")),
        ("llama", "model.layers.1.", "layers.1.", None),
        ("qwen3_moe", "model.layers.1.mlp.experts.", "layers.1.mlp.experts.", None),
    ],
)
def test_names_that_the_class_loads(tmp_path, name, old, new, architectures):
    config = {"architectures": architectures} if architectures else {}
    assert_as_recorded(copy_safetensors(name, tmp_path, config=config, rename=moved(old, new)), name)


def test_the_experts_of_one_bank_under_two_prefixes(tmp_path):
    """transformers loads them, in another order."""
    expert = "layers.1.mlp.experts.2."
    refusals = check(copy_safetensors("qwen3_moe", tmp_path, rename=moved(f"model.{expert}", expert))).refusals
    assert MissingTensor(f"model.{expert}up_proj.weight") in refusals


@pytest.mark.parametrize(
    ("name", "head", "read", "ignored"),
    [
        ("qwen3_5", "lm_head.weight", "", "text_config."),
        ("qwen3_5_moe", "lm_head.weight", "", "text_config."),
        ("llama4", "language_model.lm_head.weight", "text_config.", ""),
    ],
)
def test_only_one_level_of_the_config_ties_the_head(tmp_path, name, head, read, ignored):
    def tied_at(on, off):
        config = {f"{on}tie_word_embeddings": True, f"{off}tie_word_embeddings": False}
        return check(copy_safetensors(name, tmp_path, config=config, tensors={head: REMOVE})).refusals

    assert tied_at(read, ignored) == ()
    (refusal,) = tied_at(ignored, read)
    assert refusal == MissingTensor(head)
    assert "tie_word_embeddings is true only" in refusal.message


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"architectures": ["GemmaForCausalLM"]}),
        ("mistral", {"architectures": ["LlamaForCausalLM"]}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3_5_text", {"architectures": ["Qwen3_5ForConditionalGeneration"]}),
        ("gemma3_text", {"architectures": ["Gemma3Model"]}),
        ("qwen2_vl", {"architectures": ["Qwen2ForCausalLM"]}),
        ("qwen2", {"architectures": ["Qwen3VLForConditionalGeneration"]}),
    ],
)
def test_a_class_that_computes_another_model(tmp_path, name, config):
    assert codes(copy_safetensors(name, tmp_path, config=config)) == ["program.other-class"]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"architectures": ["MistralForCausalLM"], "sliding_window": None}),
        ("qwen2_5_vl", {"architectures": ["Qwen2VLForConditionalGeneration"]}),
    ],
)
def test_another_class_that_computes_the_same_model(tmp_path, name, config):
    assert_as_recorded(copy_safetensors(name, tmp_path, config=config), name)


def test_ministral_under_mistral_s_class_is_one_model_within_its_window(tmp_path):
    config = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    folder, window = copy_safetensors("ministral", tmp_path, config=config), read_config("ministral")["sliding_window"]
    assert (codes(folder, context=window), codes(folder, context=window + 1)) == ([], ["program.other-class"])
    report = check(copy_safetensors("ministral", tmp_path, config={"model_type": "mistral"}))
    assert (report.refusals, report.warnings) == ((), ())


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "is_encoder_decoder", True),
        ("gemma2", "is_encoder_decoder", True),
        ("gemma3", "is_encoder_decoder", True),
        ("gemma3", "text_config.is_encoder_decoder", True),
        ("llama", "decoder", {"sliding_window": 5}),
        ("qwen3_5_text", "text_config", {"rms_norm_eps": 0.5}),
        ("lfm2", "number_of_conv_states", 2),
    ],
)
def test_keys_that_only_generation_reads(tmp_path, name, key, value):
    (refusal,) = check(copy_safetensors(name, tmp_path, config={key: value, "decoder_sliding_window": 5})).refusals
    assert (refusal.code, refusal.key) == ("program.stray-key", key)


def test_decoder_keys_do_nothing_in_a_model_that_is_no_encoder_decoder(tmp_path):
    config = {"is_encoder_decoder": False, "decoder_sliding_window": 5}
    assert_as_recorded(copy_safetensors("llama", tmp_path, config=config), "llama")


@pytest.mark.parametrize("name", ["olmo3", "gemma3_text", "mimo_v2_flash"])
def test_yarn_takes_truncate_from_the_outer_block(tmp_path, name):
    yarn = {"rope_type": "yarn", "rope_theta": 70.0, "factor": 4.0, "original_max_position_embeddings": 40}
    yarn = read_config(name)["rope_parameters"]["full_attention"] | yarn

    def under(**config):
        config = {f"rope_parameters.{key}": value for key, value in {"full_attention": yarn, **config}.items()}
        folder = copy_safetensors(name, tmp_path, config=config)
        return logits(folder, name), [each.key for each in check(folder).warnings]

    plain, _ = under()
    inner, warned = under(full_attention=yarn | {"truncate": False})
    assert (relative_error(inner, plain), warned) == (0, ["rope_parameters.full_attention.truncate"])
    outer, warned = under(truncate=False)
    assert (relative_error(outer, plain) > 1e-3, warned) == (True, [])


@pytest.mark.parametrize(
    ("name", "spare"),
    [
        ("qwen3", "v_head.summary.weight"),
        ("llama-tied", "v_head.summary.weight"),
        ("llama", "score.weight"),
        ("gemma3", "classifier.weight"),
    ],
)
def test_a_spare_head_beside_a_whole_model_is_an_unread_tensor(tmp_path, name, spare):
    folder = copy_safetensors(name, tmp_path, tensors={spare: np.ones((1, 32), "f4")})
    assert check(folder).refusals == (UnreadTensor(spare),)
    assert check(folder, ignore=[spare]).admitted


def test_waiving_a_score_does_not_give_a_classifier_a_head(tmp_path):
    tensors = {"score.weight": np.ones((1, 32), "f4"), "lm_head.weight": REMOVE}
    assert codes(copy_safetensors("llama", tmp_path, tensors=tensors), ignore=["score.*"]) == ["program.classifier"]


@pytest.mark.parametrize("limits", [[0, 1e308], [0.0, 3.4e38], [-1e308, 10**400], [0, math.inf]])
def test_a_huge_time_step_limit_is_no_limit(tmp_path, limits):
    assert_as_recorded(copy_safetensors("mamba2", tmp_path, config={"time_step_limit": limits}), "mamba2")


@pytest.mark.parametrize("module", ["block_sparse_moe", "mlp"])
def test_mixtral_s_experts_as_llm_compressor_names_them(tmp_path, module):
    def renamed(name):
        name = name.replace(".w1.", ".gate_proj.").replace(".w2.", ".down_proj.").replace(".w3.", ".up_proj.")
        return name.replace("block_sparse_moe", module)

    (refusal,) = check(copy_safetensors("mixtral", tmp_path, rename=renamed)).refusals
    assert refusal.code == "program.expert-names"
    assert all(words in refusal.message for words in ("llm-compressor", "experts.N.gate_proj", "experts.N.w1"))


def test_experts_as_mlx_stacks_them(tmp_path):
    split = [name for name in read_tensors("qwen3_moe") if ".experts." in name]
    stacked = {
        name.replace("experts.0", "switch_mlp"): np.ones((4, 2, 2), "f4") for name in split if "experts.0" in name
    }
    (refusal,) = check(copy_safetensors("qwen3_moe", tmp_path, tensors=dict.fromkeys(split, REMOVE) | stacked)).refusals
    assert (refusal.code, "MLX" in refusal.message) == ("program.expert-names", True)


def test_one_lost_expert_and_one_stray_tensor_are_two_faults(tmp_path):
    lost, stray = (f"model.layers.0.mlp.experts.1.up_proj.{part}" for part in ("weight", "bias"))
    folder = copy_safetensors("qwen3_moe", tmp_path, tensors={lost: REMOVE, stray: np.ones(2, "f4")})
    assert check(folder).refusals == (MissingTensor(lost), UnreadTensor(stray))


@pytest.mark.parametrize("name", ["gemma4_text", "mimo_v2_flash"])
def test_one_rope_block_in_a_family_that_needs_one_for_each_kind_of_layer(tmp_path, name):
    config = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 70.0}
    (refusal,) = check(copy_safetensors(name, tmp_path, config=config)).refusals
    assert (refusal.code, refusal.key.partition(".")[0]) == ("program.config", "rope_scaling")
