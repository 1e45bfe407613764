"""A tiny Llama in each format, beside a float twin that holds the values which the quantised weights stand for."""

from copy import deepcopy

import gguf
import numpy as np

from tests.loader.formats.files import Raw, write
from tests.support import copy_gguf, read_config, read_tensors

GROUP = 32

# From the definition of E4M3: a bias of 7, and subnormals below 2^-6.
_E4M3 = np.array([m / 8 * 2.0**-6 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7) for e in range(16) for m in range(8)])


def _fp8(weight, tile):
    """The values, the scale of each tile, and the twin."""
    rows, columns = (np.arange(size) // (side or size) for size, side in zip(weight.shape, tile, strict=True))
    scales = np.zeros((rows[-1] + 1, columns[-1] + 1), np.float32)
    np.maximum.at(scales, np.ix_(rows, columns), np.abs(weight) / 448)
    each = scales[np.ix_(rows, columns)]
    codes = np.searchsorted(_E4M3[:126], np.abs(weight) / each)
    values = Raw("F8_E4M3", weight.shape, (codes | (weight < 0) << 7).astype(np.uint8).tobytes())
    return values, scales, np.sign(weight) * _E4M3[codes] * each


def _nibbles(weight, order=None):
    """Codes from 0 to 15, the scales and zeros of each group, and the twin."""
    order = np.arange(weight.shape[1]) // GROUP if order is None else order
    groups = weight[:, np.argsort(order)].reshape(len(weight), -1, GROUP)
    scales = (np.ptp(groups, axis=2) / 15).astype(np.float16)
    zeros = np.clip(np.round(-groups.min(axis=2) / scales), 1, 15)
    codes = np.clip(np.round(weight / scales[:, order]) + zeros[:, order], 0, 15)
    return codes, scales, zeros, (codes - zeros[:, order]) * scales[:, order]


def _pack(codes, places=range(8)):
    eights = codes.astype(np.uint32).reshape(len(codes), -1, 8)[:, :, list(places)]
    return np.bitwise_or.reduce(eights << np.arange(0, 32, 4, dtype=np.uint32), axis=2).view(np.int32)


def _scaled_fp8(piece, tile, shape=None, **more):
    def quantize(weight):
        values, scales, twin = _fp8(weight, tile)
        return {"weight": values, piece: scales if shape is None else scales.reshape(shape), **more}, twin

    return quantize


def _gptq(weight):
    order = np.random.default_rng(0).permutation(weight.shape[1]).astype(np.int32) // GROUP
    codes, scales, zeros, twin = _nibbles(weight, order)
    return {"qweight": _pack(codes).T, "qzeros": _pack(zeros.T - 1), "scales": scales.T, "g_idx": order}, twin


def _awq(weight):
    codes, scales, zeros, twin = _nibbles(weight)
    places = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _pack(codes.T, places), "qzeros": _pack(zeros.T, places), "scales": scales.T}, twin


def _packed(weight):
    codes, scales, zeros, twin = _nibbles(weight)
    parts = {"weight_packed": _pack(codes), "weight_scale": scales, "weight_zero_point": _pack(zeros.T).T}
    return {**parts, "weight_shape": np.array(weight.shape, np.int64)}, twin


def _int8(weight):
    scales = np.abs(weight).max(axis=1, keepdims=True) / np.float32(127)
    codes = np.round(weight / scales).astype(np.int8)
    return {"weight": codes, "weight_scale": scales}, codes * scales


def compressed_block(storage, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "format": storage}}
    block = {"quant_method": "compressed-tensors", "format": storage, "quantization_status": "compressed"}
    return {**block, "config_groups": groups, "ignore": ["lm_head"]}


SCHEMES = {
    "fp8-block": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, _scaled_fp8("weight_scale_inv", (16, 32))),
    "fp8-tensor": (
        {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"},
        _scaled_fp8("weight_scale_inv", (0, 0), (), activation_scale=np.array(0.1, np.float32)),
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, _scaled_fp8("weight_scale", (1, 0))),
    "modelopt-channel": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        _scaled_fp8("weight_scale", (1, 0), -1),
    ),
    "compressed-fp8": (
        compressed_block("float-quantized", type="float", strategy="block", block_structure=[24, 48]),
        _scaled_fp8("weight_scale", (24, 48)),
    ),
    "compressed-int8": (compressed_block("int-quantized", strategy="channel"), _int8),
    "compressed-int4": (compressed_block("pack-quantized", num_bits=4, group_size=GROUP, symmetric=False), _packed),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True}, _gptq),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}, _awq),
}


def _widened(spelling, sizes):
    """The llama fixture's tensors with other sizes, and random values."""
    random = np.random.default_rng(0)
    for name, tensor in read_tensors("llama", spelling).items():
        shape = [sizes.get(size, size) for size in tensor.shape]
        values = random.normal(size=shape).astype(np.float32)
        yield name, values / np.float32(np.sqrt(shape[-1])) if len(shape) == 2 else 1 + values / 4


def quantised_llama(scheme):
    """The config and tensors of a Llama in one of SCHEMES, and those of its twin."""
    block, quantize = SCHEMES[scheme]
    config = read_config("llama") | {"hidden_size": 32, "intermediate_size": 96, "dtype": "float32"}
    tensors, twin = {}, {}
    for name, values in _widened("safetensors", {read_config("llama")["intermediate_size"]: 96}):
        parts, twin[name] = quantize(values) if name.endswith("_proj.weight") else ({"weight": values}, values)
        tensors |= {name.removesuffix("weight") + piece: part for piece, part in parts.items()}
    twin = {name: values.astype(np.float32) for name, values in twin.items()}
    return config | {"quantization_config": deepcopy(block)}, tensors, config, twin


def safetensors_twins(scheme, folder):
    """Two folders: a Llama in one of SCHEMES, and its twin."""
    config, tensors, twin_config, twin = quantised_llama(scheme)
    return write(folder / "quantised", tensors, config), write(folder / "twin", twin, twin_config)


def random_blocks(format, rows, columns, seed=0):
    """Random bytes in a ggml type, drawn from those blocks whose values are finite and moderate."""
    kind, random = gguf.GGMLQuantizationType[format], np.random.default_rng(seed)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    pool = random.integers(256, size=(2048, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(pool.reshape(16, -1), kind)).reshape(len(pool), -1).max(axis=1)
    nearest = np.argsort(np.abs(np.log(np.where(peaks > 0, peaks, np.inf)) - np.log(0.2)))[:64]
    return pool[random.choice(nearest, (rows, columns // block))].reshape(rows, -1)


def gguf_twins(format, folder):
    """Two files: a Llama that is 256 wide with every matrix in a ggml type, and its twin."""
    kind, config = gguf.GGMLQuantizationType[format], read_config("llama")
    widths = {"embedding_length": 256, "feed_forward_length": 256, "attention.key_length": 64}
    widths |= {"attention.value_length": 64, "rope.dimension_count": 64}
    sizes = dict.fromkeys((config["hidden_size"], config["intermediate_size"], 4 * config["head_dim"]), 256)
    tensors, twin = {}, {}
    for seed, (name, values) in enumerate(_widened("gguf", sizes)):
        if values.ndim == 1:
            tensors[name] = twin[name] = values
            continue
        rows = 128 if name.endswith(("attn_k.weight", "attn_v.weight")) else len(values)
        if format in ("F32", "F16", "BF16", "F64"):
            data = values[:rows].astype(np.float64) if format == "F64" else gguf.quantize(values[:rows], kind)
        else:
            data = random_blocks(format, rows, 256, seed)
        tensors[name] = data, kind
        twin[name] = data.astype(np.float32) if format == "F64" else gguf.dequantize(data, kind)
    metadata = {f"llama.{key}": value for key, value in widths.items()}
    pairs = (("quantised", tensors), ("twin", twin))
    return tuple(copy_gguf("llama", folder / name, metadata=metadata, tensors=each) for name, each in pairs)
