"""Rope as transformers reads it from config.json, and as llama.cpp reads it from GGUF."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from enginecheck.families.blocks.layers import CHUNKED, FULL, LINEAR, SLIDING
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config, ConfigError
from enginecheck.program import Rope, TracedTensor

_OPTIONAL = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "partial_rotary_factor")
# For text, rope over several axes is ordinary rope, since every axis has the same position.
_INERT = ("type", "rope_type", "mrope_section", "mrope_interleaved", "max_position_embeddings", "finetuned")


class Rotary(NamedTuple):
    """A rope and its stored divisors. Call it on [tokens, heads, size]."""

    rope: Rope
    divisors: TracedTensor | None = None

    def __call__(self, x: TracedTensor) -> TracedTensor:
        return x.rope(self.rope, self.divisors)


def head_size(m: Builder) -> int:
    """`head_dim`, or the stream's width over the heads."""
    even = m.hidden // m.config.size("num_attention_heads")
    return m.config.size("head_dim", even) if m.config.knows("head_dim") else even


def rope(
    m: Builder,
    size: int | None = None,
    adjacent: bool = False,
    partial: bool = False,
    renamed: Mapping[str, str] | None = None,
) -> Rotary:
    """The model's one rope, for heads of `size`. Only a `partial` family acts on `partial_rotary_factor`."""
    key = ("rope", size or head_size(m), adjacent, partial)
    if key not in m.memo:
        read = from_gguf(m, key[1]) if m.gguf else from_block(m, parameters(m, renamed), key[1], partial)
        m.memo[key] = read._replace(rope=replace(read.rope, adjacent=adjacent))
    found: Rotary = m.memo[key]
    return found


def _top_level(m: Builder, key: str, otherwise: Any = None) -> Any:
    """Every config class takes the rope keys, whether or not it declares them."""
    return m.config.get(key) if m.config.knows(key) or m.config.given(key) else otherwise


def _given_block(m: Builder, key: str) -> Mapping[str, Any]:
    """A block of rope keys. Null means the family's default, as absence does."""
    return (m.config.defaults.get(key) or {}) if _top_level(m, key) is None else m.config.block(key)


def parameters(m: Builder, renamed: Mapping[str, str] | None = None) -> Config:
    """The rope block after transformers has merged the spellings of versions 4 and 5, and `renamed` old types."""
    if "rope block" in m.memo:
        found: Config = m.memo["rope block"]
        return found
    c = m.config
    old, new = _given_block(m, "rope_scaling"), _given_block(m, "rope_parameters")
    if (c.knows("layer_types") or c.given("layer_types")) and (old or new).keys() & {FULL, SLIDING, CHUNKED, LINEAR}:
        # transformers would fill in those blocks, and then read the outer one without its defaults.
        raise c.invalid("rope_scaling" if old else "rope_parameters", "one block for all layers in this family")
    outside = {"rope_theta": _top_level(m, "rope_theta", 10000.0)}
    if (share := _top_level(m, "partial_rotary_factor")) is not None:
        outside["partial_rotary_factor"] = share
    merged = {**outside, **(old or new)}
    kind = str(merged.get("rope_type", merged.get("type")))
    if renamed and kind in renamed:
        merged["rope_type"] = kind = renamed[kind]
    original = _top_level(m, "original_max_position_embeddings")
    if original is not None and kind in ("llama3", "yarn", "longrope"):
        merged["original_max_position_embeddings"] = original
    theta = new.get("rope_theta", merged["rope_theta"])
    if old and c.values.get("rope_parameters") and theta != merged["rope_theta"]:
        why = (
            f"rope_scaling replaces rope_parameters whole, so that its theta of {theta} is lost "
            f"and {merged['rope_theta']} is used"
        )
        m.refuse("program.rope-conflict", why, "rope_scaling")
    elif not old and theta != outside["rope_theta"]:
        message = (
            f"rope_parameters has a theta of {theta}; transformers 4, mlx-lm and Ollama ignore rope_parameters "
            f"and would use a theta of {outside['rope_theta']}"
        )
        m.findings.note("config.rope-theta", message, c.path("rope_parameters"))
    m.memo["rope block"] = found = block(m, merged, "rope_scaling" if old else "rope_parameters", old or new)
    return found


def by_layer_type(
    m: Builder, kind: str, size: int, thetas: Mapping[str, float] | None = None, scaled: Collection[str] = (FULL,)
) -> Rotary:
    """The rope of one kind of layer, where `rope_parameters` has a block for each.

    A family that existed in transformers 4 gives the `thetas` that its old keys imply. Its `rope_scaling` reaches only
    the `scaled` kinds.
    """
    if ("rope", kind, size) not in m.memo:
        old, blocks = _given_block(m, "rope_scaling"), _given_block(m, "rope_parameters")
        key = "rope_scaling" if old and not thetas else "rope_parameters"
        every = block(m, old if key == "rope_scaling" else blocks, key) if "ropes" not in m.memo else m.memo["ropes"]
        m.memo["ropes"] = every
        every.read.update(dict.fromkeys((FULL, SLIDING)))
        if not thetas and not every.given(kind):
            raise m.config.invalid(key, f"an object with a block for each kind of layer, such as {kind}")
        own = dict(every.block(kind)) if every.given(kind) else {}
        outside = {name: _top_level(m, name) for name in ("rope_theta", "partial_rotary_factor")}
        if thetas:
            outside["rope_theta"] = thetas[kind]
            if every.values.get(kind) is None:
                own["rope_type"] = "default"
        reached = bool(thetas and old and kind in scaled)
        own |= old if reached else {}
        values = {name: value for name, value in outside.items() if value is not None} | own
        found = block(m, values, "rope_scaling" if reached else f"{key}.{kind}", own)
        found.outer = every
        m.memo["rope", kind, size] = from_block(m, found, size)
    rotary: Rotary = m.memo["rope", kind, size]
    return rotary


def block(m: Builder, values: Mapping[str, Any], key: str, own: Mapping[str, Any] | None = None) -> Config:
    """A rope block for `from_block`. The Keys account warns of the keys in `own` (all, by default) that go unread."""
    defaults = {**dict.fromkeys(_OPTIONAL), "truncate": True, "rope_type": values.get("type", "default")}
    defaults["original_max_position_embeddings"] = m.config.size("max_position_embeddings")
    found = Config(values, defaults, f"{m.config.prefix}{key}.")
    found.read.update(dict.fromkeys(key for key in values if key in _INERT or (own is not None and key not in own)))
    m.blocks.append(found)
    return found


def from_block(m: Builder, p: Config, size: int, partial: bool = False) -> Rotary:
    """The rope that one block of parameters describes."""
    kind, theta = p.text("rope_type"), p.positive("rope_theta")
    ignored = kind == "default" and not partial and p.values.get("partial_rotary_factor") not in (None, 1)
    share = 1.0 if ignored else p.number("partial_rotary_factor", 1.0, least=0)
    if kind == "proportional":
        factor = p.positive("factor") if p.given("factor") else 1.0
        turning = int(share * size // 2)
        return Rotary(Rope(size, theta, False, "linear", factor, turning=turning if 2 * turning < size else None))
    dims = int(size * share)
    if not 0 < dims <= size or (dims < size and not partial):
        raise p.invalid("partial_rotary_factor", "above 0 and at most 1" if partial else "1 in this family")
    if dims % 2:
        raise ConfigError(m.config.path("head_dim"), f"rope cannot pair up {dims} values of a head")
    plain = Rope(dims, theta)
    if kind in _SCALINGS:
        return Rotary(_SCALINGS[kind](m, p, plain))
    if kind != "default":
        key = p.prefix.removeprefix(m.config.prefix) + "rope_type"
        m.refuse("attention.unknown", f"rope of the unknown type {kind[:40]!r}", key)
        p.read.update(dict.fromkeys(p.values))
    return Rotary(plain)


def _linear(m: Builder, p: Config, plain: Rope) -> Rope:
    return replace(plain, scaling="linear", factor=p.positive("factor"))


def _dynamic(m: Builder, p: Config, plain: Rope) -> Rope:
    factor, original = p.positive("factor"), m.config.size("max_position_embeddings")
    if plain.dims == 2:
        raise ConfigError(p.path("rope_type"), "dynamic rope needs more than one pair")
    # Here max_position_embeddings is the length that the model was trained on, and the factor is what extends it.
    m.limit = max(m.limit, int(original * factor))
    return replace(plain, scaling="dynamic", factor=factor, original=original)


def _llama3(m: Builder, p: Config, plain: Rope) -> Rope:
    band = p.positive("low_freq_factor"), p.positive("high_freq_factor")
    if band[0] > band[1]:
        raise p.invalid("high_freq_factor", "at least low_freq_factor")
    original = p.size("original_max_position_embeddings")
    return replace(plain, scaling="llama3", factor=p.positive("factor"), original=original, band=band)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """YaRN's correction for a context that is `factor` times as long."""
    return 1 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def _yarn_band(plain: Rope, original: int, rotations: tuple[float, float], truncate: bool) -> tuple[float, float]:
    """YaRN's correction range: the pairs that make so many `rotations` within the original context."""
    low, high = (plain.dims * math.log(original / (2 * math.pi * n)) / (2 * math.log(plain.theta)) for n in rotations)
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, plain.dims - 1)
    return float(low), float(high + 0.001 if low == high else high)


def _yarn(m: Builder, p: Config, plain: Rope) -> Rope:
    original = p.size("original_max_position_embeddings")
    factor = p.positive("factor", m.config.size("max_position_embeddings") / original)
    above, below = p.number("mscale", 0.0, least=0), p.number("mscale_all_dim", 0.0, least=0)
    implied = (
        yarn_magnitude(factor, above) / yarn_magnitude(factor, below) if above and below else yarn_magnitude(factor)
    )
    fast, slow = (p.number(key, 0.0, least=0) and p.positive(key) for key in ("beta_fast", "beta_slow"))
    if plain.theta == 1:
        raise p.invalid("rope_theta", "other than 1")
    # transformers reads this one key from rope_parameters itself, also where each kind of layer has its own block.
    truncate = (p.outer or p).flag("truncate")
    if p.values.get("truncate") == truncate:
        p.get("truncate")
    band = _yarn_band(plain, original, (fast or 32, slow or 1), truncate)
    return replace(plain, scaling="yarn", factor=factor, band=band, magnitude=p.number("attention_factor", implied))


def _longrope(m: Builder, p: Config, plain: Rope) -> Rope:
    original = p.count("original_max_position_embeddings", least=2)
    factor = m.config.size("max_position_embeddings") / original
    factor = p.positive("factor", factor) if p.given("factor") else factor
    implied = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    short, long = (p.numbers(key, plain.dims // 2, least=1e-9) for key in ("short_factor", "long_factor"))
    magnitude = p.number("attention_factor", implied)
    return replace(plain, scaling="longrope", original=original, short=short, long=long, magnitude=magnitude)


_SCALINGS = {"linear": _linear, "dynamic": _dynamic, "llama3": _llama3, "yarn": _yarn, "longrope": _longrope}


def stored_factor(m: Builder) -> float:
    """A GGUF's scaling factor, whatever its type of scaling."""
    return m.config.number("rope_factor", m.config.number("rope_scale_linear", 0.0, least=0), least=0) or 1.0


def gguf_factor(m: Builder) -> float:
    """The scaling factor that llama.cpp acts on."""
    factor = stored_factor(m)
    return 1.0 if m.config.text("rope_type") == "none" else factor


def from_gguf(
    m: Builder,
    size: int,
    theta: float | None = None,
    factor: float | None = None,
    dims_key: str = "rotary_dim",
    rotations: tuple[float, float] = (32, 1),
) -> Rotary:
    """The rope of a GGUF. Layers with a window may have a `theta`, a `factor` and a width of their own."""
    c = m.config
    kind, dims = c.text("rope_type"), c.size(dims_key, size)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise c.invalid("rope_type", "none, linear, yarn or longrope")
    if dims % 2 or dims > size or (dims < size and not (m.gguf and m.gguf.partial_rope)):
        raise c.invalid(dims_key, f"the head size, {size}")
    original = c.count("original_max_position_embeddings", 0) or c.size("max_position_embeddings")
    whole_model, magnitude = gguf_factor(m), c.number("rope_attn_factor")
    factor = whole_model if factor is None else factor
    found = Rope(
        dims, c.positive("rope_theta") if theta is None else theta, False, "linear", factor, magnitude=magnitude
    )
    if kind == "yarn":
        if min(factor, whole_model) < 1 or found.theta <= 1:
            raise ConfigError(c.path("rope_factor"), "YaRN needs a factor from 1 and a base above 1")
        low, high = _yarn_band(found, original, rotations, truncate=True)
        band = low, max(high, low + 0.001)
        found = replace(found, scaling="yarn", band=band, magnitude=magnitude * yarn_magnitude(factor))
    return Rotary(found, _stored_divisors(m, kind, dims, original) if m.gguf and m.gguf.rope_factors else None)


def _stored_divisors(m: Builder, kind: str, dims: int, original: int) -> TracedTensor | None:
    long, short = "/rope_factors_long.weight", "/rope_factors_short.weight"
    loaded = m.gguf and m.gguf.rope_factors
    if loaded == "freqs" or (loaded == "either" and kind != "longrope"):
        return m.optional("/rope_freqs.weight", dims // 2)
    # llama.cpp goes by the context that it allocates, which it rounds up to 256, and not by the length so far.
    used, unused = (long, short) if -(-m.context // 256) * 256 > original else (short, long)
    if m.has(unused):
        m.inert[m.name(unused)] = (dims // 2,)
    return m.optional(used, dims // 2)
