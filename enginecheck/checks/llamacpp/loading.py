"""Whether llama.cpp loads a GGUF.

Its keys and tensors have been accounted for as llama.cpp reads them. This adds what the builtin engine does not need,
and takes back what only the builtin engine minds.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from enginecheck.checks.llamacpp.hadamard import rotation_fault
from enginecheck.checks.llamacpp.pinned import known
from enginecheck.checks.llamacpp.vocabulary import judge_vocabulary
from enginecheck.checks.verdict import Examined
from enginecheck.loader import Checkpoint
from enginecheck.lowering import Target
from enginecheck.lowering.admission import format_refusals
from enginecheck.refusals import Findings, Program, Refusal

# Keys that llama.cpp may act on where a family does not, and that change neither a shape nor what is required.
_HARMLESS = {
    **dict.fromkeys(("pooling_type", "rope.scaling.original_context_length"), "u32"),
    **dict.fromkeys(("rope.freq_base", "rope.scale_linear", "rope.scaling.factor", "rope.scaling.attn_factor"), "f32"),
    "expert_weights_norm": "bool",
    **dict.fromkeys(("attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"), "f32"),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "logit_scale"), "f32"),
    **dict.fromkeys(("embedding_scale", "residual_scale", "expert_weights_scale"), "f32"),
    **dict.fromkeys(("rope.scaling.alpha", "rope.freq_base_swa"), "f32"),
}
# Keys that it reads for every architecture, whether or not the family has a use for them.
_ALWAYS_TYPED = {"rope.scaling.finetuned": "bool"}
# In these, it takes the queries to be as wide as the stream.
_EVEN_HEADS = ("qwen2", "qwen2moe", "starcoder2", "cohere2", "olmo2", "gpt2", "gptneox", "phi3", "lfm2")
_BY_LAYER = ("recurrent_layers", "sliding_window_pattern", "head_count_kv")
_BANK_SCALE = re.compile(r"blk\.\d+\.ffn_(gate|up|down|gate_up)_exps\.scale")


def judge_file(examined: Examined, target: Target, found: Findings) -> Findings:
    """`found`, as llama.cpp sees it."""
    checkpoint, graph = examined.checkpoint, examined.traced.graph
    metadata, architecture = checkpoint.config or {}, str(examined.traced.family)
    refusals, found.refusals = found.refusals, []
    for refusal in refusals:
        if not (graph and refusal.code == "tensor.format"):
            _reconsider(refusal, checkpoint, architecture, found)
    if graph:
        formats = {role: names - {"F64"} for role, names in target.formats.items()}
        formats["vector"] &= {"F32"}  # the CPU has no kernel that adds or multiplies by another type
        found.refusals += format_refusals(graph, examined.traced.tensors, replace(target, formats=formats))
        found.refusals += size_faults(metadata, architecture)
        for name, kind in _ALWAYS_TYPED.items():
            if (stored := checkpoint.types.get(key := f"{architecture}.{name}", kind)) != kind:
                found.refuse(_unloadable(key, f"{key} is stored as {stored}, and must be {kind}"))
    if examined.traced.layers and (fault := judge_vocabulary(checkpoint, architecture, found)):
        why = f"llama.cpp does not load the vocabulary: {fault[1]}"
        found.refuse(Program(why, code="llamacpp.vocabulary", key=fault[0]))
    return found


def _unloadable(key: str, why: str) -> Program:
    return Program(why, code="llamacpp.metadata", key=key)


def _reconsider(refusal: Refusal, checkpoint: Checkpoint, architecture: str, found: Findings) -> None:
    key = refusal.key or ""
    if refusal.code == "program.unknown-family" and architecture in known("architectures"):
        why = f"llama.cpp has the architecture {architecture}, but enginecheck has no family for it in GGUF"
        found.refuse(Program(f"{why}, and cannot vouch that this file loads", code="llamacpp.unverified", key=key))
    elif refusal.code == "program.unknown-family":
        why = f"llama.cpp has no architecture {architecture[:80]!r}"
        found.refuse(Program(why, code="llamacpp.unsupported", key=key))
    elif is_unread_key(refusal, architecture):
        found.note("llamacpp.loads", f"llama.cpp does not read {key[:160]} for this architecture", key)
    elif refusal.code == "program.unknown-key":
        if _HARMLESS.get(key.removeprefix(f"{architecture}.")) == checkpoint.types.get(key):
            found.note("llamacpp.loads", f"llama.cpp loads {key}, and may act on it", key)
        else:
            why = f"llama.cpp reads {key}, and enginecheck cannot vouch that it loads with this value"
            found.refuse(Program(why, code="llamacpp.unverified", key=key))
    elif refusal.code == "tensor.unread" and _BANK_SCALE.fullmatch(key) and _bank_scales_fit(checkpoint):
        found.note("llamacpp.loads", f"llama.cpp loads a scale for each expert, as in {key}", key)
    elif refusal.code == "program.rotated-weights":
        if fault := rotation_fault(checkpoint, architecture):
            found.refuse(_unloadable(*fault))
        else:
            found.note("llamacpp.loads", f"llama.cpp loads {refusal.message}", key)
    else:
        found.refuse(refusal)


def _bank_scales_fit(checkpoint: Checkpoint) -> bool:
    """All of them, since one refusal may stand for many."""
    tensors = checkpoint.tensors
    scales = [(tensors[name], tensors.get(name[:-5] + "weight")) for name in filter(_BANK_SCALE.fullmatch, tensors)]
    return all(bank and (scale.format, scale.shape) == ("F32", bank.shape[:1]) for scale, bank in scales)


def is_unread_key(refusal: Refusal, architecture: str) -> bool:
    """Whether a refusal is of a key that llama.cpp never looks at in this architecture."""
    if refusal.code != "program.unknown-key":
        return False
    name = (refusal.key or "").removeprefix(f"{architecture}.")
    return name not in known("keys") and name not in known(f"keys-{architecture}")


def size_faults(metadata: Mapping[str, Any], architecture: str) -> list[Refusal]:
    """The sizes at which llama.cpp gives up, though they may describe a model."""

    def size(key: str) -> int:
        return value if type(value := metadata.get(f"{architecture}.{key}")) is int else 0

    def listed(key: str) -> list[int]:
        value = metadata.get(f"{architecture}.{key}")
        return [each for each in value if isinstance(each, int)] if isinstance(value, Sequence) else []

    experts, used, groups, kept = (size(f"expert_{name}count") for name in ("", "used_", "group_", "group_used_"))
    head, heads, width = map(size, ("attention.key_length", "attention.head_count", "embedding_length"))
    rank, depth = "deepseek2.attention.q_lora_rank", size("block_count") - size("nextn_predict_layers")
    lite = architecture != "deepseek2" or depth in (26, 27) or (depth, size("vocab_size")) == (48, 128256)
    spread = sum(listed("rope.dimension_sections"))
    recurs, slides, kv_heads = (listed(f"attention.{key}") for key in _BY_LAYER)
    faults = {
        "rope.dimension_sections": (0 < head < spread, f"the rope's sections add up to more than a head of {head}"),
        "attention.recurrent_layers": (bool(recurs) and not any(recurs), f"{architecture} must have a recurrent layer"),
        "attention.sliding_window_pattern": (
            size("attention.sliding_window") > 0 and bool(slides) and not any(slides),
            "there is a window, and no layer has it",
        ),
        "attention.head_count_kv": (architecture == "lfm2" and all(kv_heads), "lfm2 must have a convolution layer"),
        "shortconv.l_cache": (size("shortconv.l_cache") == 1, "a convolution must be at least 2 long"),
        "expert_used_count": (used > experts, f"{used} of {experts} experts are used"),
        "expert_group_count": (0 < groups >= experts, f"{groups} groups must be fewer than the {experts} experts"),
        "expert_group_used_count": (
            groups > 1 and not 0 < kept < groups,
            f"it must keep some but not all {groups} groups",
        ),
        "attention.key_length": (
            architecture in _EVEN_HEADS and head * heads not in (0, width),
            f"in {architecture}, {heads} heads of {head} must be as wide as the stream, {width}",
        ),
        "attention.q_lora_rank": (
            not lite and rank not in metadata,
            "q_lora_rank is missing, and llama.cpp does without it only in a model of 26 or 27 layers",
        ),
    }
    return [_unloadable(f"{architecture}.{key}", why) for key, (holds, why) in faults.items() if holds]
