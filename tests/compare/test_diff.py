"""`diff`, and the gate for a fine-tune. Whether a conversion kept its model was recorded from llama.cpp."""

import json

import numpy as np
import pytest

from enginecheck import check, diff
from tests.support import REMOVE, copy_gguf, copy_safetensors, fixture, fixture_names, read_tensors, recorded

# llama.cpp's logits are off for these by rounding alone: of the weights, or of GELU.
ROUNDED = ("llama-q4_0", "llama-q8_0", "gpt_neox", "mpt-gguf")
# Its logits agree on a long input. On a short one, llama.cpp still takes the long factors, and transformers does not.
BY_CONTEXT = ("phi3-longrope",)
# Conversion reorders Q and K to suit another pairing in the rope, which only the weights show.
REORDERED = ("glm4v",)


def codes(found):
    return [each.code for each in found.differences]


def test_a_bias_that_the_converter_centres_differs_in_its_values():
    found = diff(fixture("sarvam_moe"), fixture("sarvam_moe", "gguf"), deep=True)
    assert [each.keys[0] for each in found.differences] == ["model.layers.1.mlp.gate.expert_bias"]
    assert diff(fixture("sarvam_moe"), fixture("sarvam_moe", "gguf")).same


@pytest.mark.parametrize("name", [name for name in fixture_names("gguf") if name != "sarvam_moe"])
def test_a_conversion_is_the_same_if_llama_cpp_agrees(name):
    found = diff(fixture(name), fixture(name, "gguf"), deep=True)
    assert found.same == ((recorded(name).kept or name in ROUNDED) and name not in BY_CONTEXT), found.differences
    assert all(each.keys for each in found.differences)
    assert diff(fixture(name, "gguf"), fixture(name), deep=name in REORDERED).same == found.same
    if recorded(name).kept:
        assert 0 <= found.tensors[0].error < 1e-6
        used = [each for each in read_tensors(name, "gguf") if ".indexer." not in each or "minimax_m3" not in name]
        assert len({each.b for each in found.tensors}) >= len(used) - 2


@pytest.mark.parametrize(
    ("name", "config", "code", "layers"),
    [
        ("mistral-full", {"sliding_window": 5}, "window", (0, 1)),
        ("qwen3_moe", {"norm_topk_prob": False}, "routing", (0, 1)),
        ("gemma2", {"query_pre_attn_scalar": 3}, "attention", (0, 1)),
        ("gemma2", {"final_logit_softcapping": None}, "scale", ()),
        ("llama", {"rope_parameters.rope_theta": 501.0}, "rope", (0, 1)),
        ("llama-llama3", {"rope_parameters.factor": 3.0}, "rope", (0, 1)),
        ("llama", {"hidden_act": "relu"}, "activation", (0, 1)),
        ("llama", {"rms_norm_eps": 1e-5}, "epsilon", (0, 1)),
        ("deepseek_v3", {"rope_interleave": False}, "rope", (0, 1)),
        ("granite", {"residual_multiplier": 0.9}, "scale", (0, 1)),
    ],
)
@pytest.mark.parametrize("spelling", ["safetensors", "gguf"])
def test_a_changed_key_is_named(tmp_path, name, config, code, layers, spelling):
    (found,) = diff(copy_safetensors(name, tmp_path, config=config), fixture(name, spelling)).differences
    assert (found.code, found.layers) == (f"diff.{code}", layers)
    assert next(iter(config)).partition(".")[0] in {key.partition(".")[0] for key in found.keys}


def test_routing_that_llama_cpp_takes_for_softmax(tmp_path):
    path = copy_gguf("deepseek_v3", tmp_path, metadata={"deepseek2.expert_gating_func": REMOVE})
    (found,) = diff(fixture("deepseek_v3"), path).differences
    assert (found.a, found.b) == ("sigmoid", "softmax")
    assert "scoring_func" in found.keys


def test_rope_factors_are_read(tmp_path):
    for tensors in ({"rope_freqs.weight": REMOVE}, {"rope_freqs.weight": np.ones(8, "f4")}):
        assert codes(diff(fixture("llama-llama3"), copy_gguf("llama-llama3", tmp_path, tensors=tensors))) == [
            "diff.rope"
        ]


def test_a_window_beyond_the_context_is_none():
    assert [diff(fixture("mistral"), fixture("mistral", "gguf"), context=n).same for n in (7, 8)] == [True, False]


@pytest.mark.parametrize(("name", "same"), [("llama", True), ("gemma2", False), ("lfm2", False)])
def test_the_references_disagree_on_a_window_without_a_causal_mask(tmp_path, name, same):
    folder = copy_safetensors(name, tmp_path, config={"is_causal": False})
    assert diff(folder, copy_gguf(name, tmp_path / "gguf", metadata={f"{name}.attention.causal": False})).same == same


def test_what_is_not_understood_is_never_the_same(tmp_path):
    folder = copy_safetensors("llama", tmp_path, config={"model_type": "novel"})
    assert set(codes(diff(folder, folder))) == {"diff.fault"}
    folder = copy_safetensors("llama", tmp_path, tensors={"model.norm.weight": REMOVE})
    assert codes(diff(fixture("llama"), folder, deep=True)) == ["diff.fault"]


def test_other_families_differ():
    assert "diff.structure" in codes(diff(fixture("llama"), fixture("mamba2")))
    assert "diff.bias" in codes(diff(fixture("llama"), fixture("llama-bias")))
    assert "diff.tying" in codes(diff(fixture("llama"), fixture("llama-tied")))


def test_deep_ranks_a_matrix_that_was_not_permuted(tmp_path):
    raw = read_tensors("llama")["model.layers.1.self_attn.k_proj.weight"]
    path = copy_gguf("llama", tmp_path, tensors={"blk.1.attn_k.weight": raw})
    assert diff(fixture("llama"), path).same
    found = diff(fixture("llama"), path, deep=True)
    assert (codes(found), found.tensors[0].b, found.tensors[1].error) == (["diff.weights"], "blk.1.attn_k.weight", 0)
    path = copy_gguf("llama", tmp_path, tensors={"blk.1.attn_k.weight": raw * np.nan})
    assert (
        json.loads(json.dumps(diff(fixture("llama"), path, True).to_dict(), allow_nan=False))["verdict"] == "different"
    )


def chat_copy(tmp_path, file=None, change=None, **edits):
    folder = copy_safetensors("llama-chat", tmp_path, **edits)
    if file and change is None:
        (folder / file).unlink()
    elif file and file.endswith(".json"):
        table = json.loads((folder / file).read_text())
        change(table)
        (folder / file).write_text(json.dumps(table))
    elif file:
        (folder / file).write_text(change((folder / file).read_text()))
    return folder


def swap_two_tokens(table):
    vocabulary = table["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("file", "change", "code"),
    [
        ("generation_config.json", lambda table: table.update(eos_token_id=[2, 9]), "stop-tokens"),
        ("chat_template.jinja", None, "chat-template"),
        ("chat_template.jinja", lambda text: text.replace("assistant", "model"), "chat-template"),
        ("chat_template.jinja", lambda text: text + "{% if tools %}!{% endif %}", "chat-template"),
        ("tokenizer.json", swap_two_tokens, "vocabulary"),
        ("tokenizer.json", lambda table: table["model"].update(merges=[]), "tokenization"),
    ],
)
@pytest.mark.parametrize("spelling", ["safetensors", "gguf"])
def test_drift_in_the_text(tmp_path, file, change, code, spelling):
    folder, original = chat_copy(tmp_path, file, change), fixture("llama-chat", spelling)
    assert codes(diff(folder, original)) == codes(diff(original, folder)) == [f"diff.{code}"]
    assert [each.code for each in check(folder, base=original).refusals] == ["base.drift"]


def test_a_fine_tune_may_add_tokens_and_untie_its_head(tmp_path):
    stored = read_tensors("llama-chat")
    table = np.pad(stored["model.embed_tokens.weight"], ((0, 8), (0, 0)), mode="wrap")

    def add_token(tokenizer):
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": len(table) - 8, "content": "<|tool|>"})

    edits = {"config": {"vocab_size": len(table), "tie_word_embeddings": False}}
    edits["tensors"] = {"model.embed_tokens.weight": table, "lm_head.weight": table * 2}
    tuned = chat_copy(tmp_path / "tuned", "tokenizer.json", add_token, **edits)
    head = {"lm_head.weight": REMOVE} if "lm_head.weight" in stored else {}
    base = chat_copy(tmp_path / "base", config={"tie_word_embeddings": True}, tensors=head)
    report = check(tuned, base=base)
    assert (report.refusals, [each.code for each in report.notes].count("base.expected")) == ((), 3)
    lost = {each.key for each in check(base, base=tuned).refusals}
    assert lost == {"vocab_size", "tie_word_embeddings", "tokenizer.json"}


def test_a_fine_tune_that_lost_its_theta(tmp_path):
    (refusal,) = check(
        copy_safetensors("llama", tmp_path, config={"rope_parameters": REMOVE}), base=fixture("llama")
    ).refusals
    assert "theta 10000, and in the base theta 500" in refusal.why
    assert "rope_theta" in refusal.key
