"""AutoRound's own method, which packs integers as GPTQ or AWQ does, and may give each module its own width."""

import re

from enginecheck.loader.formats import recipes
from enginecheck.loader.formats.layout import BY_CHANNEL, Layout, Layouts, Scheme, microscaled
from enginecheck.loader.formats.methods import INTEGER_TYPES, kept_modules
from enginecheck.loader.formats.patterns import by_expression
from enginecheck.loader.formats.quant_config import QuantConfig

_GPTQ = Layout("GPTQ", (1, 128), 4, "scales", packed=True, zeros=True, scale_bytes=2, label="AUTO_ROUND")
_PACKINGS = {
    "auto_round": _GPTQ,
    "auto_round:auto_gptq": _GPTQ._replace(zeros_less_one=True),
    "auto_round:auto_awq": _GPTQ._replace(format="AWQ"),
}


def auto_round(block: QuantConfig) -> Scheme:
    """The modules of some stacks of layers, and others as `extra_config` names them."""
    packing = block.word("packing_format", "")
    if packing not in _PACKINGS:
        block.cannot_decode(f"auto-round packed as {packing}" if packing else "auto-round without a packing_format")
    base = _PACKINGS.get(packing, _GPTQ)

    def read(settings: QuantConfig) -> Layouts:
        bits = settings.typed("bits", block.typed("bits", 4))
        kind = settings.word("data_type", block.word("data_type", "int"))
        tile = (1, settings.group("group_size", block.typed("group_size", 128)))
        symmetric = settings.typed("sym", block.typed("sym", True))
        recipes.read_shared(settings)
        if bits >= 16:
            return ()
        if kind not in INTEGER_TYPES or bits not in ((4,) if base.format == "AWQ" else (2, 3, 4, 8)):
            block.cannot_decode(f"auto-round {kind} of {bits} bits")
        elif base.zeros_less_one and not symmetric:  # its packer cannot store a zero of 0
            block.cannot_decode("auto-round packed as GPTQ with zero points")
        if kind.startswith(("mx", "nv")):
            return (microscaled(f"{kind[:2]}fp{bits}"),)
        return (Layout("FP8", BY_CHANNEL) if "fp" in kind else base._replace(tile=tile, bits=bits),)

    usual, extra, own = read(block), block.inner("extra_config"), {}
    for name in extra.values:
        own[name] = read(module := extra.inner(name))
        module.close(recipes.AUTO_ROUND)
    patterns = [(by_expression([name], extra.key), own[name]) for name in own if re.search(r"[*+\\]", name)]
    stacks, kept = block.get("block_name_to_quantize", ""), kept_modules(block)
    starts = tuple(map(str, stacks) if isinstance(stacks, list) else str(stacks).split(","))
    starts += tuple(each.replace(held, stored) for each in starts for stored, held in recipes.RENAMED)
    block.close((*recipes.AUTO_ROUND, "backend"))

    def layouts(module: str) -> Layouts:
        if module in own:
            return own[module]
        inside = module.startswith(starts) and not module.endswith("lm_head") and not kept(module)
        return next((found for matches, found in patterns if matches(module)), usual if inside else ())

    return Scheme("auto-round", block.key, layouts)
