"""Holds a twin's tensors in the formats that the source has them in."""

from collections.abc import Mapping
from math import prod

import numpy as np

from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.types import FLOATS
from enginecheck.runtimes.twins.draws import random_floats
from enginecheck.runtimes.twins.ggml import random_blocks
from enginecheck.runtimes.twins.refusals import QUANTISATION, NoTwin
from enginecheck.runtimes.twins.schemes import random_parts
from enginecheck.writer.tensors import Floats, Tensor, computed


class Storage:
    """The tensors that `infos` describes. `tensors` has them as they are written, a quantised one in its parts."""

    def __init__(self, infos: Mapping[str, TensorInfo], seed: int, copies: Mapping[str, str], symmetric: bool) -> None:
        """`copies` maps a tensor's name to that of another, whose values it must have. `symmetric` is GPTQ's `sym`."""
        self.tensors: dict[str, Tensor] = {}
        self._infos, self._copies, self._symmetric = infos, copies, symmetric
        self._whole: dict[str, Tensor] = {}
        self._random = np.random.default_rng(seed)

    def __contains__(self, name: str) -> bool:
        return name in self._whole

    def read(self, name: str) -> Floats | None:
        """A tensor's values, if it has been stored."""
        if name in self._copies and name not in self and (original := self.read(self._copies[name])) is not None:
            return self.put(name, original)
        return _values(self._whole[name]) if name in self else None

    def put(self, name: str, values: Floats) -> Floats:
        """Store values, and return them as they read back."""
        info = self._infos[name]
        if info.format in ("I32", "I64") and values.dtype.kind == "i":
            numbers = values.astype("<i4" if info.format == "I32" else "<i8")
            decoded = numbers.astype(np.float32)
            table = Tensor(info.shape, info.format, decoded.__getitem__, numbers.view(np.uint8).__getitem__)
            self.tensors[name] = self._whole[name] = table
            return decoded
        if info.format not in FLOATS:
            raise NoTwin(QUANTISATION, f"a twin has only random values in {info.format}, which {name} cannot be", name)
        rows = np.asarray(values, np.float32).reshape(prod(info.shape[:-1]), info.shape[-1] if info.shape else 1)
        self.tensors[name] = self._whole[name] = computed(info.shape, info.format, rows.__getitem__)
        return _values(self._whole[name])

    def matrix(self, name: str, deviation: float) -> Floats:
        """Store random values around 0, and return them."""
        info = self._infos[name]
        if info.parts:
            self._whole[name], parts = random_parts(info, deviation, self._random, self._symmetric)
            self.tensors |= parts
        else:
            draw = random_floats if info.format in FLOATS else random_blocks
            self.tensors[name] = self._whole[name] = draw(info.shape, info.format, deviation, self._random)
        return _values(self._whole[name])


def _values(tensor: Tensor) -> Floats:
    return tensor.values(np.arange(prod(tensor.shape[:-1]))).reshape(tensor.shape)
