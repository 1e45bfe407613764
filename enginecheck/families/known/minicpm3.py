"""MiniCPM3: latent attention and a dense FFN, with scales on the embedding, each block and the logits."""

from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.latent import latent_attention
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def forward(m: Builder) -> TracedTensor:
    c = m.config
    bias, rank = c.flag("attention_bias"), c.optional_size("q_lora_rank")
    residual = c.number("scale_depth", m.depth**0.5) / m.depth**0.5
    x = embedding(m, c.number("scale_emb"))
    for _ in m.layers():
        normed = norm(m, x, "input_layernorm")
        rotary = rope(m, c.size("qk_rope_head_dim")) if m.gguf else None
        x = x + latent_attention(m, normed, adjacent=False, bias=bias, q_rank=rank, plain_rope=rotary) * residual
        x = x + gated_ffn(m, norm(m, x, "post_attention_layernorm"), bias=c.flag("mlp_bias")) * residual
    return head(m, norm(m, x, "norm"), scale=c.positive("dim_model_base", m.hidden) / m.hidden)


FAMILY = Family(
    forward,
    defaults={**llama.FAMILY.defaults, "vocab_size": 73448, "hidden_size": 2560, "intermediate_size": 6400}
    | {"num_hidden_layers": 62, "num_attention_heads": 40, "num_key_value_heads": 40, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 32768, "tie_word_embeddings": True}
    | {"q_lora_rank": 768, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": None}
    | {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256},
    inert=("qk_head_dim",),
    gguf=Gguf(
        keys={"qk_rope_head_dim": "rope.dimension_count"},
        defaults={"key_length_mla": 0, "value_length_mla": 0},
        rope_factors="long",
        unscaled=("mlp.",),
    ),
)
