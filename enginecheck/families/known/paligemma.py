"""PaliGemma 1 and 2. On token ids alone it is causal Gemma: only its processor makes a prompt see both ways."""

from dataclasses import replace

from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import gemma3
from enginecheck.program import TracedTensor
from enginecheck.program.graph import walk
from enginecheck.program.task import GENERATE


def adapt(text: Family) -> Family:
    def forward(m: Builder) -> TracedTensor:
        c, cap, logits = m.config, "final_logit_softcapping", text.forward(m)
        if any(node.op == "rope" and node.attrs["rope"].scaling in ("dynamic", "longrope") for node in walk(logits)):
            m.refuse("attention.unknown", "rope that depends on the length, with positions from 1", "rope_parameters")
        why = "text alone is checked, and is causal; with a picture, transformers lets the prompt see both ways"
        m.findings.note("config.prompt-mask", why, c.path("use_bidirectional_attention"))
        # The whole class applies the cap, also where its text model has none.
        capped = m.task == GENERATE and not c.knows(cap) and c.values.get(cap) is not None
        return logits.softcap(c.positive(cap)) if capped else logits

    return replace(text, forward=forward, inert=(*text.inert, "num_image_tokens"))


FAMILY = replace(
    gemma3.FAMILY,
    text="gemma",
    others=("gemma2",),
    fixed={"use_bidirectional_attention": None},
    inert=("vocab_size", "hidden_size", "projection_dim", "ignore_index"),
    tower=None,
    needs_text_config=True,
    adapt=adapt,
)
