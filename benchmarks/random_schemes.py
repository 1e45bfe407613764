"""A Llama of about 1B parameters in each of safetensors' quantisation schemes, filled with random codes."""

import json
from collections.abc import Callable
from functools import cache
from math import prod
from pathlib import Path

import numpy as np

from benchmarks import sparse

Part = tuple[str, np.ndarray]  # safetensors' name for its type, and its values
Parts = dict[str, Part]

# The vocabulary is small, so that the head, which most schemes leave in 16 bits, hardly counts.
CONFIG = sparse.LLAMA_70B | {"architectures": ["LlamaForCausalLM"], "vocab_size": 2048, "num_hidden_layers": 16}
CONFIG |= {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "head_dim": 64}
RANDOM = np.random.default_rng(0)


@cache
def _pool() -> np.ndarray:
    return RANDOM.integers(0, 256, 1 << 24, np.uint8)


def codes(kind: str, *shape: int) -> Part:
    stored = np.dtype(np.int32 if kind in ("I32", "U32") else np.uint8)
    data = _pool()[: prod(shape) * stored.itemsize]
    return kind, (data & 0xBB if kind == "F8_E4M3" else data).view(stored).reshape(shape)  # FP8 under 2, and no NaN


def floats(kind: str, size: float, *shape: int) -> Part:
    return kind, (size * RANDOM.uniform(0.5, 1, shape)).astype({"F16": "f2", "F32": "f4"}[kind])


def fp8(rows: int, columns: int) -> Parts:
    scales = floats("F32", 0.03, rows // 128, columns // 128)
    return {"weight": codes("F8_E4M3", rows, columns), "weight_scale_inv": scales}


def awq(rows: int, columns: int) -> Parts:
    groups = {"qzeros": codes("I32", columns // 128, rows // 8), "scales": floats("F16", 0.003, columns // 128, rows)}
    return {"qweight": codes("I32", columns, rows // 8), **groups}


def gptq(rows: int, columns: int) -> Parts:
    order = "I32", np.arange(columns, dtype=np.int32) // 128
    return awq(rows, columns) | {"qweight": codes("I32", columns // 8, rows), "g_idx": order}


def packed(rows: int, columns: int) -> Parts:
    parts = {"weight_packed": codes("I32", rows, columns // 8), "weight_shape": ("I64", np.array([rows, columns]))}
    return parts | {"weight_scale": floats("F16", 0.004, rows, columns // 128)}


def int8(rows: int, columns: int) -> Parts:
    return {"weight": codes("I8", rows, columns), "weight_scale": floats("F16", 0.0003, rows, 1)}


def nvfp4(rows: int, columns: int) -> Parts:
    scales = "F8_E4M3", codes("F8_E4M3", rows, columns // 16)[1] & 0x7F
    parts = {"weight": codes("U8", rows, columns // 2), "weight_scale": scales}
    return parts | {name: ("F32", np.array(0.01, np.float32)) for name in ("weight_scale_2", "input_scale")}


def nf4(rows: int, columns: int) -> Parts:
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [rows, columns]}
    return {
        "weight": codes("U8", rows * columns // 2, 1),
        "weight.absmax": floats("F32", 0.04, rows * columns // 64),
        "weight.quant_map": ("F32", np.linspace(-1, 1, 16, dtype=np.float32)),
        "weight.quant_state.bitsandbytes__nf4": ("U8", np.frombuffer(json.dumps(state).encode(), np.uint8)),
    }


def mlx(rows: int, columns: int) -> Parts:
    scales = floats("F16", 0.004, rows, columns // 64)
    return {"weight": codes("U32", rows, columns // 8), "scales": scales, "biases": ("F16", -7.5 * scales[1])}


def compressed(storage: str, **weights: object) -> dict:
    group = {"targets": ["Linear"], "weights": {"type": "int", "symmetric": True, **weights}}
    block = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": ["lm_head"]}
    return block | {"format": storage, "config_groups": {"group_0": group}}


SCHEMES: dict[str, tuple[Callable[[int, int], Parts], dict]] = {
    "FP8": (fp8, sparse.SCHEMES["FP8"]),
    "int8": (int8, compressed("int-quantized", num_bits=8, strategy="channel")),
    "GPTQ": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "desc_act": False}),
    "AWQ": (awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}),
    "packed int4": (packed, compressed("pack-quantized", num_bits=4, strategy="group", group_size=128)),
    "NVFP4": (nvfp4, sparse.SCHEMES["NVFP4"]),
    "NF4": (nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    "MLX": (mlx, {"bits": 4, "group_size": 64}),
}


def write(folder: Path, scheme: str) -> Path:
    """Write the checkpoint into `folder`, over any other scheme's, and give its file."""
    quantise, block = SCHEMES[scheme]
    tensors: Parts = {}
    for name, shape in sparse.shapes(CONFIG).items():
        parts = quantise(*shape) if "_proj" in name else {"weight": floats("F16", 1, *shape)}
        tensors |= {name.removesuffix("weight") + piece: part for piece, part in parts.items()}
    header, end = {"__metadata__": {"format": "mlx" if scheme == "MLX" else "pt"}}, 0
    tensors = dict(sorted(tensors.items(), key=lambda each: -each[1][1].itemsize))  # which keeps each one aligned
    for name, (kind, values) in tensors.items():
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": [end, end := end + values.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(exist_ok=True)
    key = "quantization" if scheme == "MLX" else "quantization_config"
    (folder / "config.json").write_text(json.dumps(CONFIG | {key: block}))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(values.tobytes() for _, values in tensors.values())
    return folder / "model.safetensors"
