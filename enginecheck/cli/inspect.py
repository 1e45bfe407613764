"""`enginecheck inspect SOURCE`: what a checkpoint is made of."""

from collections.abc import Sequence

import click

from enginecheck.checks.inspection import Stage, stages
from enginecheck.checks.judging import judge
from enginecheck.cli import common
from enginecheck.cli.defaults import with_defaults
from enginecheck.cli.output import show, width, write
from enginecheck.cli.progress import Meter
from enginecheck.examine.headers import examine
from enginecheck.examine.options import Options
from enginecheck.families.parts import Part
from enginecheck.lowering import load_target
from enginecheck.refusals import CheckpointError, Model, Report
from enginecheck.refusals.formats import Outcome, matrix, text, wording
from enginecheck.refusals.formats.json_report import dumps
from enginecheck.refusals.formats.memory import memory_in_words
from enginecheck.refusals.formats.page import Page, Span, phrases, widest
from enginecheck.refusals.sizes import in_bytes


@click.command()
@common.source_argument
@common.text_or_json_option
@common.context_option
@common.config_option
@click.option("--config-only", is_flag=True, help="Read config.json alone.")
@common.text_only_option
@common.as_family_option
@common.isolated_option
@common.guarded
def inspect(
    source: str,
    format: str,
    context: int | None,
    config: str | None,
    config_only: bool,
    text_only: bool | None,
    as_family: str | None,
    isolated: bool,
) -> int:
    """Show a checkpoint's family, size and formats, and its units layer by layer.

    This is no gate: the exit code is 0 for a refused model too, and 2 for an unreadable one.
    """
    common.one_of(format, ("text", "json"), "--format")
    chosen = with_defaults(isolated, source, context=context, config=config, text_only=text_only, as_family=as_family)
    try:
        with Meter("Reading") as meter:
            examined = examine(
                source,
                Options(
                    context=chosen.context,
                    config=chosen.config,
                    ignore=chosen.ignore,
                    config_only=config_only,
                    text_only=chosen.text_only,
                    as_family=chosen.as_family,
                    progress=meter,
                ),
            )
        plan = (examined.embedder or examined).plan
        report, found = judge(examined, load_target("builtin")), stages(plan) if plan else []
        parts = [(part, stages(plan)) for part, plan in examined.other_parts()]
    except CheckpointError as error:
        report, found, parts = Report(source, "builtin", error=str(error), error_code=error.code), [], []
    if format == "json":
        others = {"parts": {part.name: _listed(own) for part, own in parts}} if parts else {}
        write(dumps(report.to_dict() | {"stages": _listed(found)} | others))
    elif report.model:
        show(_page(report, report.model, found, parts))
    else:
        common.show_reports(Outcome([report]))
    return 0 if report.error is None else 2


def _listed(found: Sequence[Stage]) -> list[dict[str, object]]:
    return [{"layers": stage.layers, "units": [unit._asdict() for unit in stage.units]} for stage in found]


def _page(report: Report, model: Model, found: Sequence[Stage], parts: Sequence[tuple[Part, Sequence[Stage]]]) -> Page:
    page = Page(width())
    page.paragraph(Span(model.name, "bold"))
    page.blank()
    shares = ", ".join(f"{name} {count / (model.parameters or 1):.1%}" for name, count in model.formats.items())
    stored = f", {in_bytes(model.bytes)} of {model.container}" if model.formats else ""
    facts = {
        "family": model.family or "not known",
        "task": model.task != "generate" and model.task,
        "size": wording.parameters(model.parameters) + stored,
        "formats": shares,
        "layers": model.layers and f"{model.layers:,}",
        "context": model.context and f"{model.context:,}",
        "vocabulary": model.vocabulary and f"{model.vocabulary:,}",
        "memory": memory_in_words(report),
    }
    page.table([(Span(name, "dim"), value) for name, value in facts.items() if value], 2)
    _lay_out(page, found, model.layers)
    for part, own in parts:
        page.blank()
        page.paragraph(Span(part.name, "bold"))
        _lay_out(page, own, len({layer for stage in own for layer in stage.layers}))
    page.blank()
    verdict = matrix.status(Outcome([report]), report)
    page.row([verdict, phrases([f"target {report.target}", *wording.unchecked_parts(report)])], [widest([verdict]) + 1])
    text.findings(page, report, set())
    return page


def _lay_out(page: Page, found: Sequence[Stage], layers: int | None) -> None:
    for place, stage in enumerate(found):
        if stage.layers or not place or found[place - 1].layers:
            page.blank()
        if stage.layers:
            page.paragraph(Span(wording.layers_in_words(stage.layers, layers), "bold"), 2)
        for unit in stage.units:
            indent = 4 if stage.layers else 2
            page.paragraph(unit.description, indent)
            page.paragraph(Span("; ".join(unit.variants), "cyan"), indent + 4)
