"""What the headers and the config of a quantised checkpoint are refused for."""

import json
import subprocess
import sys

import pytest

from enginecheck.refusals import Format, MissingTensor, Shape
from enginecheck.refusals.catalogue import catalogue
from tests.loader.formats.files import RECORDED, as_raw, judged, recorded
from tests.loader.formats.twins import SCHEMES, compressed_block, quantised_llama
from tests.support import REMOVE, edited

UP = "model.layers.0.mlp.up_proj"
DOWN = "model.layers.0.mlp.down_proj"  # which has several groups in a row
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
# As the exporters of auto-round 0.16.1 write them.
AUTO_ROUND = {"autoround_version": "0.16.1", "provider": "auto-round", "iters": 0, "sym": True}
AUTO_ROUND_FP8 = {"autoround_version": "0.16.1", "iters": 0, "sym": True, "bits": 8, "group_size": [16, 32]}
AUTO_ROUND_FP8 |= {"data_type": "fp", "fmt": "e4m3", "block_name_to_quantize": "model.layers", "act_bits": 8}
AUTO_ROUND_FP8 |= {"act_data_type": "fp", "act_dynamic": True, "act_group_size": 32, "act_sym": True}
AUTO_ROUND_FP8 |= {"ignored_layers": ["lm_head"], "extra_config": {".*gate$": {"bits": 16, "data_type": "float"}}}
SIZING = ("bits", "num_bits", "group_size", "weight_block_size", "block_structure", "strategy", "quant_algo")
NF4 = {"weight": ("U8", [2048, 1]), "weight.absmax": ("F32", [64]), "weight.quant_map": ("F32", [16])}
NF4["weight.quant_state.bitsandbytes__nf4"] = ("U8", [79])
NVFP4 = {"weight": ("U8", [64, 32]), "weight_scale": ("F8_E4M3", [64, 4]), "weight_scale_2": ("F32", [])}
NVFP4["input_scale"] = ("F32", [])
MLX = {"weight": ("U32", [64, 8]), "scales": ("F16", [64, 1]), "biases": ("F16", [64, 1])}


def codes(checkpoint):
    for refusal in checkpoint.findings.refusals:
        assert catalogue()[refusal.code].kind == refusal.kind
    return [refusal.code for refusal in checkpoint.findings.refusals]


def text(checkpoint):
    return "\n".join(map(str, checkpoint.findings.refusals))


def llama(scheme, **changes):
    """The config, with changes to its block, and the headers of the tensors and of the twin's."""
    config, tensors, _, twin = quantised_llama(scheme)
    config = edited(config, {f"quantization_config.{key}": value for key, value in changes.items()})
    return config, *({name: as_raw(tensor) for name, tensor in each.items()} for each in (tensors, twin))


def layers(pieces, count=3):
    return {f"model.layers.{n}.mlp.up_proj.{piece}": each for n in range(count) for piece, each in pieces.items()}


def in_floats(tensors, twin, module):
    kept = {name: each for name, each in tensors.items() if not name.startswith(f"{module}.")}
    return kept | {f"{module}.weight": twin[f"{module}.weight"]}


@pytest.mark.parametrize("case", RECORDED)
def test_a_part_that_is_removed_reshaped_or_retyped_is_named(case):
    tensors, config, _ = recorded(case)
    (weight,) = judged(config, tensors).tensors
    for name, raw in tensors.items():
        if name.endswith("input_scale"):
            continue
        changes = [raw._replace(dtype="I16"), raw._replace(shape=(*raw.shape, 2, 2))]
        optional = name.endswith(".weight_format") or (name.endswith(".g_idx") and "reordered" not in case)
        # A lone `scale` or `scales` is no sign of quantisation, so only the program misses its weight.
        if not optional and not (
            name == weight and all(each.endswith(("weight", ".scale", ".scales")) for each in tensors)
        ):
            changes.append(None)
        for change in changes:
            checkpoint = judged(config, {key: each for key, each in (tensors | {name: change}).items() if each})
            assert len(codes(checkpoint)) == 1
            assert name.removesuffix(".scale") in text(checkpoint)  # which may be missed under its other name
            assert {key: info.format[0] for key, info in checkpoint.tensors.items()} == {weight: "?"}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_wrong_scale_grid_is_one_shape_refusal(scheme):
    config, tensors, _ = llama(scheme)
    name = next(name for name in tensors if name.startswith(UP) and "scale" in name)
    (refusal,) = judged(config, tensors | {name: ("F32", (7, 5))}).findings.refusals
    assert (type(refusal), refusal.tensor, refusal.found) == (Shape, name, (7, 5))


@pytest.mark.parametrize(
    ("scheme", "changes", "code"),
    [
        ("fp8-block", {"weight_block_size": [8, 8]}, "quant.part-shape"),
        ("fp8-block", {"weight_block_size": [16]}, "quant.setting"),
        ("fp8-block", {"weight_block_size": REMOVE}, "quant.part-shape"),
        ("fp8-block", {"quant_method": REMOVE}, "quant.setting"),
        ("fp8-block", {"quant_method": "FP8"}, "quant.scheme"),
        ("fp8-block", {"activation_scheme": "other"}, "quant.setting"),
        ("fp8-block", {"weight_scale_semantics": "inverse"}, "quant.unknown-key"),
        ("fp8-block", {"modules_to_not_convert": ["model.layers.1"]}, "quant.contradiction"),
        ("fp8-block", {"modules_to_not_convert": ["up_proj"]}, "quant.contradiction"),
        ("fp8-block", {"ignored_layers": ["model.layers.*.mlp"]}, "quant.contradiction"),
        ("fp8-block", {"modules_to_not_convert": ["(.*)*x"]}, "quant.setting"),
        ("fp8-block", {"modules_to_not_convert": [".*" * 9 + "x"]}, "quant.setting"),
        ("fp8-block", {"modules_to_not_convert": ["[a"]}, "quant.setting"),
        ("fp8-block", {"modules_to_not_convert": "lm_head"}, "quant.setting"),
        ("fbgemm", {"modules_to_not_convert": []}, "quant.contradiction"),
        ("modelopt-channel", {"ignore": ["*.mlp*"]}, "quant.contradiction"),
        ("gptq", {"bits": 8}, "quant.part-shape"),
        ("gptq", {"bits": "4"}, "quant.setting"),
        ("gptq", {"group_size": 16}, "quant.part-shape"),
        ("gptq", {"group_size": 0}, "quant.setting"),
        ("gptq", {"checkpoint_format": "marlin"}, "quant.scheme"),
        ("gptq", {"rotation": "hadamard"}, "quant.function"),
        ("awq", {"rotation_config": {"block_size": 32}}, "quant.function"),
        ("awq", {"extra_config": {UP: {"bits": 8}}}, "quant.setting"),
        ("fp8-block", AUTO_ROUND_FP8 | {"extra_config": {UP: {"rotation_config": {"seed": 1}}}}, "quant.function"),
        ("fp8-block", AUTO_ROUND_FP8 | {"group_size": [128, 128]}, "quant.setting"),
        ("fp8-block", AUTO_ROUND_FP8 | {"data_type": "mx_fp"}, "quant.setting"),
        ("compressed-int4", {"ignore": ["lm_head", "re:(?i).*UP_PROJ$"]}, "quant.contradiction"),
        ("compressed-int4", {"ignore": ["re:(?x)(.*) *x"]}, "quant.setting"),
        ("compressed-int4", {"ignore": ["re:(?x)(.*)# any\n*x"]}, "quant.setting"),
        ("gptq", {"lm_head": True}, "quant.contradiction"),
        ("gptq", {"modules_in_block_to_quantize": [["mlp.up_proj"]]}, "quant.contradiction"),
        ("gptq", {"dynamic": {"-:.*mlp.*": {}}}, "quant.contradiction"),
        ("gptq", {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "quant.part-shape"),
        ("awq", {"group_size": 33}, "quant.part-format"),
        ("fp8-block", {"weight_block_size": [16, 33]}, "quant.part-format"),
        ("compressed-int4", {"config_groups.group_0.weights.group_size": 33}, "quant.part-format"),
        ("awq", {"version": "GEMV"}, "quant.scheme"),
        ("awq", {"backend": "llm-awq"}, "quant.scheme"),
        ("compressed-int4", {"ignore": []}, "quant.contradiction"),
        ("compressed-int4", {"ignore": ["lm_head", "re:.*up_proj$"]}, "quant.contradiction"),
        ("compressed-int4", {"quantization_status": "frozen"}, "quant.status"),
        ("compressed-int4", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "quant.function"),
        ("compressed-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "quant.scheme"),
        ("compressed-int4", {"format": "dense", "config_groups.group_0.format": None}, "quant.scheme"),
        ("compressed-int4", {"config_groups.group_0.weights.symmetric": True}, "quant.stray-part"),
        ("compressed-int4", {"config_groups.group_0.weights.actorder": "group"}, "quant.missing-part"),
        ("compressed-int4", {"config_groups.group_0.weights.strategy": "channel"}, "quant.setting"),
        ("compressed-int4", {"config_groups.group_0.weights.codebook": "nf4"}, "quant.unknown-key"),
    ],
)
def test_a_block_that_does_not_describe_the_tensors(scheme, changes, code):
    config, tensors, twin = llama(scheme, **changes)
    checkpoint = judged(config, tensors)
    assert set(codes(checkpoint)) == {code}
    assert len(codes(checkpoint)) <= 4
    assert checkpoint.tensors.keys() == twin.keys()


@pytest.mark.parametrize(
    ("scheme", "changes"),
    [
        ("fp8-block", {"modules_to_not_convert": ["gate", "model.layers.0.mlp.gate", "model.layers.10", "lm_head"]}),
        ("fp8-block", {"weight_per_tensor": False, "scale_fmt": "ue8m0", "something_new": None}),
        ("gptq", {"damp_percent": 0.01, "meta": {"quantizer": ["x"]}, "pack_dtype": "int32", "dynamic": None}),
        ("awq", {"version": "GEMM", "backend": "autoawq", "do_fuse": False, "modules_to_not_convert": None}),
        ("awq", AUTO_ROUND | {"zero_point": False, "to_quant_block_names": "model.layers", "data_type": "int"}),
        ("gptq", AUTO_ROUND | {"act_bits": 16, "act_data_type": "int", "act_dynamic": True, "act_group_size": 128}),
        ("fp8-block", AUTO_ROUND_FP8),
        ("fp8-block", AUTO_ROUND_FP8 | {"static_kv_dtype": "fp8", "static_kv_granularity": "tensor"}),
        ("compressed-fp8", {"provider": "auto-round", "attention_input_activations": {"targets": ["LlamaAttention"]}}),
        ("compressed-int4", {"ignore": ["re:(?i)LM_HEAD", "re:.*UP_PROJ"]}),
        ("compressed-int4", {"ignore": ["re:(?s)(?x) lm _ head  # the head"]}),
        ("compressed-int4", {"ignore": [r"re:(?P<a>x)\1", "re:(?P<a>lm)_head"]}),
        ("compressed-int4", {"config_groups.group_0.targets": ["re:(?i).*_PROJ"], "ignore": []}),
        ("gptq", {"dynamic": {"-:(?i).*VISION.*": {}}}),
        ("compressed-int4", {"transform_config": {}, "sparsity_config": {"format": "dense", "global_sparsity": 0.1}}),
        ("compressed-int4", {"format": "mixed-precision", "config_groups.group_0.format": "pack-quantized"}),
        ("compressed-int4", {"config_groups.group_0.targets": [r"re:model\.layers\.\d+\..*_proj$"], "ignore": []}),
    ],
)
def test_the_quantisers_recipe_is_harmless(scheme, changes):
    findings = judged(*llama(scheme, **changes)[:2]).findings
    assert (findings.refusals, findings.warnings) == ([], [])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_spoilt_setting_is_refused_or_changes_nothing(scheme):
    def paths(block, prefix=""):
        for key, value in block.items():
            yield prefix + key
            yield from paths(value, f"{prefix}{key}.") if isinstance(value, dict) else ()

    config, tensors, twin = llama(scheme)
    tensors = {name: each for name, each in tensors.items() if name.startswith(DOWN)}
    layout = judged(config, tensors).tensors[f"{DOWN}.weight"].parts.layout
    for path in (*paths(config["quantization_config"]), "dynamic", "ignore", "modules_in_block_to_quantize"):
        for value in (REMOVE, None, True, -1, 10**30, 1.5, "", "x", "²x1", [], [[]], [0, 0], {"a": 1}, [""], ["("]):
            checkpoint = judged(edited(config, {f"quantization_config.{path}": value}), tensors)
            if path.rpartition(".")[2] in (*SIZING, "quant_method") and value in (1.5, "x", [[]], {"a": 1}):
                assert set(codes(checkpoint)) in ({"quant.setting"}, {"quant.scheme"}), (path, value)
            elif not codes(checkpoint):
                info = checkpoint.tensors[f"{DOWN}.weight"]
                assert (info.shape, info.parts.layout[:3]) == (twin[f"{DOWN}.weight"].shape, layout[:3]), (path, value)


@pytest.mark.parametrize(
    ("scheme", "key", "names"),
    [
        ("awq", "modules_to_not_convert", [UP]),
        ("gptq", "dynamic", {f"-:{UP}": {}}),
        ("fbgemm", "modules_to_not_convert", [UP, "lm_head"]),
        ("compressed-int8", "ignore", [UP, "lm_head"]),
    ],
)
def test_a_float_module_must_be_listed(scheme, key, names):
    config, tensors, twin = llama(scheme)
    (refusal,) = judged(config, in_floats(tensors, twin, UP)).findings.refusals
    assert (refusal.code, refusal.key) == ("quant.contradiction", f"{UP}.weight")
    assert codes(judged(config, twin)) == ["quant.contradiction"]
    assert codes(judged(llama(scheme, **{key: names})[0], in_floats(tensors, twin, UP))) == []


def test_floats_that_the_reference_would_not_quantise():
    config, tensors, twin = llama("awq")
    others = (
        "model.layers.0.mlp.gate",
        "model.layers.2.eh_proj",
        "visual.blocks.0.mlp.up_proj",
        "mtp.layers.0.up_proj",
    )
    assert codes(judged(config, tensors | {f"{name}.weight": ("F16", (8, 8)) for name in others})) == []
    assert codes(judged(llama("fp8-block")[0], twin)) == []


def test_fp8_without_scales():
    config, tensors, _ = llama("fp8-block")
    scale = f"{UP}.weight_scale_inv"
    assert judged(config, {n: t for n, t in tensors.items() if n != scale}).findings.refusals == [MissingTensor(scale)]
    for declared in (config, {}):
        checkpoint = judged(declared, {n: t for n, t in tensors.items() if "scale" not in n})
        assert codes(checkpoint) == ["quant.no-scales"]
        assert "13 more" in text(checkpoint)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_parts_with_no_declared_scheme(scheme):
    _, tensors, twin = llama(scheme)
    checkpoint = judged({}, tensors)
    assert codes(checkpoint) == ["quant.undeclared"]
    assert checkpoint.tensors.keys() == twin.keys()


@pytest.mark.parametrize("block", [None, FP8, GPTQ])
def test_plain_integers_are_left_to_the_later_stages(block):
    tensors = {
        f"{UP}.weight": ("I32", (8, 8)),
        "h.0.attn.bias": ("U8", (1, 1, 8, 8)),
        "a.position_ids": ("I64", (1, 8)),
    }
    checkpoint = judged({"quantization_config": block}, tensors)
    assert codes(checkpoint) == []
    assert {name: (info.format, info.shape) for name, info in checkpoint.tensors.items()} == tensors


@pytest.mark.parametrize(
    ("name", "config", "pieces"),
    [
        ("bitsandbytes", {}, {"weight": ("I8", [64, 64]), "SCB": ("F32", [64]), "weight_format": ("U8", [])}),
        ("NVFP4_AWQ", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}}, NVFP4),
        ("bitsandbytes", {}, NF4 | {"weight": ("BF16", [1024, 1])}),
        ("NVFP4", {}, NVFP4),
        (
            "compressed-tensors mxfp6-pack-quantized",
            {"quantization_config": compressed_block("mxfp6-pack-quantized", type="int", num_bits=6)},
            {"weight_packed": ("U8", [64, 32]), "weight_global_scale": ("F32", [1])},
        ),
        ("MLX", {"quantization": {"bits": 4, "group_size": 64}, "quantization_config": FP8}, MLX),
        ("MLX", {"quantization_config": {"bits": 4, "group_size": 64}}, MLX),
        (
            "aqlm",
            {"text_config": {"quantization_config": {"quant_method": "aqlm", "nbits_per_codebook": 16}}},
            {"codes": ("I16", [64, 8, 1]), "codebooks": ("F16", [1, 16, 1, 8]), "scales": ("F16", [64, 1, 1, 1])},
        ),
    ],
)
def test_another_scheme_is_one_refusal_by_name(name, config, pieces):
    checkpoint = judged(config, layers(pieces | {"bias": ("F16", [64])}))
    assert checkpoint.findings.refusals == [Format(f"{UP}.weight", name)]
    assert {key: info.format for key, info in checkpoint.tensors.items()} == layers(
        {"weight": f"?{name}", "bias": "F16"}
    )
    if config:
        assert [refusal.format for refusal in judged(config).findings.refusals] == [name]


def test_a_scheme_that_is_declared_beside_the_config():
    def side(algorithm):
        block = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
        return {"hf_quant_config.json": json.dumps({"producer": {"name": "modelopt"}, "quantization": block})}

    (refusal,) = judged({}, layers(NVFP4), side("NVFP4_SVDQUANT")).findings.refusals
    assert (refusal.format, refusal.key) == ("NVFP4_SVDQUANT", "hf_quant_config.json")
    tensors = recorded("modelopt")[0] | {"model.layers.0.self_attn.k_proj.k_scale": ("F32", ())}
    checkpoint = judged({}, tensors, side("FP8"))
    assert (list(checkpoint.tensors), codes(checkpoint), checkpoint.findings.warnings) == ([f"{UP}.weight"], [], [])
    assert {note.code for note in checkpoint.findings.notes} == {"quant.activations", "quant.modelopt"}
    assert codes(judged({}, tensors, {"hf_quant_config.json": b"\xff{"})) == ["quant.setting"]


def test_a_spelling_that_transformers_misreads_is_a_warning():
    gptq, (packed, config, _) = recorded("gptq_4")[0], recorded("packed_4")
    for checkpoint in (
        judged({}, gptq, {"quantize_config.json": json.dumps({"bits": 4, "group_size": 32})}),
        judged({"compression_config": config["quantization_config"]}, packed),
        judged({"quantization_config": {"quant_method": "fp8"}}, recorded("modelopt")[0]),
    ):
        assert codes(checkpoint) == []
        assert [warning.code for warning in checkpoint.findings.warnings] == ["quant.unread-by-transformers"]


def test_a_bank_with_scales_of_another_maker_is_refused():
    bank = "model.layers.0.feed_forward.experts.down_proj"
    tensors = {bank: ("F8_E4M3", (4, 8, 8)), f"{bank}_scale": ("F32", (4, 8, 1))}
    checkpoint = judged({"quantization_config": {"quant_method": "fbgemm_fp8"}}, tensors)
    assert (codes(checkpoint), list(checkpoint.tensors)) == (["quant.scheme"], [bank])


def test_folding_needs_no_numpy():
    script = "import sys, enginecheck.loader.formats.applying, enginecheck.loader.formats.small; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "gguf"} & set(modules)
