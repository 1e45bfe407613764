"""Llama 3.2 Vision. Without a picture its cross-attention layers are skipped, and the others are Llama's."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import gemma3, llama
from enginecheck.program import TracedTensor

_CROSS = "cross_attention_layers"
_EXTRA_ROWS = 8  # of the embedding, for tokens such as <|image|>, which the head cannot give


def forward(m: Builder) -> TracedTensor:
    c, outputs = m.config, m.vocabulary
    cross = (3, 8, 13, 18, 23, 28, 33, 38) if c.get(_CROSS) is None else c.items(_CROSS)
    if 0 in cross:
        raise c.invalid(_CROSS, "without layer 0, by whose cache transformers counts the tokens")
    m.vocabulary += _EXTRA_ROWS
    x, h = embedding(m), even_heads(m, c.size("num_key_value_heads"))
    for layer in m.layers():
        if layer in cross:
            m.left_out[rf"((model|language_model)\.)+layers\.{layer}\."] = "the layers that attend to pictures"
        else:
            x = x + attention(m, norm(m, x, "input_layernorm"), rope(m, h.size), shape=h)
            x = x + gated_ffn(m, norm(m, x, "post_attention_layernorm"))
    return head(m, norm(m, x, "norm"), outputs=outputs)


_TEXT = Family(
    forward,
    defaults={key: value for key, value in llama.BASE.items() if key not in ("head_dim", "tie_word_embeddings")}
    | {"vocab_size": 128256, "intermediate_size": 14336, "num_hidden_layers": 40, "num_key_value_heads": 8}
    | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5, _CROSS: None},
    inert=("tie_word_embeddings",),  # no class of this family ties its head
    classes=("Mllama",),
    bodies=("language_model.model.", "model."),
    heads=("language_model.lm_head", "lm_head"),
    more_bodies=(),
    more_heads=(),
)

FAMILY = replace(
    gemma3.FAMILY,
    text="mllama_text_model",
    own=_TEXT,
    left_out={r"(model\.)?(vision_model|multi_modal_projector)\.": "the vision tower"},
    outer={},
    fixed={},
    inert=(),
    tower=None,
    auto_is_text=True,
    finds_text_config=True,
)
