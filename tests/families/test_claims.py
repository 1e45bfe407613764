"""What an unknown `model_type` is said to be, and `as_family`."""

import pytest

import enginecheck
from enginecheck.families.claims import transformers_types
from tests.support import REMOVE, copy_safetensors, fixture, oracle_unless, recorded, relative_error

NOVEL = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_novel.NovelForCausalLM"}}


def codes(findings):
    return [each.code for each in findings]


@pytest.mark.parametrize(
    ("name", "config", "words", "claim"),
    [
        ("llama", {"model_type": "xlnet"}, "transformers has it, and enginecheck does not", None),
        ("llama", NOVEL, "it looks like llama, by its tensors and keys", "llama"),
        ("qwen3_moe", NOVEL, "it looks like qwen3_moe, by its tensors and keys", "qwen3_moe"),
        ("llama", NOVEL | {"scale_emb": 12}, "it looks like llama but for scale_emb", "llama"),
        ("llama", NOVEL | OWN_CODE, "it needs its own code (auto_map)", "llama"),
        ("llama", NOVEL | OWN_CODE | {"intermediate_size": 8}, "it needs its own code (auto_map)", None),
        ("llama", NOVEL | {"intermediate_size": 8}, "it needs its own code, which neither", None),
    ],
)
def test_an_unknown_type_is_one_of_three(tmp_path, name, config, words, claim):
    (refusal,) = enginecheck.check(copy_safetensors(name, tmp_path, config=config)).refusals
    assert (refusal.code, refusal.cause) == ("program.unknown-family", "unknown")
    assert words in refusal.message
    assert (f"`--as-family {claim}`" in refusal.remedy) if claim else ("--as-family" not in refusal.remedy)


@pytest.mark.parametrize(
    "name", [oracle_unless(each == "llama", each) for each in ("llama", "qwen3_moe", "gemma3_text", "gpt2")]
)
@pytest.mark.parametrize("config", [NOVEL, NOVEL | OWN_CODE, OWN_CODE, {"model_type": REMOVE}])
def test_a_true_claim_gives_the_model_and_is_reported(tmp_path, name, config):
    source, want = copy_safetensors(name, tmp_path, config=config), recorded(name)
    assert not enginecheck.check(source).admitted
    with enginecheck.load(source, as_family=name) as engine:
        assert relative_error(engine.logits(want.ids), want.logits) < 1e-4
        assert (engine.report.to_dict()["claimed_family"], engine.report.warnings) == (name, ())
        assert "claim.family" in codes(engine.report.notes)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"scale_emb": 12}, "scale_emb"),
        ({"output_multiplier_scale": 0.5}, "output_multiplier_scale"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "alpha": 8}}, "rope_parameters.alpha"),
    ],
)
def test_under_a_claim_an_unread_key_refuses_until_it_is_waived(tmp_path, config, key):
    source = copy_safetensors("llama", tmp_path, config=NOVEL | config)
    (refusal,) = enginecheck.check(source, as_family="llama").refusals
    assert (refusal.code, refusal.key) == ("program.unknown-key", key)
    assert enginecheck.check(source, as_family="llama", ignore=[key]).admitted


def test_a_false_claim_is_refused_by_the_tensors(tmp_path):
    source = copy_safetensors("qwen3", tmp_path, config=NOVEL)
    assert "tensor.unread" in codes(enginecheck.check(source, as_family="llama").refusals)


@pytest.mark.parametrize("target", ["vllm", "mlx", "transformers-4", "ollama", "llama.cpp"])
def test_a_claim_admits_nothing_on_another_engine(tmp_path, target):
    report = enginecheck.check(copy_safetensors("llama", tmp_path, config=NOVEL), target, as_family="llama")
    assert "claim.other-engine" in codes(report.refusals)


@pytest.mark.parametrize("spelling", ["safetensors", "gguf"])
def test_a_known_family_is_judged_as_itself(spelling):
    report = enginecheck.check(fixture("qwen3", spelling), as_family="llama")
    assert (report.model.family, report.claimed_family, codes(report.warnings)) == ("qwen3", None, ["claim.unused"])


def test_a_claim_against_transformers_own_class_is_a_warning(tmp_path):
    report = enginecheck.check(copy_safetensors("llama", tmp_path, config={"model_type": "xlnet"}), as_family="llama")
    assert (report.admitted, codes(report.warnings)) == (True, ["claim.own-class"])


@pytest.mark.parametrize(("name", "words"), [("Lama", "did you mean 'llama'"), ("llava", "multimodal"), (3, "'3'")])
def test_a_claim_names_a_text_family(name, words):
    with pytest.raises(ValueError, match=words):
        enginecheck.check(fixture("llama"), as_family=name)


@pytest.mark.oracle
def test_the_list_of_types_is_transformers_own():
    from fixtures.transformers_types import listed

    assert transformers_types() == set(listed())
