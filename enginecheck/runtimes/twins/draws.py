"""Fast random values. A byte looked up in a table is several times as quick as a draw from a distribution."""

from functools import cache
from math import prod
from statistics import NormalDist

import numpy as np

from enginecheck.writer.tensors import Bytes, Floats, Tensor, float_bytes, rounded


def random_bytes(random: np.random.Generator, rows: int, columns: int) -> Bytes:
    """A writable matrix of them."""
    words = random.bit_generator.random_raw(-(-rows * columns // 8))
    return words.view(np.uint8)[: rows * columns].reshape(rows, columns)


@cache
def normal_quantiles() -> Floats:
    """256 values that are spread as the standard normal distribution is."""
    return np.array([NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)], np.float32)


def random_floats(shape: tuple[int, ...], format: str, deviation: float, random: np.random.Generator) -> Tensor:
    """Normal values around 0, in a float format."""
    codes = random_bytes(random, prod(shape[:-1]), shape[-1] if shape else 1)
    table = normal_quantiles()[None] * np.float32(deviation)
    values, raw = rounded(table, format)[0], float_bytes(table, format)[0]
    words = raw.view(f"u{len(raw) // 256}")
    return Tensor(shape, format, lambda rows: values.take(codes[rows]), lambda rows: words.take(codes[rows]).view("u1"))
