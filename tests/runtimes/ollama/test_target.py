"""The `ollama` target's own rules. What the Go engine does is as fixtures/ollama/sweep.py saw it in Ollama 0.24."""

import json

import gguf
import numpy as np
import pytest

import enginecheck
from tests.ollama_store import blob, edited_blob, renamed, store_model
from tests.support import REMOVE, GgufFile, copy_gguf, copy_safetensors, fixture

CHAT = fixture("llama-chat", "gguf")
CHATML = "<|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n{{ .Response }}<|im_end|>"
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def check(source, ignore=(), **options):
    return enginecheck.check(source, "ollama", ignore=["target.unmeasured", *ignore], **options)


def codes(findings):
    return [each.code for each in findings if each.code.startswith(("ollama.", "file."))]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return lambda **layers: store_model(tmp_path / "store", **layers)


def write_gguf(path, architecture, tensors, **keys):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        writer.add_string(key.replace("_", "."), value)
    for name, shape in tensors.items():
        writer.add_tensor(name, np.ones(shape, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("case", ["lfm2", "llama", "mistral3", "mistral3-vision", "qwen35", "qwen35moe", "glm4moelite"])
def test_what_ollama_computes_is_admitted_from_the_store(store, case):
    assert check(store(model=blob(case))).admitted


@pytest.mark.parametrize("case", ["gemma3", "gemma3-vision", "gemma4", "gptoss", "olmo3"])
def test_a_window_holds_one_token_more(tmp_path, case):
    assert [each.code for each in check(blob(case)).refusals] == ["ollama.short-window"]
    assert check(blob(case), context=7).admitted
    start = GgufFile(blob(case)).metadata["general.architecture"]
    real = {f"{start}.attention.sliding_window": 128, f"{start}.context_length": 4096}
    report = check(edited_blob(case, tmp_path, metadata=real))
    assert (report.admitted, codes(report.warnings)) == (True, ["ollama.window"])


@pytest.mark.parametrize(
    ("case", "metadata", "code"),
    [
        ("llama4", {}, "ollama.drift"),
        ("qwen3next", {}, "ollama.drift"),
        ("qwen25vl", {}, "ollama.unloadable"),
        ("gemma3", {"gemma3.context_length": 131072}, "ollama.drift"),  # it goes by the depth
        ("gemma3", {"gemma3.attention.sliding_window_pattern": [True, False] * 3}, "ollama.drift"),
        ("qwen35", {"qwen35.rope.scaling.type": "yarn", "qwen35.rope.scaling.factor": 4.0}, "ollama.drift"),
        ("olmo3", {"olmo3.attention.sliding_window_pattern": REMOVE}, "ollama.unloadable"),
        # As its converter writes Mistral Small 3.1.
        (
            "mistral3",
            {"mistral3.rope.scaling.type": "default", "mistral3.rope.scaling.factor": 0.0},
            "ollama.unloadable",
        ),
    ],
)
def test_what_the_go_engine_gets_wrong(tmp_path, case, metadata, code):
    path = edited_blob(case, tmp_path, metadata=metadata)
    assert enginecheck.check(path).admitted
    assert set(codes(check(path).refusals)) - {"ollama.short-window"} == {code}


def test_qwen3_next_under_its_own_name(tmp_path):
    assert check(edited_blob("qwen3next", tmp_path, metadata=renamed("qwen3next", "qwen3next"))).admitted


def test_a_vocabulary_that_its_llama_cpp_does_not_load(tmp_path):
    report = check(copy_gguf("llama-chat", tmp_path, metadata={"tokenizer.ggml.merges": REMOVE}))
    assert "llamacpp.vocabulary" in [each.code for each in report.refusals]


def test_a_pre_tokenizer_that_is_newer_than_its_llama_cpp(tmp_path):
    report = check(copy_gguf("llama-chat", tmp_path, metadata={"tokenizer.ggml.pre": "jais-2"}))
    assert (report.admitted, codes(report.warnings)) == (True, ["ollama.pre-tokenizer"])


@pytest.mark.parametrize(
    ("layers", "warnings"),
    [
        ({"template": CHATML}, []),
        ({}, ["ollama.template"]),
        ({"template": "{{ .Prompt }}"}, ["ollama.template"]),
        ({"config": {"renderer": "qwen3.5"}}, []),
        ({"template": "{% for message in messages %}{{ message.content }}{% endfor %}"}, ["ollama.template"]),
        ({"template": "<|im_start|>{{ .System }}"}, ["ollama.template"]),
        ({"template": "{{ .Prompt }}<|eot_id|>{{ .Response }}<|eot_id|>"}, ["ollama.template", "ollama.stop"]),
        (
            {"template": "{{ .Prompt }}{{ .Response }}<|eot_id|>", "params": {"stop": ["<|eot_id|>"]}},
            ["ollama.template"],
        ),
    ],
)
def test_faults_of_a_manifest_s_text_are_warnings(store, layers, warnings):
    report = check(store(model=CHAT, **layers))
    assert (report.admitted, codes(report.warnings)) == (True, warnings)


def test_a_damaged_or_missing_layer(store, tmp_path):
    assert codes(check(store(model=CHAT, params={"stop": 3})).refusals) == ["ollama.manifest"]
    assert codes(check(store(model=CHAT, projector="no GGUF")).refusals) == ["ollama.manifest"]
    source = store(model=CHAT, template=CHATML)
    next(each for each in (tmp_path / "store/blobs").iterdir() if each.read_bytes() == CHATML.encode()).unlink()
    assert codes(check(source).refusals) == ["ollama.manifest"]


@pytest.mark.parametrize(
    ("model", "architecture", "width", "words"),
    [
        (CHAT, "llama", 32, None),
        (CHAT, "llama", 48, "does not fit"),
        (CHAT, "gemma2", 32, "is for gemma2"),
        (blob("mistral3"), "mistral3", 32, "loads no adapter"),
    ],
)
def test_an_adapter(store, tmp_path, model, architecture, width, words):
    rows = GgufFile(model).tensors["blk.0.attn_q.weight"].shape[0]
    halves = {"blk.0.attn_q.weight.lora_a": (2, width), "blk.0.attn_q.weight.lora_b": (rows, 2)}
    adapter = write_gguf(tmp_path / "lora.gguf", architecture, halves, general_type="adapter", adapter_type="lora")
    source = store(model=model, adapter=adapter)
    assert [words in each.message for each in check(source).refusals] == [True] * bool(words)
    with pytest.raises(enginecheck.Refused, match=r"(?i)adapter"):
        enginecheck.load(source, target="ollama", ignore=["target.unmeasured"])


@pytest.mark.parametrize(
    ("model", "width", "words"), [(CHAT, 32, None), (CHAT, 48, "rows of 48"), (blob("qwen35"), 32, "cannot read")]
)
def test_a_projector(store, tmp_path, model, width, words):
    projector = write_gguf(tmp_path / "mmproj.gguf", "clip", {"mm.2.bias": (width,)})
    report = check(store(model=model, projector=projector))
    assert [words in each.message for each in report.refusals] == [True] * bool(words)


def with_tokenizer(folder, settings=None, **sections):
    copy_safetensors("llama-chat", folder)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer = json.loads((folder / "tokenizer.json").read_text()) | {"post_processor": None} | sections
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings or {}))
    return folder


def splitting(pattern):
    steps = [{"type": "Split", "pattern": {"Regex": pattern}}, {"type": "ByteLevel"}]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


BOS = {"post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}]}}


@pytest.mark.parametrize(
    ("edits", "warnings"),
    [
        (splitting(QWEN2_SPLIT), []),
        (splitting(r"\p{N}"), ["ollama.pre-tokenizer"]),
        ({"pre_tokenizer": {"type": "ByteLevel"}}, ["ollama.pre-tokenizer"]),
        ({"pre_tokenizer": None}, ["ollama.tokenizer-kind"]),
        (splitting(QWEN2_SPLIT) | BOS, ["ollama.bos"]),
        (splitting(QWEN2_SPLIT) | BOS | {"settings": {"add_bos_token": True}}, []),
    ],
)
def test_the_tokenizer_that_its_converter_writes(tmp_path, edits, warnings):
    assert codes(check(with_tokenizer(tmp_path, **edits)).warnings) == warnings


def test_a_chat_template_in_its_own_file_is_lost(tmp_path):
    (with_tokenizer(tmp_path, **splitting(QWEN2_SPLIT)) / "chat_template.jinja").write_text("{{ messages }}")
    assert codes(check(tmp_path).warnings) == ["ollama.template"]


def test_no_tokenizer():
    assert codes(check(fixture("llama")).warnings) == ["ollama.no-tokenizer"]
