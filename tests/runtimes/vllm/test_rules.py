"""vLLM's rules and memory, against what its own code made of the same configs; see fixtures/vllm."""

from dataclasses import replace

import numpy as np
import pytest

import enginecheck
from fixtures.vllm.cases import GPTQ, SCHEMES, SMALL, cases, family
from fixtures.vllm.record import recorded
from tests.loader.formats.files import Raw, write
from tests.support import MODELS, fixture, oracle_unless

RULES_ALONE = replace(enginecheck.load_target("builtin"), runtime="vllm")  # without the slower, measured tables
CASES, OUTCOMES = cases(), recorded()
# vLLM builds these, and nothing shows that it would run them.
STRICTER = {
    "scheme/gptq-split": "vllm.group-split",  # it rounds the number of groups down
    "cache/llama-float16": "limit.kv-dtype",  # queries in bfloat16
    **{f"head/{name}": "vllm.head-size" for name in ("8-75", "16-75", "20-75", "20-90")},  # only FlexAttention is left
}


def own(report):
    """The refusals that do not depend on the target's measurements."""
    return [each for each in report.refusals if not each.code.startswith("target.") and each.code != "limit.memory"]


def checked(config, **options):
    return enginecheck.check(MODELS / "llama", RULES_ALONE, config=config, config_only=True, **options)


@pytest.mark.parametrize("name", [oracle_unless(at % 3 == 0, name) for at, name in enumerate(CASES)])
def test_the_verdict_and_the_sizes_are_vllms(name):
    case, outcome = CASES[name], OUTCOMES[name]
    options = {key: case[key] for key in ("tensor_parallel", "kv_dtype") if key in case}
    context, gpu = outcome.get("context", case.get("context")), case.get("capability", 90) / 10
    report = checked(case["config"], context=context, gpu=gpu, memory=case.get("memory", "80GiB"), **options)
    codes = {each.code for each in own(report)}
    if "error" in outcome:
        assert any(code.startswith("vllm.") or code == "limit.kv-dtype" for code in codes), outcome["error"]
    elif name in STRICTER:
        assert codes == {STRICTER[name]}
    else:
        assert codes == set()
        assert report.memory.cache == pytest.approx(outcome["request"] + outcome["block"], rel=0.002)
        assert 0.98 < report.memory.weights / outcome["weights"] < (1.1 if "weights" in report.memory.bounds else 1.02)


def test_a_split_names_the_devices_that_would_do():
    (refusal,) = own(checked(family("llama", **SMALL, quantization_config=GPTQ), tensor_parallel=4))
    assert "704 inputs" in refusal.message
    assert "one of 1, 2." in refusal.remedy


def test_the_report_says_what_it_did_not_check_or_run():
    without, named = (checked(family("llama", **SMALL), gpu=gpu) for gpu in (None, "H100"))
    assert set(without.unchecked) - set(named.unchecked) == {"the GPU's capability (--gpu)"}
    assert any("read, not run" in note.message for note in named.notes)


def test_a_gguf_has_one_refusal():
    assert [each.code for each in enginecheck.check(fixture("llama", "gguf"), "vllm").refusals] == ["vllm.gguf"]


def test_a_shorter_context_is_the_remedy():
    config = family("llama", **SMALL, seq_length=4096)
    (refusal,) = own(checked(config))
    assert (refusal.key, "`--context 4096`" in refusal.remedy) == ("seq_length", True)
    assert not own(checked(config, context=4096))


def raw(format, *shape):
    return Raw(format, shape, bytes(int(np.prod(shape)) * {"F32": 4, "BF16": 2}.get(format, 1)))


def nvfp4(scheme):
    """A layer with the parameters that vLLM's NVFP4 linear methods create."""
    values, overall = (
        ("weight", "weight_scale_2") if scheme.startswith("modelopt") else ("weight_packed", "weight_global_scale")
    )
    tensors = {f"{name}.weight": raw("BF16", 128, 64) for name in ("model.embed_tokens", "lm_head")}
    norms = ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm")
    tensors |= {f"model.{name}.weight": raw("BF16", 64) for name in norms}
    for name in (*(f"self_attn.{each}" for each in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        parts = {values: raw("U8", 64, 32), "weight_scale": raw("F8_E4M3", 64, 4), overall: raw("F32", 1)}
        parts["input_scale" if scheme.startswith("modelopt") else "input_global_scale"] = raw("F32", 1)
        tensors |= {f"model.layers.0.{name}_proj.{piece}": part for piece, part in parts.items()}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    return tensors, family("llama", **sizes, vocab_size=128, quantization_config=SCHEMES[scheme])


@pytest.mark.parametrize("scheme", ["nvfp4", "modelopt-nvfp4"])
def test_nvfp4_is_admitted(scheme, tmp_path):
    source = write(tmp_path, *nvfp4(scheme))
    assert own(enginecheck.check(source, "vllm")) == []


DOWN = "model.layers.0.mlp.down_proj."


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({DOWN + "weight_scale": None}, "quant.missing-part"),
        ({DOWN + "input_scale": None}, "vllm.input-scale"),
        ({DOWN + "weight_scale_2": None}, "quant.missing-part"),
        ({DOWN + "weight_scale": raw("F8_E4M3", 64, 2)}, "quant.part-shape"),
        ({DOWN + "weight": raw("U8", 32, 32)}, "quant.part-shape"),
        ({DOWN + "weight_scale": raw("F32", 64, 4)}, "quant.part-format"),
        ({DOWN + "pre_quant_scale": raw("F32", 64)}, "quant.stray-part"),
        (
            {DOWN + "weight": raw("BF16", 64, 64), DOWN + "weight_scale": None, DOWN + "weight_scale_2": None},
            "quant.contradiction",
        ),
        ({"lm_head.weight": raw("U8", 128, 32), "lm_head.weight_scale": raw("F8_E4M3", 128, 4)}, "quant.contradiction"),
    ],
)
def test_its_tensors_are_accounted_for(changes, code, tmp_path):
    tensors, config = nvfp4("modelopt-nvfp4")
    source = write(tmp_path, {name: part for name, part in (tensors | changes).items() if part}, config)
    assert [each.code for each in own(enginecheck.check(source, "vllm"))] == [code]
