"""Random matrices in ggml's block types."""

from functools import cache
from math import prod

import gguf
import numpy as np

from enginecheck.loader.formats.blocks import decode
from enginecheck.loader.formats.types import GGML_BY_NAME
from enginecheck.runtimes.twins.draws import normal_quantiles, random_bytes
from enginecheck.writer.tensors import Bytes, Tensor, encoded

# The gguf package cannot quantise to these types, but any bytes are a valid block once its float16 scale is sane.
# Each has the offset of that scale and, if it subtracts a minimum, the mean code, by which the values centre on 0.
_SCALES: dict[str, tuple[int, float]] = {
    "Q2_K": (80, 1.5),
    "Q3_K": (108, 0),
    "Q4_K": (0, 7.5),
    "Q5_K": (0, 15.5),
    "Q6_K": (208, 0),
    **dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"), (0, 0)),
}
_RANDOM = (*_SCALES, "IQ1_M", "NVFP4")


def random_blocks(shape: tuple[int, ...], format: str, deviation: float, random: np.random.Generator) -> Tensor:
    """Values around 0 with about this standard deviation."""
    rows = prod(shape[:-1])
    if format in _RANDOM:
        count = prod(shape) // GGML_BY_NAME[format].block
        raw = _blocks(format, count, deviation / _unit_deviation(format), random).reshape(rows, -1)
    else:
        values = (normal_quantiles() * np.float32(deviation)).take(random_bytes(random, rows, shape[-1]))
        raw = gguf.quantize(values, gguf.GGMLQuantizationType[format])
    return encoded(shape, format, raw.__getitem__)


@cache
def _unit_deviation(format: str) -> float:
    blocks = _blocks(format, 64, 1.0, np.random.default_rng(0))
    return float(decode(format, blocks, GGML_BY_NAME[format].block).std())


def _blocks(format: str, count: int, scale: float, random: np.random.Generator) -> Bytes:
    blocks = random_bytes(random, count, GGML_BY_NAME[format].size)
    scales = scale * random.uniform(0.6, 1.4, (count, 1))
    if format == "NVFP4":  # four scales in unsigned E4M3, whose positive values rise with the byte
        steps = decode("F8_E4M3", np.arange(127, dtype=np.uint8)[None], 127)[0]
        blocks[:, :4] = np.searchsorted(steps, scales).clip(1, 126)
    elif format == "IQ1_M":  # the float16 is spread over the top four bits of the last four 16-bit words
        nibbles = scales.astype("<f2").view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        offset, mean = _SCALES[format]
        fields = (scales * ([1, mean] if mean else [1])).astype("<f2").view(np.uint8)
        blocks[:, offset : offset + fields.shape[1]] = fields
    return blocks
