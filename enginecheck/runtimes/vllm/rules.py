"""What vLLM will not start with, whatever the quantisation: classes, contexts, GPUs and head sizes."""

import re

from enginecheck.examine.examined import Examined
from enginecheck.lowering.units.attention import LatentAttention, SelfAttention
from enginecheck.refusals import Findings, Limit, Program, Refusal
from enginecheck.refusals.words import shown
from enginecheck.runtimes.vllm.model import VllmModel
from enginecheck.runtimes.vllm.pinned import VLLM, pinned

_TASK = re.compile(r"(For[A-Z]\w+|LMHeadModel|Model)$")
_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "Model")
_LATENT_HEADS = {(128, 64, 128), (192, 64, 256), (64, 64, 128), (256, 0, 256)}  # plain and rotated key, and value


def class_refusal(examined: Examined) -> Refusal | None:
    """vLLM takes the first name in `architectures` that it has, also under the ending of another task."""
    if examined.checkpoint.container == "gguf":
        return Program(f"{VLLM} reads GGUF only through a plugin", code="vllm.gguf")
    names, known = (examined.checkpoint.config or {}).get("architectures"), pinned()
    if not (isinstance(names, list) and names):
        why = "vLLM chooses a model by architectures, and config.json names no class there"
        return Program(why, code="vllm.architecture", key="architectures", advice="Set `KEY` to the model's class.")
    spellings = {each for name in map(str, names) for each in (name, *(_TASK.sub(end, name) for end in _ENDINGS))}
    if spellings & known["registered"] or str(names[0]) in known["transformers"]:
        return None
    if release := known["removed"].get(name := str(names[0])):
        advice = f"Serve it with vLLM {release} or earlier, or with another engine."
        return Program(
            f"{name} was removed after vLLM {release}", code="vllm.architecture", key="architectures", advice=advice
        )
    why = f"{VLLM} has no {shown(name, 80)}, and was not seen to build it through transformers"
    return Program(why, code="vllm.architecture", key="architectures")


def require_capability(model: VllmModel, capability: int, what: str, key: str | None = None) -> list[Refusal]:
    """A refusal if the GPU is known to be older."""
    if model.capability is None or model.capability >= capability:
        return []
    why = f"{what} needs a GPU of capability {capability / 10}, and this one has {model.capability / 10}"
    return [Program(why, code="vllm.capability", key=key).with_placeholders(N=capability / 10)]


def judge_model(model: VllmModel, found: Findings) -> None:
    """Hold the context, the GPU and the heads to vLLM's rules."""
    if model.longest and (context := model.plan.context) and context > model.longest[0]:
        found.refuse(Limit("context", model.longest[0], context, code="vllm.context", key=model.longest[1]))
    found.refusals += require_capability(model, 75, f"{VLLM}, which is built for CUDA 13,")
    if model.indexer:
        found.refusals += require_capability(model, 90, "sparse attention", "index_topk")
    if model.lacks(80) and model.examined.setting("dtype", "torch_dtype") == "bfloat16":
        found.note("vllm.cast", f"this GPU has no bfloat16, so vLLM computes in {model.dtype}")
    for why in dict.fromkeys(filter(None, (_unfit_heads(model, unit) for unit in model.plan.units))):
        found.refuse(Program(why, code="vllm.head-size"))


def _unfit_heads(model: VllmModel, unit: object) -> str | None:
    if isinstance(unit, LatentAttention):
        plain, rotated, value = sizes = unit.q.size, unit.q_rope.size, unit.values.size(1)
        if model.is_latent and sizes not in _LATENT_HEADS:
            return f"vLLM has no kernel for latent attention with keys of {plain}+{rotated} and values of {value}"
        size = plain + rotated
    elif isinstance(unit, SelfAttention):
        size = unit.q.size
    else:
        return None
    if size >= 32 or (size % 8 == 0 and not model.lacks(80) and model.dtype != "f32"):
        return None
    return f"heads of {size} are too small for Triton, and FlashAttention needs a multiple of 8 and capability 8.0"
