"""The configs under which a model might be written: plain families', and its own with some keys made neutral.

These are only proposals. Each is traced like any checkpoint, and taken only if weights for it can be found.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from enginecheck.examine import rope_keys
from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.families.registry import text_family
from enginecheck.lowering import Plan, Target
from enginecheck.lowering.units.attention import SelfAttention
from enginecheck.lowering.units.base import leaf
from enginecheck.lowering.units.ffn import FeedForward
from enginecheck.lowering.units.parts import activation_need
from enginecheck.lowering.units.stream import Block, Embedding, Head, StreamNorm
from enginecheck.writer.drafts import REMOVE, Draft


class CandidateLayout(NamedTuple):
    """A config, the names that decide which optional tensors its program reads, and the divisor of the stream."""

    draft: Draft
    names: Collection[str]
    stream: float = 1.0


_CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "ministral": "Ministral"}
_CLASSES |= {"smollm3": "SmolLM3", "glm": "Glm"}
_CARRIED = ("dtype", "torch_dtype", "use_cache", "transformers_version", "initializer_range", "attention_dropout")
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_GGUF_CARRIED = re.compile(
    r"(context|embedding|feed_forward)_length|block_count|vocab_size|rope\.(?!scaling\.finetuned).*"
    r"|attention\.(head_count(_kv)?|(key|value)_length|causal)"
)

# By transformers' name, in the order in which one takes the place of another.
_ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh"} | {name: name for name in ("gelu", "quick_gelu", "silu", "relu")}
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function", "activation", "mlp_hidden_act")

_BIASES = dict.fromkeys(("use_bias", "bias", "enable_bias"), False)
_NEUTRAL: dict[str, dict[str, Any]] = {
    "embedding.scale": {"embedding_multiplier": 1.0, "scale_emb": 1, "scale_embedding": False, "embedding_scale": 1.0},
    "block.scale": {"residual_multiplier": 1.0, "residual_scale": 1.0, "scale_depth": None},
    "head.scale": {"logits_scaling": 1.0, "logit_scale": 1.0, "lm_head_multiplier": 1.0, "dim_model_base": None},
    "attention.bias": dict.fromkeys(("attention_bias", "attention_out_bias", "qkv_bias", "use_qkv_bias"), False)
    | _BIASES,
    "latent-attention.bias": {"attention_bias": False},
    "ffn.bias": {"mlp_bias": False} | _BIASES,
}
_CAPS = {"attention.softcap": "attn_logit_softcapping", "head.softcap": "final_logit_softcapping"}
_GGUF_BIASES = {"attention.bias": r"blk\.\d+\.attn_(q|k|v|qkv|output)\.bias", "head.bias": r"output\.bias"}
_GGUF_BIASES |= {"ffn.bias": r"blk\.\d+\.ffn_(gate|up|down)\.bias"}

EXACT = frozenset(
    (*_NEUTRAL, *_GGUF_BIASES, "attention.scale", "attention.fused-qkv", "ffn.fused-gate-up", "tensor.format")
) | {"rope.adjacent", "rope.halves"}
"""The refusals that exact rewrites can mend."""


def _offered(target: Target) -> str | None:
    return next((name for name in _ACTIVATIONS if activation_need(name).code in target.features), None)


def own(
    draft: Draft, plan: Plan, lacking: Collection[str], target: Target, approximate: bool
) -> Iterator[CandidateLayout]:
    """The source's own family, without the `lacking` features as far as its keys and tensors can drop them."""
    wanted = {key: value for code in lacking for key, value in _NEUTRAL.get(code, {}).items()}
    attention = next((unit for unit in plan.units if isinstance(unit, SelfAttention)), None)
    if attention and "attention.scale" in lacking:
        size = attention.q.size
        wanted |= {"attention_multiplier": size**-0.5, "attention.scale": size**-0.5, "query_pre_attn_scalar": size}
        wanted |= {"key_multiplier": 1.0}
    if approximate:
        wanted |= {key: 0.0 if draft.gguf else None for code, key in _CAPS.items() if code in lacking}
        if any(code.startswith("activation.") for code in lacking) and (offered := _offered(target)):
            wanted |= dict.fromkeys(_ACTIVATION_KEYS, _ACTIVATIONS[offered])
    read = {key.removeprefix(draft.prefix) for key in draft.examined.traced.keys}
    edited = draft.edited({key: value for key, value in wanted.items() if key in read})

    names = list(draft.tensors)
    if draft.gguf:
        dropped = re.compile("|".join(pattern for code, pattern in _GGUF_BIASES.items() if code in lacking))
        names = [name for name in names if not dropped.fullmatch(name)]
        if "attention.fused-qkv" in lacking:
            names = _unfused(names)
    # A stored copy of a tied head would no longer be one.
    ties = (True,) if draft.examined.traced.tied_copy and "embedding.scale" in lacking else (False, True)
    for window, untie in product(_without_window(draft, plan, read), ties):
        found = edited.edited(window)
        if untie and not draft.gguf:
            found = found.untied()
        yield CandidateLayout(
            _limited(found, draft, plan), [*names, "output.weight"] if untie and draft.gguf else names
        )


def _unfused(names: Collection[str]) -> list[str]:
    return list(dict.fromkeys(name.replace(".attn_qkv.", f".attn_{part}.") for name in names for part in "qkv"))


def _without_window(draft: Draft, plan: Plan, read: Collection[str]) -> Iterator[dict[str, Any]]:
    """The ways to take out a window that the context never reaches, and last, to leave it."""
    if draft.context and not any(node.attrs["mask"].window for node in plan.graph if "mask" in node.attrs):
        if draft.gguf:
            yield {"attention.sliding_window": 0} if "attention.sliding_window" in read else {}
        elif "sliding_window" in read:
            kinds = draft.settings.get("layer_types") or [FULL] * (draft.examined.traced.layers or 0)
            full = {"layer_types": [FULL if kind == SLIDING else kind for kind in kinds], "use_sliding_window": False}
            full = {key: value for key, value in full.items() if key in read}
            # A family with layer_types may build its sliding mask whatever they say, and then needs the figure.
            yield full if "layer_types" in full else full | {"sliding_window": None}
    yield {}


def _limited(found: Draft, draft: Draft, plan: Plan) -> Draft:
    """With the context as the model's limit. What rope works out from the old limit is stated first."""
    if not draft.context:
        return found
    rotations = rope_keys.rotations(plan)
    if draft.gguf:
        key = "rope.scaling.original_context_length"
        if any(each.rope.scaling == "yarn" or each.divisors for each in rotations) and not found.settings.get(key):
            found = found.edited({key: draft.settings["context_length"]})
        return replace(found.edited({"context_length": draft.context}), context=None)
    family = text_family(str(draft.examined.traced.family))
    stated = {**(draft.settings.get("rope_parameters") or {}), **(draft.settings.get("rope_scaling") or {})}
    if rotations and stated.get("rope_type", stated.get("type", "default")) != "default" and FULL not in stated:
        pinned = rope_keys.block(draft.examined, rotations[0].rope, rotations[0].size, pinned=True)
        found = found.edited(rope_keys.spellings(pinned, str(found.settings.get("model_type"))))
    key = family.keys.get("max_position_embeddings", "max_position_embeddings")
    keys = [family.aliases.get(key, key), *([key] if key in found.settings else [])]
    return replace(found.edited(dict.fromkeys(keys, draft.context)), context=None)


def plain(draft: Draft, plan: Plan, target: Target, approximate: bool) -> Iterator[CandidateLayout]:
    """The families of RMSNorm, attention and a gated FFN, the plainest first."""
    units = [step.unit for step in plan.steps]
    mixers = [unit for unit in plan.units if isinstance(unit, SelfAttention)]
    ffns = [unit for unit in plan.units if isinstance(unit, FeedForward)]
    if not (mixers and len(mixers) == len(ffns) == (len(units) - 3) / 2):
        return
    embedding, block, norm, head = units[0], units[1], units[-2], units[-1]
    if not (isinstance(embedding, Embedding) and isinstance(block, Block)):
        return
    if not (isinstance(norm, StreamNorm) and isinstance(head, Head)):
        return
    # RMSNorm is nearly scale-invariant. So the residual scale can go into its epsilon and the embedding, and the
    # two largest matrices of each layer stay as they are. A QK norm shares the epsilon, and rules that out.
    stream = 1.0 if mixers[0].q.head_norm else abs((block.scale or 1.0) * (block.branches[0].scale or 1.0))
    tied = leaf(head.projection.weight) is leaf(embedding.table) and (embedding.scale or 1.0) == stream
    eps = float(f"{norm.norm.eps:.7g}") / stream**2
    if draft.gguf:
        yield from (CandidateLayout(*each, stream) for each in _plain_gguf(draft, plan, mixers[0], eps, tied))
        return
    activation = ffns[0].activation
    if approximate and activation_need(activation).code not in target.features:
        activation = _offered(target) or activation
    first, rotations = mixers[0], rope_keys.rotations(plan)
    given = {**draft.config, **{key: value for key, value in draft.settings.items() if value is not None}}
    limit = next((each.rope.original for each in rotations if each.rope.scaling == "dynamic"), plan.context)
    config = {key: given[key] for key in _CARRIED if key in given} | {key: given.get(key) for key in _TOKENS}
    config |= {
        "vocab_size": draft.examined.traced.vocabulary,
        "hidden_size": first.out.width,
        "intermediate_size": ffns[0].up.width,
        "num_hidden_layers": len(mixers),
        "num_attention_heads": first.q.count,
        "num_key_value_heads": first.k.count,
        "head_dim": first.q.size,
        "hidden_act": _ACTIVATIONS.get(activation, activation),
        "max_position_embeddings": limit,
        "rms_norm_eps": eps,
        "tie_word_embeddings": tied,
    }
    turns = rope_keys.block(draft.examined, rotations[0].rope, rotations[0].size, pinned=True) if rotations else None
    for model_type, keys in _families(mixers):
        if model_type == "llama" and first.out.width % first.q.count:  # which transformers rejects
            continue
        keys = {"architectures": [f"{_CLASSES[model_type]}ForCausalLM"], "model_type": model_type, **config, **keys}
        if turns:
            share = {"partial_rotary_factor": 1.0} if model_type == "glm" else {}
            keys |= rope_keys.spellings(share | turns, model_type)
        yield CandidateLayout(replace(draft, config=keys, context=None), ["lm_head.weight"] * (not tied), stream)


def _families(mixers: list[SelfAttention]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    window = next((each.mask.window for each in mixers if each.mask.window), None)
    kinds = {"sliding_window": window, "layer_types": [SLIDING if each.mask.window else FULL for each in mixers]}
    qwen = kinds | {"use_sliding_window": bool(window)}
    rotated = {"no_rope_layers": [int(bool(each.q.rotation)) for each in mixers]}
    for attention_bias, mlp_bias in ((False, False), (True, False), (False, True), (True, True)):
        biases = {"attention_bias": attention_bias, "mlp_bias": mlp_bias}
        yield "llama", biases
        if attention_bias and not mlp_bias:
            yield "qwen2", qwen
        if not attention_bias and not mlp_bias:
            yield "mistral", {"sliding_window": window}
            yield "ministral", kinds
        if not mlp_bias:
            yield "qwen3", qwen | {"attention_bias": attention_bias}
            yield "glm", {"attention_bias": attention_bias}  # for rope on a part of each head
        yield "smollm3", qwen | biases | rotated


def _plain_gguf(
    draft: Draft, plan: Plan, first: SelfAttention, eps: float, tied: bool
) -> Iterator[tuple[Draft, Collection[str]]]:
    """llama.cpp reads a bias or a head if it is stored, so those are named."""
    draft = _limited(draft, draft, plan)
    keys = {key: value for key, value in draft.settings.items() if _GGUF_CARRIED.fullmatch(key)}
    keys |= {"attention.layer_norm_rms_epsilon": eps, "attention.key_length": first.q.size}
    keys |= {"attention.value_length": first.q.size}
    if "rope_factors_long.weight" in draft.tensors:
        keys["rope.scaling.type"] = "longrope"
    architecture = "qwen3" if first.q.head_norm else "llama"
    types = {f"{architecture}.{key}": draft.types[draft.prefix + key] for key in keys.keys() & draft.settings.keys()}
    found = draft.edited(dict.fromkeys(draft.settings, REMOVE)).with_keys({"general.architecture": architecture})
    found = replace(found, types={**found.types, **types}).edited(keys)
    names = [name for name in _unfused(draft.tensors) if not name.endswith(".bias") and name != "output.weight"]
    names += ["output.weight"] * (not tied)
    yield found, names
    yield found, [*names, *(name for name in _unfused(draft.tensors) if name.endswith(".bias"))]
