"""Weight decay, as a change to a gradient."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from enginecheck.program import ShapeError


@dataclass(frozen=True)
class WeightDecayConfig:
    """`penalty` is the factor on half the squared size of a tensor in the loss."""

    penalty: float

    def __post_init__(self) -> None:
        if not isinstance(self.penalty, Real) or not 0 <= float(self.penalty) < math.inf:
            raise ValueError(f"penalty must be a finite number of at least 0, not {self.penalty!r}")


@dataclass(frozen=True)
class WeightDecay:
    """Pulls a tensor towards zero."""

    config: WeightDecayConfig

    def transform(self, grad: ArrayLike, tensor: ArrayLike) -> NDArray[Any]:
        """grad + penalty * tensor, as a new array."""
        grad, tensor = np.asarray(grad), np.asarray(tensor)
        if grad.shape != tensor.shape:
            raise ShapeError(f"the gradient is {grad.shape} and the tensor {tensor.shape}")
        return np.asarray(grad + float(self.config.penalty) * tensor)
