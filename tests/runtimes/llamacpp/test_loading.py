"""GGUFs that llama.cpp stops at or has more use for than the builtin engine. sweep.jsonl has each in llama.cpp."""

import numpy as np
import pytest

import enginecheck
from tests.support import copy_gguf, copy_safetensors

TARGET = "llama.cpp"
RERANKER = {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}


def ones(*shape):
    return np.ones(shape, np.float32)


def found(findings):
    return [(each.code, each.key) for each in findings]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3_text", "gemma3.attention.sliding_window_pattern", 1),
        ("gemma2", "gemma2.attention.sliding_window_pattern", 1),
        ("gpt_oss", "gpt-oss.attention.sliding_window_pattern", 1),
        ("llama4_text", "llama4.attention.sliding_window_pattern", 1),
        ("llama", "llama.pooling_type", 5),
        ("llama", "llama.classifier.activation", "relu"),
        ("llama", "llama.vocab_size", "many"),
        ("llama", "general.file_type", "BF16"),
    ],
)
def test_a_key_that_llama_cpp_stops_at_cannot_be_waived(name, key, value, tmp_path):
    report = enginecheck.check(
        copy_gguf(name, tmp_path, metadata={key: value}), TARGET, ignore=["*", "llamacpp.unverified"]
    )
    assert found(report.refusals) == [("llamacpp.metadata", key)]


@pytest.mark.parametrize("count", [1, 12])
def test_a_waiver_does_not_make_llama_cpp_load_a_packed_tower(count, tmp_path):
    file = copy_gguf("qwen3", tmp_path, tensors={f"v.blk.{n}.attn_q.weight": ones(4, 4) for n in range(count)})
    assert enginecheck.check(file, ignore=["v.*"]).admitted
    refusals = enginecheck.check(file, TARGET, ignore=["v.*"]).refusals
    assert found(refusals) == [("llamacpp.extra-tensors", "v.blk.0.attn_q.weight")]


@pytest.mark.parametrize("tensor", ["extra.weight", "model.layers.0.extra.weight", "v_head.summary.weight"])
def test_a_waiver_does_not_hide_a_tensor_from_the_converter(tensor, tmp_path):
    source = copy_safetensors("llama", tmp_path, tensors={tensor: ones(1, 32)})
    assert not enginecheck.check(source, TARGET, ignore=[tensor]).admitted


def test_a_waived_bias_that_conversion_keeps_is_a_drift(tmp_path):
    bias = "model.layers.0.self_attn.o_proj.bias"
    source = copy_safetensors("llama", tmp_path, tensors={bias: ones(32)})
    assert enginecheck.check(source, ignore=[bias]).admitted
    assert [each.code for each in enginecheck.check(source, TARGET, ignore=[bias]).refusals] == ["llamacpp.drift"]


@pytest.mark.parametrize(
    ("name", "metadata", "tensors"),
    [
        ("qwen3", RERANKER, {"cls.output.weight": ones(2, 32)}),
        ("qwen3", RERANKER, {"cls.output.weight": ones(2, 32).astype(np.float16)}),
        ("qwen3", {"qwen3.pooling_type": 4}, {"cls.output.weight": ones(32)}),
        ("qwen3", {"qwen3.pooling_type": 3, "qwen3.attention.causal": False}, {}),
        ("lfm2", {"lfm2.embedding_length_out": 2}, {"dense_2.weight": ones(2, 32), "dense_2.bias": ones(2)}),
        ("qwen3_5", {"qwen35.embedding_length_out": 2}, {"cls.output.weight": ones(2, 32)}),
    ],
)
def test_rerankers_and_embedders_are_for_llama_cpp_alone(name, metadata, tensors, tmp_path):
    file = copy_gguf(name, tmp_path, metadata=metadata, tensors=tensors)
    report = enginecheck.check(file, TARGET)
    assert (report.refusals, report.warnings) == ((), ())
    assert not enginecheck.check(file).admitted


def test_a_head_does_not_hide_another_fault(tmp_path):
    tensors = {"cls.output.weight": ones(2, 32), "blk.1.ffn_up.weight": ...}
    report = enginecheck.check(copy_gguf("qwen3", tmp_path, metadata=RERANKER, tensors=tensors), TARGET)
    assert found(report.refusals) == [("tensor.missing", "blk.1.ffn_up.weight")]


def test_a_head_of_another_shape_than_its_labels_is_named(tmp_path):
    file = copy_gguf("qwen3", tmp_path, metadata=RERANKER, tensors={"cls.output.weight": ones(3, 32)})
    (refusal,) = enginecheck.check(file, TARGET).refusals
    assert refusal == enginecheck.Shape("cls.output.weight", (2, 32), (3, 32))


def test_a_reranker_without_its_head_is_a_warning(tmp_path):
    report = enginecheck.check(copy_gguf("qwen3", tmp_path, metadata=RERANKER), TARGET)
    assert (found(report.refusals), found(report.warnings)) == ([], [("llamacpp.no-head", "qwen3.pooling_type")])


@pytest.mark.parametrize(
    ("name", "scale", "warnings"),
    [("gpt2", "blk.1.ffn_up.scale", []), ("deepseek_v3", "output.scale", ["llamacpp.unused-scale"])],
)
def test_a_scale_that_only_llama_cpp_loads(name, scale, warnings, tmp_path):
    report = enginecheck.check(copy_gguf(name, tmp_path, tensors={scale: ones(1)}), TARGET)
    assert (report.refusals, [each.code for each in report.warnings]) == ((), warnings)


@pytest.mark.parametrize("target", ["builtin", TARGET])
@pytest.mark.parametrize("counts", [[2, 1], [1, 2]])
def test_a_count_of_experts_for_each_layer_is_refused(target, counts, tmp_path):
    """llama.cpp routes every layer by the first count, so that it sums too few experts or aborts."""
    key = "qwen3moe.expert_used_count"
    report = enginecheck.check(copy_gguf("qwen3_moe", tmp_path, metadata={key: counts}), target)
    assert [each.key for each in report.refusals] == [key]


def test_a_target_cannot_widen_what_its_runtime_reads(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "llama.cpp"\n[formats]\nmatrix = ["BF16", "I32"]')
    file = copy_gguf("llama", tmp_path, tensors={"output.weight": np.ones((72, 32), np.int32)})
    assert found(enginecheck.check(file, tmp_path / "mine.toml").refusals) == [("tensor.format", "output.weight")]
