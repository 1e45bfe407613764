"""The outcome of running two computations of a model side by side."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

from enginecheck.refusals.report import SCHEMA, CheckpointError, Notice

MAX_KL = 0.01  # for two computations of the same weights: int8 activations stay well below it


class EndpointError(CheckpointError):
    """A server is absent, hangs, denies access or does not speak OpenAI's API: the served model cannot be read."""


@dataclass(frozen=True)
class ServerCheck:
    """One check of a server. It is "unseen" where the server did not show enough, and "waived" if that was allowed."""

    code: str
    status: Literal["passed", "failed", "unseen", "waived"]
    message: str


@dataclass(frozen=True)
class PromptDivergence:
    """A server's mean KL divergence on one kind of prompts, and that of the checkpoint at 4 bits, if measured."""

    prompts: str
    positions: int
    kl: float
    kl_at_4_bits: float | None


@dataclass(frozen=True)
class UnitError:
    """How far the two residual streams are apart after a unit, as ‖got − want‖ / ‖want‖."""

    layer: int | None
    unit: str
    error: float


@dataclass(frozen=True)
class Verification:
    """`tested` against `reference`, over `positions` rows of logits. A value that is not finite makes a figure so.

    For a server, the figures are over the logprobs that it lists, and NaN if it lists none.
    """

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
    model: str | None = None  # this and the next two are for a server
    checks: tuple[ServerCheck, ...] = ()
    by_prompt: tuple[PromptDivergence, ...] = ()
    unchecked: tuple[str, ...] = ()
    # A model that does not generate is held to a relative error, since its output may be no distribution at all.
    task: str = "generate"
    max_error: float | None = None
    tower: tuple[UnitError, ...] = ()  # of a vision tower on one picture; the last is the error of its output
    max_tower_error: float | None = None

    @property
    def passed(self) -> bool:
        """Whether the logits are finite, and within `max_kl`. A server must pass each of its checks."""
        if self.checks:
            return all(each.status in ("passed", "waived") for each in self.checks)
        if self.tower and not self.tower_within(self.tower[-1]):
            return False
        limits = (self.kl, self.max_kl), (self.relative_error, self.max_error)
        finite = math.isfinite(self.kl if self.task == "generate" else self.relative_error)
        return finite and all(limit is None or figure <= limit for figure, limit in limits)

    def tower_within(self, unit: UnitError) -> bool:
        """Whether an error in the tower is finite, and within `max_tower_error`."""
        return math.isfinite(unit.error) and (self.max_tower_error is None or unit.error <= self.max_tower_error)

    @property
    def judged(self) -> bool:
        """Whether `passed` is a judgement. With no limit, finite logits are only measured."""
        return self.max_kl is not None or self.max_error is not None or not self.passed

    @property
    def conclusive(self) -> bool:
        """False where a server has not `passed` only because a check could not be made."""
        return self.passed or not self.checks or any(each.status == "failed" for each in self.checks)

    def to_dict(self) -> dict[str, Any]:
        """The outcome as `--format json` prints it, with null for a figure that is not finite."""
        fields = asdict(self, dict_factory=lambda items: {name: _plain(value) for name, value in items})
        verdict = "passed" if self.passed else "failed"
        certainty = {"judged": self.judged, "conclusive": self.conclusive}
        return {"schema": SCHEMA, "verdict": verdict, **certainty, **fields, "error": None}


def _plain(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return list(value) if isinstance(value, tuple) else value
