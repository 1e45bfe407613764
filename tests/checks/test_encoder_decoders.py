"""`check`, `diff` and `verify`, for encoder-decoders."""

import numpy as np
import pytest

import enginecheck
from fixtures.encoder_decoders import samples
from tests.engine.encoder_decoder.support import FOLDER, NAMES, copied

WEIGHTS = "model.safetensors"


def codes(findings):
    return {each.code for each in findings}


def overwrite(folder, tensor, value):
    """Set a tensor's first BF16 value."""
    info = enginecheck.loader.open_checkpoint(folder).tensors[tensor]
    with open(folder / WEIGHTS, "r+b") as file:
        file.seek(info.offset)
        file.write(np.float32(value).tobytes()[2:])
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_a_fixture_is_admitted_verified_and_itself(name):
    report = enginecheck.check(FOLDER / name, deep=True)
    assert report.admitted and not report.warnings
    found = enginecheck.verify(FOLDER / name, tokens=20, threads=1)
    assert found.passed and found.relative_error < 1e-4 and not found.first_divergent
    same = enginecheck.diff(FOLDER / name, FOLDER / name, deep=True)
    assert not same.differences and not same.unchecked


@pytest.mark.parametrize("name", ["t5", "bart-classes", "whisper"])
@pytest.mark.parametrize("target", ["minimal", "llama.cpp", "vllm", "ollama", "mlx", "transformers-4"])
def test_only_builtin_lists_the_task(name, target):
    wanted = "task.unlisted" if target == "minimal" else "task.unmeasured"
    assert wanted in codes(enginecheck.check(FOLDER / name, target).refusals)


@pytest.mark.parametrize(
    ("name", "keys", "code"),
    [
        ("t5", {"tie_word_embeddings": False}, "tensor.missing"),
        ("t5", {"num_layers": 4}, "tensor.missing"),
        ("t5", {"num_layers": 2}, "tensor.unread"),
        ("t5", {"is_causal": False}, "attention.unknown"),
        ("t5", {"architectures": ["MT5ForConditionalGeneration"]}, "program.other-class"),
        ("bart", {"architectures": ["BartForQuestionAnswering"]}, "task.unknown-class"),
        ("bart", {"decoder_sliding_window": 5}, "program.stray-key"),
        ("bart", {"sliding_window": 5}, "attention.trimmed-cache"),
        ("whisper", {"num_mel_bins": 16}, "tensor.shape"),
    ],
)
def test_refusals(name, keys, code, tmp_path):
    assert code in codes(enginecheck.check(copied(name, tmp_path, config=keys)).refusals)


def test_what_is_not_followed_is_noted(tmp_path):
    report = enginecheck.check(copied("bart", tmp_path, generation_config={"num_beams": 4, "do_sample": False}))
    assert [each.key for each in report.notes if each.code == "generation.not-followed"] == ["num_beams"]


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"config": {"encoder_attention_heads": 4}}, "in the encoder"),
        ({"config": {"decoder_attention_heads": 2}}, "heads"),
        ({"generation_config": {"decoder_start_token_id": 0}}, "start token"),
    ],
)
def test_diff_sees_both_streams_and_the_settings(edits, words, tmp_path):
    found = enginecheck.diff(FOLDER / "bart", copied("bart", tmp_path, **edits))
    assert any(words in each.what for each in found.differences)


@pytest.mark.parametrize("tensor", ["model.encoder.conv2.weight", "model.decoder.layers.1.encoder_attn.k_proj.weight"])
def test_the_values_of_both_streams_are_read(tensor, tmp_path):
    folder = overwrite(copied("whisper", tmp_path), tensor, 30)
    assert any(tensor in each.what for each in enginecheck.diff(FOLDER / "whisper", folder, deep=True).differences)
    assert enginecheck.verify(folder, against=FOLDER / "whisper", tokens=8).first_divergent
    assert not enginecheck.check(overwrite(folder, tensor, np.nan), deep=True).admitted


def test_verify_reads_a_file_of_transformers_logits(tmp_path):
    inputs = samples.batch("T5ForConditionalGeneration")
    logits = np.load(FOLDER / "t5" / "outputs.npz")["output"][0, 1:5]  # the positions 3 to 6
    arrays = {"input_ids": inputs["input_ids"][0], "decoder_input_ids": inputs["decoder_input_ids"][0, :7]}
    for shift, passes in ((0, True), (1, False)):
        np.savez(tmp_path / "logits.npz", logits=np.roll(logits, shift, 1), **arrays)
        assert enginecheck.verify(FOLDER / "t5", logits=tmp_path / "logits.npz").passed == passes


def test_the_cache_for_a_sound_is_as_long_as_its_window():
    one_position = 2 * 4 * (4 + 32) * 4  # layers, heads, a key and a padded value, and bytes
    assert enginecheck.check(FOLDER / "whisper", context=10).memory.cache == one_position * (10 + 300)
