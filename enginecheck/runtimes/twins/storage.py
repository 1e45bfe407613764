"""Holds a twin's tensors in the formats that the source has them in."""

from collections.abc import Mapping
from functools import cache
from math import prod
from statistics import NormalDist

import numpy as np

from enginecheck.loader import TensorInfo
from enginecheck.writer.tensors import Floats, Tensor, computed


class Storage:
    """The tensors that `infos` describes. `tensors` has them as they are written, a quantised one in its parts."""

    def __init__(self, infos: Mapping[str, TensorInfo], seed: int, copies: Mapping[str, str]) -> None:
        """`copies` maps the name of a tensor to that of another, whose values it must have."""
        self.infos, self.copies = infos, copies
        self.tensors: dict[str, Tensor] = {}
        self._whole: dict[str, Tensor] = {}
        self._random = np.random.default_rng(seed)

    def read(self, name: str) -> Floats | None:
        """A tensor's values, if it has been stored."""
        if name in self.copies and name not in self._whole and (original := self.read(self.copies[name])) is not None:
            return self.put(name, original)
        return _values(self._whole[name]) if name in self._whole else None

    def put(self, name: str, values: Floats) -> Floats:
        """Store values, and return them as they read back."""
        info = self.infos[name]
        rows = np.asarray(values, np.float32).reshape(prod(info.shape[:-1]), info.shape[-1] if info.shape else 1)
        return self._keep(name, computed(info.shape, info.format, rows.__getitem__))

    def matrix(self, name: str, deviation: float) -> Floats:
        """Store random values around 0, and return them."""
        info = self.infos[name]
        return self._keep(name, random_floats(info.shape, info.format, deviation, self._random))

    def _keep(self, name: str, tensor: Tensor) -> Floats:
        self.tensors[name] = self._whole[name] = tensor
        return _values(tensor)


def random_floats(shape: tuple[int, ...], format: str, deviation: float, random: np.random.Generator) -> Tensor:
    """Normal values from a table of 256, which is several times as fast as drawing each, and holds a byte a value."""
    codes = random_bytes(random, prod(shape[:-1]), shape[-1])
    table = computed((1, 256), format, lambda _: normal_quantiles()[None] * np.float32(deviation))
    assert table.raw
    values, raw = table.array()[0], table.raw(np.arange(1))[0].view(f"u{table.nbytes // 256}")
    return Tensor(shape, format, lambda rows: values.take(codes[rows]), lambda rows: raw.take(codes[rows]).view("u1"))


def random_bytes(random: np.random.Generator, rows: int, columns: int) -> np.typing.NDArray[np.uint8]:
    """A writable matrix of them."""
    words = random.bit_generator.random_raw(-(-rows * columns // 8))
    return words.view(np.uint8)[: rows * columns].reshape(rows, columns)


@cache
def normal_quantiles() -> Floats:
    """256 values that are spread as the standard normal distribution is."""
    return np.array([NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)], np.float32)


def _values(tensor: Tensor) -> Floats:
    return tensor.values(np.arange(prod(tensor.shape[:-1]))).reshape(tensor.shape)
