"""From a safetensors checkpoint's headers to the header of its conversion."""

import re
from collections.abc import Mapping
from typing import Any

from enginecheck.examine.examined import Examined
from enginecheck.families.registry import ARCHITECTURES, text_family
from enginecheck.runtimes.llamacpp import tensors
from enginecheck.runtimes.llamacpp.converter_config import Settings, Unconvertible
from enginecheck.runtimes.llamacpp.header import Header, Shapes
from enginecheck.runtimes.llamacpp.recipes import Recipe

# What the converter passes over: other towers, a draft head, and three kinds of buffer.
_SKIPPED = re.compile(
    r"(visual|talker|token2wav|code2wav|projector|patch_merger|patch_merge_mlp)\.|(vision|audio)[._]|patch_embed"
    r"|pre_mm_projector_norm|image_newline|view_seperator|^(model\.)?(mlp|(mtp|vit|vpm|siglip2|conformer|connector"
    r"|merger|resampler|sound_encoder|sound_projection|speech_embeddings)\.)"
    r"|\.(attention\.(masked_)?bias|rotary_emb\.inv_freq)$"
)
_LAYER = re.compile(r"\.layers\.(\d+)\.")
_BUFFER = re.compile(r"rotary_emb\.|position_ids$|causal_mask$|\.attn\.(masked_)?bias$")
# Those whose tensors it knows without "model." or the like before their names.
_BARE = (
    *("llama", "mistral3", "smollm3", "granite", "olmo2", "cohere2", "gpt2"),
    *("qwen2", "qwen3", "qwen35", "gemma", "gemma2", "gemma3"),
)
_DROP_DRAFTS = ("deepseek2", "glm4moe")
_ADD_PREFIX = ("LlamaModel", "Qwen2Model")


def chosen_class(config: Mapping[str, Any]) -> tuple[str | None, str]:
    """The class that the converter goes by, and the key that names it."""
    inner = config.get("text_config")
    for key, table in (("text_config.architectures", inner), ("architectures", config)):
        if isinstance(table, Mapping) and isinstance(names := table.get("architectures"), list) and names:
            return str(names[0]), key
    return None, "architectures"


def predict(examined: Examined, recipe: Recipe, settings: Settings) -> Header:
    """The header of the GGUF, but for its tokenizer. Raises Unconvertible."""
    header, (name, key) = Header(recipe.architecture, settings), chosen_class(examined.checkpoint.config or {})
    # How a gain or a matrix is stored does not show in a program, so the comparison would not see this.
    ours, theirs = settings.family, text_family(ARCHITECTURES[recipe.architecture])
    if (ours.norms.plus_one, ours.transposed) != (theirs.norms.plus_one, theirs.transposed):
        raise Unconvertible(key, f"it takes the weights for those of {name}, which stores them in another way")
    stored = _kept(examined, recipe, settings)
    first = next((each for each in stored if re.search(r"(^|\.)(layers|h)\.0\.", each)), "")
    bare = first.startswith(("layers.", "h."))
    if name in _ADD_PREFIX and not bare:
        raise Unconvertible(key, f"it takes {name} to mean that the tensors' names have no prefix")
    if bare and (recipe.architecture not in _BARE or any(".experts." in each for each in stored)):
        raise Unconvertible(first, "it does not know this family's tensors without a prefix to their names")
    infos = examined.traced.tensors
    banks = [infos.get(each) for each in stored if each.endswith(".experts.down_proj")]
    flipped = recipe.architecture == "llama4" or any(bank and bank.format != "MXFP4" for bank in banks)
    try:
        header.put("block_count", "u32", settings.depth)
        recipe.keys(header, settings)
        tensors.convert(header, stored, recipe.reshape, flipped)
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        # The converter reads keys that transformers does not, so nothing has checked them; and it does not either.
        raise Unconvertible(settings.last, f"it cannot use the value of {settings.last}") from error
    return header


def _kept(examined: Examined, recipe: Recipe, settings: Settings) -> Shapes:
    """The tensors that the program reads, and the others that the converter does not pass over."""
    graph = examined.traced.graph
    stored = {name: tuple(map(int, shape)) for name, shape in (graph.weights if graph else {}).items()}
    # A waiver does not take a tensor out of the files. A refusal that stands already explains those that are unread.
    refused = not all(map(examined.waivers.covers, examined.findings.refusals))
    unread = {each.key for each in examined.findings.refusals}
    for name, info in () if refused else examined.traced.tensors.items():
        if name not in stored and not _SKIPPED.search(name):
            if _BUFFER.search(name):
                raise Unconvertible(name, "it has no name for this buffer, which is no weight and can be removed")
            layer = _LAYER.search(name)
            if not layer and name in unread and not name.endswith(".bias"):
                raise Unconvertible(name, "it has no name for this tensor, waived or not; save the model without it")
            if not (layer and int(layer[1]) >= settings.depth and recipe.architecture in _DROP_DRAFTS):
                stored[name] = info.shape
    return stored
