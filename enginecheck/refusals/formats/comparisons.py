"""A Diff and a Verification as text."""

import math
from collections.abc import Sequence

from enginecheck.refusals.catalogue import table
from enginecheck.refusals.comparison import Diff
from enginecheck.refusals.formats import wording
from enginecheck.refusals.formats.page import Page, Span, phrases
from enginecheck.refusals.report import Notice
from enginecheck.refusals.verification import UnitError, Verification

_RANKED = 10
_STYLES = {"✓": "bold green", "✗": "bold red", "!": "bold yellow"}
_MARKS = {"passed": ("✓", ""), "failed": ("✗", ""), "unseen": ("!", "not seen: "), "waived": ("!", "waived: ")}
_LOWEST, _BAR_PER_DECADE = -7, 5  # a bar starts at float32's rounding


def _heading(page: Page, verdict: str, *about: str) -> None:
    status = Span(verdict, _STYLES[verdict[0]])
    page.row([status, phrases(about)], [len(status.text) + 1])
    page.blank()


def _closing(page: Page, notes: Sequence[Notice], unchecked: Sequence[str] = ()) -> Page:
    page.blank()
    page.table([(Span("note", "dim"), note.message) for note in notes], 2)
    if unchecked:
        page.paragraph(Span(f"Not checked: {'; '.join(unchecked)}.", "dim"), 2)
    return page


def diff_page(found: Diff, page: Page) -> Page:
    """Each difference with both sides, then the tensors that are furthest apart."""
    verdict = "✓ same" if found.same else "✗ different"
    if not found.conclusive and any(each.code == "diff.fault" for each in found.differences):
        verdict = "! cannot tell"
    _heading(page, verdict, f"A {found.a}", f"B {found.b}")
    for each in found.differences:
        where = f", {wording.layers_in_words(each.layers, None)}" if each.layers else ""
        page.paragraph(Span(each.what + where, "bold"), 2)
        rows = {"A": each.a, "B": each.b, "keys": ", ".join(each.keys)}
        page.table([(Span(name, "dim"), words) for name, words in rows.items() if words], 4)
        page.blank()
    if found.tensors and all(tensor.error == 0 for tensor in found.tensors):
        count = f"{len(found.tensors):,} tensors"
        subject = f"All {count}" if found.same else f"The {count} that were compared"
        folded = any(note.code == "diff.folded" for note in found.notes)
        page.paragraph(f"{subject} are equal{', once what was folded is taken out' * folded}.", 2)
    elif found.tensors:
        page.paragraph(Span(f"The largest errors of {len(found.tensors):,} tensors", "bold"), 2)
        for tensor in found.tensors[:_RANKED]:
            names = tensor.a if tensor.a == tensor.b else f"{tensor.a} · {tensor.b}"
            page.row([_figure(math.inf if tensor.error is None else tensor.error), names], [10], 4)
    return _closing(page, found.notes, found.unchecked)


def verification_page(found: Verification, page: Page) -> Page:
    """The figures, and a bar for the error after each layer."""
    if found.checks:
        return _server_page(found, page)
    verdict = "! measured" if not found.judged else "✓ passed" if found.passed else "✗ failed"
    _heading(page, verdict, found.tested, f"against {found.reference}")
    limit = " (no limit; --max-kl sets one)" if found.max_kl is None else f" (at most {found.max_kl:g})"
    rows = {
        "KL divergence": _figure(found.kl) + limit,
        "top-1 agreement": f"{found.top1:.1%} of {found.positions:,} positions",
        "error of the logits": _figure(found.relative_error),
    }
    if found.task != "generate":
        most = " (no limit; --max-error sets one)" if found.max_error is None else f" (at most {found.max_error:g})"
        rows = {
            "task": found.task,
            "error of the output": _figure(found.relative_error) + most,
            **({} if math.isnan(found.kl) else {name: rows[name] for name in ("KL divergence", "top-1 agreement")}),
        }
    if found.units:
        rows["first to diverge"] = _place(found.first_divergent) if found.first_divergent else "no unit"
    if found.first_divergent:
        rows["its error"] = _figure(found.first_divergent.error)
    if found.tower:
        limit = "" if found.max_tower_error is None else f" (at most {found.max_tower_error:g})"
        rows["error of the tower"] = _figure(found.tower[-1].error) + limit
        if diverged := [each for each in found.tower if not found.tower_within(each)]:
            rows["first to diverge in it"] = _place(diverged[0])
    page.table([(Span(name, "dim"), words) for name, words in rows.items()], 2)
    page.blank()
    if layers := {each.layer: each.error for each in found.units if each.layer is not None}:
        page.paragraph(Span("Error after each layer, on a logarithmic scale", "bold"), 2)
        page.table([(str(layer), _figure(error), Span(_bar(error), "cyan")) for layer, error in layers.items()], 4)
    return _closing(page, found.notes, found.unchecked)


def _server_page(found: Verification, page: Page) -> Page:
    verdict = "✓ passed" if found.passed else "✗ failed" if found.conclusive else "! cannot tell"
    _heading(page, verdict, f"{found.model} at {found.tested}", f"against {found.reference}")
    rows: list[Sequence[Span | str]] = []
    for each in found.checks:
        mark, opening = _MARKS[each.status]
        rows.append((Span(mark, _STYLES[mark]), each.code.removeprefix("endpoint."), opening + each.message))
        if each.status == "failed":
            rows.append(("", "", Span(table("endpoint")[each.code].remedy, "dim")))
    page.table(rows, 2)
    page.blank()
    if found.positions:
        figures = {"KL divergence": f"{_figure(found.kl)} (at most {found.max_kl or 0:.2g})"}
        for part in found.by_prompt:
            rounded = "" if part.kl_at_4_bits is None else f"; 4-bit rounding gives {_figure(part.kl_at_4_bits)}"
            figures[f"on {part.prompts}"] = f"{_figure(part.kl)} over {part.positions:,} positions{rounded}"
        figures["top-1 agreement"] = f"{found.top1:.1%} of {found.positions:,} positions"
        page.table([(Span(name, "dim"), words) for name, words in figures.items()], 2)
    return _closing(page, found.notes, found.unchecked)


def _place(unit: UnitError) -> str:
    return f"{'' if unit.layer is None else f'layer {unit.layer}: '}{unit.unit}"


def _figure(value: float) -> str:
    return f"{value:.2g}" if math.isfinite(value) else "not finite"


def _bar(error: float) -> str:
    decades = math.log10(min(max(error, 10.0**_LOWEST), 10)) - _LOWEST
    return "█" * round(decades * _BAR_PER_DECADE)
