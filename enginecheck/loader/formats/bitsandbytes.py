"""bitsandbytes. Its 4-bit matrices are flat, and only a small tensor of JSON beside each has its shape and blocks."""

import json
from collections.abc import Callable
from functools import cache

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.formats.layout import BY_CHANNEL, Layout, Layouts, Scheme
from enginecheck.loader.formats.methods import kept_modules
from enginecheck.loader.formats.quant_config import QuantConfig

NAME = "bitsandbytes"

_STATES = (".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4")
_BLOCKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_MOST_BYTES = 4096
# Each module's own state overrides those about storage.
_RECIPE = (
    *("_load_in_4bit", "_load_in_8bit", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "bnb_4bit_quant_type"),
    *("llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight", "llm_int8_threshold"),
)


def bitsandbytes(block: QuantConfig) -> Scheme:
    """Four bits with a float32 scale for each 64 values, which may be quantised in turn, or int8 by channel."""
    four, eight = (block.typed(f"load_in_{bits}bit", block.typed(f"_load_in_{bits}bit", False)) for bits in (4, 8))
    if four and eight:
        raise block.invalid("load_in_8bit", "but so is load_in_4bit")
    nested = block.typed("bnb_4bit_use_double_quant", False)
    if eight:
        block.note_activations("load_in_8bit")
        usual = (Layout("BNB_INT8", BY_CHANNEL, scale="SCB", squeezed=True, scale_bytes=4),)
    else:
        state = f"weight.quant_state.bitsandbytes__{block.word('bnb_4bit_quant_type', 'fp4', ('fp4', 'nf4'))}"
        size = 1 + 4 / 256 if nested else 4
        usual = (Layout("BNB_4BIT", (1, 64), 4, "weight.absmax", scale_bytes=size, state=state),)
    kept = kept_modules(block, "llm_int8_skip_modules", ("lm_head",))
    block.close((*_RECIPE, "quant_method"))
    return Scheme(NAME, block.key, lambda module: () if kept(module) else usual)


def stated_layouts(checkpoint: Checkpoint, declared: Callable[[str], Layouts]) -> Callable[[str], Layouts]:
    """The `declared` layouts, with what each module states about itself. One that is not understood adds nothing."""
    tensors = checkpoint.tensors
    names = [name for name in tensors if name.endswith((*_STATES, ".weight_format"))]

    def read(name: str) -> bytes:
        info = tensors[name]
        if not 0 < info.nbytes <= _MOST_BYTES:
            return b"?"
        return checkpoint.folder.read_range(checkpoint.files[info.file], info.offset, info.nbytes)

    data = checkpoint.folder.each(read, names)
    states = {name.rpartition(".weight")[0]: (name[-3:], each) for name, each in zip(names, data, strict=True)}
    alike: Callable[[Layout], Layouts] = cache(lambda layout: (layout,))

    def layouts(module: str) -> Layouts:
        usual = declared(module)
        return alike(_stated(usual[0], *states[module])) if usual and module in states else usual

    return layouts


def _stated(layout: Layout, kind: str, data: bytes) -> Layout:
    if layout.format == "BNB_INT8":  # any other weight_format is a tiling for one kind of GPU
        return layout._replace(state="weight_format") if data == b"\0" else layout
    layout = layout._replace(state=f"weight.quant_state.bitsandbytes__{kind}")
    try:
        state = json.loads(data)
    except (ValueError, RecursionError):
        return layout
    match state:
        case {"shape": [int(rows), int(columns)], "blocksize": int(size), "quant_type": own} if own == kind:
            nested = state.get("nested_blocksize")
            sound = nested is None or (nested in _BLOCKS and type(state.get("nested_offset")) is float)
            if sound and size in _BLOCKS and rows > 0 and columns > 0 and not columns % 2:
                return layout._replace(shape=(rows, columns), blocks=(size, int(nested or 0)))
    return layout
