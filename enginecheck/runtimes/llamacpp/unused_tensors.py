"""Tensors of a GGUF that the logits do not depend on, but that llama.cpp checks as it loads."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

from enginecheck.families.spelling import SCALED
from enginecheck.loader import TensorInfo
from enginecheck.refusals import MissingTensor, Refusal, Shape, UnreadTensor
from enginecheck.runtimes.llamacpp.extras import same_shape
from enginecheck.runtimes.llamacpp.loading import loading

_NAME = re.compile(r"blk\.(\d{1,6})\.(.+?)(\.(weight|bias|scale|input_scale|[kv]_scale))?")
_NEEDED = frozenset(f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm"))
_OPTIONAL = frozenset(
    ("exp_probs_b", *(f"nextn.{name}" for name in ("embed_tokens", "shared_head_head", "shared_head_norm")))
)
_REMOVE = "Remove `TENSOR` from the GGUF."
_FUSED = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}
_INPUT_SCALED = SCALED | {"output", *(f"ffn_{name}_exps" for name in ("gate", "up", "down"))}


def unwaivable(unread: UnreadTensor, where: str) -> UnreadTensor:
    """An unread tensor with a remedy other than `--ignore`, which leaves it in the file for llama.cpp to stop at."""
    keep = "If training used it, switch it on in the config."
    if unread.code == "tensor.extra-layers":
        keep = "If all the layers were trained, set `KEY` to `N`."
    return replace(unread, advice=f"If the model computes without `TENSOR`, remove that from the {where}. {keep}")


def scale_faults(names: Iterable[str], cached: int) -> list[Refusal]:
    """The first activation or KV-cache scale that llama.cpp does not load. `cached` layers have their own cache."""
    for name in names:
        found = _NAME.fullmatch(name) if name.endswith("_scale") else None
        if not found:
            unused = name.endswith(".input_scale") and name != "output.input_scale"
        elif found[4] == "input_scale":
            unused = found[2] not in _INPUT_SCALED
        else:
            unused = bool(found[4]) and int(found[1]) >= cached
        if unused and ".nextn." not in name:
            return [UnreadTensor(name, detail="llama.cpp does not load this scale", advice=_REMOVE)]
    return []


def draft_faults(tensors: Mapping[str, TensorInfo], depth: int, blocks: int, architecture: str) -> list[Refusal]:
    """A draft layer has the modules of the last attention layer, and its own projection and norms."""
    layers: dict[int, dict[str, str]] = {}  # a stored tensor for each module
    for found in filter(None, map(_NAME.fullmatch, tensors)):
        layers.setdefault(int(found[1]), {}).update(dict.fromkeys(_FUSED.get(found[2], found.group(2, 2)), found[0]))
    last = max((layer for layer, each in layers.items() if layer < depth and "attn_output" in each), default=0)
    own = loading(architecture)
    modules = _NEEDED.union(layers.get(last, ()), own.draft_needs)
    # Where only the draft layers have experts, no other layer shows which FFN tensors to expect.
    unchecked = own.optional if "ffn_gate_inp" in modules or not own.dense_first else (*own.optional, "ffn_")
    modules = frozenset(each for each in modules if not each.startswith(unchecked))
    faults: list[Refusal] = []
    for layer in range(depth, blocks):
        faults += islice(_shape_faults(tensors, layer, last), 1)
        stored = {key: name for key, name in layers.get(layer, {}).items() if not key.startswith(unchecked)}
        detail = "llama.cpp does not load it in a draft layer"
        faults += [
            UnreadTensor(stored[each], detail=detail, advice=_REMOVE)
            for each in sorted(stored.keys() - modules - _OPTIONAL)[:1]
        ]
        # Without its projection, the layer is taken to be in another file.
        if "nextn.eh_proj" in stored or own.whole_drafts:
            lacking = sorted(modules - stored.keys() - _OPTIONAL.difference(own.draft_needs))[:1]
            detail = "llama.cpp needs every tensor of a draft layer"
            faults += [MissingTensor(f"blk.{layer}.{each}.weight", detail=detail) for each in lacking]
    return faults


def _shape_faults(tensors: Mapping[str, TensorInfo], layer: int, like: int) -> Iterator[Shape]:
    start = f"blk.{like}."
    shapes = {name.removeprefix(start): info.shape for name, info in tensors.items() if name.startswith(start)}
    if (table := tensors.get("token_embd.weight")) and table.shape:
        width = table.shape[-1]
        shapes["nextn.eh_proj.weight"] = (width, 2 * width)
        shapes["layer_output_norm.weight"] = (width,)
        shapes |= {f"nextn.{name}.weight": (width,) for name in ("enorm", "hnorm", "shared_head_norm")}
        shapes |= {f"nextn.{name}.weight": table.shape for name in ("embed_tokens", "shared_head_head")}
    for name, shape in shapes.items():
        if (info := tensors.get(f"blk.{layer}.{name}")) and not same_shape(info.shape, shape):
            yield Shape(info.name, shape, info.shape)
