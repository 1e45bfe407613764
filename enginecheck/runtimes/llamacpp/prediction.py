"""From a safetensors checkpoint's headers to the header of its conversion."""

import re
from collections.abc import Mapping
from typing import Any

from enginecheck.examine.examined import Examined
from enginecheck.families.registry import gguf_family
from enginecheck.runtimes.llamacpp import converted_tensors
from enginecheck.runtimes.llamacpp.converted_header import Header, Shapes
from enginecheck.runtimes.llamacpp.converted_tensors import SAVE_AGAIN
from enginecheck.runtimes.llamacpp.converter_config import CORRECT, ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter

# What the converter skips: other towers, a draft head, and three kinds of buffer.
_SKIPPED = re.compile(
    r"(visual|talker|token2wav|code2wav|projector|patch_merger|patch_merge_mlp)\.|(vision|audio)[._]|patch_embed"
    r"|pre_mm_projector_norm|image_newline|view_seperator|^(model\.)?(mlp|(mtp|vit|vpm|siglip2|conformer|connector"
    r"|merger|resampler|sound_encoder|sound_projection|speech_embeddings)\.)"
    r"|\.(attention\.(masked_)?bias|rotary_emb\.inv_freq)$"
)
_LAYER = re.compile(r"\.layers\.(\d+)\.")
_BUFFER = re.compile(r"rotary_emb\.|position_ids$|causal_mask$|\.attn\.(masked_)?bias$")
_REMOVE = "Remove `KEY` from the safetensors files."
_ADD_PREFIX = ("LlamaModel", "Qwen2Model")


def chosen_class(config: Mapping[str, Any]) -> tuple[str | None, str]:
    """The class that the converter goes by, and the key that names it."""
    inner = config.get("text_config")
    for key, table in (("text_config.architectures", inner), ("architectures", config)):
        if isinstance(table, Mapping) and isinstance(names := table.get("architectures"), list) and names:
            return str(names[0]), key
    return None, "architectures"


def predict(examined: Examined, converter: Converter, config: ConverterConfig) -> Header:
    """The header of the GGUF, without its tokenizer. Raises Unconvertible."""
    converter = converter.chosen(config)
    header = Header(converter.architecture, config, examined.checkpoint)
    name, key = chosen_class(examined.checkpoint.config or {})
    # A program does not show that a norm's weight is stored minus 1, or a matrix transposed, so check it here.
    ours, theirs = config.family, gguf_family(converter.architecture)
    if (ours.norms.plus_one, ours.transposed) != (theirs.norms.plus_one, theirs.transposed):
        why = f"it would read the weights as those of {name}, which stores them in another way"
        raise Unconvertible(key, why, "Set `KEY` to the class that the model was trained as.")
    stored = _kept(examined, converter, config)
    first = next((each for each in stored if re.search(r"(^|\.)(layers|h|blocks)\.0\.", each)), "")
    bare = first.startswith(("layers.", "h.", "blocks."))
    if name in _ADD_PREFIX and not bare:
        raise Unconvertible(key, f"for {name}, it expects tensor names without a prefix", SAVE_AGAIN)
    if bare and not converter.require_release and (not converter.bare or any(".experts." in each for each in stored)):
        raise Unconvertible(first, "it does not know this family's tensors without a prefix to their names", SAVE_AGAIN)
    infos = examined.traced.tensors
    header.stored, header.has_tensors = {*stored, *infos}, bool(infos) and not examined.options.config_only
    banks = [infos.get(each) for each in stored if each.endswith(".experts.down_proj")]
    flipped = converter.architecture == "llama4" or any(bank and bank.format != "MXFP4" for bank in banks)
    try:
        header.put("block_count", "u32", config.depth)
        converter.keys(header, config)
        renamed = {new: shape for old, shape in stored.items() if (new := converter.rename(old, config))}
        converted_tensors.convert(header, renamed, converter.reshape, flipped)
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        # The converter reads keys that transformers does not, so nothing has validated their values.
        raise Unconvertible(config.last, f"it cannot use the value of {config.last}", CORRECT) from error
    return header


def is_skipped(name: str, converter: Converter, config: ConverterConfig) -> bool:
    """Whether the converter leaves out a tensor that the program does not read."""
    if _SKIPPED.search(name) or (converter.skips and re.match(converter.skips, name)):
        return True
    if converter.rename(name, config) is None:
        return True
    layer = _LAYER.search(name) if converter.drops_drafts and not _BUFFER.search(name) else None
    return bool(layer and int(layer[1]) >= config.depth)


def _kept(examined: Examined, converter: Converter, config: ConverterConfig) -> Shapes:
    """The tensors that the program reads, and the others that the converter does not skip."""
    graph = examined.traced.graph
    stored = {name: tuple(map(int, shape)) for name, shape in (graph.weights if graph else {}).items()}
    stored |= {
        name: shape for name, shape in examined.traced.implied.items() if not is_skipped(name, converter, config)
    }
    # A waiver does not take a tensor out of the files. A refusal that stands already explains those that are unread.
    refused = not all(map(examined.waivers.covers, examined.findings.refusals))
    unread = {each.key for each in examined.findings.refusals}
    for name, info in () if refused else examined.traced.tensors.items():
        if name not in stored and not is_skipped(name, converter, config):
            if _BUFFER.search(name):
                raise Unconvertible(name, "it has no GGUF name for this buffer, which is no weight", _REMOVE)
            if not _LAYER.search(name) and name in unread and not name.endswith(".bias"):
                raise Unconvertible(name, "it has no GGUF name for this tensor, even if it is waived", _REMOVE)
            stored[name] = info.shape
    return stored
