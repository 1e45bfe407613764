"""`diff --deep` passes only what it compared, and `diff` says where it cannot tell."""

import hashlib
import json

import numpy as np
import pytest

from enginecheck import check, diff, fix
from tests.repair.support import without
from tests.support import REMOVE, copy_gguf, copy_safetensors, fixture, read_tensors

TOWER = [name for name in read_tensors("gemma3") if "vision_tower" in name]


def codes(found):
    return [each.code for each in found.differences]


def notes(found):
    return {each.code: each.message for each in found.notes}


def tuned(name, folder, share):
    """As a merged LoRA is, with its norms and its embedding as they were."""
    random, stored = np.random.default_rng(0), read_tensors(name)
    moved = {
        key: (each + random.normal(0, share * each.std(), each.shape)).astype("f4")
        for key, each in stored.items()
        if "_proj" in key
    }
    return copy_safetensors(name, folder, tensors=moved)


@pytest.mark.parametrize("name", ["llama-q8_0", "llama-q4_0"])
@pytest.mark.parametrize("share", [0.01, 0.03])
def test_a_fine_tune_is_not_its_quantised_base(tmp_path, name, share):
    found = diff(tuned(name, tmp_path, share), fixture(name, "gguf"), deep=True)
    assert (set(codes(found)), found.conclusive) == ({"diff.weights"}, True)


def test_it_says_what_rounding_could_hide():
    found = diff(fixture("llama-q4_0"), fixture("llama-q4_0", "gguf"), deep=True)
    assert (found.same, "Q4_0 could hide a fine-tune" in notes(found)["diff.rounding"]) == (True, True)
    for pair in ((fixture("llama"), fixture("llama", "gguf")), [fixture("llama-q4_0", "gguf")] * 2):
        assert "diff.rounding" not in notes(diff(*pair, deep=True))


def test_a_quantisation_by_fix_is_the_same(tmp_path):
    for format in ("Q4_0", "Q4_1", "Q8_0"):
        fix(fixture("llama-chat", "gguf"), tmp_path / f"{format}.gguf", quantize=format)
        found = diff(fixture("llama-chat"), tmp_path / f"{format}.gguf", deep=True)
        assert (found.differences, format in notes(found)["diff.rounding"]) == ((), True)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda each: REMOVE, "diff.tensors"),
        (lambda each: each[:-1], "diff.tensors"),
        (lambda each: each * np.nan, "diff.weights"),
        (lambda each: each * np.float32(1.02), "diff.weights"),
    ],
)
@pytest.mark.parametrize("count", [1, None])
def test_a_tower_is_compared(tmp_path, change, code, count):
    stored = read_tensors("gemma3")
    changed = {name: change(stored[name]) for name in TOWER[:count]}
    found = diff(fixture("gemma3"), copy_safetensors("gemma3", tmp_path / "known", tensors=changed), deep=True)
    assert (set(codes(found)), found.conclusive) == ({code.replace("tensors", "fault")}, True)

    unknown = {"vision_config.model_type": "other"}  # such a tower has no program, and is compared by name
    whole = copy_safetensors("gemma3", tmp_path / "whole", config=unknown)
    folder = copy_safetensors("gemma3", tmp_path / "changed", config=unknown, tensors=changed)
    for pair in ((whole, folder), (folder, whole)):
        found = diff(*pair, deep=True)
        assert (set(codes(found)), found.conclusive) == ({code}, True)
        assert any("outside the programs (--deep)" in each for each in diff(*pair).unchecked)


def test_a_tower_in_another_spelling_or_format_is_the_same(tmp_path):
    stored = read_tensors("gemma3")
    renamed = {name: f"model.{name}".replace("vision_model.", "") for name in TOWER}
    folder = copy_safetensors(
        "gemma3", tmp_path, tensors={name: stored[name].astype("f2") for name in TOWER}, rename=renamed
    )
    found = diff(fixture("gemma3"), folder, deep=True)
    assert (found.differences, len(found.tensors)) == ((), len(stored))


@pytest.mark.parametrize(
    ("name", "extra", "ignore"), [("qwen3_next", "mtp.fc.weight", ()), ("llama", "spare.weight", ["spare.*"])]
)
@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ([1.0, -np.inf], [1.0, -np.inf], True),
        ([1.0, -np.inf], [1.1, -np.inf], False),
        ([1.0, 2.0], [1.0, np.inf], False),
        ([1.0, np.nan], [1.0, np.nan], False),
        ([1, 2], [1, 2], True),
        ([1, 2], [1, 3], False),
    ],
)
def test_draft_heads_and_waived_tensors(tmp_path, name, extra, ignore, first, second, same):
    a, b = (
        copy_safetensors(name, tmp_path / side, tensors={extra: np.array(values)})
        for side, values in (("a", first), ("b", second))
    )
    assert diff(a, b, deep=True, ignore=ignore).same == same
    assert not diff(fixture(name), a, deep=True, ignore=ignore).same


def test_buffers_may_come_and_go_but_hold_no_nan(tmp_path):
    one, two, nan = (
        copy_safetensors("llama", tmp_path / str(value), tensors={"model.rotary_emb.inv_freq": np.full(4, value, "f4")})
        for value in (1, 2, np.nan)
    )
    assert [diff(fixture("llama"), each, deep=True).same for each in (one, nan)] == [True, False]
    assert [diff(one, each, deep=True).same for each in (two, nan)] == [True, False]
    assert "inv_freq" in notes(diff(one, two, deep=True))["diff.outside"]


def test_across_containers_what_lies_outside_is_not_checked(tmp_path):
    sound, nan = (
        copy_safetensors("llama", tmp_path / str(value), tensors={"spare.weight": np.full(4, value, "f4")})
        for value in (1, np.nan)
    )
    found = diff(sound, fixture("llama", "gguf"), deep=True, ignore=["spare.*"])
    assert (found.same, any("spare.weight" in each for each in found.unchecked)) == (True, True)
    assert not diff(nan, fixture("llama", "gguf"), deep=True, ignore=["spare.*"]).same


def test_the_base_gate_says_what_it_did_not_compare(tmp_path):
    folder = copy_safetensors("gemma3", tmp_path, tensors=dict.fromkeys(TOWER, REMOVE))
    report = check(folder, base=fixture("gemma3").parent, deep=True)
    assert "vision_tower" in notes(report)["diff.outside"]
    assert "the base's weight values (diff --deep)" in report.unchecked
    assert any(each.startswith("against the base, text") for each in report.unchecked)


@pytest.mark.parametrize("spelling", ["safetensors", "gguf"])
def test_the_base_gate_on_a_config_alone(tmp_path, spelling):
    folder = copy_safetensors("llama-llama3", tmp_path / "m")
    assert check(folder, base=fixture("llama-llama3", spelling), config_only=True).admitted
    folder = copy_safetensors("llama-llama3", tmp_path / "m", config={"rope_parameters.factor": 3.0})
    refusals = check(folder, base=fixture("llama-llama3", spelling), config_only=True).refusals
    assert [each.code for each in refusals] == ["base.drift"]
    unknown = copy_safetensors("llama", tmp_path / "base", config={"model_type": "novel"})
    assert not check(fixture("llama"), base=unknown, config_only=True).admitted


@pytest.fixture
def pull(tmp_path, monkeypatch):
    """Puts llama-chat into an Ollama store, with these layers."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (manifests := tmp_path / "manifests/registry.ollama.ai/library/tiny").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()

    def write(tag, **texts):
        blobs, layers = {kind: text.encode() for kind, text in texts.items()}, []
        for kind, data in {"model": fixture("llama-chat", "gguf").read_bytes(), **blobs}.items():
            digest = hashlib.sha256(data).hexdigest()
            (tmp_path / "blobs" / f"sha256-{digest}").write_bytes(data)
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        (manifests / tag).write_text(json.dumps({"layers": layers}))
        return f"ollama://tiny:{tag}"

    return write


def test_ollama_manifests(pull):
    layers = {"template": "<u>{{ .Prompt }}", "params": '{"stop": ["a", "b"]}'}
    stock = pull("stock", **layers)
    assert diff(stock, pull("copy", **layers | {"params": '{"stop": ["b", "a"]}'})).same
    for change, want in (
        ({"template": "[u]{{ .Prompt }}"}, ("TEMPLATE",)),
        ({"system": "Be brief."}, ("SYSTEM",)),
        ({"params": '{"stop": ["a"]}'}, ("PARAMETER stop",)),
    ):
        assert [each.keys for each in diff(stock, pull("other", **layers | change)).differences] == [want]
    assert codes(diff(stock, pull("bare"))) == ["diff.chat-template", "diff.stop-tokens"]
    for found in (diff(fixture("llama-chat"), stock), check(stock, base=fixture("llama-chat"))):
        assert any("the template, stop strings in Ollama's manifest" in each for each in found.unchecked)


def test_an_unknown_family(tmp_path):
    a = copy_safetensors("llama", tmp_path / "a", config={"model_type": "novel"})
    for deep in (False, True):
        found = diff(a, a, deep)
        assert (found.to_dict()["verdict"], found.to_dict()["conclusive"]) == ("different", False)
        assert notes(found)["diff.cannot-tell"].endswith("the configs are equal")
    assert [each.error for each in found.tensors] == [0] * len(read_tensors("llama"))
    changes = {
        "config": {"model_type": "novel", "rms_norm_eps": 1},
        "tensors": {"model.norm.weight": np.ones(32, "f4")},
    }
    b = copy_safetensors("llama", tmp_path / "b", **changes)
    assert notes(diff(a, b))["diff.cannot-tell"].endswith("the configs differ in rms_norm_eps")
    assert (diff(a, b).conclusive, diff(a, b, deep=True).conclusive) == (False, True)
    gguf = copy_gguf("llama-chat", tmp_path, metadata={"general.architecture": "novel"})
    assert not diff(gguf, gguf, deep=True).conclusive


def test_a_hole_tells_only_beside_a_whole_checkpoint(tmp_path):
    folder = copy_safetensors("llama", tmp_path, tensors={"model.norm.weight": REMOVE})
    assert (diff(fixture("llama"), folder).conclusive, diff(folder, folder).conclusive) == (True, False)


@pytest.mark.parametrize(("name", "target"), [("granite", "minimal"), ("helium", without("rope.adjacent"))])
def test_an_exact_fix_is_the_same_by_its_weights(tmp_path, name, target):
    assert fix(fixture(name).parent, tmp_path / "fixed", target).exact
    for pair in ((fixture(name), tmp_path / "fixed"), (tmp_path / "fixed", fixture(name))):
        found = diff(*pair)
        assert (found.same, found.conclusive, "--deep can" in notes(found)["diff.cannot-tell"]) == (False, False, True)
        found = diff(*pair, deep=True)
        assert (found.differences, "the logits agree" in notes(found)["diff.folded"]) == ((), True)


def test_a_scale_that_the_weights_do_not_make_up_for(tmp_path):
    stored = read_tensors("granite")
    outputs = {key: each for key, each in stored.items() if key.endswith(("o_proj.weight", "down_proj.weight"))}
    scale = json.loads(fixture("granite").with_name("config.json").read_text())["residual_multiplier"]
    folded = {key: each * np.float32(scale) for key, each in outputs.items()}
    table = stored["model.embed_tokens.weight"].copy()
    table[0] = table[1]

    def compared(tensors):
        folder = copy_safetensors("granite", tmp_path, config={"residual_multiplier": 1.0}, tensors=tensors)
        found = diff(fixture("granite"), folder, deep=True)
        return found.same, found.conclusive

    assert compared(folded) == (True, True)
    assert compared({key: each.astype("f2") for key, each in folded.items()}) == (False, False)
    for tensors in ({}, {key: each * 2 for key, each in folded.items()}, folded | {"model.embed_tokens.weight": table}):
        assert compared(tensors) == (False, True)


@pytest.mark.parametrize(("value", "same"), [(0, True), (1e-3, False)])
def test_biases_of_zeros(tmp_path, value, same):
    stored = read_tensors("llama")
    biases = {key[:-6] + "bias": np.full(len(each), value, "f4") for key, each in stored.items() if ".mlp." in key}
    found = diff(fixture("llama"), copy_safetensors("llama", tmp_path, config={"mlp_bias": True}, tensors=biases), True)
    assert (found.same, found.conclusive) == (same, True)


def test_only_phi3_recomputes_its_cache_under_longrope(tmp_path):
    fix(fixture("phi3-longrope").parent, tmp_path / "glm", "minimal")
    pair = fixture("phi3-longrope"), tmp_path / "glm"
    assert "the cache under LongRoPE" in [each.what for each in diff(*pair, deep=True).differences]
    assert diff(*pair, deep=True, context=16).same


def test_a_named_template_is_compared(tmp_path):
    folder = copy_safetensors("llama-chat", tmp_path / "m")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}\n")
    assert [each.what for each in diff(folder, fixture("llama-chat")).differences] == ["chat template 'tool_use'"]
    for source, same in (("{{ tools }}", True), ("{{ tools[0] }}", False)):
        path = copy_gguf("llama-chat", tmp_path, metadata={"tokenizer.chat_template.tool_use": source})
        assert diff(folder, path).same == same
