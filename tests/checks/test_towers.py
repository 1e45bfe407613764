"""What a verdict says of a tower that is whole, damaged, absent, not listed or not computable."""

import json
from functools import partial

import numpy as np
import pytest

import enginecheck
from fixtures.towers.cases import CASES, conversation
from tests.engine.vision.support import TOWERS, copied, in_tower, with_tensors
from tests.support import fixture

BLOCK = "vision_tower.encoder.layers.1.mlp.fc1.weight"
NOT_CHECKED = ("vision tower",)


def codes(findings):
    return [each.code for each in findings]


def without_tower(tensors):
    return {name: each for name, each in tensors.items() if not in_tower(name)}


DAMAGE = {
    "tensor.missing": lambda tensors: {name: each for name, each in tensors.items() if name != BLOCK},
    "tensor.shape": lambda tensors: tensors | {BLOCK: tensors[BLOCK][1:]},
    "tensor.unread": lambda tensors: tensors | {f"{BLOCK}_2": tensors[BLOCK]},
    "tensor.format": lambda tensors: tensors | {BLOCK: tensors[BLOCK].astype(np.int32)},
}


@pytest.mark.parametrize("code", DAMAGE)
def test_a_damaged_tower_refuses_only_where_it_is_judged(code, tmp_path):
    folder = with_tensors(copied("gemma3", tmp_path), DAMAGE[code])
    (refusal,) = enginecheck.check(folder).refusals
    assert refusal.code == code and BLOCK in refusal.message
    with pytest.raises(enginecheck.Refused):
        enginecheck.load(folder)
    report = enginecheck.check(folder, text_only=True)
    assert report.admitted and not report.warnings and report.unchecked_parts == NOT_CHECKED
    # The copy is in float32, and the native kernels sum each format in an order of its own.
    load = partial(enginecheck.load, backend="numpy")
    with load(folder, text_only=True) as engine, load(TOWERS / "gemma3") as whole:
        np.testing.assert_array_equal(engine.logits([9, 8, 7]), whole.logits([9, 8, 7]))
        with pytest.raises(ValueError, match=r"cannot take a picture.*--text-only"):
            engine.generate(conversation())


@pytest.mark.parametrize("name", CASES)
def test_every_tensor_of_a_tower_is_read_or_named_as_left_out(name):
    from enginecheck.examine.headers import examine

    examined = examine(TOWERS / name)
    ((part, _),) = examined.other_parts()
    rest = [each for each in examined.checkpoint.tensors if in_tower(each) and each not in part.graph.weights]
    assert (
        bool(rest) == name.startswith("llava") == ("tensor.left-out" in codes(enginecheck.check(TOWERS / name).notes))
    )
    assert all(".layers.2." in each or "post_layernorm" in each or ".head." in each for each in rest)


def test_a_lone_projector_is_a_damaged_tower(tmp_path):
    folder = with_tensors(copied("llava", tmp_path), lambda all: {k: v for k, v in all.items() if "vision" not in k})
    assert "tensor.missing-layers" in codes(enginecheck.check(folder).refusals)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5"])
def test_an_absent_tower_is_a_warning_and_a_picture_raises(name, tmp_path):
    folder = with_tensors(copied(name, tmp_path), without_tower)
    with enginecheck.load(folder) as engine:
        assert codes(engine.report.warnings) == ["tower.absent"] and engine.report.unchecked_parts == NOT_CHECKED
        assert "".join(engine.generate("a cat", max_tokens=3)) is not None
        with pytest.raises(ValueError, match=r"cannot take a picture.*not stored"):
            engine.generate(conversation())
        with pytest.raises(ValueError, match="cannot take a picture"):
            engine.forward(input_ids=[[3]], pixel_values=np.ones((1, 3, 4, 4), np.float32))
    assert not enginecheck.check(folder, text_only=True).warnings


def test_targets_that_list_no_towers_judge_the_text(tmp_path):
    folder = with_tensors(copied("llava", tmp_path), DAMAGE["tensor.missing"])
    own, extending = tmp_path / "own.toml", tmp_path / "extending.toml"
    own.write_text('schema = 1\nextends = "minimal"\n')
    extending.write_text('schema = 2\nextends = "builtin"\n')
    for target in ("minimal", own):
        report = enginecheck.check(folder, target)
        assert report.admitted and report.unchecked_parts == NOT_CHECKED and "tensor.left-out" in codes(report.notes)
    for target in ("llama.cpp", "vllm", "mlx", "ollama", "transformers-4"):
        assert enginecheck.check(TOWERS / "gemma3", target).unchecked_parts == NOT_CHECKED
    assert codes(enginecheck.check(folder, extending).refusals) == ["tensor.missing"]


def test_a_target_may_lack_a_variant(tmp_path):
    (target := tmp_path / "t.toml").write_text('extends = "builtin"\n[units]\nvision-tower = ["any-size", "rope"]\n')
    assert enginecheck.check(TOWERS / "qwen2_vl", target).admitted
    (refusal,) = enginecheck.check(TOWERS / "qwen2_5_vl", target).refusals
    assert (refusal.code, refusal.cause, refusal.key) == ("vision-tower.windows", "target", "vision_config.window_size")


@pytest.mark.parametrize("change", [{"model_type": "dinov2"}, {"hidden_act": "mish"}, {"is_causal": True}])
def test_a_tower_that_cannot_be_computed_is_named(change, tmp_path):
    with enginecheck.load(copied("llava", tmp_path, config={"vision_config": change})) as engine:
        assert engine.report.unchecked_parts == NOT_CHECKED and not engine.report.warnings
        with pytest.raises(ValueError, match="cannot be computed"):
            engine.generate(conversation())


def test_a_tower_whose_rows_fit_no_language_model_is_named():
    report = enginecheck.check(fixture("qwen3_vl"))
    assert report.admitted and "out_hidden_size is 4" in report.unchecked[-1]


def test_an_audio_tower_is_named(tmp_path):
    folder = with_tensors(copied("gemma4", tmp_path), lambda all: all | {"model.audio_tower.x.weight": np.ones(2)})
    assert enginecheck.check(folder).unchecked_parts == ("audio tower",)


@pytest.mark.parametrize("change", [{"hidden_size": "16"}, {"num_hidden_layers": 3}, {"patch_size": 3}])
def test_a_config_that_does_not_describe_the_tower_refuses(change, tmp_path):
    report = enginecheck.check(copied("gemma3", tmp_path, config={"vision_config": change}))
    assert {each.cause for each in report.refusals} == {"checkpoint"}


@pytest.mark.parametrize(
    ("name", "files", "words"),
    [
        ("qwen2_vl", {"preprocessor_config": {"merge_size": 1}}, "merge_size is 1, and the tower goes by 2"),
        ("idefics3", {"processor_config": {"image_seq_len": 64}}, "image_seq_len is 64, and the tower goes by 9"),
        ("gemma3", {"preprocessor_config": {"size": 896}}, "the tower takes 24 × 24"),
        ("llava", {"preprocessor_config": {"image_processor_type": "DonutImageProcessor"}}, "DonutImageProcessor"),
        ("llava", {"preprocessor_config": {"image_std": [1, 0, 1]}}, "image_std"),
    ],
)
def test_a_processor_at_odds_with_its_tower(name, files, words, tmp_path):
    with enginecheck.load(copied(name, tmp_path, **files)) as engine:
        (warning,) = engine.report.warnings
        assert warning.code == "tower.processor" and words in warning.message
        with pytest.raises(ValueError, match=words):
            engine.generate(conversation())


def test_memory_counts_the_tower_unless_it_is_left_out():
    whole, text = (enginecheck.check(TOWERS / "gemma3", text_only=each) for each in (False, True))
    assert text.memory.weights < whole.memory.weights == whole.model.bytes
    assert text.memory.working < whole.memory.working
    assert enginecheck.check(TOWERS / "gemma3", memory=text.memory.total, text_only=True).admitted
    assert codes(enginecheck.check(TOWERS / "gemma3", memory=text.memory.total).refusals) == ["limit.memory"]


def test_deep_refuses_nan_in_a_tower_that_is_judged(tmp_path):
    folder = with_tensors(copied("llava", tmp_path), lambda all: all | {BLOCK: all[BLOCK] * np.nan})
    judged, other = (enginecheck.check(folder, target, deep=True) for target in ("builtin", "minimal"))
    assert codes(judged.refusals) == ["tensor.values"] and "values.nan-left-out" not in codes(judged.warnings)
    assert other.admitted and "values.nan-left-out" in codes(other.warnings)


def test_deep_lets_a_clipped_projection_have_no_limit(tmp_path):
    def unlimited(tensors):
        return tensors | {name: np.array(np.inf, np.float32) for name in tensors if name.endswith("output_max")}

    assert enginecheck.check(with_tensors(copied("gemma4-clipped", tmp_path), unlimited), deep=True).admitted


@pytest.mark.parametrize(
    ("name", "files", "key"),
    [
        ("gemma3", {"config": {"vision_config": {"layer_norm_eps": 0.5}}}, "vision_config.layer_norm_eps"),
        ("qwen2_5_vl", {"config": {"vision_config": {"window_size": 8}}}, "vision_config.window_size"),
        ("llava", {"config": {"vision_feature_layer": 1}}, "vision_config.num_hidden_layers"),
        ("llava", {"config": {"image_token_index": 4}}, "image_token_id"),
        ("idefics3", {"preprocessor_config": {"image_mean": 0.4}}, "image_mean"),
    ],
)
def test_diff_compares_towers(name, files, key, tmp_path):
    changed = copied(name, tmp_path, **files)
    assert any(
        each.certain and (key in each.keys or "layers" in each.what)
        for each in enginecheck.diff(TOWERS / name, changed).differences
    )
    assert enginecheck.diff(TOWERS / name, changed, text_only=True).same
    assert not enginecheck.check(changed, base=TOWERS / name).admitted
    assert "base.drift" not in codes(enginecheck.check(changed, "minimal", base=TOWERS / name).refusals)


def test_diff_finds_a_changed_weight_only_deeply(tmp_path):
    changed = with_tensors(copied("gemma3", tmp_path), lambda all: all | {BLOCK: all[BLOCK] * 1.5})
    assert enginecheck.diff(TOWERS / "gemma3", changed).same
    (difference,) = enginecheck.diff(TOWERS / "gemma3", changed, deep=True).differences
    assert difference.keys == (BLOCK,)


@pytest.mark.parametrize("name", CASES)
def test_verify_runs_the_tower_beside_the_interpreter(name):
    found = enginecheck.verify(TOWERS / name, tokens=8, threads=1)
    assert found.passed and not found.unchecked and 0 < found.tower[-1].error < 1e-5


def test_verify_against_a_model_with_another_tower(tmp_path):
    changed = with_tensors(copied("gemma3", tmp_path), lambda all: all | {BLOCK: -all[BLOCK]})
    found = enginecheck.verify(changed, TOWERS / "gemma3", max_kl=0.01, tokens=8)
    assert found.kl == 0 and not found.passed and [each.error > 0 for each in found.tower] == [False, False, True, True]
    found = enginecheck.verify(changed, TOWERS / "gemma3", max_kl=0.01, tokens=8, text_only=True)
    assert found.passed and found.unchecked == ("the vision tower",)


@pytest.mark.parametrize("target", ["builtin", "llama.cpp"])
def test_a_mask_that_is_lifted_outside_the_text_config_is_refused(target):
    """transformers' Mistral 3 then attends both ways, and its Qwen3-VL does not."""
    config = json.loads((TOWERS / "qwen3_vl" / "config.json").read_text()) | {"is_causal": False}
    refusals = enginecheck.check(TOWERS / "qwen3_vl", target, config=config).refusals
    assert ("program.stray-key", "is_causal") in [(each.code, each.key) for each in refusals]
