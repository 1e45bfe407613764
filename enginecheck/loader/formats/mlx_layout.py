"""mlx-lm saves a model as it holds it. This gives its tensors the names that the model's publisher did.

It also swaps a convolution's last two axes, splits latent attention's `kv_b_proj`, and adds the 1 to Qwen3.5's norms.
The families read those where `Builder.mlx` is set.
"""

import re

from enginecheck.loader.checkpoint import Checkpoint, TensorInfo
from enginecheck.loader.formats.layout import Parts

_Renames = tuple[tuple[str, str], ...]

_NUMBERED: _Renames = ((r"gate_proj\.", "w1."), (r"down_proj\.", "w2."), (r"up_proj\.", "w3."))
_LATENT: _Renames = ((r"\.embed_q\.", ".k_b_proj."), (r"\.unembed_out\.", ".v_b_proj."))
_WRAPPED: _Renames = ((r"^language_model\.model\.", "model.language_model."), (r"^language_model\.(?=lm_head\.)", ""))
_QWEN_WRAPPED: _Renames = (*_WRAPPED, (r"^vision_tower\.", "model.visual."))
_AS_PUBLISHED = """
    cohere cohere2 ernie4_5 exaone4 gemma gemma2 gemma3 gemma3_text gemma4_text glm4 glm4_moe granite helium
    hunyuan_v1_dense lfm2 llama ministral3 mistral mistral3 nemotron olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_moe
    qwen3 qwen3_moe qwen3_next seed_oss smollm3 stablelm starcoder2
"""

FAMILIES: dict[str, _Renames] = {
    **dict.fromkeys(_AS_PUBLISHED.split(), ()),
    **dict.fromkeys(("mixtral", "minimax_m2", "lfm2_moe"), _NUMBERED),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), _LATENT),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _QWEN_WRAPPED),
    "gemma4": (*_WRAPPED, (r"^(?=(vision|audio)_tower\.|embed_(vision|audio)\.)", "model.")),
    "gpt_oss": ((r"(?<=experts\.)(\w+_proj)\.bias$", r"\1_bias"),),
    "nemotron_h": ((r"\.fc1\.", ".up_proj."), (r"\.fc2\.", ".down_proj.")),
}
"""The families whose layout is known, and held to mlx-lm's logits by fixtures/formats/sweep.py."""

_BANK = re.compile(r"(.*?)\.(?:switch_mlp|experts\.switch_glu|experts)\.(\w+)\.weight")
_MOST_EXPERTS = 4096
_MOST_TENSORS = 2_000_000


def respell(checkpoint: Checkpoint) -> None:
    """Rename the folded tensors, and make one of each expert. One whose new name is taken stays, and is unread."""
    tensors, renames = checkpoint.tensors, FAMILIES[str((checkpoint.config or {}).get("model_type"))]
    stored_names: dict[str, str] = {}
    for stored, info in list(tensors.items()):
        name = stored
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        new = _experts(name, info) or {name: info._replace(name=name)}
        if stored not in new and len(tensors) < _MOST_TENSORS and tensors.keys().isdisjoint(new):
            del tensors[stored]
            tensors |= new
            stored_names |= dict.fromkeys(new, stored)
    checkpoint.mlx, checkpoint.stored_names = True, stored_names


def _experts(name: str, info: TensorInfo) -> dict[str, TensorInfo]:
    if not (isinstance(info.parts, Parts) and len(info.shape) == 3 and (bank := _BANK.fullmatch(name))):
        return {}
    count, shape, layout = info.shape[0], info.shape[1:], info.parts.layout
    names = [f"{bank[1]}.experts.{expert}.{bank[2]}.weight" for expert in range(count * (count <= _MOST_EXPERTS))]
    return {
        own: info._replace(name=own, shape=shape, nbytes=info.nbytes // count, parts=Parts(info.parts, layout, expert))
        for expert, own in enumerate(names)
    }
