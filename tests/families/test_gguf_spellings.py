"""GGUF files that llama.cpp does not load: Ollama's spellings, and draft blocks in an architecture without them."""

import numpy as np
import pytest

from enginecheck import check
from tests.support import REMOVE, GgufFile, copy_gguf, fixture

TOWER = {f"v.blk.{layer}.attn_q.weight": np.ones(1, "f4") for layer in range(12)}


def as_architecture(name, architecture):
    metadata = GgufFile(fixture(name, "gguf")).metadata
    old = f"{metadata['general.architecture']}."
    own = {key: value for key, value in metadata.items() if key.startswith(old)}
    new = {f"{architecture}.{key.removeprefix(old)}": value for key, value in own.items()}
    return {"metadata": dict.fromkeys(own, REMOVE) | new | {"general.architecture": architecture}}


def without_dt_bias(name):
    return name.replace("ssm_dt.bias", "ssm_dt")


# A fixture, the arguments of `copy_gguf` that give it Ollama's spelling, and what the refusal must quote.
OLLAMA = {
    "gptoss": ("gpt_oss", lambda: as_architecture("gpt_oss", "gptoss"), "gpt-oss"),
    "olmo3": ("olmo2", lambda: as_architecture("olmo2", "olmo3"), "olmo2"),
    "qwen35": ("qwen3_5_text", lambda: {"rename": without_dt_bias}, "ssm_dt"),
    "qwen3next": ("qwen3_next", lambda: {"rename": without_dt_bias}, "ssm_dt"),
    "qwen35, whole": (
        "qwen3_5_text",
        lambda: {
            "rename": without_dt_bias,
            "tensors": TOWER,
            "metadata": {"qwen35.rope.dimension_sections": [1, 1, 0], "qwen35.ssm.v_head_reordered": True},
        },
        "ssm.v_head_reordered",
    ),
    "lfm2": ("lfm2", lambda: {"rename": {"token_embd_norm.weight": "output_norm.weight"}}, "output_norm"),
    "gemma3, with no epsilon": (
        "gemma3_text",
        lambda: {"tensors": TOWER, "metadata": {"gemma3.attention.layer_norm_rms_epsilon": REMOVE}},
        "tower",
    ),
}


@pytest.mark.parametrize("target", ["builtin", "llama.cpp"])
@pytest.mark.parametrize("case", OLLAMA)
def test_ollama_s_spelling_is_the_first_refusal(tmp_path, case, target):
    name, edit, words = OLLAMA[case]
    first, *others = check(copy_gguf(name, tmp_path, **edit()), target).refusals
    assert (first.code, "Ollama" in first.message, words in first.message) == ("program.ollama-spelling", True, True)
    assert "--config" not in first.message + first.remedy
    assert [each for each in others if not each.code.startswith("llamacpp.")] == []


@pytest.mark.parametrize(
    ("name", "key"), [("gemma3_text", "gemma3.rope.local.freq_base"), ("ministral3", "mistral3.rope.scaling_beta")]
)
def test_one_of_ollama_s_keys_names_it_and_can_be_waived(tmp_path, name, key):
    path = copy_gguf(name, tmp_path, metadata={key: 0.5})
    (refusal,) = check(path).refusals
    assert (refusal.key, "Ollama" in refusal.message) == (key, True)
    assert check(path, ignore=[key]).admitted


def test_an_unknown_architecture_is_not_told_to_pass_a_config(tmp_path):
    (refusal,) = check(copy_gguf("llama", tmp_path, **as_architecture("llama", "magic"))).refusals
    assert (refusal.code, "--config" in refusal.message + refusal.remedy) == ("program.unknown-family", False)


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_moe", "gemma2", "mamba2"])
def test_draft_blocks_in_an_architecture_that_has_none(tmp_path, name):
    key = f"{GgufFile(fixture(name, 'gguf')).metadata['general.architecture']}.nextn_predict_layers"
    assert [each.key for each in check(copy_gguf(name, tmp_path, metadata={key: 1})).refusals] == [key]
    assert check(copy_gguf(name, tmp_path, metadata={key: 0})).admitted


def test_a_number_of_chosen_experts_that_differs_by_layer(tmp_path):
    key = "qwen3moe.expert_used_count"
    assert [each.key for each in check(copy_gguf("qwen3_moe", tmp_path, metadata={key: [3, 1]})).refusals] == [key]
    assert check(copy_gguf("qwen3_moe", tmp_path, metadata={key: [2, 2]})).admitted
