"""What `ignore` takes out of a verdict: a warning, an unknown key, an unread tensor or drift, never a missing unit."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from enginecheck.loader.adapters import ADAPTER_BESIDE, ADAPTER_CONFIG
from enginecheck.refusals import Notice, Refusal, UnreadTensor

# What enginecheck cannot vouch for. Only the exact code waives one, since `*` is meant for keys and tensors.
_BY_EXACT_CODE = ("llamacpp.unverified", "probe.unverified", "target.unmeasured", "twin.quantisation")

DRIFT = "base.drift"
CHANGE = "CHANGE"  # the placeholder that holds the code of the difference from the base

Finding = TypeVar("Finding", Refusal, Notice)


class Waivers:
    """Patterns in shell style. A warning is named by its code or key, and a refusal only by its key or tensor."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = (patterns,) if isinstance(patterns, str) else tuple(patterns)

    def covers(self, finding: Refusal | Notice) -> bool:
        """Whether a finding is waived."""
        if isinstance(finding, Refusal) and finding.code in _BY_EXACT_CODE:
            return finding.code in self.patterns
        if isinstance(finding, Refusal) and finding.code == DRIFT:  # `*` must not switch the comparison off
            change = finding.placeholders.get(CHANGE)
            return change is not None and (change in self.patterns or finding.key in self.patterns)
        names: tuple[str | None, ...] = ()
        if isinstance(finding, Notice):
            names = finding.code, finding.key
        elif isinstance(finding, UnreadTensor) and finding.code == UnreadTensor.default_code and not finding.detail:
            names = (finding.tensor,)
        elif finding.code in ("program.unknown-key", "quant.unknown-key"):
            names = (finding.key,)
        elif finding.code == ADAPTER_BESIDE:
            names = finding.code, finding.key, ADAPTER_CONFIG
        return any(name == each or fnmatchcase(name, each) for each in self.patterns for name in names if name)

    def split(self, findings: Iterable[Finding]) -> tuple[tuple[Finding, ...], tuple[Finding, ...]]:
        """Those that stand, and those that are waived."""
        findings = tuple(findings)
        return tuple(each for each in findings if not self.covers(each)), tuple(filter(self.covers, findings))
