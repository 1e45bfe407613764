"""The quantisation block of compressed-tensors."""

import re

from enginecheck.loader.formats import recipes
from enginecheck.loader.formats.layout import BY_CHANNEL, BY_TENSOR, Layout, Layouts, Scheme, Unsupported, microscaled
from enginecheck.loader.formats.patterns import by_name
from enginecheck.loader.formats.quant_config import QuantConfig
from enginecheck.refusals import Program

_UNPACKED = ("naive-quantized", "int-quantized", "float-quantized")
_UNDECIDED = ("", "mixed-precision")
# By num_bits and group_size, with the format that stores each.
_SMALL = {(4, 16): "nvfp4-pack-quantized", (4, 32): "mxfp4-pack-quantized", (8, 32): "mxfp8-quantized"}
_RECIPE = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype")
_EMBEDDING = re.compile(r"embed(?!_out)[^.]*$|(^|\.)w[tp]e$")


def compressed_tensors(block: QuantConfig) -> Scheme:
    """Groups of modules, each with its own layout."""
    sparsity = block.inner("sparsity_config").word("format", "dense")
    if sparsity != "dense":
        raise Unsupported(f"compressed-tensors {sparsity}")
    block.forbid("transform_config", "rotates weights and activations")
    block.forbid("moe_sparsity_config", "changes the number of experts")
    if block.get("kv_cache_scheme"):
        block.note_activations("kv_cache_scheme")
    groups, storage = block.inner("config_groups"), block.word("format", "")
    targets: dict[str, Layouts] = {}
    for name in groups.values:
        if isinstance(groups.get(name), list):
            raise Unsupported(f"compressed-tensors preset {name}")
        group = groups.inner(name)
        targets |= dict.fromkeys(group.names("targets"), _group(group, storage))
    status, key = block.word("quantization_status", "initialized"), block.path("quantization_status")
    # transformers does not read compression_config at all, and the files that have it say "frozen".
    if status != "compressed" and any(targets.values()) and not block.key.endswith("compression_config"):
        why = f"{key} is {status!r}, so transformers would not unpack the weights"
        block.findings.refuse(Program(why, code="quant.status", key=key))
    ignored = by_name(block.names("ignore"), block.path("ignore"))
    recipes.read_shared(block)
    recipe = ("version", "global_compression_ratio", "run_compressed", "dequantize", "use_optimized_inference")
    block.close((*recipe, *recipes.AUTO_ROUND))
    # A whole name beats an expression, expressions go in alphabetical order, and a class comes last.
    expressions = [(by_name([each], groups.key), targets[each]) for each in sorted(targets) if each.startswith("re:")]

    def layouts(module: str) -> Layouts:
        if ignored(module):
            return ()
        if module in targets:
            return targets[module]
        for matches, found in expressions:
            if matches(module):
                return found
        kind = "Embedding" if not module.endswith("_proj") and _EMBEDDING.search(module) else "Linear"
        return () if ignored(kind) else targets.get(kind, ())

    formats = sorted({layout.name for each in targets.values() for layout in each})
    return Scheme(" and ".join(formats) or "compressed-tensors", block.key, layouts, strict=True, embeddings=True)


def _group(group: QuantConfig, storage: str) -> Layouts:
    storage = group.word("format", storage)
    for name in ("input_activations", "output_activations"):
        if group.get(name):
            group.note_activations(name)
    layouts = _weights(group.inner("weights"), storage) if group.get("weights") is not None else ()
    group.close()
    return layouts


def _weights(weights: QuantConfig, storage: str) -> Layouts:
    kind, bits = weights.word("type", "int"), weights.typed("num_bits", 8)
    small = _SMALL.get((bits, weights.typed("group_size", 0))) if kind == "float" else None
    implied = storage in _UNDECIDED and (bits == 4 or str(weights.get("scale_dtype")).endswith("uint8"))
    if small and (storage == small or implied):
        return (_small_floats(weights, small[:5]),)
    if storage not in (*_UNPACKED, *_UNDECIDED, "pack-quantized"):
        name = f"compressed-tensors {storage}"
        if storage.startswith("dense") or "sparse" in storage:
            raise Unsupported(name)
        weights.cannot_decode(name)
    if not ((kind == "int" and 1 <= bits <= 8) or (kind, bits) == ("float", 8)):
        nvfp4 = (kind, bits, weights.get("group_size")) == ("float", 4, 16)
        weights.cannot_decode(f"compressed-tensors {kind} of {bits} bits")
        return (microscaled(f"{'nv' if nvfp4 else 'mx'}fp{bits}"),)
    if weights.get("dynamic"):
        raise Unsupported("compressed-tensors with dynamic weight scales")
    zeros = not weights.typed("symmetric", True)
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    tile = _tile(weights)
    weights.close(_RECIPE)
    if kind == "float":
        if zeros or storage == "pack-quantized":
            raise Unsupported("compressed-tensors FP8 that is packed or has zero points")
        return (Layout("FP8", tile, reordered=reordered),)
    packings = (True, False) if storage in _UNDECIDED else (storage == "pack-quantized",)
    return tuple(Layout("PACKED_INT", tile, bits, packed=each, zeros=zeros, reordered=reordered) for each in packings)


def _small_floats(weights: QuantConfig, name: str) -> Layout:
    strategy = "tensor_group" if name == "nvfp4" else "group"
    weights.word("strategy", strategy, (strategy,))
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    if reordered or weights.get("dynamic") or not weights.typed("symmetric", True):
        weights.cannot_decode(f"{name.upper()} with zero points, dynamic scales or reordered columns")
    weights.close(_RECIPE)
    return microscaled(name)._replace(values="weight_packed", overall="weight_global_scale" * (name == "nvfp4"))


def _tile(weights: QuantConfig) -> tuple[int, int]:
    group, block = weights.get("group_size"), weights.tile("block_structure")
    implied = "tensor" if group is None else "channel" if group == -1 else "group"
    strategy = weights.word("strategy", implied)
    if strategy not in ("tensor", "channel", "group", "block"):
        raise Unsupported(f"compressed-tensors by {strategy}")
    if (strategy == "block") != (block is not None) or (strategy == "group") != (implied == "group"):
        raise weights.invalid("strategy", "which does not fit group_size and block_structure")
    if strategy == "group":
        return 1, weights.group("group_size", -1)
    return block or (BY_TENSOR if strategy == "tensor" else BY_CHANNEL)
