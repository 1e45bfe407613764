"""The target agrees with what the real converter and llama.cpp did with text encoders, in both directions."""

import json

import pytest
from safetensors.numpy import save_file

import enginecheck
from tests import support
from tests.runtimes.llamacpp import conversions, encoders
from tests.runtimes.llamacpp.test_recorded import SHARES, share

LINES = conversions.lines("encoders")
OUTPUTS = json.loads(encoders.OUTPUTS.read_text())
TOKENS = 60
OTHER_GELU = 3e-3  # the tanh form in a float16 table, in place of the exact one, which is only a note
# The record is of a model built anew. Our copy keeps its tokenizer, and with it the old head.
WITHOUT_ITS_HEAD = {
    "fixture": "roberta",
    "set": {"architectures": ["RobertaModel"]},
    "tokenizer": "bytes",
    "rebuilt": True,
}
MAP = "tokenizer.ggml.precompiled_charsmap"


def is_faithful(line):
    """llama.cpp has only the tanh form of GELU, in a float16 table, but for ModernBERT's."""
    if (line["fixture"], line.get("tokenizer")) == ("bert", "bytes"):
        return False  # the same ids give the same result, but a text gets other ids
    if line.get("set", {}).get("hidden_activation") == "gelu":
        return line.get("error", 1) <= OTHER_GELU
    exact = line["fixture"] in ("modernbert", "nomic_bert") and "gelu_" not in json.dumps(line)
    return line.get("error", 1) <= (conversions.FAITHFUL if exact else conversions.FAITHFUL_GELU)


def verdict(line, folder, target="llama.cpp"):
    encoders.set_tokenizer(line, encoders.copy(line, folder))
    return enginecheck.check(folder, target, TOKENS, config_only="rebuilt" in line and "tokenizer" not in line)


@SHARES
@pytest.mark.parametrize("name", sorted({line["fixture"] for line in LINES}))
def test_no_drift_is_admitted_and_no_faithful_conversion_refused(name, default, tmp_path):
    wrong, folder = [], tmp_path / "model"
    for line in share([line for line in LINES if line["fixture"] == name], default):
        report = verdict(line, folder)
        if line.items() >= WITHOUT_ITS_HEAD.items():
            assert [each.message for each in report.refusals if "would hold lm_head." not in each.message] == []
        elif report.admitted != is_faithful(line) and (report.admitted or verdict(line, folder, "builtin").admitted):
            wrong.append((line, *map(str, report.refusals[:1])))
    assert wrong == []


@pytest.mark.parametrize("backend", support.BACKENDS)
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_gguf_embeds_as_in_llama_cpp(name, backend):
    assert enginecheck.check(encoders.GGUFS[name], "llama.cpp").admitted
    with enginecheck.load(encoders.GGUFS[name], backend) as engine:
        assert engine.tokenizer.encode(encoders.TEXT) == OUTPUTS[name]["ids"]
        error = support.relative_error(engine.embed([encoders.TEXT])[0], OUTPUTS[name]["embedding"])
    assert error <= conversions.FAITHFUL_GELU


def test_dense_modules_that_conversion_drops_name_the_option_that_keeps_them(tmp_path):
    line = {"fixture": "gemma3_text", "set": {"num_hidden_layers": 6}, "remove": ["layer_types"]}
    path = encoders.set_tokenizer(line, encoders.copy(line, tmp_path / "model")) / "model.safetensors"
    tensors = {name: support._safetensors_values(raw) for name, raw in support._read_safetensors(path).items()}
    tensors |= {name.replace(".0.", f".{n}."): each.copy() for name, each in tensors.items() for n in range(2, 6)}
    save_file(tensors, path, {"format": "pt"})  # llama.cpp needs the sixth layer, which has no window
    report = enginecheck.check(path.parent, "llama.cpp")
    dense = [each for each in report.refusals if "dense layer" in each.message]
    assert len(dense) == 2
    assert all("--sentence-transformers-dense-modules" in each.advice for each in dense)


@pytest.mark.parametrize("stored", [b"\1\0", b"\xff\0\0\0" + bytes(20), b"\4\0\0\0" + bytes(8)])
def test_a_character_map_that_llama_cpp_stops_at_is_named(stored, tmp_path):
    path = support.GgufFile(encoders.GGUFS["xlm-roberta"]).write(tmp_path / "model.gguf", metadata={MAP: stored})
    refusals = enginecheck.check(path, "llama.cpp", ignore=["*"]).refusals
    assert [(each.code, each.key) for each in refusals] == [("llamacpp.vocabulary", MAP)]
