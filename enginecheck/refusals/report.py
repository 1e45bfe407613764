"""The outcome of a check, and the two exceptions that stand for a negative one."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from enginecheck.refusals.addresses import without_secrets
from enginecheck.refusals.kinds import Refusal
from enginecheck.refusals.remedies import as_argument
from enginecheck.refusals.words import and_more, visible

SCHEMA = 1


class CheckpointError(Exception):
    """The source is absent, damaged, incomplete or no checkpoint. The message names the cause.

    `code` is stable and documented, such as "source.absent" or "source.denied".
    """

    def __init__(self, *args: object, code: str = "source.unreadable") -> None:
        super().__init__(*args)
        self.code = code


@dataclass(frozen=True)
class Notice:
    """A warning (something that may hurt) or a note (only for the record)."""

    code: str
    message: str
    key: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """The notice as JSON holds it."""
        return asdict(self)

    def __str__(self) -> str:
        return self.message


@dataclass
class Findings:
    """What the stages of a check have found so far."""

    refusals: list[Refusal] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    notes: list[Notice] = field(default_factory=list)

    def refuse(self, refusal: Refusal) -> None:
        """Record a refusal."""
        self.refusals.append(refusal)

    def warn(self, code: str, message: str, key: str | None = None) -> None:
        """Record something that may hurt. A publisher's stock checkpoint must give no warning."""
        self.warnings.append(Notice(code, message, key))

    def note(self, code: str, message: str, key: str | None = None) -> None:
        """Record something harmless."""
        self.notes.append(Notice(code, message, key))

    def extend(self, other: "Findings") -> None:
        """Take over another stage's findings."""
        self.refusals += other.refusals
        self.warnings += other.warnings
        self.notes += other.notes


@dataclass(frozen=True)
class Model:
    """What a checkpoint is. A field is None where the check did not get far enough to know."""

    name: str
    container: str
    parameters: int
    bytes: int
    formats: Mapping[str, int]  # parameters stored in each format, the commonest first
    family: str | None = None
    layers: int | None = None
    context: int | None = None
    vocabulary: int | None = None
    task: str | None = None


@dataclass(frozen=True)
class Memory:
    """The bytes that `engine` takes on each of `devices`, for `sessions` sessions that have filled `context`.

    With a `limit`, each of `longest_context`, `most_sessions` and `fewest_devices` is what fits if the other two
    settings stay as they are, and 0 if nothing does. `fewest_devices` is None for an engine of one device.
    """

    weights: int
    cache: int
    working: int  # a step's buffers, the tokenizer and the engine's own code
    context: int
    limit: int | None = None
    longest_context: int | None = None
    most_sessions: int | None = None
    fewest_devices: int | None = None
    sessions: int = 1
    devices: int = 1
    reserved: int = 0  # the share of a device that the engine leaves alone
    engine: str = "builtin"
    kv_dtype: str | None = None
    bounds: tuple[str, ...] = ()  # the parts that are only bounds, among "weights", "cache" and "working"

    @property
    def total(self) -> int:
        """The peak."""
        return self.weights + self.cache + self.working + self.reserved

    def to_dict(self) -> dict[str, Any]:
        """The figures as JSON holds them."""
        return {**asdict(self), "bounds": list(self.bounds), "total": self.total}


class Evidence(NamedTuple):
    """What a probe measured. An error is a share of the spread of the logits; None if there were no finite logits."""

    engine: str
    version: str
    device: str
    precision: str
    reference: str
    tokens: int
    error: float | None = None  # the larger of the two below
    prefill_error: float | None = None
    decoding_error: float | None = None
    tolerance: float | None = None
    kept: str | None = None  # the folder in which the twin was left


@dataclass(frozen=True)
class Report:
    """The verdict on one source for one target, with every reason. A URL is kept without its secrets."""

    source: str
    target: str
    refusals: tuple[Refusal, ...] = ()
    warnings: tuple[Notice, ...] = ()
    notes: tuple[Notice, ...] = ()
    error: str | None = None
    model: Model | None = None
    unchecked: tuple[str, ...] = ()  # what this check did not look at, in words
    waived: tuple[Refusal | Notice, ...] = ()  # what `ignore` took out of the refusals and warnings
    memory: Memory | None = None
    error_code: str | None = None  # of the CheckpointError, if `error` is its message
    evidence: Evidence | None = None  # of a probe
    unchecked_parts: tuple[str, ...] = ()  # such as "vision tower": the verdict is on the rest of the model
    adapter_base: str | None = None  # what the source was checked against, if it is a LoRA adapter
    claimed_family: str | None = None  # the family by the user's word alone, on which the verdict then rests

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", without_secrets(self.source))
        object.__setattr__(self, "target", without_secrets(self.target))
        source = as_argument(self.adapter_base or self.source)
        object.__setattr__(self, "refusals", tuple(each.with_placeholders(SOURCE=source) for each in self.refusals))

    @property
    def verdict(self) -> str:
        """One of "admitted", "refused" and "unreadable"."""
        return "unreadable" if self.error is not None else "refused" if self.refusals else "admitted"

    @property
    def admitted(self) -> bool:
        """Whether the target computes this model."""
        return self.verdict == "admitted"

    def to_dict(self) -> dict[str, Any]:
        """The report as `--format json` prints it."""
        return {
            "schema": SCHEMA,
            "source": self.source,
            "target": self.target,
            "verdict": self.verdict,
            "refusals": [refusal.to_dict() for refusal in self.refusals],
            "warnings": [warning.to_dict() for warning in self.warnings],
            "notes": [note.to_dict() for note in self.notes],
            "error": self.error,
            "error_code": self.error_code,
            "model": asdict(self.model) if self.model else None,
            "memory": self.memory.to_dict() if self.memory else None,
            "unchecked": list(self.unchecked),
            **({"unchecked_parts": list(self.unchecked_parts)} if self.unchecked_parts else {}),
            "waived": [waiver.to_dict() for waiver in self.waived],
            **({"evidence": self.evidence._asdict()} if self.evidence else {}),
            **({"adapter_base": self.adapter_base} if self.adapter_base else {}),
            **({"claimed_family": self.claimed_family} if self.claimed_family else {}),
        }


class Refused(Exception):
    """The target does not compute the model. `refusals` holds every reason."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
        self.refusals = report.refusals

    def __str__(self) -> str:
        return f"target {self.report.target} refuses {self.report.source}:" + "".join(_first_of_each(self.refusals))


def _first_of_each(refusals: Iterable[Refusal], most: int = 20) -> Iterable[str]:
    groups: dict[tuple[str, str], list[Refusal]] = {}
    for refusal in refusals:
        groups.setdefault((refusal.kind, refusal.message), []).append(refusal)
    for first, *rest in list(groups.values())[:most]:
        line = visible(str(first))
        yield f"\n  {line}" + (f", and in {len(rest)} more layers" if rest else "")
    if len(groups) > most:
        yield f"\n  {and_more('', len(groups) - most)}"
