"""The blocks of methods that cannot be decoded, read only as far as their size depends on them."""

from collections.abc import Callable

from enginecheck.loader.formats.layout import BY_CHANNEL, Layout, Scheme, Unsupported, microscaled
from enginecheck.loader.formats.methods import kept_modules
from enginecheck.loader.formats.quant_config import QuantConfig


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
    "eetq": lambda block: _uniform(block, Layout("eetq", BY_CHANNEL)),
    "hqq": hqq,
    "NVFP4": lambda block: _uniform(block, microscaled("nvfp4")),
    "quanto": quanto,
}
