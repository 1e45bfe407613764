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


def write(folder: Path, config: dict, tensors: Shapes, shards: int) -> list[bytes]:
    """Write a sharded BF16 checkpoint, and give the JSON texts of its index and headers."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    names, places, texts = list(tensors), {}, []
    for shard in range(shards):
        file, header, end = f"model-{shard + 1:05}-of-{shards:05}.safetensors", {"__metadata__": {"format": "pt"}}, 0
        for name in sorted(names[len(names) * shard // shards : len(names) * (shard + 1) // shards]):
            offsets = [end, end := end + 2 * prod(tensors[name])]
            header[name], places[name] = {"dtype": "BF16", "shape": tensors[name], "data_offsets": offsets}, file
        text = json.dumps(header, separators=(",", ":")).encode()
        texts.append(text := text + b" " * (-len(text) % 8))
        with open(folder / file, "wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            out.truncate(8 + len(text) + end)
    texts.append(json.dumps({"metadata": {}, "weight_map": places}, indent=2, sort_keys=True).encode())
    (folder / "model.safetensors.index.json").write_bytes(texts[-1])
    return texts
