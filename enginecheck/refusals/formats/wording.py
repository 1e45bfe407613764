"""The words that the formats share: grouped refusals, layers, sizes and headlines."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from enginecheck.refusals.catalogue import catalogue
from enginecheck.refusals.formats import gating
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.kinds import Refusal
from enginecheck.refusals.remedies import as_argument, filled, sentences
from enginecheck.refusals.report import Model, Notice, Report
from enginecheck.refusals.words import and_more

MOST_LISTED = 40  # refusals of one code, in the formats that people read
CANNOT_JUDGE = "enginecheck cannot judge this model. That does not mean that anything is wrong with it."
ENGINE_FAILED = "probe.engine"
_COUNTED = {
    "admitted, fails --strict": "admitted but failing --strict",
    "admitted, fails --raise": "admitted but failing --raise",
    "refused, known": "refused as in the baseline",
    "refused, not failing": "refused but not failing",
    "refused, cannot judge": "refused because enginecheck cannot judge",
}


class Group(NamedTuple):
    """The same refusal in any number of layers."""

    kind: str
    code: str
    message: str
    where: str
    key: str  # empty where the message names it
    layers: Sequence[int] = ()
    cause: str = ""
    remedy: str = ""
    standing: str = ""  # see `gating.standing`

    def __str__(self) -> str:
        return self.message + (f", in {self.where}" if self.where else "") + (f" ({self.key})" if self.key else "")


def grouped(report: Report, outcome: Outcome | None = None) -> list[Group]:
    """The refusals, with those that differ only in their layer as one. An `outcome` sets new layers apart."""
    same: dict[tuple[str, str, str, bool, str], list[Refusal]] = {}
    for each in report.refusals:
        standing = gating.standing(outcome, report, each) if outcome else ""
        outside = getattr(each, "layer", None) is None
        same.setdefault((each.kind, each.code, each.message, outside, standing), []).append(each)
    groups = []
    for (kind, code, message, outside, standing), refusals in same.items():
        first = refusals[0]
        layers = list(first.layers) if outside else sorted({vars(each)["layer"] for each in refusals})
        message = message.removesuffix(first.in_layers)
        where = layers_in_words(layers, report.model.layers if report.model else None)
        key = "" if (first.key or "") in message else first.key or ""
        groups.append(Group(kind, code, message, where, key, layers, first.cause, first.remedy, standing))
    return groups


def abridged(groups: Iterable[Group]) -> list[Group]:
    """The first few groups of each code, and a count of the others."""
    by_code: dict[tuple[str, str, str], list[Group]] = {}
    for group in groups:
        by_code.setdefault((group.kind, group.code, group.standing), []).append(group)
    listed = []
    for alike in by_code.values():
        listed += alike[:MOST_LISTED]
        if len(alike) > MOST_LISTED:
            rest = f"{and_more('', len(alike) - MOST_LISTED)}; --format json has all"
            listed.append(listed[-1]._replace(message=rest, where="", key="", layers=[]))
    return listed


def layers_in_words(layers: Sequence[int], total: int | None) -> str:
    """Such as "every layer", "layers 0, 2, … 24" or "layers 0–2, 4–6". `layers` is sorted."""
    if len(layers) < 2:
        return f"layer {layers[0]}" if layers else ""
    if list(layers) == list(range(total or 0)):
        return "every layer"
    others = sorted(set(range(total or 0)).difference(layers))
    wordings = [f"layers {_numbers(layers)}"]
    if others and layers[-1] < (total or 0):
        wordings.append(f"every layer but {_numbers(others)}")
    return min(wordings, key=len)


def _numbers(numbers: Sequence[int]) -> str:
    steps = {after - before for before, after in pairwise(numbers)}
    if len(numbers) > 4 and len(steps) == 1 and steps != {1}:
        return f"{numbers[0]}, {numbers[1]}, … {numbers[-1]}"
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def labelled(report: Report, outcome: Outcome | None = None) -> list[tuple[str, str, str]]:
    """The label, code and message of each warning, waiver and note. An `outcome` adds its standing to a message."""

    def message(notice: Notice) -> str:
        standing = gating.standing(outcome, report, notice) if outcome else ""
        return f"{notice} ({standing})" if standing else str(notice)

    return [
        *(("Warning", each.code, message(each)) for each in report.warnings),
        *(("Waived", each.code, str(each)) for each in report.waived),
        *(("Note", each.code, message(each)) for each in report.notes),
    ]


def warning_remedy(report: Report, warning: Notice) -> str:
    """What the user can do about a warning."""
    entry = catalogue().get(warning.code)
    source = as_argument(report.adapter_base or report.source)
    return filled(entry.remedy, {"KEY": warning.key, "SOURCE": source}) if entry else ""


def unsaid(remedy: str, said: set[str]) -> list[str]:
    """The sentences of a remedy that are not in `said`, to which they are then added."""
    new = [sentence for sentence in sentences(remedy) if sentence not in said]
    said.update(new)
    return new


def cannot_judge(report: Report) -> bool:
    """Whether it is refused only for what enginecheck cannot tell."""
    return {each.cause for each in report.refusals} == {"unknown"}


def parameters(count: int) -> str:
    """Such as "2.6 B parameters"."""
    for power, unit in enumerate(("", " K", " M", " B", " T")):
        if count < 999.5 * 1000**power:
            value = count / 1000**power
            return f"{value:.{1 if power and value < 99.95 else 0}f}{unit} parameters"
    return f"{count:,} parameters"


def facts(model: Model | None) -> list[str]:
    """A model's family, size and main formats, as far as they are known."""
    if not model:
        return []
    main = [name for name, count in model.formats.items() if 20 * count >= model.parameters]
    return [fact for fact in (model.family, model.parameters and parameters(model.parameters), "+".join(main)) if fact]


def unchecked_parts(report: Report) -> list[str]:
    """For a headline, such as "vision tower not checked"."""
    claim = [f"{report.claimed_family} by your claim"] if report.claimed_family else []
    return [*claim, *(f"{name} not checked" for name in report.unchecked_parts)]


def evidence_in_words(report: Report) -> str:
    """What a probe ran and measured, or nothing for another report."""
    found = report.evidence
    if not found:
        return ""
    precision = "with quantised weights" if found.precision == "quantised" else f"in {found.precision}"
    text = f"{found.engine} {found.version}".strip() + f" on {found.device}, {precision}"
    errors = {"prefill": found.prefill_error, "cached decoding": found.decoding_error}
    if measured := [f"{error:.2g} in {how}" for how, error in errors.items() if error is not None]:
        text += f". Over {found.tokens} tokens of a twin, its error against {found.reference} is"
        text += f" {' and '.join(measured)}; rounding explains up to {found.tolerance:g}"
    return f"{text}." + (f" The twin is in {found.kept}." if found.kept else "")


def status(outcome: Outcome, report: Report) -> str:
    """The verdict with its mark, and whether it fails where the verdict does not say."""
    if report.error is not None:
        return "! not probed" if report.error_code == ENGINE_FAILED else "! unreadable"
    passed = outcome.passed(report)
    if report.admitted:
        flag = "--strict" if gating.failing_notices(outcome, report)[0] else "--raise"
        return "✓ admitted" if passed else f"✗ admitted, fails {flag}"
    if passed:
        known = all(outcome.is_known(report, each) for each in report.refusals)
        return f"~ refused, {gating.KNOWN if known else gating.NOT_FAILING}"
    return "? refused, cannot judge" if cannot_judge(report) else "✗ refused"


def tally(outcome: Outcome) -> str:
    """Such as "3 admitted, 1 refused"."""
    counts = Counter(status(outcome, report)[2:] for report in outcome.reports)
    return ", ".join(f"{count:,} {_COUNTED.get(word, word)}" for word, count in sorted(counts.items()))


def gap_table(outcome: Outcome, target: str) -> list[tuple[str, ...]]:
    """The target's missing features under a row of headings; empty if there are none."""
    rows: list[tuple[str, ...]] = [
        (gap.feature, str(len(gap.unlocks)), str(gap.cumulative), str(len(gap.needed_by)))
        for gap in outcome.gaps(target)
    ]
    return rows and [("feature", "unlocks alone", "with those above", "needed by"), *rows]
