"""The blocks of methods that cannot be decoded, read only as far as their size depends on them."""

import re
from collections.abc import Callable, Mapping

from enginecheck.loader.formats.layout import BY_CHANNEL, Layout, Layouts, Scheme, Unsupported, microscaled
from enginecheck.loader.formats.methods import kept_modules
from enginecheck.loader.formats.patterns import by_expression
from enginecheck.loader.formats.quant_config import QuantConfig

_EXPERT = re.compile(r"\.experts\.\d+\.")
_MLX_MATRICES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def bitsandbytes(block: QuantConfig) -> Scheme:
    """Four bits with a float32 scale for each 64 values, which may be quantised in turn, or int8 by channel."""
    if block.get("load_in_8bit") or block.get("_load_in_8bit"):
        layout = Layout("bitsandbytes", BY_CHANNEL, scale_bytes=4)
    else:
        nested = block.get("bnb_4bit_use_double_quant")
        layout = Layout("bitsandbytes", (1, 64), 4, scale_bytes=1 + 4 / 256 if nested else 4)
    return _uniform(block, layout, "llm_int8_skip_modules")


def mlx(block: QuantConfig) -> Scheme:
    """One setting for every matrix and embedding, and others under the names that MLX gives the modules."""

    def read(settings: QuantConfig) -> Layouts:
        if (mode := settings.word("mode", "affine")) != "affine":
            return (microscaled(mode),)
        # A scale and a bias of 16 bits each.
        return (Layout("MLX", (1, settings.group("group_size", 64)), settings.typed("bits", 4), scale_bytes=4),)

    usual = read(block)
    own = {name: read(block.inner(name)) for name, value in block.values.items() if isinstance(value, Mapping)}
    own |= {name: () for name, value in block.values.items() if value is False}

    def layouts(module: str) -> Layouts:
        start, dot, matrix = _EXPERT.sub(".switch_mlp.", module).rpartition(".")
        return own.get(start + dot + _MLX_MATRICES.get(matrix, matrix), usual)

    return Scheme("MLX", block.key, layouts, embeddings=True)


def auto_round(block: QuantConfig) -> Scheme:
    """AutoRound's own method: the modules of some stacks of layers, and others as `extra_config` names them."""

    def read(settings: QuantConfig) -> Layouts:
        bits = settings.typed("bits", block.typed("bits", 4))
        kind = settings.word("data_type", block.word("data_type", "int"))
        if bits >= 16:
            return ()
        if kind.startswith(("mx", "nv")):
            return (microscaled(f"{kind[:2]}fp{bits}"),)
        if "fp" in kind:
            return (Layout("FP8", BY_CHANNEL),)
        tile = (1, settings.group("group_size", block.typed("group_size", 128)))
        return (Layout("auto-round", tile, bits, packed=True, zeros=True, scale_bytes=2),)

    usual, extra = read(block), block.inner("extra_config")
    own = {name: read(extra.inner(name)) for name in extra.values}
    patterns = [(by_expression([name], extra.key), own[name]) for name in own if re.search(r"[*+\\]", name)]
    stacks = block.get("block_name_to_quantize", "")
    starts = tuple(map(str, stacks) if isinstance(stacks, list) else str(stacks).split(","))

    def layouts(module: str) -> Layouts:
        if module in own:
            return own[module]
        inside = module.startswith(starts) and not module.endswith("lm_head")
        return next((found for matches, found in patterns if matches(module)), usual if inside else ())

    return Scheme("auto-round", block.key, layouts)


def hqq(block: QuantConfig) -> Scheme:
    """A scale and a zero of 16 bits for each group."""
    weights = block.inner("quant_config").inner("weight_quant_params")
    if not weights.values:
        raise Unsupported("hqq")
    layout = Layout("hqq", (1, weights.group("group_size", -1)), weights.typed("nbits", 4), scale_bytes=4)
    return _uniform(block, layout, "skip_modules")


def quanto(block: QuantConfig) -> Scheme:
    """Eight bits by channel, or fewer with a scale and a shift for each 128 values."""
    bits = int(block.word("weights", "int8", ("float8", "int8", "int4", "int2"))[-1])
    return _uniform(block, Layout("quanto", BY_CHANNEL if bits == 8 else (1, 128), bits, scale_bytes=4))


def _uniform(block: QuantConfig, layout: Layout, listed_in: str = "modules_to_not_convert") -> Scheme:
    kept = kept_modules(block, listed_in, ("lm_head",))
    return Scheme(layout.format, block.key, lambda module: () if kept(module) else (layout,))


METHODS: dict[str, Callable[[QuantConfig], Scheme]] = {
    "auto-round": auto_round,
    "bitsandbytes": bitsandbytes,
    "eetq": lambda block: _uniform(block, Layout("eetq", BY_CHANNEL)),
    "hqq": hqq,
    "MLX": mlx,
    "mxfp8": lambda block: _uniform(block, microscaled("mxfp8")),
    "NVFP4": lambda block: _uniform(block, microscaled("nvfp4")),
    "quanto": quanto,
}
