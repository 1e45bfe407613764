"""Each refusal of the target has its own remedy, and following it ends the refusal."""

import json
import re
import shlex

import numpy as np
import pytest

import enginecheck
from enginecheck.refusals.catalogue import table
from tests import support
from tests.runtimes.llamacpp import sources
from tests.support import REMOVE, copy_gguf, copy_safetensors, fixture, read_config

TARGET = "llama.cpp"
OTHER_ENGINE = "An engine other than `llama.cpp` may compute the model as it is."


def only_refusal(source, **options):
    (refusal,) = enginecheck.check(source, TARGET, **options).refusals
    return refusal


def spans(refusal):
    return re.findall(r"`([^`]*)`", refusal.remedy)


def set_key(folder, key, value):
    file = folder / "config.json"
    file.write_text(json.dumps(support.edited(json.loads(file.read_text()), {key: value})))


def original_context(name):
    config = read_config(name)
    return config["rope_parameters"].get("original_max_position_embeddings", config["max_position_embeddings"])


@pytest.mark.parametrize(
    ("name", "context", "longest"),
    [
        ("mistral", None, read_config("mistral")["sliding_window"]),
        ("phi3-window", None, read_config("phi3-window")["sliding_window"]),
        ("llama-dynamic", 200, original_context("llama-dynamic")),
    ],
)
def test_a_drift_of_long_texts_gives_the_longest_context_without_it(name, context, longest):
    refusal = only_refusal(fixture(name), context=context)
    assert f"--context {longest}" in spans(refusal)
    assert "scoring_func" not in refusal.remedy
    assert enginecheck.check(fixture(name), TARGET, longest).admitted
    assert not enginecheck.check(fixture(name), TARGET, longest + 1).admitted


def test_no_context_is_offered_where_short_texts_drift_too():
    assert "--context" not in only_refusal(fixture("llama-longrope")).remedy
    assert not enginecheck.check(fixture("llama-longrope"), TARGET, original_context("llama-longrope")).admitted


def test_longrope_without_short_factors_holds_to_its_original_context(tmp_path):
    rope = read_config("llama-longrope")["rope_parameters"]
    rope |= {"short_factor": [1.0] * len(rope["short_factor"]), "attention_factor": 1.0}
    source = copy_safetensors("llama-longrope", tmp_path, config={"rope_parameters": rope})
    longest = original_context("llama-longrope")
    assert f"--context {longest}" in spans(only_refusal(source))
    assert enginecheck.check(source, TARGET, longest).admitted


@pytest.mark.parametrize(
    ("name", "edit", "key", "value"),
    [
        ("deepseek_v3", {"scoring_func": REMOVE}, "scoring_func", "sigmoid"),
        ("gpt2", {}, "n_ctx", read_config("gpt2")["n_positions"]),
        ("cohere2", {}, "rotary_pct", 1.0),
        ("qwen3", {"architectures": REMOVE}, "architectures", ["Qwen3ForCausalLM"]),
    ],
)
def test_an_absent_key_gives_its_value_and_the_command(name, edit, key, value, tmp_path):
    source = copy_safetensors(name, tmp_path / "my model", config=edit)
    named, given, command = spans(only_refusal(source))
    assert (named, json.loads(given)) == (key, value)
    assert shlex.split(command) == ["enginecheck", "fix", str(source), "-t", TARGET, "-o", "fixed"]
    enginecheck.fix(source, tmp_path / "fixed", TARGET)
    assert enginecheck.check(tmp_path / "fixed", TARGET).admitted
    set_key(source, key, value)
    assert enginecheck.check(source, TARGET).admitted


@pytest.mark.parametrize(
    ("name", "key", "value", "start", "mended"),
    [
        ("deepseek_v3", "scoring_func", "softmax", 'Set `scoring_func` to `"sigmoid"`', "sigmoid"),
        ("qwen3", "n_group", "many", "Remove `n_group`", REMOVE),
    ],
)
def test_a_key_that_only_the_converter_reads_is_corrected(name, key, value, start, mended, tmp_path):
    source = copy_safetensors(name, tmp_path, config={key: value})
    remedy = only_refusal(source).remedy
    assert remedy.startswith(start)
    assert "enginecheck fix" not in remedy  # it overrules no key
    set_key(source, key, mended)
    assert enginecheck.check(source, TARGET).admitted


@pytest.mark.parametrize(("name", "code"), [("gpt_neox", "llamacpp.converter"), ("mamba2-bias", "llamacpp.unloadable")])
def test_no_edit_is_offered_where_none_helps(name, code):
    refusals = enginecheck.check(fixture(name), TARGET).refusals
    assert {each.remedy for each in refusals if each.code == code} == {OTHER_ENGINE}


def test_a_tied_head_that_llama_cpp_needs_stored(tmp_path):
    head, tied = "lm_head.weight", {"tie_word_embeddings": True}
    refusal = only_refusal(copy_safetensors("olmo2", tmp_path / "tied", config=tied, tensors={head: REMOVE}))
    assert (refusal.code, spans(refusal)) == ("llamacpp.unloadable", ["tie_word_embeddings", "false"])
    embedding = support.read_tensors(fixture("olmo2").parent)["model.embed_tokens.weight"]
    assert enginecheck.check(copy_safetensors("olmo2", tmp_path / "untied", tensors={head: embedding}), TARGET).admitted


@pytest.mark.parametrize(
    ("copy", "tensor", "waivable"),
    [
        (copy_safetensors, "extra.weight", False),
        (copy_safetensors, "model.layers.0.extra.weight", False),
        (copy_safetensors, "model.layers.0.self_attn.o_proj.bias", False),
        (copy_safetensors, "vision_tower.patch.weight", True),
        (copy_gguf, "blk.0.extra.weight", False),
    ],
)
def test_ignore_is_offered_only_where_it_works(copy, tensor, waivable, tmp_path):
    source = copy("llama", tmp_path, tensors={tensor: np.ones(32, np.float32)})
    refusal = only_refusal(source)
    assert (refusal.code, "--ignore" in refusal.remedy) == ("tensor.unread", waivable)
    waived = enginecheck.check(source, TARGET, ignore=[tensor])
    assert waived.admitted == waivable
    assert all(each.remedy.startswith("Remove") for each in waived.refusals)
    assert "--ignore" in enginecheck.check(source).refusals[0].remedy


@pytest.mark.parametrize(
    ("line", "mended", "words"),
    [
        ({"bom": "tokenizer.json"}, {}, "Save `tokenizer.json` as UTF-8"),
        ({"cut": "tokenizer.json"}, {}, "Copy `tokenizer.json`"),
        ({"set": {"pad_token_id": -1}}, {"set": {"pad_token_id": None}}, "Set `pad_token_id` to `null`"),
        ({"more": 1}, {}, "resize_token_embeddings"),
        ({"tokenizer": "fallback", "more": -1}, {"tokenizer": "fallback"}, "resize_token_embeddings"),
        ({"fixture": "gemma"}, {"fixture": "gemma", "tokenizer": "sentencepiece"}, "Copy `tokenizer.model`"),
        ({"fixture": "mamba2"}, {"fixture": "mamba2", "set": {"pad_vocab_size_multiple": 1}}, "to `1`"),
    ],
)
def test_a_fault_of_the_tokenizer_is_said_once_with_its_own_remedy(line, mended, words, tmp_path):
    usual = {"fixture": "llama", "tokenizer": "bytes"}
    report = enginecheck.check(sources.write(usual | line, tmp_path / "broken"), TARGET)
    (refusal,) = report.refusals
    assert words in refusal.remedy
    assert "llamacpp.no-tokenizer" not in [each.code for each in report.warnings]
    assert enginecheck.check(sources.write(usual | mended, tmp_path / "mended"), TARGET).admitted


@pytest.mark.parametrize("deep", [False, True])
def test_the_tokenizer_is_parsed_once(deep, monkeypatch):
    from enginecheck.text import codec

    parsed, read = [], codec._read
    monkeypatch.setattr(codec, "_read", lambda *given: parsed.append(1) or read(*given))
    assert enginecheck.check(fixture("llama-chat"), TARGET, deep=deep).admitted
    assert len(parsed) == 1


def test_a_drifts_layers_are_in_the_message_and_apart_from_it():
    refusal = only_refusal(fixture("mistral"))
    assert refusal.layers == (0, 1)
    assert refusal.to_dict()["message"].endswith("; in layers 0, 1")


def test_no_refusal_of_its_own_blames_the_checkpoint():
    """A fault of the checkpoint holds on every target, and the builtin one computes what these refuse."""
    causes = {code: entry.cause for code, entry in table("llamacpp").items() if entry.kind == "Program"}
    assert {code: cause for code, cause in causes.items() if cause != "target"} == {"llamacpp.unverified": "unknown"}
