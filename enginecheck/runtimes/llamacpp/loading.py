"""Whether llama.cpp loads a GGUF.

Its keys and tensors have been accounted for as llama.cpp reads them. What llama.cpp loads beyond the traced program is
set aside and the rest is accounted for again; then come the rules that only llama.cpp has.
"""

from dataclasses import replace

from enginecheck.examine.examined import Examined
from enginecheck.families import trace_checkpoint
from enginecheck.lowering import Target
from enginecheck.lowering.admission import format_refusals
from enginecheck.refusals import Findings, Program, Refusal, UnreadTensor
from enginecheck.runtimes.llamacpp.assertions import metadata_faults
from enginecheck.runtimes.llamacpp.extras import RANK, Extras
from enginecheck.runtimes.llamacpp.hadamard import rotation_fault
from enginecheck.runtimes.llamacpp.pinned import known
from enginecheck.runtimes.llamacpp.untraced import draft_faults, scale_faults
from enginecheck.runtimes.llamacpp.vocabulary import judge_vocabulary

_UNKNOWN_KEY = "program.unknown-key"
_ROTATION = "prism.hadamard."


def judge_file(examined: Examined, target: Target, found: Findings) -> Findings:
    """`found`, as llama.cpp sees it."""
    checkpoint, traced = examined.checkpoint, examined.traced
    metadata, architecture = checkpoint.config or {}, str(traced.family)
    if traced.graph:
        formats = {role: names - {"F64"} for role, names in target.formats.items()}
        formats["vector"] &= {"F32"}  # the CPU has no kernel that adds or multiplies by another type
        found.refusals = [each for each in found.refusals if each.code != "tensor.format"]
        if traced.findings.refusals:
            _set_extras_aside(examined, Extras(checkpoint, architecture, formats["matrix"]), found)
        found.refusals += format_refusals(traced.graph, traced.tensors, replace(target, formats=formats))
        found.refusals += metadata_faults(metadata, checkpoint.types, architecture)
        blocks = metadata[f"{architecture}.block_count"]
        shared = metadata.get("gemma4.attention.shared_kv_layers", 0) if architecture == "gemma4" else 0
        found.refusals += scale_faults(checkpoint.tensors, blocks - shared)
        if traced.layers and traced.layers < blocks:
            found.refusals += draft_faults(checkpoint.tensors, traced.layers, blocks, architecture)
    judged = {each.key for each in found.refusals if each.code == "llamacpp.metadata"}
    found.refusals = [
        _reworded(each, architecture)
        for each in found.refusals
        if not (each.code == _UNKNOWN_KEY and each.key in judged)
    ]
    if waived := [
        each.tensor for each in filter(examined.waivers.covers, found.refusals) if isinstance(each, UnreadTensor)
    ]:
        more = f" and {len(waived) - 1:,} more" if waived[1:] else ""
        why = f"llama.cpp does not load a file with tensors that it has no place for, waived or not: {waived[0]}{more}"
        found.refuse(Program(why, code="llamacpp.extra-tensors", key=waived[0]))
    if traced.layers and (fault := judge_vocabulary(checkpoint, architecture, found)):
        why = f"llama.cpp does not load the vocabulary: {fault[1]}"
        found.refuse(Program(why, code="llamacpp.vocabulary", key=fault[0]))
    return found


def _set_extras_aside(examined: Examined, extras: Extras, found: Findings) -> None:
    """Put the refusals of a trace without those keys and tensors in the place of the first trace's."""
    checkpoint, traced = examined.checkpoint, examined.traced
    metadata, architecture = checkpoint.config or {}, str(traced.family)
    keys = [each.key or "" for each in traced.findings.refusals if each.code == _UNKNOWN_KEY]
    keys = list(filter(extras.loads_key, keys))
    for key in keys:
        found.note("llamacpp.loads", f"llama.cpp loads the file with {key[:160]}", key)
    if metadata.get(key := f"{architecture}.pooling_type") == RANK:
        keys += [key, *filter(extras.loads_key, metadata.keys() & {f"{architecture}.classifier.output_labels"})]
    if rotation := [key for key in metadata if key.startswith(_ROTATION)]:
        keys += rotation
        if fault := rotation_fault(checkpoint, architecture):
            found.refuse(Program(fault[1], code="llamacpp.metadata", key=fault[0]))
        else:
            found.note("llamacpp.loads", "llama.cpp loads weights under a Hadamard rotation", rotation[0])

    extras.judge_head(found)
    scales = dict(extras.scales(traced.graph.weights if traced.graph else ()))
    if name := next((name for name, applied in scales.items() if applied), None):
        found.note("llamacpp.loads", f"llama.cpp applies scales that the builtin engine does not, such as {name}", name)
    if name := next((name for name, applied in scales.items() if not applied), None):
        found.warn("llamacpp.unused-scale", f"llama.cpp loads {name}, and does not apply it in {architecture}", name)

    if (names := {*extras.head(), *scales}) or keys:
        aside = set(keys)
        rest = replace(
            checkpoint,
            config={key: value for key, value in metadata.items() if key not in aside},
            tensors={name: info for name, info in checkpoint.tensors.items() if name not in names},
        )
        context = examined.plan.context if examined.plan else None
        again = trace_checkpoint(rest, context, not checkpoint.tensors, examined.waivers.covers)
        first = set(traced.findings.refusals)
        found.refusals = [each for each in found.refusals if each not in first] + again.findings.refusals


def _reworded(refusal: Refusal, architecture: str) -> Refusal:
    """What enginecheck does not know of, as it bears on llama.cpp. No pattern of keys waives these."""
    key = refusal.key
    if refusal.code == _UNKNOWN_KEY:
        why = f"llama.cpp reads {key}, and enginecheck cannot vouch that it loads with this value"
        return Program(why, code="llamacpp.unverified", key=key)
    if refusal.code != "program.unknown-family":
        return refusal
    if architecture in known("architectures"):
        why = f"llama.cpp has the architecture {architecture}, but enginecheck has no family for it in GGUF"
        return Program(f"{why}, and cannot vouch that this file loads", code="llamacpp.unverified", key=key)
    why = f"llama.cpp has no architecture {architecture[:80]!r}"
    return Program(why, code="llamacpp.unsupported", key=key)
