"""What `fix` did or would do, and the ways in which it fails."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from enginecheck.refusals import Refused, Report
from enginecheck.writer.records import Rewrite


@dataclass(frozen=True)
class Measurement:
    """The written output against the source, on `tokens` tokens of `text`. `kl` is in nats a token.

    Of a vision model the weights are compared, so that it has no `kl` and no `top1`.
    """

    relative_error: float
    kl: float | None
    top1: float | None
    tokens: int
    text: str


IDENTICAL = Measurement(0.0, 0.0, 1.0, 0, "the same program, over the source's own weight files")


@dataclass(frozen=True)
class Distillation:
    """`curve` has the KL on held-out text after some of the steps, and `step` is the one that was written."""

    step: int
    steps: int
    curve: tuple[tuple[int, float], ...]
    resumed: bool
    timed_out: bool

    def to_dict(self) -> dict[str, Any]:
        """As JSON holds it, with null for the KL of a step that diverged."""
        return asdict(self) | {"curve": tuple((step, kl if math.isfinite(kl) else None) for step, kl in self.curve)}


@dataclass(frozen=True)
class Fixed:
    """`report` is the target's verdict on the output, or what could not be mended. Sizes count the tensors."""

    source: str
    output: str | None
    report: Report
    rewrites: tuple[Rewrite, ...] = ()
    source_bytes: int | None = None
    output_bytes: int | None = None
    written: bool = False
    measured: Measurement | None = None
    distillation: Distillation | None = None

    @property
    def exact(self) -> bool:
        """Whether every rewrite keeps the model's function."""
        return all(rewrite.exact for rewrite in self.rewrites)

    def to_dict(self) -> dict[str, Any]:
        """The result as `--format json` prints it: a report, with what was done besides."""
        return self.report.to_dict() | {
            "source": self.source,
            "output": self.output,
            "written": self.written,
            "exact": self.exact,
            "rewrites": [asdict(rewrite) for rewrite in self.rewrites],
            "source_bytes": self.source_bytes,
            "output_bytes": self.output_bytes,
            "measured": asdict(self.measured) if self.measured else None,
            "distillation": self.distillation.to_dict() if self.distillation else None,
        }


class NotFixed(Refused):
    """Nothing was written. `refusals` has what cannot be mended, and `result` what was tried and measured."""

    def __init__(self, result: Fixed) -> None:
        super().__init__(result.report)
        self.args = (result,)
        self.result = result
