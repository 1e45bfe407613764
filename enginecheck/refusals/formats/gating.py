"""The words for what decides the exit code beside the verdicts: --strict, --fail-on, --raise and a baseline."""

from collections import Counter
from collections.abc import Callable, Iterator

from enginecheck.refusals.catalogue import CAUSES
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.gate import Finding
from enginecheck.refusals.kinds import Refusal
from enginecheck.refusals.report import Notice, Report
from enginecheck.refusals.words import counted, listed

Quote = Callable[[str], str]

GONE = "Gone since the baseline"
NEW, KNOWN, NOT_FAILING, RAISED = "new", "known", "not failing", "raised"


def standing(outcome: Outcome, report: Report, finding: Finding) -> str:
    """Why a finding fails or does not, in a word or two. It is empty where that goes without saying."""
    counts = outcome.counts(report, finding)
    if not counts and isinstance(finding, Notice):
        return ""
    if outcome.is_known(report, finding):
        return KNOWN
    if not counts:
        return NOT_FAILING
    if outcome.gate.baseline:
        return NEW
    return RAISED if isinstance(finding, Notice) and finding.code in outcome.policy(report).raised else ""


def raised(outcome: Outcome, report: Report) -> list[Notice]:
    """The notes that fail."""
    return [note for note in report.notes if outcome.fails(report, note)]


def failing_notices(outcome: Outcome, report: Report) -> tuple[list[Notice], list[Notice]]:
    """The warnings that fail under --strict, and the other warnings and notes that fail by their code."""
    warnings = [each for each in report.warnings if outcome.fails(report, each)]
    strict = outcome.policy(report).strict
    return warnings * strict, warnings * (not strict) + raised(outcome, report)


def remarks(outcome: Outcome, report: Report) -> list[str]:
    """The sentences that say why a report passes or fails, where its verdict alone does not."""
    by_strict, by_code = failing_notices(outcome, report)
    sentences = [f"--strict fails on {counted(len(by_strict), 'warning')}."] * bool(by_strict)
    if by_code:
        sentences.append(f"--raise fails on {listed(dict.fromkeys(each.code for each in by_code))}.")
    counts = _standings(outcome, report)
    if counts[KNOWN] and not outcome.is_single:  # of a single report, the summary says these
        sentences.append(f"Against the baseline: {counts[NEW]:,} new, {counts[KNOWN]:,} known.")
    if counts[NOT_FAILING] and not outcome.is_single:
        sentences.append(f"{_fail_on(outcome, report)} leaves out {counted(counts[NOT_FAILING], 'refusal')}.")
    return sentences


def is_all_known(outcome: Outcome, report: Report) -> bool:
    """Whether a report passes only by the baseline, and has nothing else to say."""
    findings: tuple[Finding, ...] = (*report.refusals, *report.warnings)
    return bool(findings) and outcome.passed(report) and all(outcome.is_known(report, each) for each in findings)


def gone_table(outcome: Outcome) -> list[tuple[str, ...]]:
    """The findings that have gone, each code of a source once, under a row of headings; empty if there are none."""
    counts = Counter(
        (each.code, each.target, each.source + " (no longer there)" * each.source_gone)
        for each in (outcome.gate.baseline.gone if outcome.gate.baseline else ())
    )
    rows: list[tuple[str, ...]] = [(code, str(count), *where) for (code, *where), count in counts.items()]
    return rows and [("code", "findings", "target", "source"), *rows]


def summary(outcome: Outcome, quote: Quote = str) -> list[str]:
    """The closing sentences of a run. Each path or pattern in them goes through `quote`."""
    return [*_passed_over(outcome, quote), *unmatched(outcome, quote), *_decision(outcome, quote)]


def unmatched(outcome: Outcome, quote: Quote = str) -> list[str]:
    """The settings that had no effect."""
    return [
        *(f"--ignore {quote(pattern)} matched nothing." for pattern in outcome.gate.unmatched_ignores),
        *(f"The settings for {quote(glob)} matched no checkpoint." for glob in outcome.gate.unmatched_globs),
    ]


def _passed_over(outcome: Outcome, quote: Quote) -> Iterator[str]:
    paths: dict[str, list[str]] = {}
    for path, why in outcome.gate.passed_over:
        paths.setdefault(why, []).append(path)
    return (f"Passed over {listed(alike, name=quote)}: {why}." for why, alike in paths.items())


def _decision(outcome: Outcome, quote: Quote) -> Iterator[str]:
    if not outcome.is_gated:
        return
    counts: Counter[str] = Counter()
    for report in outcome.reports:
        counts.update(_standings(outcome, report))
    if baseline := outcome.gate.baseline:
        if baseline.moved_from is not None:
            yield f"The baseline's sources are taken to have moved here from {quote(baseline.moved_from)}."
        unseen = f", {baseline.not_checked:,} not checked in this run" * bool(baseline.not_checked)
        figures = f"{counts[NEW]:,} new, {counts[KNOWN]:,} known, {len(baseline.gone):,} gone{unseen}"
        yield f"Findings against the baseline {quote(baseline.file)}: {figures}."
    narrowed = [each for each in outcome.reports if len(outcome.policy(each).fail_on) < len(CAUSES)]
    if flags := list(dict.fromkeys(_fail_on(outcome, each) for each in narrowed)):
        yield f"{flags[0] if len(flags) == 1 else '--fail-on'} leaves out {counted(counts[NOT_FAILING], 'refusal')}."
    failing = sum(not all(map(outcome.passed, row)) for row in outcome.rows)
    yield f"The run fails on {counted(failing, 'source')}." if failing else "The run passes."


def _standings(outcome: Outcome, report: Report) -> Counter[str]:
    findings: tuple[Refusal | Notice, ...] = (*report.refusals, *report.warnings, *report.notes)
    return Counter(standing(outcome, report, each) for each in findings)


def _fail_on(outcome: Outcome, report: Report) -> str:
    return f"--fail-on {','.join(outcome.policy(report).fail_on) or 'none'}"
