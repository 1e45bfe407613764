"""The names and shapes that conversion gives a checkpoint's tensors.

A stored name is read back into its role, as blocks ask for it, and that is spelled as the GGUF architecture has it.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from enginecheck.families import spelling
from enginecheck.families.registry import ARCHITECTURES, text_family
from enginecheck.runtimes.llamacpp.converter_config import Settings, Unconvertible
from enginecheck.runtimes.llamacpp.header import Header, Shapes

_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")
_BODY = re.compile(r"^((model|language_model|transformer|gpt_neox|backbone)\.)+")
_NESTED = re.compile(r"(model|transformer|gpt_neox|backbone)\.(\1|lm_head)\.")
_EXPERT = re.compile(r"(?<=\.experts)\.\d+(?=\.)")
_ONE_EXPERT = "#"  # starts the role of a tensor that is stored expert by expert
_HEAD = "output.weight"


class Part(NamedTuple):
    """The tensors of one layer, or those outside the layers, by role."""

    shapes: Shapes
    settings: Settings
    flipped: bool  # stacked experts of a family that has them [in, out] are so here


Reshape = Callable[[Part], None]


def _respelled(name: str, table: Mapping[str, str]) -> str:
    start = name
    while start and start not in table:
        start = start.rpartition(".")[0]
    return table[start] + name[len(start) :] if start else name


def convert(h: Header, stored: Shapes, steps: Sequence[Reshape], flipped: bool) -> None:
    """Add the conversion of the `stored` tensors to the header."""
    family, gguf = h.settings.family, text_family(ARCHITECTURES[h.architecture]).gguf
    roles = {name: role for role, name in family.names.items()} | dict.fromkeys(family.heads, "output")
    names = {**spelling.NAMES, **(gguf.names if gguf else {})}
    # transformers loads a prefix that comes twice, or stands before the head. The converter's table has no such names.
    if name := next((name for name in stored if _NESTED.match(name.replace("language_model.", ""))), None):
        raise Unconvertible(name, "it does not know this prefix of a tensor's name")
    parts: dict[str, Shapes] = {}
    for (name, shape), count in Counter((_EXPERT.sub(".#", name), shape) for name, shape in stored.items()).items():
        layer = _IN_LAYER.search(name)
        own = name[layer.end() :] if layer else _BODY.sub("", name)
        role = _respelled(own.replace(".#", ""), roles)
        shape = tuple(size for size in shape if size != 1) if len(shape) == 3 and "conv" in role else shape
        part = parts.setdefault(f"blk.{layer[1]}." if layer else "", {})
        part |= {_ONE_EXPERT + role: (count, *shape)} if ".#" in own else {role: shape}
    for prefix, shapes in parts.items():
        for step in steps:
            step(Part(shapes, h.settings, flipped))
        for role, shape in shapes.items():
            if role.startswith(_ONE_EXPERT) or re.fullmatch(r"mlp\.experts\.\w+", role):
                layer_name = prefix.replace("blk", "layers", 1)
                name = next(name for name in stored if layer_name in name and ".experts." in name)
                raise Unconvertible(
                    name, "it does not take this family's experts in the layout that they are stored in"
                )
            h.tensors[prefix + _respelled(role, names)] = shape


def stack_experts(part: Part) -> None:
    """One tensor for each expert becomes a bank."""
    for role in [role for role in part.shapes if role.startswith(_ONE_EXPERT)]:
        part.shapes[role[1:]] = part.shapes.pop(role)


def mixtral(part: Part) -> None:
    """The same, but only under Mixtral's first names."""
    for role in [role for role in part.shapes if "block_sparse_moe." in role]:
        part.shapes[role.replace("block_sparse_moe", "mlp").removeprefix(_ONE_EXPERT)] = part.shapes.pop(role)


def flip_banks(part: Part) -> None:
    """Banks that are stored [experts, in, out]."""
    for role in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"):
        if part.flipped and (shape := part.shapes.get(role)):
            part.shapes[role] = (shape[0], shape[2], shape[1])


def split_banks(part: Part) -> None:
    """A fused bank of gate and up becomes two, and so do its biases."""
    for stored, end in (("", ".weight"), ("_bias", ".bias")):
        if shape := part.shapes.pop(f"mlp.experts.down_proj{stored}", None):
            part.shapes[f"mlp.experts.down_proj{end}"] = shape
        if shape := part.shapes.pop(f"mlp.experts.gate_up_proj{stored}", None):
            for name in ("gate", "up"):
                part.shapes[f"mlp.experts.{name}_proj{end}"] = (shape[0], shape[1] // 2, *shape[2:])


def flip_matrices(part: Part) -> None:
    """GPT-2's, which are stored [in, out]."""
    part.shapes.update({role: shape[::-1] for role, shape in part.shapes.items() if "_proj." in role})


def split_latent(part: Part) -> None:
    """The matrix from the latent becomes one for each head's keys and one for its values."""
    if shape := part.shapes.pop("self_attn.kv_b_proj.weight", None):
        heads, keys, values = map(part.settings.need, ("num_attention_heads", "qk_nope_head_dim", "v_head_dim"))
        part.shapes["self_attn.k_b_proj.weight"] = (heads, shape[1], keys)
        part.shapes["self_attn.v_b_proj.weight"] = (heads, values, shape[1])


def split_delta_inputs(part: Part) -> None:
    """Gated DeltaNet's gate is taken out of its fused input."""
    if shape := part.shapes.pop("linear_attn.in_proj_qkvz.weight", None):
        gate = part.settings.need("linear_num_value_heads") * part.settings.need("linear_value_head_dim")
        part.shapes["linear_attn.in_proj_qkv.weight"] = (shape[0] - gate, shape[1])
        part.shapes["linear_attn.in_proj_z.weight"] = (gate, shape[1])


def merge_delta_inputs(part: Part) -> None:
    """Gated DeltaNet's four inputs become two, unless they are quantised."""
    for halves in () if part.settings.get("quantization_config") else (("qkv", "z"), ("b", "a")):
        roles = [f"linear_attn.in_proj_{half}.weight" for half in halves]
        if all(role in part.shapes for role in roles):
            first, second = map(part.shapes.pop, roles)
            part.shapes[f"linear_attn.in_proj_{''.join(halves)}.weight"] = (first[0] + second[0], first[1])


def mamba2(part: Part) -> None:
    """The heads' scalars become columns, and the gain has a row for each group."""
    if gain := part.shapes.get("mixer.norm.weight"):
        groups = part.settings.get("n_groups") or 1
        part.shapes["mixer.norm.weight"] = (groups, gain[0] // groups)
        part.shapes.update({role: (*part.shapes[role], 1) for role in ("mixer.A_log", "mixer.D")})


def drop_head(part: Part) -> None:
    """The stored head is left out, whether or not it is the embedding."""
    part.shapes.pop(_HEAD, None)


def drop_tied_head(part: Part) -> None:
    """The same, where the config ties it."""
    if part.settings.get("tie_word_embeddings"):
        drop_head(part)
