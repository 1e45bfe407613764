"""NVFP4, MXFP4, MXFP8, bitsandbytes, MLX and AutoRound: whole models, other targets, and what stays refused."""

import json
import shutil
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import enginecheck
from enginecheck.compare.rounding import rounding
from enginecheck.examine.headers import examine
from enginecheck.examine.options import Options
from enginecheck.loader import open_checkpoint
from enginecheck.loader.formats.patterns import by_wildcard
from enginecheck.loader.formats.scan import count_nonfinite
from enginecheck.loader.weights import Weights
from enginecheck.runtimes.measured.runtime import MeasuredRuntime
from enginecheck.runtimes.twins.originals import read_original
from enginecheck.runtimes.twins.refusals import NoTwin
from tests.loader.formats.files import Raw, folded, judged, recorded, write
from tests.support import FIXTURES, TOLERANCE, read_config, read_tensors, relative_error

IDS = [1, 17, 5, 60, 33, 8, 41]
UP = "model.layers.0.mlp.up_proj."
FORMATS = {
    "modelopt_nvfp4": "PACKED_NVFP4",
    "packed_mxfp4": "PACKED_MXFP4",
    "float_mxfp8": "MXFP8",
    "bnb_nf4": "BNB_4BIT",
    "bnb_int8": "BNB_INT8",
    "mlx_4": "MLX",
    "auto_round_gptq": "AUTO_ROUND",
}
VLLM_RULES = replace(enginecheck.load_target("builtin"), runtime="vllm")  # without the measured tables
IN_VLLM = ("modelopt_nvfp4", "packed_mxfp4", "float_mxfp8")


def llama(case, folder):
    """One layer with a recorded module as both gate and up, and its twin in floats."""
    parts, declared, values = recorded(case)
    block, (width, hidden), random = declared["quantization_config"], values.shape, np.random.default_rng(0)
    block.pop("extra_config", None)
    if case == "modelopt_nvfp4":
        parts[UP + "input_scale"] = np.array(0.1, "f4")
    if "ignore" in block or "config_groups" in block:
        block["ignore"] = ["lm_head", *(f"model.layers.0.self_attn.{each}_proj" for each in "qkvo")]
        block["ignore"].append("model.layers.0.mlp.down_proj")
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": 1, "head_dim": 32}
    config = read_config("llama") | sizes
    shapes = {"model.embed_tokens": (72, hidden), "lm_head": (72, hidden), "model.norm": (hidden,)}
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,), "mlp.down_proj": (hidden, width)}
    layer |= {f"self_attn.{each}_proj": (rows, hidden) for each, rows in zip("qkv", (128, 64, 64), strict=True)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in (layer | {"self_attn.o_proj": (hidden, 128)}).items()}
    floats = {f"{name}.weight": random.normal(0, 0.2, shape).astype("f4") for name, shape in shapes.items()}

    def both(tensors):
        return floats | tensors | {name.replace("up_proj", "gate_proj"): each for name, each in tensors.items()}

    twin = write(folder / "twin", both({UP + "weight": values}), config)
    return write(folder / "quantised", both(parts), config | declared), twin


def logits(source):
    with enginecheck.load(source) as engine:
        return engine.logits(IDS)


@pytest.mark.parametrize("case", FORMATS)
def test_a_model_computes_its_twin_and_fix_keeps_or_widens_it(case, tmp_path):
    source, twin = llama(case, tmp_path)
    assert enginecheck.check(source, deep=True).refusals == ()
    enginecheck.fix(source, tmp_path / "kept")
    enginecheck.fix(source, tmp_path / "widened", "minimal")
    assert enginecheck.check(tmp_path / "widened", "minimal").refusals == ()
    for each in (source, tmp_path / "kept", tmp_path / "widened"):
        assert relative_error(logits(each), logits(twin)) < TOLERANCE


@pytest.mark.parametrize("config_only", [False, True])
@pytest.mark.parametrize("case", FORMATS)
def test_only_an_engine_that_takes_it_admits_it(case, config_only, tmp_path):
    source, _ = llama(case, tmp_path)
    (tmp_path / "old.toml").write_text('schema = 1\nextends = "builtin"\n')
    targets = ("builtin", "llama.cpp", "minimal", "mlx", "ollama", "transformers-4", str(tmp_path / "old.toml"))
    admitting = {each for each in targets if not enginecheck.check(source, each, config_only=config_only).refusals}
    assert admitting == {"builtin"}
    refusals = enginecheck.check(source, VLLM_RULES, config_only=config_only).refusals
    by_rules = [each for each in refusals if not each.code.startswith("target.") or "quantisation" in each.message]
    assert bool(by_rules) == (case not in IN_VLLM)
    with pytest.raises(NoTwin, match=FORMATS[case]):
        read_original(examine(source, Options(config_only=config_only))).with_quantisation()


def test_a_scheme_beside_a_lone_config_is_held_to_the_target_too(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(read_config("llama")))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}')
    assert enginecheck.check(tmp_path, config_only=True).refusals == ()
    for target in ("llama.cpp", "minimal"):
        assert any("NVFP4" in each.message for each in enginecheck.check(tmp_path, target, config_only=True).refusals)
    runtime = MeasuredRuntime(examine(tmp_path, Options(config_only=True)), enginecheck.load_target("mlx"))
    assert "PACKED_NVFP4" in runtime.unmeasured_storage()[0].message


@pytest.mark.parametrize("name", [path.parent.name for path in sorted(FIXTURES.glob("formats/*/config.json"))])
def test_exported_experts_give_their_makers_logits(name, tmp_path):
    model = FIXTURES / "formats" / name
    assert enginecheck.check(model, deep=True).refusals == ()
    enginecheck.fix(model, tmp_path / "kept")
    assert stored_names(tmp_path / "kept") == stored_names(model)
    for source in (model, tmp_path / "kept"):
        assert relative_error(logits(source), np.load(model / "logits.npy")) < TOLERANCE


@pytest.mark.parametrize(("name", "format"), [("nvfp4_gpt_oss", "STACKED_NVFP4"), ("fp8_llama4", "STACKED_FP8")])
def test_stacked_experts_are_widened_for_a_target_that_lacks_them(name, format, tmp_path):
    model, builtin = FIXTURES / "formats" / name, enginecheck.load_target("builtin")
    target = replace(builtin, formats={role: own - {format} for role, own in builtin.formats.items()})
    assert {(each.code, each.format) for each in enginecheck.check(model, target).refusals} == {
        ("tensor.format", format)
    }
    enginecheck.fix(model, tmp_path / "wide", target)
    assert relative_error(logits(tmp_path / "wide"), np.load(model / "logits.npy")) < TOLERANCE
    assert enginecheck.diff(model, tmp_path / "wide", deep=True).differences == ()
    assert "vllm.unverified" in [each.code for each in enginecheck.check(model, VLLM_RULES).refusals]


def test_stacked_experts_are_refused_where_a_family_has_them_the_other_way_round(tmp_path):
    config = read_config("qwen3_moe") | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}
    count, width, hidden = (config[key] for key in ("num_local_experts", "moe_intermediate_size", "hidden_size"))
    tensors = {name: values for name, values in read_tensors("qwen3_moe").items() if ".experts." not in name}
    for layer in range(config["num_hidden_layers"]):
        for bank, shape in {"gate_up": (count, 2 * width, hidden), "down": (count, hidden, width)}.items():
            name = f"model.layers.{layer}.mlp.experts.{bank}_proj"
            tensors |= {
                name: Raw("F8_E4M3", shape, bytes(np.ones(shape, "u1"))),
                f"{name}_weight_scale": np.ones((), "f4"),
            }
    refusals = enginecheck.check(write(tmp_path, tensors, config)).refusals
    assert {(each.code, each.format) for each in refusals} == {("tensor.format", "STACKED_FP8")}


@pytest.mark.parametrize(("backend", "most"), [("numpy", TOLERANCE), ("native", 0.0154)])
def test_nvfp4_experts_that_llama_cpp_converted(backend, most):
    """llama.cpp rounds activations as the native backend does, and is 0.0103 off. It is allowed 1.5 times that."""
    model = FIXTURES / "formats" / "nvfp4_gguf"
    assert enginecheck.check(model, "llama.cpp").refusals == ()
    with enginecheck.load(model, backend) as engine:
        assert relative_error(engine.logits(IDS), np.load(model / "logits.npy")) < most
        assert engine.fallbacks == ()


def stored_names(folder):
    return set(open_checkpoint(folder).tensors)


def test_mlx_takes_its_own_export_but_not_experts_that_it_never_wrote(tmp_path):
    model = FIXTURES / "formats" / "mlx_qwen3_moe"
    assert enginecheck.check(model, "mlx").refusals == ()
    assert not enginecheck.check(model, "transformers-4").admitted
    apart = {}
    for name, values in load_file(model / "model.safetensors").items():
        banked = [(name.replace("switch_mlp", f"experts.{number}"), each) for number, each in enumerate(values)]
        apart |= banked if "switch_mlp" in name else {name: values}
    save_file(apart, tmp_path / "model.safetensors")
    shutil.copy(model / "config.json", tmp_path)
    assert enginecheck.check(tmp_path).refusals == ()
    assert "not stacked" in enginecheck.check(tmp_path, "mlx").refusals[0].message


def test_wildcards_match_as_fnmatch_does():
    patterns = ["lm_head", "model.layers.1*", "model.layers.2.*", "*.gate", "a?c*", "b[0-3]"]
    names = [
        "lm_head",
        "lm_head2",
        "model.layers.10.x",
        "model.layers.20.x",
        "model.layers.2.x",
        "x.gate",
        "abcd",
        "b4",
    ]
    expected = [any(fnmatchcase(name, each) for each in patterns) for name in names]
    assert list(map(by_wildcard(patterns, "ignore"), names)) == expected


@pytest.mark.parametrize("case", FORMATS)
def test_rounding_is_of_the_size_of_a_step(case, tmp_path):
    tensors, config, values = recorded(case)
    found = rounding(Weights(folded(write(tmp_path, tensors, config)))[UP + "weight"], slice(None), values, None, False)
    share = np.linalg.norm(found.typical) / np.linalg.norm(values)
    assert 0.01 < share < 0.1 if "8" in case else 0.1 < share < 0.5


@pytest.mark.parametrize(("case", "piece"), [("modelopt_nvfp4", "weight_scale_2"), ("mlx_4", "biases")])
def test_a_nan_in_a_further_part_is_found(case, piece, tmp_path):
    tensors, config, values = recorded(case)
    tensors[UP + piece] = np.full(tensors[UP + piece].shape, np.nan, "f4")
    assert count_nonfinite(Weights(folded(write(tmp_path, tensors, config)))[UP + "weight"]) == (values.size, 0)


def state(**changes):
    data = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [12, 64]} | changes).encode()
    return {"weight.quant_state.bitsandbytes__nf4": Raw("U8", (len(data),), data)}


@pytest.mark.parametrize(
    ("case", "changes", "code"),
    [
        ("bnb_nf4", {"weight.quant_state.bitsandbytes__nf4": None}, "quant.missing-part"),
        ("bnb_nf4", {"weight.quant_map": None}, "quant.missing-part"),
        ("bnb_nf4", state(shape=[24, 64]), "quant.part-shape"),
        ("bnb_nf4", state(shape="12x64"), "quant.part-format"),
        ("bnb_nf4", state(blocksize=0), "quant.part-format"),
        ("bnb_nf4", state(quant_type="fp4"), "quant.part-format"),
        ("bnb_nf4", state(nested_blocksize=256), "quant.part-format"),
        ("bnb_int8", {"weight_format": np.array(2, "u1")}, "quant.stray-part"),
        ("packed_nvfp4", {"weight_global_scale": None}, "quant.missing-part"),
        ("packed_mxfp4", {"weight_scale": np.ones((12, 2), "f4")}, "quant.part-format"),
        ("modelopt_nvfp4", {"pre_quant_scale": np.ones(64, "f4")}, "quant.stray-part"),
        ("mlx_4", {"biases": None}, "quant.missing-part"),
        ("mlx_4", {"scales": np.ones((12, 2), "f4")}, "quant.part-shape"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(case, changes, code, tmp_path):
    tensors, config, _ = recorded(case)
    tensors = {
        name: each for name, each in (tensors | {UP + k: v for k, v in changes.items()}).items() if each is not None
    }
    assert [each.code for each in folded(write(tmp_path, tensors, config)).findings.refusals] == [code]


@pytest.mark.parametrize(
    ("block", "name"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "NVFP4 in groups of 32"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "ModelOpt W4A8_AWQ"),
        ({"bits": 4, "group_size": 64}, "MLX's layout of mamba2"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "auto-round packed as auto_round:mlx"),
    ],
)
def test_a_variant_without_proof_is_refused_by_name(block, name):
    (refusal,) = judged({"model_type": "mamba2", "quantization_config": block}).findings.refusals
    assert (refusal.code, refusal.format) == ("quant.scheme", name)
