"""What a distillation is asked for, and the progress that it reports."""

import math
from dataclasses import dataclass
from typing import Literal


class DistillError(ValueError):
    """The models, the text or the settings do not allow a distillation."""


@dataclass(frozen=True)
class DistillSettings:
    """How to distil. The result depends on these and on nothing else, unless `seconds` runs out."""

    seed: int = 0
    steps: int | None = None  # each trains on one window; None chooses by the loss
    seconds: float = 1200.0  # for this call; when they run out, the best step so far is returned
    length: int = 512  # tokens in a window
    calibration: int = 48  # the most windows that rounding looks at
    held_out: int = 4  # the most windows that are kept out of rounding and training
    rate: float | None = None  # the largest step, in units that the first window sets; None chooses by the loss
    penalty: float = 1e-4  # WeightDecay on each weight's change

    def __post_init__(self) -> None:
        for name, least in {"seed": 0, "steps": 0, "length": 2, "calibration": 1, "held_out": 1}.items():
            value = getattr(self, name)
            if (type(value) is not int or value < least) and (name, value) != ("steps", None):
                raise DistillError(f"{name} must be a whole number of at least {least}, not {value!r}")
        for name in ("seconds", "rate", "penalty"):
            value = getattr(self, name)
            most = math.inf if name == "seconds" else 1e6
            if not (isinstance(value, int | float) and 0 <= value <= most) and (name, value) != ("rate", None):
                raise DistillError(f"{name} must be a number from 0 to {most:g}, not {value!r}")


@dataclass(frozen=True)
class Event:
    """Tensors rounded, a step trained, or the held-out text measured after `done` steps. `kl` is in nats a token."""

    stage: Literal["round", "train", "held-out"]
    done: int
    total: int
    kl: float | None = None
