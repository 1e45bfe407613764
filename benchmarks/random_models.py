"""GGUF files of about 1B parameters, filled with random valid blocks: python -m benchmarks.random_models FOLDER"""

import sys
from collections.abc import Iterator
from itertools import islice, product
from math import prod
from pathlib import Path
from string import ascii_letters
from typing import NamedTuple

import gguf
import numpy as np

Shapes = dict[str, tuple[int, ...]]
VOCABULARY = 32768

# Where a block's float16 scales lie, and the values that give weights of about 0.02 around zero.
SCALES = {"Q4_K": {0: 1e-4, 2: 7.5e-4}, "Q6_K": {208: 1.5e-5}}
GRIDS = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
SCALES |= dict.fromkeys(GRIDS, {0: 2e-4})  # noqa: RUF024


class Model(NamedTuple):
    architecture: str
    format: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    settings: dict[str, object] = {}  # noqa: RUF012


EXPERTS = {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 768}
DELTA_NET = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 16,
    "ssm.inner_size": 2048,
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
}
MODELS = {
    "llama-Q4_K": Model("llama", "Q4_K", 16, 2048, 32, 8, 64, 8192),
    "llama-Q6_K": Model("llama", "Q6_K", 16, 2048, 32, 8, 64, 8192),
    "qwen3moe-Q4_K": Model("qwen3moe", "Q4_K", 6, 2048, 32, 4, 128, 6144, EXPERTS),
    "qwen35-Q4_K": Model("qwen35", "Q4_K", 16, 2048, 8, 2, 256, 6144, DELTA_NET),
}
MODELS |= {f"llama-{format}": MODELS["llama-Q4_K"]._replace(format=format) for format in GRIDS}


def attention(model: Model) -> Shapes:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    gated = model.architecture == "qwen35"
    norms = {} if model.architecture == "llama" else dict.fromkeys(("attn_q_norm", "attn_k_norm"), (model.head_size,))
    return norms | {
        "attn_q": (queries * (1 + gated), model.width),
        "attn_k": (keys, model.width),
        "attn_v": (keys, model.width),
        "attn_output": (model.width, queries),
    }


def delta_net(model: Model) -> Shapes:
    taps, size, groups, heads, inner = (value for key, value in DELTA_NET.items() if key.startswith("ssm."))
    mixed = 2 * groups * size + inner
    return {
        "attn_qkv_gate": (mixed + inner, model.width),
        "ssm_beta_alpha": (2 * heads, model.width),
        "ssm_conv1d": (mixed, taps),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm": (size,),
        "ssm_out": (model.width, inner),
    }


def ffn(model: Model) -> Shapes:
    if model.settings is not EXPERTS:
        up = (model.hidden, model.width)
        return {"ffn_gate": up, "ffn_up": up, "ffn_down": up[::-1]}
    count, _, hidden = EXPERTS.values()
    up, down = (count, hidden, model.width), (count, model.width, hidden)
    return {"ffn_gate_inp": (count, model.width), "ffn_gate_exps": up, "ffn_up_exps": up, "ffn_down_exps": down}


def tensors(model: Model) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "token_embd.weight", (VOCABULARY, model.width)
    hybrid = model.settings is DELTA_NET
    norms = dict.fromkeys(("attn_norm", "post_attention_norm" if hybrid else "ffn_norm"), (model.width,))
    for layer in range(model.layers):
        mixer = delta_net if hybrid and layer % 4 < 3 else attention
        for name, shape in (norms | mixer(model) | ffn(model)).items():
            yield f"blk.{layer}.{name}" + ("" if name in ("ssm_a", "ssm_dt.bias") else ".weight"), shape
    yield "output_norm.weight", (model.width,)


def values(name: str, shape: tuple[int, ...], pool: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Float32 for the small tensors, and a run of the pool's blocks for a matrix."""
    if len(shape) == 1:
        return np.full(shape, -0.05 if name.endswith("ssm_a") else 1, np.float32)
    if "conv1d" in name or "gate_inp" in name:
        return random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)
    count = prod(shape) // 256
    start = random.integers(len(pool) - count)
    return pool[start : start + count].reshape(*shape[:-1], -1)


def scaled(blocks: np.ndarray, format: str, factor: float) -> np.ndarray:
    for offset, scale in SCALES[format].items():
        blocks[:, offset : offset + 2] = np.float16([scale * factor]).view(np.uint8)
    return blocks


def describe(writer: gguf.GGUFWriter, model: Model) -> None:
    settings = {
        "block_count": model.layers,
        "context_length": 8192,
        "embedding_length": model.width,
        "feed_forward_length": model.hidden,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_size,
        "attention.value_length": model.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (settings | model.settings).items():
        adders[type(value)](f"{model.architecture}.{key}", value)
    words = ("".join(word) for length in (1, 2, 3) for word in product(ascii_letters, repeat=length))
    tokens = ["<s>", "</s>", *islice(words, VOCABULARY - 2)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (VOCABULARY - 2))
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in tokens[2:] if len(word) > 1])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)


def write(folder: Path, name: str) -> Path:
    """The file of one of MODELS, which is written unless it is there."""
    model, path = MODELS[name], folder / f"{name}.gguf"
    if path.exists():
        return path
    random, kind, shapes = np.random.default_rng(0), gguf.GGMLQuantizationType[model.format], dict(tensors(model))
    count = 2 * max(map(prod, shapes.values())) // 256
    pool = scaled(random.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), model.format, 1)
    writer = gguf.GGUFWriter(path, model.architecture)
    describe(writer, model)
    for tensor, shape in shapes.items():
        data = values(tensor, shape, pool, random)
        if tensor == "token_embd.weight":  # large, or attention would make all tokens alike and pick the same experts
            data = scaled(data.reshape(-1, pool.shape[1]).copy(), model.format, 128).reshape(data.shape)
        writer.add_tensor(tensor, data, raw_dtype=kind if data.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


if __name__ == "__main__":
    for each in MODELS:
        print(write(Path(sys.argv[1]), each))
