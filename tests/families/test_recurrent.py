"""The layouts in which hybrid and recurrent models are published, beside those that their fixtures have."""

import numpy as np
import pytest

import enginecheck
from tests.support import (
    RECURRENT_TOLERANCE,
    REMOVE,
    SPELLINGS,
    copy_gguf,
    copy_safetensors,
    fixture,
    read_config,
    read_tensors,
    recorded,
    relative_error,
)

STRAY = np.ones((4, 4), np.float32)


def assert_computes(source, name):
    report, want = enginecheck.check(source), recorded(name)
    assert (report.refusals, report.warnings) == ((), ())
    with enginecheck.load(source) as engine:
        assert relative_error(engine.logits(want.ids), want.logits) < RECURRENT_TOLERANCE


def refusals(source):
    return {(each.code, each.key) for each in enginecheck.check(source).refusals}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_text", "qwen3_5_text-split"])
def test_minimal_admits_dense_qwen3_5(name, spelling):
    assert enginecheck.check(fixture(name, spelling), target="minimal").refusals == ()


def test_the_fixtures_have_both_gguf_spellings_of_qwen3_5():
    assert "blk.0.attn_qkv_gate.weight" in read_tensors("qwen3_5_text", "gguf")
    assert "blk.0.attn_gate.weight" in read_tensors("qwen3_5_text-split", "gguf")


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h"])
def test_a_draft_head_is_left_out(name, tmp_path):
    copy_safetensors(name, tmp_path, tensors={"mtp.fc.weight": STRAY, "mtp.layers.0.mlp.up_proj.weight": STRAY})
    assert_computes(tmp_path, name)
    assert any("draft" in note.message for note in enginecheck.check(tmp_path).notes)


def test_a_draft_block_in_gguf_is_left_out(tmp_path):
    metadata = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]}
    file = copy_gguf(
        "qwen3_5_text-split",
        tmp_path,
        metadata={f"qwen35.{key}": value for key, value in metadata.items()},
        tensors={"blk.2.nextn.eh_proj.weight": STRAY},
    )
    assert_computes(file, "qwen3_5_text-split")


def test_a_text_config_may_keep_the_names_of_its_wrapper(tmp_path):
    copy_safetensors("qwen3_5_text", tmp_path, rename=lambda name: name.replace("model.", "model.language_model."))
    assert_computes(tmp_path, "qwen3_5_text")


def test_stacked_experts(tmp_path):
    stored = read_tensors("qwen3_5_moe")
    changes = dict.fromkeys((name for name in stored if ".experts." in name), REMOVE)
    for module in {name.partition(".experts.")[0] + ".experts" for name in changes}:
        gate, up, down = (
            np.stack([stored[f"{module}.{index}.{part}_proj.weight"] for index in range(4)])
            for part in ("gate", "up", "down")
        )
        changes |= {f"{module}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{module}.down_proj": down}
    assert_computes(copy_safetensors("qwen3_5_moe", tmp_path, tensors=changes), "qwen3_5_moe")


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_an_mlx_export_is_refused(prefix, tmp_path):
    """MLX adds the 1 to the norms' gains, which no header shows. It also swaps two axes of the convolution."""
    swapped = {name: each.swapaxes(1, 2) for name, each in read_tensors("qwen3_5").items() if "conv1d" in name}
    copy_safetensors(
        "qwen3_5", tmp_path, tensors=swapped, rename=lambda name: name.replace("model.language_model.", prefix)
    )
    found = enginecheck.check(tmp_path).refusals
    assert any(isinstance(each, enginecheck.Shape) and "conv1d" in each.tensor for each in found)
    assert [each.code for each in found if each.kind != "Shape"] == ["program.mlx-export"]


def test_qwen3_next_as_the_first_converters_wrote_it(tmp_path):
    whole = read_tensors("qwen3_next")["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    changes = {"blk.0.attn_qkv.weight": REMOVE, "blk.0.attn_gate.weight": REMOVE, "blk.0.ssm_in.weight": whole}
    assert_computes(copy_gguf("qwen3_next", tmp_path, tensors=changes), "qwen3_next")


def test_rope_sections_that_leave_pairs_unrotated_are_refused(tmp_path):
    key = "qwen35.rope.dimension_sections"
    assert refusals(copy_gguf("qwen3_5", tmp_path, metadata={key: [1, 1, 1, 1]})) == {("attention.unknown", key)}


@pytest.mark.parametrize(("key", "value"), [("time_step_limit", [0.01, 0.5]), ("rescale_prenorm_residual", True)])
def test_mamba2_settings_with_no_one_meaning_in_transformers_are_refused(key, value, tmp_path):
    assert refusals(copy_safetensors("mamba2", tmp_path, config={key: value})) == {("mixer.unknown", key)}


def test_lfm2_with_its_first_key_names(tmp_path):
    width = read_config("lfm2")["intermediate_size"]
    config = {"layer_types": REMOVE, "full_attn_idxs": [1], "intermediate_size": 999, "block_ff_dim": width}
    copy_safetensors("lfm2", tmp_path, config=config | {"tie_word_embeddings": False, "tie_embedding": True})
    assert_computes(tmp_path, "lfm2")


def test_nemotron_h_with_its_layers_as_letters(tmp_path):
    config = {"layers_block_type": REMOVE, "hybrid_override_pattern": "ME*-", "num_hidden_layers": 9}
    assert_computes(copy_safetensors("nemotron_h", tmp_path, config=config), "nemotron_h")


@pytest.mark.parametrize("whole", [False, True])
def test_olmo_hybrid_with_its_convolution_whole_or_by_part(whole, tmp_path):
    stored, changes = read_tensors("olmo_hybrid"), {}
    for module in {name.removesuffix("q_conv1d.weight") for name in stored if "q_conv1d" in name}:
        names = [f"{module}{part}_conv1d.weight" for part in "qkv"]
        taps, keys = np.concatenate([stored[name] for name in names]), len(stored[f"{module}q_proj.weight"])
        if whole:
            changes |= dict.fromkeys(names, REMOVE) | {f"{module}conv1d.weight": taps}
        else:
            changes |= zip(names, np.split(taps, [keys, 2 * keys]), strict=True)
    assert changes
    assert_computes(copy_safetensors("olmo_hybrid", tmp_path, tensors=changes), "olmo_hybrid")
