"""What a DeepSeek-V4 config says of each layer, in the keys of its releases or those that transformers writes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from enginecheck.families.blocks.compressed import Runs
from enginecheck.families.blocks.layers import SLIDING
from enginecheck.families.blocks.rope import block, from_block, from_gguf
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config
from enginecheck.program import Rope

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_KINDS = {0: SLIDING, 4: _SPARSE, 128: _HEAVY}
_RATE_KEYS = {_SPARSE: "compress_rate_csa", _HEAVY: "compress_rate_hca"}
_ROPES = ("main", "compress")
_LEAST_LIMIT = 1e-6  # llama.cpp takes a lower one for no clamp
_SQRT_SOFTPLUS = 4


def _entry(m: Builder, key: str, allowed: Sequence[Any]) -> Any:
    """The current layer's, or None without the list. Releases list the draft layers too."""
    if m.config.get(key) is None:
        return None
    entries = m.config.items(key)
    if len(entries) < m.depth or entries[m.layer] not in allowed:
        raise m.config.invalid(key, f"one of {', '.join(map(str, allowed))} for each of {m.depth} layers")
    return entries[m.layer]


def runs(m: Builder) -> Runs | None:
    """How the current layer compresses its tokens, if it does."""
    c = m.config
    if m.gguf:
        c.items("compress_ratios")
        ratio = _entry(m, "compress_ratios", [*_KINDS])
        return Runs(ratio, _KINDS[ratio] == _SPARSE) if ratio else None
    kind = _entry(m, "layer_types", (SLIDING, _SPARSE, _HEAVY)) or _KINDS.get(_entry(m, "compress_ratios", [*_KINDS]))
    kind = kind or (_SPARSE if m.layer > 2 and m.layer % 2 else _HEAVY)
    if kind == SLIDING:
        return None
    usual = {each: ratio for ratio, each in _KINDS.items()}
    rates = Config(
        usual if c.get("compress_rates") is None else c.block("compress_rates"), {}, f"{c.prefix}compress_rates."
    )
    return Runs(c.optional_size(_RATE_KEYS[kind]) or rates.size(kind), kind == _SPARSE)


def is_hashed(m: Builder) -> bool:
    """Whether a table chooses the current layer's experts."""
    kind = _entry(m, "mlp_layer_types", ("hash_moe", "moe"))
    return bool(kind == "hash_moe") if kind else m.layer < m.config.count("num_hash_layers", 3)


def ropes(m: Builder) -> list[Rope]:
    """That of the layers with only a window, and that of the others."""
    c = m.config
    if m.gguf:
        scaled = from_gguf(m, c.size("head_dim"), c.positive("compress_rope_theta")).rope
        return [Rope(scaled.dims, c.positive("rope_theta"), True), replace(scaled, adjacent=True, magnitude=1.0)]
    key = "rope_scaling" if c.block("rope_scaling") else "rope_parameters"
    given, size, found = c.block(key), c.size("head_dim"), []
    nested = all(isinstance(given.get(name), Mapping) for name in _ROPES)
    for p in _nested(m, key, given) if nested else _flat(m, key, given):
        p.outer = Config({}, {"truncate": True})  # transformers looks for it beside the two blocks, where it drops it
        rope = from_block(m, p, size, partial=True).rope
        if rope.scaling in ("dynamic", "longrope"):
            what = f"{rope.scaling} rope, which transformers switches at other lengths for the compressed entries"
            m.refuse("attention.unknown", what, key)
            rope = Rope(rope.dims)
        found.append(replace(rope, adjacent=True))
    return found


def _nested(m: Builder, key: str, given: Mapping[str, Any]) -> list[Config]:
    c = m.config
    block(m, given, key).read.update(dict.fromkeys(_ROPES))
    outside = {name: c.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    blocks = [block(m, {**outside, **given[name]}, f"{key}.{name}", given[name]) for name in _ROPES]
    for p in blocks:
        if p.values["partial_rotary_factor"] is None:  # transformers fills it in only after it has built some ropes
            raise p.invalid("partial_rotary_factor", "given")
    return blocks


def _flat(m: Builder, key: str, given: Mapping[str, Any]) -> list[Config]:
    """A single block scales only the rope of the compressing layers, and its own theta and share are replaced."""
    c = m.config
    rotated = c.optional_size("qk_rope_head_dim")
    share = {
        "partial_rotary_factor": c.number("partial_rotary_factor", rotated / c.size("head_dim") if rotated else 1 / 8)
    }
    main = {"rope_theta": c.positive("rope_theta"), **share}
    values = {**given, "rope_theta": c.positive("compress_rope_theta"), **share}
    if given.keys() & _ROPES:  # transformers drops a lone nested block, and then reads no old spelling
        values.setdefault("rope_type", "default")
    if values.get("rope_type", values.get("type")) == "yarn":
        values.setdefault("attention_factor", 1.0)
    block(m, {name: given[name] for name in main if given.get(name, main[name]) != main[name]}, key)  # to warn of
    return [block(m, main, key, {}), block(m, values, key, given)]


def stored_limit(m: Builder, shared: bool) -> float | None:
    """A GGUF's clamp on the current layer's routed or shared experts. It is one number, or one for each block."""
    c = m.config
    key = "shared_limit" if shared and c.given("shared_limit") else "swiglu_limit"
    limit = c.number(key) if isinstance(c.get(key), int | float) else c.numbers(key, m.depth)[m.layer]
    return limit if limit > _LEAST_LIMIT else None


def require_loadable(m: Builder) -> None:
    """What llama.cpp asserts of a GGUF, beyond the shapes of its tensors."""
    c = m.config
    for key, wanted in {"num_key_value_heads": 1, "v_head_dim": c.size("head_dim"), "hc_mult": 4}.items():
        if c.size(key) != wanted:
            raise c.invalid(key, str(wanted))
    if c.count("expert_gating_func") != _SQRT_SOFTPLUS:
        raise c.invalid("expert_gating_func", f"{_SQRT_SOFTPLUS}, for the root of softplus")
    if c.size("num_attention_heads") % c.size("o_groups"):
        raise c.invalid("o_groups", "a divisor of the number of heads")
    c.size("hc_sinkhorn_iters")
    for key in ("index_topk", "index_n_heads", "index_head_dim"):
        c.count(key)
    if c.count("n_group") > 1:
        m.refuse("ffn.unknown", "groups of experts, which no release has", "n_group")
    if c.count("num_nextn_predict_layers"):
        m.refuse(
            "attention.unknown",
            "draft blocks, which the converter writes to a file of their own",
            "num_nextn_predict_layers",
        )
