"""Checkpoints with real names and shapes whose weights are holes in the files, so that they take no disk."""

import json
from math import prod
from pathlib import Path

Shapes = dict[str, tuple[int, ...]]

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
QWEN3_235B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
KIMI_K2 = {
    **{"model_type": "deepseek_v3", "vocab_size": 163840, "hidden_size": 7168, "num_hidden_layers": 61},
    **{"intermediate_size": 18432, "moe_intermediate_size": 2048, "first_k_dense_replace": 1},
    **{"n_routed_experts": 384, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1},
    **{"num_attention_heads": 64, "num_key_value_heads": 64},
}
SCHEMES = {
    "FP8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]},
}
_BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1}


def kimi_shapes() -> Shapes:
    """The tensors of Kimi K2, which has a trillion parameters."""
    hidden, tensors = 7168, {"model.embed_tokens": (163840, 7168), "model.norm": (7168,), "lm_head": (163840, 7168)}
    for index in range(61):
        attention = {"q_a_proj": (1536, hidden), "q_a_layernorm": (1536,), "q_b_proj": (64 * 192, 1536)}
        attention |= {"kv_a_proj_with_mqa": (576, hidden), "kv_a_layernorm": (512,), "kv_b_proj": (64 * 256, 512)}
        layer = {f"self_attn.{name}": shape for name, shape in attention.items()}
        layer |= {"self_attn.o_proj": (hidden, 64 * 128), "input_layernorm": (hidden,)}
        layer |= {"post_attention_layernorm": (hidden,), **({"mlp.gate": (384, hidden)} if index else {})}
        width = 2048 if index else 18432
        for ffn in ["mlp.shared_experts", *(f"mlp.experts.{each}" for each in range(384))] if index else ["mlp"]:
            layer |= {f"{ffn}.gate_proj": (width, hidden), f"{ffn}.up_proj": (width, hidden)}
            layer |= {f"{ffn}.down_proj": (hidden, width)}
        tensors |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    biases = {f"model.layers.{index}.mlp.gate.e_score_correction_bias": (384,) for index in range(1, 61)}
    return {f"{name}.weight": shape for name, shape in tensors.items()} | biases


def quantised(tensors: Shapes, scheme: str) -> tuple[Shapes, dict[str, str]]:
    """The stored tensors once every projection is in one of SCHEMES, and the types of those that are not BF16."""
    stored, types = {}, {}
    for name, shape in tensors.items():
        parts = {"weight": ("BF16", shape)}
        if "_proj" in name and scheme == "FP8":
            parts = {"weight": ("F8_E4M3", shape), "weight_scale_inv": ("F32", tuple(-(-n // 128) for n in shape))}
        elif "_proj" in name:
            parts = {
                "weight": ("U8", (shape[0], shape[1] // 2)),
                "weight_scale": ("F8_E4M3", (shape[0], shape[1] // 16)),
            }
            parts |= {"weight_scale_2": ("F32", ()), "input_scale": ("F32", ())}
        for piece, (kind, own) in parts.items():
            part = name.removesuffix("weight") + piece if name.endswith("weight") else name
            stored[part], types[part] = own, kind
    return stored, types


def shapes(config: dict) -> Shapes:
    """The tensors that transformers saves for a Llama or a Qwen3 mixture of experts."""
    hidden, head, vocabulary = config["hidden_size"], config["head_dim"], config["vocab_size"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    layer |= {"self_attn.k_proj": (keys, hidden), "self_attn.v_proj": (keys, hidden)}
    if experts := config.get("num_experts"):
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,), "mlp.gate": (experts, hidden)}
    width = config["moe_intermediate_size" if experts else "intermediate_size"]
    for ffn in [f"mlp.experts.{index}" for index in range(experts)] if experts else ["mlp"]:
        layer |= {f"{ffn}.gate_proj": (width, hidden), f"{ffn}.up_proj": (width, hidden)}
        layer |= {f"{ffn}.down_proj": (hidden, width)}
    layers = {
        f"model.layers.{index}.{name}.weight": shape
        for index in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }
    ends = {"model.norm.weight": (hidden,), "lm_head.weight": (vocabulary, hidden)}
    return {"model.embed_tokens.weight": (vocabulary, hidden), **layers, **ends}


def write(folder: Path, config: dict, tensors: Shapes, shards: int, types: dict[str, str] | None = None) -> list[bytes]:
    """Write a sharded checkpoint, in BF16 but for `types`, and give the JSON texts of its index and headers."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    names, places, texts = list(tensors), {}, []
    for shard in range(shards):
        file, header, end = f"model-{shard + 1:05}-of-{shards:05}.safetensors", {"__metadata__": {"format": "pt"}}, 0
        for name in sorted(names[len(names) * shard // shards : len(names) * (shard + 1) // shards]):
            kind = (types or {}).get(name, "BF16")
            offsets = [end, end := end + _BYTES[kind] * prod(tensors[name])]
            header[name], places[name] = {"dtype": kind, "shape": tensors[name], "data_offsets": offsets}, file
        text = json.dumps(header, separators=(",", ":")).encode()
        texts.append(text := text + b" " * (-len(text) % 8))
        with open(folder / file, "wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            out.truncate(8 + len(text) + end)
    texts.append(json.dumps({"metadata": {}, "weight_map": places}, indent=2, sort_keys=True).encode())
    (folder / "model.safetensors.index.json").write_bytes(texts[-1])
    return texts
