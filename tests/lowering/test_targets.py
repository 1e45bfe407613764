"""The shipped targets, and a user's own."""

from dataclasses import replace
from pathlib import Path

import pytest

import enginecheck
from enginecheck import Attention, Format, Limit, Mixer, TargetError, check, load_target
from enginecheck.examine.headers import examine
from enginecheck.lowering.target import shipped_path
from enginecheck.lowering.target_writer import to_toml
from tests.support import fixture


def written(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "mine.toml"
    path.write_text(text, encoding=encoding)
    return path


@pytest.mark.parametrize("spelling", ["safetensors", "gguf"])
def test_minimal_gives_every_reason_against_gemma2(spelling):
    report = check(fixture("gemma2", spelling), target="minimal")
    assert {each.kind for each in report.refusals} == {"Attention", "Ffn", "Norm", "EmbeddingScale", "LogitSoftcap"}
    assert enginecheck.EmbeddingScale() in report.refusals
    (window,) = [each for each in report.refusals if each.code == "attention.sliding-window"]
    assert (window.layer, window.what) == (0, "a sliding window of 7")
    assert window.key.endswith("sliding_window")
    assert [each.layer for each in report.refusals if each.kind == "Norm"] == [0, 1]
    assert all(each.remedy for each in report.refusals)


@pytest.mark.parametrize("spelling", ["safetensors", "gguf"])
def test_a_missing_unit_is_one_refusal_a_layer(spelling):
    report = check(fixture("deepseek_v3", spelling), target="minimal")
    assert report.refusals[:2] == (Mixer(0, "latent attention"), Mixer(1, "latent attention"))
    assert [each.code for each in report.refusals[2:]] == ["experts.unit"]


# From the table of families: what `minimal` lacks for each, whatever else the config says.
LACKS = {
    **dict.fromkeys(("llama", "llama-yarn", "llama-llama3", "mistral-full", "qwen3", "smollm3"), ""),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5"), ""),
    "llama-bias": "attention.bias ffn.bias",
    "mistral": "attention.sliding-window",
    "qwen2": "attention.bias",
    "phi3": "attention.fused-qkv",
    "gemma": "activation.gelu-tanh embedding.scale",
    "granite": "block.scale embedding.scale head.scale",
    "olmo2": "attention.qk-norm-whole norm.after-block norm.none-before-block",
    "mixtral": "experts.unit",
    "qwen3_next": "experts.unit",
    "lfm2": "short-conv.unit",
    "mamba2": "mamba2.unit",
    "gpt2": "activation.gelu-tanh attention.bias attention.fused-qkv embedding.learned-positions ffn.bias ffn.plain "
    "norm.layer",
}


@pytest.mark.parametrize("name", LACKS)
def test_what_minimal_lacks(name):
    assert sorted({each.code for each in check(fixture(name), target="minimal").refusals}) == LACKS[name].split()


def test_a_window_that_the_context_never_reaches_is_no_need():
    assert check(fixture("mistral"), target="minimal", context=7).admitted
    assert Attention(0, "a sliding window of 7") in check(fixture("mistral"), target="minimal", context=8).refusals


def test_a_target_lists_what_it_allows(tmp_path):
    text = """
    [units]
    embedding = []
    head = []
    block = ["residual"]
    norm = ["rms", "before-block", "final"]
    attention = ["grouped", "bias"]
    rope = ["halves"]
    ffn = ["gated"]
    activation = ["silu"]
    [formats]
    embedding = ["BF16"]
    matrix = ["BF16"]
    vector = ["BF16", "F32"]
    """
    target = written(tmp_path, text)
    assert check(fixture("qwen2"), target=target).admitted
    assert check(fixture("qwen2", "gguf"), target=str(target)).target == "mine"
    assert {each.code for each in check(fixture("qwen3"), target=target).refusals} == {"attention.qk-norm"}
    (refusal, *_) = check(fixture("llama-q4_0", "gguf"), target=target).refusals
    assert isinstance(refusal, Format)
    assert refusal.format in ("Q4_0", "Q8_0")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_limits_and_multiples(tmp_path, encoding):
    text = 'extends = "minimal"\n[limits]\nhead_size = 4\nlayers = 1\ncontext = 10\n[multiples]\nhidden_size = 64\n'
    report = check(fixture("llama"), target=written(tmp_path, text, encoding), context=11)
    head_size = examine(fixture("llama")).plan.units[1].q.size
    wanted = {Limit("head size", 4, head_size), Limit("layers", 1, 2), Limit("context", 10, 11)}
    assert set(report.refusals) == {*wanted, Limit("hidden size", 64, 32)}


def test_extending_replaces_or_removes_a_unit(tmp_path):
    target = load_target(written(tmp_path, 'extends = "minimal"\n[units]\ndelta-net = false\nffn = ["plain"]\n'))
    assert load_target("minimal").features - target.features == {"delta-net.unit", "ffn.gated", "ffn.fused-gate-up"}
    assert target.features - load_target("minimal").features == {"ffn.plain"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[unit]", "did you mean 'units'"),
        ("[units]\natention = []", "did you mean 'attention'"),
        ('[units]\nattention = ["sliding_window"]', "did you mean 'sliding-window'"),
        ("[units]\nattention = true", "list of strings"),
        ('[formats]\nmatrix = ["Q4"]', "Q4"),
        ("[limits]\nlayers = 0", "above 0"),
        ("[limits]\nlayers = true", "above 0"),
        ('[limits]\nmemory = "lots"', "no size"),
        ("[multiples]\nlayers = 2", "layers"),
        ("schema = 3", "schema 3"),
        ("name = 3", "strings"),
        ('extends = "../x"', "target to extend"),
        ('runtime = "llamacpp"', "unknown runtime.*did you mean 'llama.cpp'"),
        ("runtime = true", "strings"),
        ("units = 1", "table"),
        ("[units", "line 1|end of document"),
        ("a = " + "[" * 5000, "nested|Invalid"),
    ],
)
def test_a_bad_target_names_the_cause(tmp_path, text, words):
    with pytest.raises(TargetError, match=words):
        load_target(written(tmp_path, text))


def test_an_unknown_target_lists_the_shipped_ones():
    with pytest.raises(TargetError, match=r"builtin.*minimal"):
        check(fixture("llama"), target="minimum")


SHIPPED = Path(shipped_path("llama.cpp")).read_text(encoding="utf-8")
KEYLESS = SHIPPED.replace('runtime = "llama.cpp"\n', "")
COPIES = {
    "the file": SHIPPED,
    "renamed": SHIPPED.replace('name = "llama.cpp"', 'name = "mine"').replace("The llama.cpp in", "Mine:"),
    "from before the key": KEYLESS,
    "from before the key, renamed": KEYLESS.replace('name = "llama.cpp"', 'name = "mine"'),
    "from before the key, described anew": KEYLESS.replace("The llama.cpp in", "Mine:"),
    "as shown": to_toml(load_target("llama.cpp")),
    "the key alone": 'extends = "builtin"\nruntime = "llama.cpp"',
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_a_target_keeps_its_runtime(copy, tmp_path):
    (refusal,) = check(fixture("mistral"), written(tmp_path, COPIES[copy])).refusals
    assert (refusal.code, refusal.key) == ("llamacpp.drift", "sliding_window")


def test_lists_without_a_runtime_stay_so_under_any_name(tmp_path):
    lists = replace(load_target("llama.cpp"), runtime="")
    assert load_target(written(tmp_path, to_toml(lists))) == lists
    assert check(fixture("mistral"), lists).admitted
