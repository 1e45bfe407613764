"""Draft layers that resemble no layer of the model, so that their tensors follow from the keys alone."""

from collections.abc import Mapping

from enginecheck.loader import TensorInfo
from enginecheck.refusals import MissingTensor, Refusal, Shape, UnreadTensor
from enginecheck.runtimes.llamacpp.converted_header import Shapes
from enginecheck.runtimes.llamacpp.extras import same_shape
from enginecheck.runtimes.llamacpp.loading import FFN_KEY, HEADS_KEY, KV_HEADS_KEY, DraftLayer, Numbers

_APART = ("attn_q.weight", "attn_k.weight", "attn_v.weight")


def gains(keys: Numbers, *names: str) -> Shapes:
    """Norms over the stream."""
    return {f"{name}.weight": (keys.size("embedding_length"),) for name in names}


def attending(keys: Numbers, layer: int) -> Shapes:
    """What every draft layer has: its input's norms and projection, and attention."""
    width, heads = keys.size("embedding_length"), keys.at(HEADS_KEY, layer)
    shared = keys.at(KV_HEADS_KEY, layer) or heads
    key, value = (keys.size(f"attention.{each}_length") or width // (heads or 1) for each in ("key", "value"))
    shapes: Shapes = {"nextn.eh_proj.weight": (width, 2 * width), "attn_output.weight": (width, heads * value)}
    shapes |= {
        name: (rows, width) for name, rows in zip(_APART, (heads * key, shared * key, shared * value), strict=True)
    }
    return shapes | gains(keys, "attn_norm", "nextn.enorm", "nextn.hnorm")


def dense_ffn(keys: Numbers) -> Shapes:
    """A gated FFN."""
    width, inner = keys.size("embedding_length"), keys.at(FFN_KEY, 0)
    return {"ffn_gate.weight": (inner, width), "ffn_up.weight": (inner, width), "ffn_down.weight": (width, inner)}


def own_head(keys: Numbers, rows: int) -> Shapes:
    """A draft layer's own embedding and head, for a vocabulary of so many `rows`."""
    tables = {
        f"nextn.{name}.weight": (rows, keys.size("embedding_length")) for name in ("embed_tokens", "shared_head_head")
    }
    return gains(keys, "nextn.shared_head_norm") | tables


def declared_faults(tensors: Mapping[str, TensorInfo], keys: Numbers, layer: int, wanted: DraftLayer) -> list[Refusal]:
    """The first tensor of a draft layer that has another shape, that is not loaded, and that is missing."""
    start, needed = f"blk.{layer}.", dict(wanted.needed)
    stored = {name.removeprefix(start): info for name, info in tensors.items() if name.startswith(start)}
    if "attn_qkv.weight" in stored:
        needed["attn_qkv.weight"] = (sum(needed.pop(name)[0] for name in _APART), keys.size("embedding_length"))
    shapes = {**wanted.optional, **needed}
    for name in [name.removesuffix("weight") for name, shape in shapes.items() if "ffn_" in name and len(shape) > 1]:
        if wanted.scaled and name.endswith(("_exps.", "_shexp.")):
            shapes |= dict.fromkeys((f"{name}scale", f"{name}input_scale"), shapes[f"{name}weight"][:-2] or (1,))
    wrong = [name for name in stored if name in shapes and not same_shape(stored[name].shape, shapes[name])]
    faults: list[Refusal] = [Shape(start + name, shapes[name], stored[name].shape) for name in wrong[:1]]
    detail, advice = "llama.cpp does not load it in a draft layer", "Remove `TENSOR` from the GGUF."
    faults += [UnreadTensor(start + name, detail=detail, advice=advice) for name in sorted(stored.keys() - shapes)[:1]]
    # Without the first one's projection, the draft layers are taken to be in another file.
    if wanted.required or f"blk.{keys.depth}.nextn.eh_proj.weight" in tensors:
        detail = "llama.cpp needs every tensor of a draft layer"
        faults += [MissingTensor(start + name, detail=detail) for name in sorted(needed.keys() - stored)[:1]]
    return faults
