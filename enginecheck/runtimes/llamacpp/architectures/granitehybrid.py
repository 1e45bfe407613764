"""How `granitehybrid` is converted and loaded."""

from collections.abc import Iterable

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import granitemoe
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import CORRECT, ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import KV_HEADS_KEY, Assertions, Loading, Numbers

_RENAME = 'In `KEY`, write "attention" and "mamba", which transformers also reads.'


def prefixed(*names: str) -> tuple[str, ...]:
    """The keys that it tries: each name, and then each after "mamba_"."""
    return (*names, *(f"mamba_{name}" for name in names))


def require_silu(c: ConverterConfig) -> None:
    """It asserts the activation."""
    if c.get("hidden_act") not in (None, "silu"):
        raise Unconvertible(c.last, "it converts this family only with SiLU")


def hybrid_keys(h: Header, c: ConverterConfig, attends: list[bool], inner: int, rope: bool) -> None:
    """Granite's keys, Mamba-2's for an `inner` width, and the KV heads of each layer."""
    h.put("block_count", "u32", len(attends))
    if (c.given.get(c.rope_key) or {}).get("rope_type", "") is None:
        raise Unconvertible(c.path(f"{c.rope_key}.rope_type"), "rope_type is null", CORRECT)
    granitemoe.keys(h, c)
    h.put("ssm.conv_kernel", "u32", c.need(*prefixed("conv_kernel", "d_conv")))
    h.put("ssm.state_size", "u32", c.need(*prefixed("state_size", "d_state", "state_dim", "ssm_state_size")))
    c.values["n_groups"] = c.need(*prefixed("n_groups", "num_groups"))
    h.put("ssm.group_count", "u32", c.values["n_groups"])
    h.put("ssm.time_step_rank", "u32", c.need(*prefixed("n_heads", "num_heads")))
    h.put("ssm.inner_size", "u32", inner)
    heads = c.need("num_key_value_heads")
    h.put(KV_HEADS_KEY, "u32", [heads if each else 0 for each in attends])
    if rotated := c.get("attn_rotary_emb"):
        h.put("rope.dimension_count", "u32", rotated)
    h.put("rope.scaling.finetuned", "bool", rope)
    if not rope and "max_position_embeddings" not in c.values:
        h.put("context_length", "u32", 1 << 20)
    require_silu(c)
    if inner % (size := c.get(*prefixed("d_head")) or 64):
        raise Unconvertible(c.last, f"Mamba's inner size, {inner}, must be a multiple of {size}")


def _attends(c: ConverterConfig) -> list[bool]:
    kinds, listed = c.get("layer_types"), c.get("attn_layer_indices")
    if kinds and "full_attention" in kinds:
        why = 'it knows a layer of attention only as "attention", and would take "full_attention" for Mamba'
        raise Unconvertible(c.path("layer_types"), why, _RENAME)
    if kinds or listed:
        return [kinds[layer] == "attention" if kinds else layer in listed for layer in range(c.depth)]
    if not c.get("attn_layer_period"):
        raise Unconvertible(
            c.path("layer_types"), "config.json has no layer_types, attn_layer_indices or attn_layer_period"
        )
    return [layer % c.need("attn_layer_period") == c.need("attn_layer_offset") for layer in range(c.depth)]


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    c.read_as_stored()
    attends = _attends(c)
    inner = c.need(*prefixed("expand", "num_heads")) * c.need("mamba_head_dim", "hidden_size")
    hybrid_keys(h, c, attends, inner, all(attends) or "BambaForCausalLM" in c.need("architectures"))


def _without_mamba(c: ConverterConfig) -> Converter | None:
    kinds, listed, depth = (c.given.get(key) for key in ("layer_types", "attn_layer_indices", "num_hidden_layers"))
    if isinstance(kinds, list) and kinds:
        attending = all(kind == "attention" for kind in kinds)
    else:
        attending = isinstance(listed, list) and type(depth) is int and all(n in listed for n in range(depth))
    architecture = "granitemoe" if c.given.get("num_experts_per_tok") else "granite"
    return CONVERTER._replace(architecture=architecture, padding=1, choose=None) if attending else None


def both_kinds(keys: Numbers, mixers: Iterable[int]) -> Assertions:
    """Of the layers that are `mixers`, one must have KV heads and one not: llama.cpp aborts on an unused input."""
    kinds = {bool(keys.at(KV_HEADS_KEY, layer)) for layer in mixers}
    yield KV_HEADS_KEY, len(kinds) < 2, f"{keys.architecture} must have a Mamba layer and a layer of attention"


def assertions(keys: Numbers) -> Assertions:
    """Both kinds of layer occur, and Mamba is twice as wide as the stream."""
    yield from both_kinds(keys, range(keys.depth))
    inner = 2 * keys.size("embedding_length")
    yield "ssm.inner_size", keys.size("ssm.inner_size") != inner, f"ssm.inner_size must be {inner}, twice the width"


CONVERTER: Converter = Converter(
    "granitehybrid",
    keys,
    (granitemoe.split_ffns, tensors.mamba2),
    vocabulary="either",
    padding=8,
    choose=_without_mamba,
)
CONVERTERS = for_classes(CONVERTER, "GraniteMoeHybrid Bamba")
LOADING = Loading(uneven=(KV_HEADS_KEY,), assertions=assertions)
