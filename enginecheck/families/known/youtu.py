"""Youtu-LLM: DeepSeek-V3's latent attention with a dense FFN."""

from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3, llama
from enginecheck.program import TracedTensor


def forward(m: Builder) -> TracedTensor:
    if m.config.get("pad_token_id") is not None:
        raise m.config.invalid("pad_token_id", "null: in this family transformers zeroes that embedding as it loads")
    return head(m, pre_norm_layers(m, embedding(m), deepseek_v3.mixer, gated_ffn))


FAMILY = Family(
    forward,
    defaults=llama.BASE
    | deepseek_v3.LATENT
    | {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 6144, "max_position_embeddings": 131072}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "tie_word_embeddings": True}
    | {"rope_interleave": True, "attention_bias": False, "pad_token_id": None},
    inert=("qk_head_dim", "embedding_initializer_range"),
)
