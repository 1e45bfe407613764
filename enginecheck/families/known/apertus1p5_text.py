"""Apertus 1.5's text model: Apertus, whose head may lack the embedding's last rows, those of pictures and sound."""

from dataclasses import replace

from enginecheck.families.blocks.stream import embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.known import apertus
from enginecheck.program import TracedTensor

TOWERS = {r"(model\.)?vision_tokenizer\.": "the vision tower", r"(model\.)?audio_tokenizer\.": "the audio tower"}


def forward(m: Builder) -> TracedTensor:
    c, key = m.config, "output_vocab_size"
    outputs = c.size(key, m.vocabulary)
    if outputs > m.vocabulary or (outputs < m.vocabulary and c.flag("tie_word_embeddings")):
        raise c.invalid(key, f"at most the vocabulary's {m.vocabulary}, and no less if the head is tied")
    return head(m, pre_norm_layers(m, embedding(m), apertus.mixer, apertus.ffn), outputs=outputs)


FAMILY = replace(
    apertus.FAMILY,
    forward=forward,
    defaults={**apertus.FAMILY.defaults, "vocab_size": 266752, "output_vocab_size": None},
    bodies=("model.", "", "model.language_model."),
    more_bodies=("model.model.", "model.language_model.model."),
    more_heads=("model.lm_head", "model.language_model.lm_head"),
    left_out=TOWERS,
    gguf=None,
)
