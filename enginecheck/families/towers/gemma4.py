"""Gemma 4: the text model's blocks on a picture of any size, then squares of patches averaged and projected."""

from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.stream import norm
from enginecheck.families.towers.blocks import attending_layers, rope
from enginecheck.families.towers.builder import Tower, TowerBuilder
from enginecheck.program import TracedTensor, towers

MOST_TOKENS = 1120  # of one picture, at the largest setting that the processor takes


def linear(m: TowerBuilder, x: TracedTensor, role: str, outputs: int) -> TracedTensor:
    def clipped(y: TracedTensor, side: str) -> TracedTensor:
        if not m.config.flag("use_clipped_linears"):
            return y
        return towers.clip(y, m.weight(f"{role}.{side}_min"), m.weight(f"{role}.{side}_max"))

    return clipped(m.linear(clipped(x, "input"), f"{role}.linear", outputs), "output")


def mixer(m: TowerBuilder, x: TracedTensor) -> TracedTensor:
    c, rotary = m.config, rope(m, "by-axis")
    heads, shared, size = c.size("num_attention_heads"), c.size("num_key_value_heads"), c.size("head_dim")
    q, k, v = (
        linear(m, x, f"self_attn.{name}_proj", count * size).split_heads(count)
        for name, count in (("q", heads), ("k", shared), ("v", shared))
    )
    q, k = rotary(norm(m, q, "self_attn.q_norm")), rotary(norm(m, k, "self_attn.k_norm"))
    return linear(m, towers.patch_attend(q, k, norm(m, v, None), m.grid, 1).merge_heads(), "self_attn.o_proj", m.hidden)


def ffn(m: TowerBuilder, x: TracedTensor) -> TracedTensor:
    gate, up = (linear(m, x, f"mlp.{name}_proj", m.config.size("intermediate_size")) for name in ("gate", "up"))
    return linear(m, gate.activate(activation(m, "hidden_activation")) * up, "mlp.down_proj", m.hidden)


def forward(m: TowerBuilder) -> TracedTensor:
    c, text = m.config, m.text.config
    x = m.linear(m.patches(3, channels_last=True, signed=True), "patch_embedder.input_proj", m.hidden)
    table = m.weight("patch_embedder.position_embedding_table", 2, c.size("position_embedding_size"), m.hidden)
    x = x + towers.patch_positions(m.grid, table, None, "axes", "none")
    for _ in m.layers():
        x = x + norm(m, mixer(m, norm(m, x, "input_layernorm")), "post_attention_layernorm")
        x = x + norm(m, ffn(m, norm(m, x, "pre_feedforward_layernorm")), "post_feedforward_layernorm")
    x = towers.merge_patches(x, m.grid, c.size("pooling_kernel_size"), "mean") * m.hidden**0.5
    if c.flag("standardize"):
        x = (x + -m.weight("std_bias", m.hidden)) * m.weight("std_scale", m.hidden)
    pad = text.count("pad_token_id") if text.given("pad_token_id") else 0
    if pad >= m.text.vocabulary:
        raise text.invalid("pad_token_id", "in the vocabulary")
    m.splice = m.splice._replace(marks=(m.token("boi_token_id"), m.token("eoi_token_id")), stand_in=pad)
    if text.get("use_bidirectional_attention") == "vision":
        m.splice = m.splice._replace(unmasked=attending_layers(m, windowed_only=True), longest=MOST_TOKENS)
    return m.linear(norm(m, x, None), m.projector("embedding_projection"), m.text.hidden)


TOWER = Tower(
    forward,
    "gemma4",
    outer={"image_token_id": 258880, "boi_token_id": 255999, "eoi_token_id": 258882},
    defaults={"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12}
    | {"num_key_value_heads": 12, "head_dim": 64, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6}
    | {"rope_theta": 100.0, "pooling_kernel_size": 3, "patch_size": 16, "position_embedding_size": 10240}
    | {"use_clipped_linears": False, "standardize": False},
    inert=("max_position_embeddings", "attention_bias", "default_output_length", "global_head_dim"),
    names={"layers": "encoder.layers"},
    bodies=("model.vision_tower.", "vision_tower.", "model.model.vision_tower."),
    heads=("model.embed_vision.", "embed_vision.", "model.model.embed_vision."),
)
