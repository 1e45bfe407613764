"""The outcome of running two computations of a model side by side."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from enginecheck.refusals.report import SCHEMA, Notice


@dataclass(frozen=True)
class UnitError:
    """How far the two residual streams are apart after a unit, as ‖got − want‖ / ‖want‖."""

    layer: int | None
    unit: str
    error: float


@dataclass(frozen=True)
class Verification:
    """`tested` against `reference`, over `positions` rows of logits. A value that is not finite makes a figure so."""

    source: str
    tested: str
    reference: str
    positions: int
    kl: float  # the mean KL divergence from the reference, in nats
    top1: float  # the share of positions with the same best token
    relative_error: float
    max_kl: float | None
    units: tuple[UnitError, ...] = ()  # where both sides' layers are known
    first_divergent: UnitError | None = None
    notes: tuple[Notice, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the logits are finite, and within `max_kl`."""
        return math.isfinite(self.kl) and (self.max_kl is None or self.kl <= self.max_kl)

    @property
    def judged(self) -> bool:
        """Whether `passed` is a judgement. With no limit, finite logits are only measured."""
        return self.max_kl is not None or not self.passed

    def to_dict(self) -> dict[str, Any]:
        """The outcome as `--format json` prints it, with null for a figure that is not finite."""
        fields = asdict(self, dict_factory=lambda items: {name: _plain(value) for name, value in items})
        verdict = "passed" if self.passed else "failed"
        return {"schema": SCHEMA, "verdict": verdict, "judged": self.judged, **fields, "error": None}


def _plain(value: object) -> object:
    return None if value == math.inf else list(value) if isinstance(value, tuple) else value
