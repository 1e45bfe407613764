"""Whether llama.cpp loads a GGUF.

Its keys and tensors have been accounted for as llama.cpp reads them. This adds what the builtin engine does not need,
and takes back what only the builtin engine minds.
"""

from collections.abc import Mapping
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
    "pooling_type": "u32",
    **dict.fromkeys(("attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias"), "f32"),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "logit_scale"), "f32"),
    **dict.fromkeys(("embedding_scale", "residual_scale", "expert_weights_scale"), "f32"),
    **dict.fromkeys(("rope.scaling.alpha", "rope.freq_base_swa"), "f32"),
}
# Keys that it reads for every architecture, whether or not the family has a use for them.
_ALWAYS_TYPED = {"rope.scaling.finetuned": "bool"}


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
        found.refusals += expert_faults(metadata, architecture)
        for name, kind in _ALWAYS_TYPED.items():
            if (stored := checkpoint.types.get(key := f"{architecture}.{name}", kind)) != kind:
                found.refuse(_unloadable(key, f"{key} is stored as {stored}, and must be {kind}"))
    if examined.traced.layers and (fault := judge_vocabulary(checkpoint, architecture, found)):
        why = f"llama.cpp does not load the vocabulary: {fault[1]}"
        found.refuse(Program(why, code="llamacpp.vocabulary", key=fault[0]))
    return found


def _unloadable(key: str, why: str) -> Program:
    return Program(f"llama.cpp does not load it: {why}", code="llamacpp.metadata", key=key)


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
    elif refusal.code == "program.rotated-weights":
        if fault := rotation_fault(checkpoint, architecture):
            found.refuse(_unloadable(*fault))
        else:
            found.note("llamacpp.loads", f"llama.cpp loads {refusal.message}", key)
    else:
        found.refuse(refusal)


def is_unread_key(refusal: Refusal, architecture: str) -> bool:
    """Whether a refusal is of a key that llama.cpp never looks at in this architecture."""
    if refusal.code != "program.unknown-key":
        return False
    name = (refusal.key or "").removeprefix(f"{architecture}.")
    return name not in known("keys") and name not in known(f"keys-{architecture}")


def expert_faults(metadata: Mapping[str, Any], architecture: str) -> list[Refusal]:
    """The counts of experts and groups at which llama.cpp aborts, though they may describe a model."""
    keys = [f"{architecture}.expert_{name}count" for name in ("", "used_", "group_", "group_used_")]
    experts, used, groups, kept = (value if type(value := metadata.get(key)) is int else 0 for key in keys)
    faults = {
        (keys[1], f"{used} of {experts} experts are used"): used > experts,
        (keys[2], f"{groups} groups must be fewer than the {experts} experts"): groups and groups >= experts,
        (keys[3], f"{kept} kept groups must be fewer than all {groups}"): groups > 1 and not 0 < kept < groups,
    }
    return [_unloadable(*fault) for fault, holds in faults.items() if holds]
