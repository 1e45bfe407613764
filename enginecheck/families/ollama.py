"""GGUF files in Ollama's own spellings, which Ollama translates as it loads them and llama.cpp does not.

The facts are those of `llama/compat/` in Ollama's source.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from enginecheck.loader import Checkpoint
from enginecheck.refusals import Findings, Program, Refusal

# Ollama's name for an architecture, and llama.cpp's.
_ARCHITECTURES = {
    "gptoss": "gpt-oss",
    "olmo3": "olmo2",
    "glm4moelite": "deepseek2",
    "qwen25vl": "qwen2vl",
    "deepseekocr": "deepseek2-ocr",
    "glmocr": "glm4",
    "nemotron_h_omni": "nemotron_h",
}
# By architecture: keys that only Ollama writes, each with llama.cpp's name for it if there is one.
_QWEN_KEYS = dict.fromkeys(("ssm.v_head_reordered", "rope.mrope_interleaved", "image_token_id"), "")
_KEYS = {
    "gemma3": {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"},
    "mistral3": {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    },
    "laguna": {"rope.swa.dimension_count": "rope.dimension_count_swa", "rope.swa.freq_base": "rope.freq_base_swa"},
    **dict.fromkeys(("qwen35", "qwen35moe"), _QWEN_KEYS),
}
# The same for tensors. A pattern matches the end of a name.
_QWEN_TENSORS = {r"\.ssm_dt": "ssm_dt.bias", r"^mtp\..*": "nextn"}
_TENSORS = {
    "gemma3": {r"^dense\.[01]\.weight": "dense_2 and dense_3 of gemma-embedding"},
    "gemma4": {r"\.ffn_gate_inp\.per_expert_scale": "ffn_down_exps.scale", r"^model\.vision_tower\..*": ""},
    "lfm2": {r"^output_norm\.weight": "token_embd_norm.weight"},
    "laguna": {r"\.attn_g\.weight": "attn_gate.weight"},
    "nemotron_h_moe": {r"\.ffn_latent_in\.weight": "ffn_latent_down.weight", r"^mtp\..*": ""},
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _QWEN_TENSORS),
}
_TOWER = ("v.", "a.", "mm.")
_TOKENIZER_KEYS = ("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token")
_SYMPTOMS = ("program.config", "program.unknown-key", "tensor.missing", "tensor.unread", "tensor.shape")
_CODE = "program.ollama-spelling"


def explain(checkpoint: Checkpoint, findings: Findings, waived: Callable[[Refusal], bool]) -> None:
    """If Ollama's spellings are why a GGUF is refused, report that in place of the refusals that follow from it."""
    metadata = checkpoint.config or {}
    architecture = str(metadata.get("general.architecture"))
    standing = [each for each in findings.refusals if not waived(each)]
    if architecture in _ARCHITECTURES:
        cause = _cause([_spelling(f"the architecture {architecture}", _ARCHITECTURES[architecture])])
        lead = replace(cause, key="general.architecture")
        findings.refusals[:] = [lead if each.code == "program.unknown-family" else each for each in findings.refusals]
        return
    keys = {f"{architecture}.{key}": usual for key, usual in _KEYS.get(architecture, {}).items()}
    keys = {key: usual for key, usual in keys.items() if key in metadata}
    tensors = {
        name: usual
        for ending, usual in _TENSORS.get(architecture, {}).items()
        if (name := next(filter(re.compile(f"{ending}$").search, checkpoint.tensors), None))
    }
    tower = next((name for name in checkpoint.tensors if name.startswith(_TOWER)), None)
    signs = [_spelling(*each) for each in (tensors | keys).items()]
    if any(each.code == "program.config" for each in standing) or signs:
        signs += [f"a tower packed into the file ({tower[:80]})"] if tower else []
        signs += [key for key in _TOKENIZER_KEYS if key in metadata and architecture == "gemma3"]
    if not signs:
        return

    symptoms = [each for each in standing if each.code in _SYMPTOMS]
    if any(each.code == "program.config" for each in symptoms) or _misnames(symptoms, tensors):
        lead = replace(_cause(signs), key=next(iter(tensors | keys), tower))
        findings.refusals[:] = [lead, *(each for each in findings.refusals if each not in symptoms)]
        return
    # The rest of the file is sound. A key keeps its code, so that it can be waived and llama.cpp's rules still apply.
    for place, each in enumerate(findings.refusals):
        if each.code == "program.unknown-key" and each.key in keys:
            cause = _cause([_spelling(each.key, keys[each.key])])
            detail = "llama.cpp ignores it and may compute another model, so check a GGUF from llama.cpp's converter"
            findings.refusals[place] = replace(cause, code=each.code, key=each.key, detail=detail)
        elif each.code == "program.unknown-family":
            findings.refusals[place] = replace(each, detail=_cause(signs).why)


def _misnames(symptoms: list[Refusal], tensors: dict[str, str]) -> bool:
    """Whether a tensor in Ollama's spelling is unread."""
    return any(each.key in tensors for each in symptoms)


def _spelling(own: str, usual: str) -> str:
    return f"{own[:80]} (llama.cpp's {usual})" if usual else own[:80]


def _cause(signs: list[str]) -> Program:
    return Program(f"a GGUF in Ollama's own spelling, which only Ollama reads: {', '.join(signs[:4])}", code=_CODE)
