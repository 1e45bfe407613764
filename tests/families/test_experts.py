"""The layouts in which experts and latent attention are published, beyond those that the fixtures have."""

import re

import gguf
import numpy as np
import pytest

import enginecheck
from tests import support
from tests.loader.formats.files import write
from tests.loader.formats.twins import SCHEMES, compressed_block
from tests.support import REMOVE, copy_gguf, copy_safetensors, decode, read_config, read_tensors, recorded

every_backend = pytest.mark.parametrize("backend", support.BACKENDS)
IDS, PREFIX = recorded("gpt_oss").ids, 9
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
INT8_ROUNDING = 5e-2  # native kernels for ggml blocks round the activations; a wrong layout gives about 1


def logits_of(source, backend="numpy"):
    with enginecheck.load(source, backend=backend) as engine:
        return engine.logits(IDS)


def assert_computes(source, want, backend="numpy", tolerance=support.TOLERANCE):
    report = enginecheck.check(source)
    assert (report.refusals, report.warnings) == ((), ())
    with enginecheck.load(source, backend=backend) as engine:
        assert support.relative_error(engine.logits(IDS), want) < tolerance
        assert support.relative_error(decode(engine, IDS, PREFIX), want[PREFIX - 1 :]) < tolerance


def mxfp4_twins(folder):
    """gpt-oss with experts of 64 as OpenAI stores them, and in floats."""
    random, config = np.random.default_rng(0), read_config("gpt_oss") | {"intermediate_size": 64, "dtype": "float32"}
    packed, twin = read_tensors("gpt_oss"), read_tensors("gpt_oss")
    for name in list(twin):
        if name.endswith("gate_up_proj_bias"):
            packed[name] = twin[name] = random.uniform(-0.4, 0.4, (4, 128)).astype(np.float32)
        elif name.endswith(("gate_up_proj", "down_proj")):
            rows, columns, exponent = (128, 32, 123) if "gate_up" in name else (32, 64, 119)
            codes = random.integers(16, size=(4, rows, columns // 32, 32), dtype=np.uint8)
            scales = random.integers(exponent, exponent + 2, size=codes.shape[:-1], dtype=np.uint8)
            del packed[name]
            packed |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
            values = np.ldexp(E2M1[codes], scales[..., None].astype(np.int32) - 127)
            twin[name] = values.reshape(4, rows, columns).transpose(0, 2, 1)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    block = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept}}
    return write(folder / "packed", packed, config | block), write(folder / "twin", twin, config)


@every_backend
def test_gpt_oss_in_mxfp4(backend, tmp_path):
    packed, twin = mxfp4_twins(tmp_path)
    assert_computes(packed, logits_of(twin), backend, support.TOLERANCE if backend == "numpy" else INT8_ROUNDING)


@pytest.mark.oracle
def test_gpt_oss_in_mxfp4_against_transformers_own_unpacking(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    from fixtures import reference

    packed, twin = mxfp4_twins(tmp_path)
    model, _ = reference.load(twin)
    stored = pytest.importorskip("safetensors.torch").load_file(packed / "model.safetensors")
    for name, parameter in model.named_parameters():
        if f"{name}_blocks" in stored:
            parts = stored[f"{name}_blocks"], stored[f"{name}_scales"]
            parameter.data = convert_moe_packed_tensors(*parts, dtype=torch.float32)
    assert_computes(packed, reference.single_pass(model, list(IDS)))


@every_backend
def test_a_gpt_oss_gguf_in_mxfp4(backend, tmp_path):
    random, kind, packed, twin = np.random.default_rng(0), gguf.GGMLQuantizationType.MXFP4, {}, {}
    for name, values in read_tensors("gpt_oss", "gguf").items():
        if "_exps" in name:
            values = random.normal(0, 0.1, [64 if size == 12 else size for size in values.shape]).astype(np.float32)
            packed[name] = (gguf.quantize(values, kind), kind) if values.ndim == 3 else values
            twin[name] = gguf.dequantize(*packed[name]) if values.ndim == 3 else values
    metadata = {"gpt-oss.expert_feed_forward_length": 64}
    want = logits_of(copy_gguf("gpt_oss", tmp_path / "twin", metadata=metadata, tensors=twin))
    source = copy_gguf("gpt_oss", tmp_path, metadata=metadata, tensors=packed)
    assert_computes(source, want, backend, support.TOLERANCE if backend == "numpy" else INT8_ROUNDING)


def unsplit_gguf(name, folder):
    """A DeepSeek GGUF as converters wrote it before they split attn_kv_b."""
    stored, tensors = read_tensors(name, "gguf"), {}
    for key in [key for key in stored if "attn_k_b" in key]:
        other = key.replace("k_b", "v_b")
        both = np.concatenate([stored[key].transpose(0, 2, 1), stored[other]], axis=1)
        tensors |= {key: REMOVE, other: REMOVE, key.replace("k_b", "kv_b"): both.reshape(-1, both.shape[-1])}
    c = read_config(name)
    sizes = {"key_length": c["qk_nope_head_dim"] + c["qk_rope_head_dim"], "value_length": c["v_head_dim"]}
    sizes |= {"head_count_kv": c["num_attention_heads"], "key_length_mla": REMOVE, "value_length_mla": REMOVE}
    metadata = {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    return copy_gguf(name, folder, metadata=metadata, tensors=tensors)


@every_backend
@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v3-mscale"])
def test_the_older_gguf_layout_of_latent_attention(name, backend, tmp_path):
    assert_computes(unsplit_gguf(name, tmp_path), recorded(name).llama_cpp, backend)


@every_backend
def test_latent_attention_whose_key_matrix_is_in_fp8(backend, tmp_path):
    """The engine cannot move that matrix to the queries' side, and caches whole keys and values."""
    block, quantize = SCHEMES["fp8-block"]
    config, twin, tensors = read_config("deepseek_v3"), read_tensors("deepseek_v3"), {}
    for name in [name for name in twin if "kv_b_proj" in name]:
        parts, values = quantize(twin[name])
        tensors |= {name.removesuffix("weight") + piece: part for piece, part in parts.items()}
        twin[name] = values.astype(np.float32)
    kept = sorted(name.removesuffix(".weight") for name in twin if name not in tensors and twin[name].ndim == 2)
    quantised = config | {"quantization_config": block | {"modules_to_not_convert": kept}}
    want = logits_of(write(tmp_path / "twin", twin, config))
    assert_computes(write(tmp_path / "fp8", twin | tensors, quantised), want, backend)


@every_backend
def test_llama4_in_fp8_expert_by_expert(backend, tmp_path):
    _, quantize = SCHEMES["fbgemm"]
    config, twin, tensors = read_config("llama4"), read_tensors("llama4"), read_tensors("llama4")
    for name in [name for name in twin if ".experts." in name]:
        module, _, role = name.rpartition(".")
        del tensors[name]
        roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
        for expert, stored in enumerate(twin[name]):
            for each, view in zip(roles, np.split(stored.T, len(roles)), strict=True):
                parts, view[:] = quantize(np.ascontiguousarray(view))
                tensors |= {f"{module}.{expert}.{each}.{piece}": part for piece, part in parts.items()}
    block = compressed_block("float-quantized", type="float", num_bits=8, strategy="channel")
    block["ignore"] = ["re:.*self_attn", "re:.*shared_expert", "re:.*router", "re:.*lm_head", "re:vision_model.*"]
    block["ignore"] += [r"re:.*feed_forward\.(gate|up|down)_proj", "re:multi_modal_projector.*"]
    want = logits_of(write(tmp_path / "twin", twin, config))
    assert_computes(write(tmp_path / "fp8", tensors, config | {"quantization_config": block}), want, backend)


@pytest.mark.parametrize(
    ("name", "parts"), [("qwen3_moe", ("gate_proj", "up_proj", "down_proj")), ("mixtral", ("w1", "w3", "w2"))]
)
def test_experts_as_transformers_holds_them_in_memory(name, parts, tmp_path):
    stored = {key.replace("block_sparse_moe", "mlp"): values for key, values in read_tensors(name).items()}
    tensors = {key: values for key, values in stored.items() if ".experts." not in key}
    for module in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        gate, up, down = (np.stack([stored[f"{module}.{n}.{part}.weight"] for n in range(4)]) for part in parts)
        tensors |= {f"{module}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{module}.down_proj": down}
    assert_computes(write(tmp_path, tensors, read_config(name)), recorded(name).logits)


@pytest.mark.parametrize("name", ["deepseek_v3-lite", "glm4_moe_lite", "deepseek_v32"])
def test_a_draft_layer_is_left_out(name, tmp_path):
    last = {key: values for key, values in read_tensors(name).items() if ".layers.1." in key}
    draft = {re.sub(r"layers\.1\.", "layers.2.", key): values for key, values in last.items()}
    draft["model.layers.2.eh_proj.weight"] = np.ones((32, 64), np.float32)
    assert_computes(copy_safetensors(name, tmp_path, tensors=draft), recorded(name).logits)
