"""The names and shapes that conversion gives a checkpoint's tensors.

A stored name is mapped to its role (the name that the families' blocks use), and the role to its GGUF name.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from enginecheck.families import spelling
from enginecheck.families.registry import gguf_family
from enginecheck.runtimes.llamacpp.converted_header import Header, Shapes
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible

_IN_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks)\.(\d+)\.")
_BODY = re.compile(r"^((model|language_model|transformer|gpt_neox|backbone)\.)+")
_NESTED = re.compile(r"(model|transformer|gpt_neox|backbone)\.(\1|lm_head)\.")
_EXPERT = re.compile(r"(?<=\.experts)\.\d+(?=\.)")
_ONE_EXPERT = "#"  # starts the role of a tensor that is stored expert by expert
_HEAD = "output.weight"
_COLUMNS = ("mixer.A_log", "mixer.D")
_CHOICE_BIASES = ("mlp.e_score_correction_bias", "mlp.moe_statics.e_score_correction_bias", "mlp.expert_bias")
SAVE_AGAIN = "Load the model with transformers' AutoModelForCausalLM and save it again, which writes the usual names."


class LayerTensors(NamedTuple):
    """The tensors of one layer, or those outside the layers, by role."""

    shapes: Shapes
    config: ConverterConfig
    flipped: bool  # the stacked experts are stored [experts, in, out]


Reshape = Callable[[LayerTensors], None]


def _respelled(name: str, table: Mapping[str, str]) -> str:
    start = name
    while start and start not in table:
        start = start.rpartition(".")[0]
    return table[start] + name[len(start) :] if start else name


def convert(h: Header, stored: Shapes, steps: Sequence[Reshape], flipped: bool) -> None:
    """Add the conversion of the `stored` tensors to the header."""
    family, gguf = h.config.family, gguf_family(h.architecture).gguf
    roles = {name: role for role, name in family.names.items()} | dict.fromkeys(family.heads, "output")
    names = {**spelling.NAMES, **(gguf.names if gguf else {})}
    # transformers loads a prefix that comes twice, or stands before the head. The converter's table has no such names.
    if name := next((name for name in stored if _NESTED.match(name.replace("language_model.", ""))), None):
        raise Unconvertible(name, "it does not know this prefix of a tensor's name", SAVE_AGAIN)
    parts: dict[str, Shapes] = {}
    for (name, shape), count in Counter((_EXPERT.sub(".#", name), shape) for name, shape in stored.items()).items():
        numbered = _IN_LAYER.search(name)
        own = name[numbered.end() :] if numbered else _BODY.sub("", name)
        role = _respelled(own.replace(".#", ""), roles)
        shape = tuple(size for size in shape if size != 1) if len(shape) == 3 and "conv" in role else shape
        part = parts.setdefault(f"blk.{numbered[1]}." if numbered else "", {})
        part |= {_ONE_EXPERT + role: (count, *shape)} if ".#" in own else {role: shape}
    for prefix, shapes in parts.items():
        for step in steps:
            step(LayerTensors(shapes, h.config, flipped))
        for role, shape in shapes.items():
            if role.startswith(_ONE_EXPERT) or re.fullmatch(r"mlp\.experts\.\w+", role):
                layer_name = prefix.replace("blk", "layers", 1)
                name = next(name for name in stored if layer_name in name and ".experts." in name)
                stacked = not role.startswith(_ONE_EXPERT)
                stored_as, wanted = ("stacked", "one by one") if stacked else ("one by one", "stacked")
                advice = f"Store the experts {wanted}, under the names of the publisher's checkpoint."
                raise Unconvertible(
                    name, f"it does not read this family's experts {stored_as} under these names", advice
                )
            h.tensors[prefix + _respelled(role, names)] = shape


def stack_experts(layer: LayerTensors) -> None:
    """Stack the experts' tensors into one bank."""
    for role in [role for role in layer.shapes if role.startswith(_ONE_EXPERT)]:
        layer.shapes[role[1:]] = layer.shapes.pop(role)


def mixtral(layer: LayerTensors) -> None:
    """Stack the experts, but only under Mixtral's original names (block_sparse_moe)."""
    for role in [role for role in layer.shapes if "block_sparse_moe." in role]:
        layer.shapes[role.replace("block_sparse_moe", "mlp").removeprefix(_ONE_EXPERT)] = layer.shapes.pop(role)


def flip_banks(layer: LayerTensors) -> None:
    """Transpose banks that are stored [experts, in, out]."""
    for role in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"):
        if layer.flipped and (shape := layer.shapes.get(role)):
            layer.shapes[role] = (shape[0], shape[2], shape[1])


def split_banks(layer: LayerTensors) -> None:
    """A fused bank of gate and up becomes two, and so do its biases."""
    for stored, end in (("", ".weight"), ("_bias", ".bias")):
        if shape := layer.shapes.pop(f"mlp.experts.down_proj{stored}", None):
            layer.shapes[f"mlp.experts.down_proj{end}"] = shape
        if shape := layer.shapes.pop(f"mlp.experts.gate_up_proj{stored}", None):
            for name in ("gate", "up"):
                layer.shapes[f"mlp.experts.{name}_proj{end}"] = (shape[0], shape[1] // 2, *shape[2:])


def flip_matrices(layer: LayerTensors) -> None:
    """Transpose GPT-2's Conv1D matrices, which are stored [in, out]."""
    layer.shapes.update({role: shape[::-1] for role, shape in layer.shapes.items() if "_proj." in role})


def split_latent(layer: LayerTensors) -> None:
    """Split kv_b_proj into each head's key and value matrices."""
    if shape := layer.shapes.pop("self_attn.kv_b_proj.weight", None):
        heads, keys, values = map(layer.config.need, ("num_attention_heads", "qk_nope_head_dim", "v_head_dim"))
        layer.shapes["self_attn.k_b_proj.weight"] = (heads, shape[1], keys)
        layer.shapes["self_attn.v_b_proj.weight"] = (heads, values, shape[1])


def split_delta_inputs(layer: LayerTensors) -> None:
    """Gated DeltaNet's gate is taken out of its fused input."""
    if shape := layer.shapes.pop("linear_attn.in_proj_qkvz.weight", None):
        gate = layer.config.need("linear_num_value_heads") * layer.config.need("linear_value_head_dim")
        layer.shapes["linear_attn.in_proj_qkv.weight"] = (shape[0] - gate, shape[1])
        layer.shapes["linear_attn.in_proj_z.weight"] = (gate, shape[1])


def merge_delta_inputs(layer: LayerTensors) -> None:
    """Gated DeltaNet's four inputs become two, unless they are quantised."""
    for halves in () if layer.config.get("quantization_config") else (("qkv", "z"), ("b", "a")):
        roles = [f"linear_attn.in_proj_{half}.weight" for half in halves]
        if all(role in layer.shapes for role in roles):
            first, second = map(layer.shapes.pop, roles)
            layer.shapes[f"linear_attn.in_proj_{''.join(halves)}.weight"] = (first[0] + second[0], first[1])


def mamba2(layer: LayerTensors) -> None:
    """A_log and D become columns, and the norm's weight gets a row for each group."""
    if gain := layer.shapes.get("mixer.norm.weight"):
        groups = layer.config.get("n_groups") or 1
        layer.shapes["mixer.norm.weight"] = (groups, gain[0] // groups)
    layer.shapes.update({role: (*shape, 1) for role, shape in layer.shapes.items() if role in _COLUMNS})


def choice_bias(layer: LayerTensors) -> None:
    """The bias by which experts are chosen takes its usual role, from the other places in which it is published."""
    for role in [role for role in layer.shapes if role in _CHOICE_BIASES]:
        layer.shapes["mlp.gate.e_score_correction_bias"] = layer.shapes.pop(role)


def drop_text_model(layer: LayerTensors) -> None:
    """Idefics3's prefix is taken off."""
    for role in [role for role in layer.shapes if role.startswith("text_model.")]:
        layer.shapes[role.removeprefix("text_model.")] = layer.shapes.pop(role)


def drop_head(layer: LayerTensors) -> None:
    """The stored head is left out, whether or not it is the embedding."""
    layer.shapes.pop(_HEAD, None)


def drop_tied_head(layer: LayerTensors) -> None:
    """The stored head is left out if the config ties it."""
    if layer.config.get("tie_word_embeddings"):
        drop_head(layer)
