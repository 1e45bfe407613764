"""Which findings are needs. Every other finding is a fault of the checkpoint, and holds on every target.

A need is something that only some engines mind. Its wording is the builtin engine's, and it stands unless the target's
runtime meets it or answers with a finding of its own.
"""

from enginecheck.loader.vocabulary import ABSENT, UNUSABLE
from enginecheck.refusals import Notice, Refusal

UNKNOWN_FAMILY = "program.unknown-family"
UNKNOWN_KEY = "program.unknown-key"
UNREAD = ("tensor.unread", "tensor.extra-layers")
ROUNDING = ("quant.activations", "quant.modelopt")  # notes on how the builtin engine reads a scheme
TOKENIZER = (ABSENT, UNUSABLE, "text.pre-tokenizer-unknown")

_NEEDS = {
    *(UNKNOWN_FAMILY, UNKNOWN_KEY, "program.ollama-spelling", "program.rotated-weights", "program.classifier"),
    *("file.ollama-adapter", "quant.scheme", *ROUNDING, "tensor.format", *UNREAD, *TOKENIZER),
}


def is_need(finding: Refusal | Notice) -> bool:
    """An unusable tokenizer is a need where a GGUF key shows it. Without a key, its files are damaged."""
    return finding.code in _NEEDS and (finding.code != UNUSABLE or finding.key is not None)
