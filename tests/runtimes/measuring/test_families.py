"""Measuring finds the faults that were planted in an engine, and the target then judges other checkpoints by them."""

import json
from dataclasses import replace

import pytest

from enginecheck import check, load_target
from enginecheck.lowering.family_tables import FamilyTables, Measured
from enginecheck.lowering.target_writer import to_toml
from enginecheck.runtimes.measuring.families import measure_family, seeds
from enginecheck.runtimes.measuring.tiny import Tiny

MISTRAL = {
    **{"model_type": "mistral", "architectures": ["MistralForCausalLM"], "vocab_size": 32000, "hidden_size": 4096},
    **{"intermediate_size": 14336, "num_hidden_layers": 4, "num_attention_heads": 32, "num_key_value_heads": 8},
    **{"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "rope_theta": 2e6},
    **{"sliding_window": None, "tie_word_embeddings": False},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


def careless(config):
    """Has no window, one activation, a theta of its own, no newer spelling and no beta_fast. Two settings collide."""
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type") == "linear":
        raise ValueError("no linear rope")
    if config.get("tie_word_embeddings") and config.get("num_key_value_heads") == 4:
        raise ValueError("cannot tie these")
    config.pop("rope_parameters", None)
    config["rope_scaling"] = {key: value for key, value in scaling.items() if key != "beta_fast"} or None
    own = {"rms_norm_eps": config["rms_norm_eps"], "hidden_act": "silu", "sliding_window": None}
    return {"rope_theta": 1e6, **config, **own}


@pytest.fixture(scope="module")
def target(planted, tmp_path_factory):
    table = measure_family(planted(careless, ["logit_scale"]), "mistral", lambda _: False)
    measured = Measured("mlx", "careless", "1.2", formats=("BF16",))
    whole = replace(load_target("mlx"), families=FamilyTables({"families.mistral": table}), measured=measured)
    (file := tmp_path_factory.mktemp("targets") / "careless.toml").write_text(to_toml(whole, "builtin"))
    return file


@pytest.mark.parametrize(
    ("edits", "context", "expected"),
    [
        ({}, None, []),
        ({"rope_scaling": YARN | {"beta_slow": 2.0, "beta_fast": 32}, "head_dim": 96, "unsloth": 1}, None, []),
        ({"sliding_window": 4096}, 4096, []),
        ({"sliding_window": 4096}, None, [("target.drift", "sliding_window")]),
        ({"hidden_act": "gelu"}, None, [("target.drift", "hidden_act")]),
        ({"rope_theta": ...}, None, [("target.drift", "rope_theta")]),
        ({"rope_theta": ..., "rope_parameters": {"rope_theta": 2e6}}, None, [("target.drift", "rope_parameters")]),
        ({"rope_theta": ..., "rope_parameters": {"rope_theta": 1e6}}, None, []),
        ({"rope_parameters": {"rope_theta": 2e6}}, None, []),
        ({"rope_scaling": YARN | {"beta_fast": 8}}, None, [("target.drift", "rope_scaling.beta_fast")]),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, None, [("target.unloadable", "rope_scaling")]),
        ({"rms_norm_eps": ...}, None, [("target.unloadable", "rms_norm_eps")]),
        ({"tie_word_embeddings": True}, None, []),
        ({"num_key_value_heads": 32}, None, []),
        ({"hidden_act": "relu2"}, None, [("target.unmeasured", "hidden_act")]),
        ({"logit_scale": 0.5}, None, [("target.unmeasured", "logit_scale")]),
        ({"rope_scaling": YARN | {"attn_factor": 0.9}}, None, [("target.unmeasured", "rope_scaling.attn_factor")]),
    ],
)
def test_the_target_judges_a_config_of_real_size(target, tmp_path, edits, context, expected):
    config = {key: value for key, value in (MISTRAL | edits).items() if value is not ...}
    (tmp_path / "config.json").write_text(json.dumps(config))
    refusals = check(tmp_path / "config.json", target, context, config_only=True).refusals
    assert [(each.code, each.key) for each in refusals] == expected
    assert all("careless 1.2" in each.message for each in refusals)


def test_settings_that_fail_only_together_are_recorded_together(target):
    fails = load_target(target).families["families.mistral"].fails
    assert fails["num_key_value_heads=heads + tie_word_embeddings=true"] == "ValueError: cannot tie these"


def test_a_faithful_engine_takes_few_runs_and_has_no_faults(planted):
    engine = planted(lambda config: config)
    table = measure_family(engine, "glm", lambda _: False)
    assert not (table.fails or table.ignores or table.fixed or table.defaults)
    assert len(table.reads) > 3 * engine.runs


@pytest.mark.parametrize(
    ("error", "lacks"), [("Model type glm not supported.", True), ("head size 32 has no kernel", False)]
)
def test_a_family_is_unsupported_only_if_the_engine_says_so(planted, error, lacks):
    def stop(config):
        raise ValueError(error)

    table = measure_family(planted(stop), "glm", lambda _: False)
    assert error in (table.unsupported if lacks else table.unmeasured)
    assert not table.reads


def test_every_seed_is_a_valid_tiny_checkpoint():
    assert all(Tiny(seed.config).plan.steps for own in seeds().values() for seed in own)
