"""GGUF files in Ollama's spellings. The blobs are those that Ollama 0.24 wrote: see fixtures/ollama/README.md."""

import numpy as np
import pytest

from enginecheck import check, fix, load
from fixtures.ollama.cases import CASES
from tests.families.test_gguf_spellings import as_architecture
from tests.ollama_store import BLOBS, blob, edited_blob, renamed
from tests.support import REMOVE, GgufFile, copy_gguf, relative_error

# Ollama 0.24 computes another model from these two, so that only transformers is their reference.
MISREAD = ("llama4", "qwen3next")
LLAMA_CPP_READS = ("lfm2", "llama")


def logits(path, case):
    with load(path) as engine:
        return engine.logits(np.load(BLOBS / f"{case}.npz")["ids"].tolist())[-6:]


def codes(findings):
    return [each.code for each in findings]


@pytest.mark.parametrize("case", [case for case in CASES if case != "gptoss"])
def test_a_blob_is_the_model_that_it_was_made_from(case):
    assert relative_error(logits(blob(case), case), np.load(BLOBS / f"{case}.npz")["transformers"]) < 1e-4


@pytest.mark.parametrize("case", [case for case in CASES if case not in MISREAD])
def test_a_blob_gives_ollama_s_logprobs(tmp_path, case):
    """Ollama's windows hold one token more. It computes in 16 bits, where one position may choose another expert."""
    wider = {key: value + 1 for key, value in GgufFile(blob(case)).metadata.items() if key.endswith(".sliding_window")}
    got = logits(edited_blob(case, tmp_path, metadata=wider), case)
    errors = got - np.log(np.exp(got).sum(-1, keepdims=True)) - np.load(BLOBS / f"{case}.npz")["ollama"]
    assert np.median(np.sqrt(np.nanmean(errors**2, -1))) < 0.03 * got.std()


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_refuses_what_it_cannot_read_and_fix_mends_that(tmp_path, case):
    report = check(blob(case), "llama.cpp")
    assert codes(report.refusals) == ([] if case in LLAMA_CPP_READS else ["program.ollama-spelling"])
    if report.refusals:
        assert "enginecheck fix" in report.refusals[0].remedy
        assert "fix.spelling" in codes(fix(blob(case), tmp_path / "out.gguf", "llama.cpp").rewrites)
        assert "gguf.ollama-spelling" not in codes(check(tmp_path / "out.gguf", "llama.cpp").notes)


def test_a_key_that_says_what_llama_cpp_assumes_does_it_no_harm(tmp_path):
    path = edited_blob("gemma3", tmp_path, metadata={"gemma3.rope.local.freq_base": 10000.0})
    assert check(path, "llama.cpp").admitted


def test_a_tower_is_left_out_and_named():
    (note,) = [each for each in check(blob("qwen35")).notes if each.code == "tensor.left-out"]
    assert "vision tower" in note.message


# What the library's older blobs have, and Ollama 0.24's converter no longer writes.
OLDER = {
    "lfm2": lambda: (
        {"rename": {"token_embd_norm.weight": "output_norm.weight"}} | {"metadata": {"lfm2.feed_forward_length": 48}}
    ),
    "gemma3": lambda: {"metadata": {"gemma3.rope.freq_base": REMOVE, "gemma3.rope.global.freq_base": 500.0}},
    "gemma3-vision": lambda: {"metadata": {"tokenizer.ggml.tokens": [f"<{each:03}>" for each in range(73)]}},
    "gemma4": lambda: {"rename": lambda name: name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")},
    "qwen35": lambda: {"tensors": {"mtp.fc.weight": np.ones((2, 32), "f2")}},
    "qwen3next": lambda: {"metadata": renamed("qwen3next", "qwen3next")},
}


@pytest.mark.parametrize("case", OLDER)
def test_an_older_spelling(tmp_path, case):
    path = edited_blob(case, tmp_path, **OLDER[case]())
    assert relative_error(logits(path, case), np.load(BLOBS / f"{case}.npz")["transformers"]) < 1e-4
    assert codes(check(path, "llama.cpp").refusals) == ["program.ollama-spelling"]


def test_gemma3_s_long_context_implies_a_linear_rope_of_8(tmp_path):
    stated = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    want = logits(edited_blob("gemma3", tmp_path / "a", metadata=stated), "gemma3")
    got = logits(edited_blob("gemma3", tmp_path / "b", metadata={"gemma3.context_length": 131072}), "gemma3")
    assert relative_error(got, want) < 1e-6 < 0.01 < relative_error(got, logits(blob("gemma3"), "gemma3"))


def test_llama_cpp_s_own_gemma3_gets_no_scaling(tmp_path):
    path = copy_gguf("gemma3_text", tmp_path, metadata={"gemma3.context_length": 131072})
    assert "gguf.ollama-spelling" not in codes(check(path).notes)


def test_ollama_s_further_end_tokens_stop_generation(tmp_path):
    with load(edited_blob("olmo3", tmp_path, metadata={"tokenizer.ggml.eos_token_ids": [2, 9]})) as engine:
        assert {2, 9} <= set(engine.tokenizer.stop_ids)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("qwen35", "qwen35.ssm.v_head_reordered", False),
        ("qwen35moe", "qwen35moe.norm_top_k_prob", False),
        ("llama4", "llama4.attention.chunk_size", 16),
        ("mistral3", "mistral3.rope.scaling.mscale", 0.5),
        ("olmo3", "olmo3.magic", 1),
    ],
)
def test_a_value_with_no_equivalent_is_refused(tmp_path, case, key, value):
    (refusal,) = check(edited_blob(case, tmp_path, metadata={key: value})).refusals
    assert refusal.key.partition(".")[2] == key.partition(".")[2]


@pytest.mark.parametrize("case", CASES)
def test_keys_of_the_wrong_type_are_refused(tmp_path, case):
    file = GgufFile(blob(case))
    own = [key for key in file.metadata if key.startswith(file.metadata["general.architecture"])]
    for value in ("x", [0.5]):
        path = file.write(tmp_path / "model.gguf", metadata=dict.fromkeys(own, value))
        assert check(path).verdict == check(path, "llama.cpp").verdict == "refused"


def test_a_spelling_that_no_family_has(tmp_path):
    (refusal,) = check(copy_gguf("glm4", tmp_path, **as_architecture("glm4", "glmocr"))).refusals
    assert (refusal.code, "glmocr" in refusal.message) == ("program.ollama-spelling", True)
