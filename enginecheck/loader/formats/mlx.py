"""MLX's quantisation. `mlx_layout.py` has the names under which mlx-lm saves a model."""

import re
from collections.abc import Mapping

from enginecheck.loader.formats.layout import Layout, Layouts, Scheme
from enginecheck.loader.formats.quant_config import QuantConfig

NAME = "MLX"

_MODES = {"mxfp4": (32, 4), "mxfp8": (32, 8), "nvfp4": (16, 4)}  # group_size and bits
_EXPERT = re.compile(r"\.experts\.\d+\.")
_NAMED = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def mlx(block: QuantConfig) -> Scheme:
    """One setting for every matrix and embedding, and others under the names that MLX gives the modules."""
    usual = _layouts(block)
    own = {}
    for name, value in block.values.items():
        if isinstance(value, Mapping):
            own[name] = _layouts(inner := block.inner(name))
            inner.close()
        elif isinstance(value, bool) and ("." in name or name == "lm_head"):
            own[name] = usual if block.get(name) else ()
    block.close()

    def layouts(module: str) -> Layouts:
        start, dot, matrix = _EXPERT.sub(".switch_mlp.", module).rpartition(".")
        return own.get(module, own.get(start + dot + _NAMED.get(matrix, matrix), usual))

    return Scheme(NAME, block.key, layouts, embeddings=True)


def _layouts(block: QuantConfig) -> Layouts:
    mode = block.word("mode", "affine")
    group, bits = _MODES.get(mode, (64, 4))
    group, bits = block.group("group_size", group), block.typed("bits", bits)
    affine = mode == "affine"
    if not (group in (32, 64, 128) and bits in (2, 3, 4, 5, 6, 8) if affine else _MODES.get(mode) == (group, bits)):
        block.cannot_decode(f"MLX {mode} of {bits} bits in groups of {group}")
    # An affine group has a scale and a bias of 16 bits each.
    return (Layout(NAME, (1, group), bits, "scales", floats=not affine, scale_bytes=4 if affine else 1),)
