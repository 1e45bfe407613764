"""The quantisation block of each `quant_method` that can be decoded, other than compressed-tensors."""

from collections.abc import Callable
from functools import cache

from enginecheck.loader.formats import recipes
from enginecheck.loader.formats.layout import BY_CHANNEL, BY_TENSOR, Layout, Layouts, Scheme, Unsupported, microscaled
from enginecheck.loader.formats.patterns import Matcher, by_boundary, by_expression, by_wildcard
from enginecheck.loader.formats.quant_config import QuantConfig

AUTO_FP8 = Layout("FP8", BY_TENSOR, scale="weight_scale", scale_bytes=4)
"""AutoFP8 and vLLM write this under the method "fp8", where transformers looks for weight_scale_inv."""

INTEGER_TYPES = ("int", "int_sym", "int_asym")
_MODELOPT_TILES = {"fp8": BY_TENSOR, "fp8_per_channel_per_token": BY_CHANNEL, "fp8_pb_wo": (128, 128)}
_MODELOPT_RECIPE = (
    "config_groups",
    "producer",
    "quant_library",
    "kv_cache_scheme",
    "kv_cache_quant_algo",
    "group_size",
)
_MODELOPT_SMALL = ("nvfp4", "w4a16_nvfp4", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", "mxfp8")


def fp8(block: QuantConfig) -> Scheme:
    """DeepSeek's and transformers' FP8, by block or by tensor, and AutoFP8's. The routed experts may be in MXFP4."""
    listed = _listed_in_fp8(block) if block.get("quant_algo") and block.get("quantized_layers") else None
    block.word("fmt", "e4m3", ("e4m3", "e4m3fn", "float8_e4m3fn", "e5m2", "float8_e5m2"))
    block.word("store_dtype", "fp8", ("fp8",))
    block.word("scale_fmt", "float", ("float", "ue8m0"))
    block.word("activation_scheme", "dynamic", ("dynamic", "static"))
    block.note_activations("activation_scheme")
    if tile := block.tile("weight_block_size"):
        spellings = [(tile, scale) for scale in ("weight_scale_inv", "scale")]
    else:
        default = [] if "weight_block_size" in block.values else [(128, 128)]
        spellings = [(tile, "weight_scale_inv") for tile in (*default, BY_TENSOR, BY_CHANNEL)]
        spellings += [(BY_TENSOR, "qscale_weight"), (AUTO_FP8.tile, AUTO_FP8.scale)]
    layouts = tuple(Layout("FP8", tile, scale=scale, scale_bytes=4) for tile, scale in spellings)
    kept = kept_modules(
        block, "ignored_layers" if block.get("modules_to_not_convert") is None else "modules_to_not_convert"
    )
    small = block.word("expert_dtype", "fp8", ("fp8", "fp4")) == "fp4"
    recipe = ("dequantize", "modules_to_convert", "ignored_layers", "kv_cache_scheme")
    _auto_round_fp8(block, tile)
    block.close((*recipe, "weight_per_tensor", "act_per_tensor", "is_checkpoint_fp8_serialized", *recipes.AUTO_ROUND))
    if not (small or listed):
        return _scheme("FP8", block, layouts, kept, usually_kept=_is_usually_float)
    experts = tuple(microscaled("mxfp4")._replace(scale=scale) for scale in ("weight_scale_inv", "scale"))

    def allowed(module: str) -> Layouts:
        if listed and (own := listed(module)):
            return own
        return () if kept(module) else experts if small and ".experts." in f"{module}." else layouts

    return Scheme("FP8", block.key, allowed, sized=lambda module: () if _is_usually_float(module) else allowed(module))


def _listed_in_fp8(block: QuantConfig) -> Callable[[str], Layouts]:
    """ModelOpt's own modules in a checkpoint that was FP8. It leaves those that it ignores as they were."""
    block.word("quant_algo", "", ("mixed_precision",))
    block.word("moe_quant_algo", "nvfp4", ("nvfp4",))
    for name in _MODELOPT_RECIPE:
        block.get(name)
    block.findings.note(
        "quant.modelopt", "transformers does not read ModelOpt's scales; the engine applies them", block.key
    )
    return _listed(block, _ignored(block))


def _is_usually_float(module: str) -> bool:
    """The head, and the small matrices of DeepSeek's indexers, compressors and hyper-connections."""
    return _is_head(module) or module.endswith("weights_proj") or ".compressor." in module or "hc_" in module


def mxfp8(block: QuantConfig) -> Scheme:
    """transformers' FP8 with a power of two for each 32 values."""
    if block.tile("weight_block_size") not in (None, (1, 32)):
        raise block.invalid("weight_block_size", "but MXFP8 has [1, 32]")
    if block.get("weight_block_size") is None:
        block.cannot_decode("mxfp8 without a weight_block_size")
    block.word("scale_fmt", "ue8m0", ("ue8m0",))
    block.word("activation_scheme", "dynamic", ("dynamic",))
    block.note_activations("activation_scheme")
    listed = "ignored_layers" if block.get("modules_to_not_convert") is None else "modules_to_not_convert"
    kept, layout = kept_modules(block, listed), microscaled("mxfp8")._replace(scale="weight_scale_inv")
    block.close(("dequantize", "modules_to_convert", "ignored_layers"))
    return _scheme("MXFP8", block, (layout,), kept, usually_kept=_is_head)


def _auto_round_fp8(block: QuantConfig, tile: tuple[int, int] | None) -> None:
    """AutoRound repeats the format under keys of its own, which must agree with the method's."""
    if block.typed("bits", 8) != 8:
        raise block.invalid("bits", "but FP8 has 8")
    if not block.word("data_type", "fp").startswith(("fp", "float", "block_fp")):
        raise block.invalid("data_type", "but FP8 is a float")
    if isinstance(block.get("group_size"), list) and block.tile("group_size") != tile:
        raise block.invalid("group_size", "unlike weight_block_size")
    recipes.read_shared(block)
    recipes.read_extra_config(block, 8)


def fbgemm_fp8(block: QuantConfig) -> Scheme:
    """Meta's FP8, by channel."""
    block.note_activations("activation_scale_ub")
    kept = kept_modules(block, default=("lm_head",))
    block.close(("activation_scale_ub",))
    return _scheme("FP8", block, (Layout("FP8", BY_CHANNEL, scale_bytes=4),), kept)._replace(strict=True)


def mxfp4(block: QuantConfig) -> Scheme:
    """The experts of gpt_oss."""
    kept = kept_modules(block)
    block.close(("dequantize",))
    layout = Layout("MXFP4", (1, 32), 4, scale_bytes=1)
    return _scheme("MXFP4", block, (layout,), kept, usually_kept=lambda name: ".experts." not in name)


def modelopt(block: QuantConfig) -> Scheme:
    """NVIDIA's ModelOpt, from config.json or hf_quant_config.json. `quant_algo` rules; the groups only repeat it."""
    algorithm = block.word("quant_algo", "")
    if not algorithm and block.get("config_groups"):
        raise Unsupported("ModelOpt without a quant_algo")
    if algorithm != "fp8_pb_wo":
        block.note_activations("quant_algo")
    kept = _ignored(block)
    block.close((*_MODELOPT_RECIPE, "quantized_layers") if algorithm == "mixed_precision" else _MODELOPT_RECIPE)
    if algorithm != "mixed_precision":
        usual = _modelopt_layouts(block) if algorithm else ()
        return _scheme(usual[0].name if usual else "FP8", block, usual, kept, usually_kept=_is_head)
    return Scheme("ModelOpt", block.key, _listed(block, kept))


def _ignored(block: QuantConfig) -> Matcher:
    return by_wildcard(block.names("ignore") + block.names("exclude_modules"), block.path("ignore"))


def _listed(block: QuantConfig, kept: Matcher) -> Callable[[str], Layouts]:
    """The layouts of the modules in ModelOpt's `quantized_layers`."""
    listed = block.inner("quantized_layers")
    own: dict[str, Layouts] = {}
    alike = cache(lambda found: found)  # modules are judged once for each distinct tuple
    for name in listed.values:
        own[name] = alike(_modelopt_layouts(settings := listed.inner(name)))
        settings.close(("group_size",))
    if not own:
        raise block.invalid("quantized_layers", "which names no module")

    def layouts(module: str) -> Layouts:
        if kept(module):
            return ()
        while module and module not in own:  # a layer's experts are listed as one
            module = module.rpartition(".")[0]
        return own.get(module, ())

    return layouts


def _modelopt_layouts(block: QuantConfig) -> Layouts:
    algorithm = block.word("quant_algo", "")
    if algorithm in _MODELOPT_TILES:
        banks = "STACKED_FP8" if algorithm == "fp8" else ""
        return (Layout("FP8", _MODELOPT_TILES[algorithm], squeezed=True, scale_bytes=4, banks=banks),)
    if algorithm not in _MODELOPT_SMALL:
        block.cannot_decode(algorithm.upper() if "fp4" in algorithm else f"ModelOpt {algorithm.upper()}")
    if small := next((name for name in ("nvfp4", "mxfp4", "mxfp8") if name in algorithm), None):
        layout = microscaled(small)
        if small == "nvfp4":
            layout = layout._replace(overall="weight_scale_2", banks="STACKED_NVFP4")
        if (group := block.group("group_size", layout.tile[1])) != layout.tile[1]:
            block.cannot_decode(f"{algorithm.upper()} in groups of {group}")
        return (layout,)
    if algorithm.startswith(("w4", "int4")):
        return (Layout("INT4", (1, block.group("group_size", 128)), 4, scale_bytes=4),)
    if algorithm.startswith(("w8", "int8", "fp8")):
        return (Layout("INT8", BY_CHANNEL, scale_bytes=4),)
    raise Unsupported(f"ModelOpt {algorithm.upper()}")


def awq(block: QuantConfig) -> Scheme:
    """AutoAWQ's GEMM layout. `w_bit` and `q_group_size` are its spellings in quant_config.json."""
    version = block.word("version", block.word("format", block.word("checkpoint_format", "gemm")))
    if block.get("backend") == "llm-awq":
        version = "llm-awq"
    bits = block.typed("bits", block.typed("w_bit", 4))
    if version != "gemm" or bits != 4:
        block.cannot_decode(f"AWQ {version}" if bits == 4 else f"AWQ of {bits} bits")
    group = block.group("group_size", block.typed("q_group_size", 128))
    block.forbid("desc_act", "reorders columns, which AWQ's layout cannot record")
    return _integers("AWQ", block, Layout("AWQ", (1, group), bits, "scales", packed=True, zeros=True, scale_bytes=2))


def gptq(block: QuantConfig) -> Scheme:
    """GPTQ, as AutoGPTQ, Optimum and GPTQModel write it."""
    version = block.word("checkpoint_format", block.word("format", "gptq"))
    if block.get("is_marlin_format"):
        version = "marlin"
    if version not in ("gptq", "gptq_v2"):
        block.cannot_decode(f"GPTQ {version}")
    if block.get("bits") is None:
        raise block.invalid("bits", "but GPTQ has no default for it")
    base = Layout("GPTQ", (1, 128), 4, "scales", packed=True, zeros=True, scale_bytes=2)
    base = base._replace(zeros_less_one=version == "gptq")
    return _integers("GPTQ", block, _overridden(base, block))


def _overridden(base: Layout, block: QuantConfig) -> Layout:
    bits = block.typed("bits", base.bits)
    if bits not in ((2, 3, 4, 8) if base.format == "GPTQ" else (4,)):
        block.cannot_decode(f"{base.format} of {bits} bits")
    tile = (1, block.group("group_size", base.tile[1] or -1))
    return base._replace(bits=bits, tile=tile, reordered=block.typed("desc_act", base.reordered))


def _integers(name: str, block: QuantConfig, layout: Layout) -> Scheme:
    """What GPTQ and AWQ share: which modules are quantised, and GPTQModel's overrides for some of them."""
    if (word := block.word("pack_dtype", "int32")) != "int32":
        block.cannot_decode(f"{name} packed in {word}")
    block.word("method", name.lower(), (name.lower(),))
    block.word("data_type", "int", INTEGER_TYPES)
    recipes.read_shared(block)
    recipes.read_extra_config(block, layout.bits)
    kept, head = kept_modules(block), block.typed("lm_head", False)
    stack = block.get("block_name_to_quantize")
    inside = f"{stack}." if isinstance(stack, str) and name == "GPTQ" else ""
    chosen = block.get("modules_in_block_to_quantize", [])
    if not (isinstance(chosen, list) and all(isinstance(each, list) for each in chosen)):
        raise block.invalid("modules_in_block_to_quantize", "not a list of lists of names")
    endings = tuple(str(ending) for each in chosen for ending in each) or ("",)
    overrides = _dynamic(block.inner("dynamic"), layout)
    block.close(recipes.INTEGERS)
    usual = (layout,)

    def layouts(module: str) -> Layouts:
        if module.endswith("lm_head"):
            wanted = head
        else:
            wanted = inside in module and module.endswith(endings) and not kept(module)
        if wanted:
            for matches, special in overrides:
                if matches(module):
                    return special
        return usual if wanted else ()

    return Scheme(name, block.key, layouts, strict=True)


def _dynamic(block: QuantConfig, base: Layout) -> list[tuple[Matcher, Layouts]]:
    """The first pattern that matches decides: "-:" leaves a module in floats, any other overrides settings."""
    overrides: list[tuple[Matcher, Layouts]] = []
    for pattern in block.values:
        matches = by_expression([pattern.removeprefix("-:").removeprefix("+:")], block.key)
        if pattern.startswith("-:"):
            overrides.append((matches, ()))
        else:
            special = block.inner(pattern)
            overrides.append((matches, (_overridden(base, special),)))
            special.word("data_type", "int", INTEGER_TYPES)
            recipes.read_shared(special)
            special.close(recipes.INTEGERS)
    return overrides


def kept_modules(block: QuantConfig, name: str = "modules_to_not_convert", default: tuple[str, ...] = ()) -> Matcher:
    """The modules that a list leaves in floats, as transformers reads it."""
    return by_boundary(default if block.get(name) is None else block.names(name), block.path(name))


def _is_head(module: str) -> bool:
    return module.endswith("lm_head")


def _scheme(
    name: str, block: QuantConfig, layouts: Layouts, kept: Matcher, usually_kept: Matcher = lambda _: False
) -> Scheme:
    """`usually_kept` are the modules that the makers leave in floats without listing them."""

    def allowed(module: str) -> Layouts:
        return () if kept(module) else layouts

    return Scheme(name, block.key, allowed, sized=lambda module: () if usually_kept(module) else allowed(module))
