"""`enginecheck fix SOURCE -o OUT`: write a checkpoint that a target admits."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import click

from enginecheck.cli import common
from enginecheck.cli.defaults import with_defaults
from enginecheck.cli.numbers import Integer, Number
from enginecheck.cli.output import complain, show, width, write
from enginecheck.cli.progress import Meter
from enginecheck.lowering import TargetError
from enginecheck.refusals import CheckpointError, Report
from enginecheck.refusals.formats import Outcome, text
from enginecheck.refusals.formats.json_report import dumps
from enginecheck.refusals.formats.page import Page, Span
from enginecheck.refusals.sizes import in_bytes
from enginecheck.repair.result import IDENTICAL, Distillation, Fixed, NotFixed
from enginecheck.writer.records import FixError

_BAR = 30


@click.command()
@common.source_argument
@click.option("--output", "-o", metavar="OUT", help="A folder, or for GGUF also a file.")
@click.option("--target", "-t", metavar="NAME", help="A shipped target or a TOML file.")
@click.option(
    "--context",
    type=Integer(1, 1 << 31),
    metavar="N",
    help="Record N tokens as the limit, and drop a longer window.",
)
@click.option("--adapter", metavar="DIR", help="Merge this LoRA adapter.")
@click.option("--quantize", metavar="TYPE", help="Round a GGUF to Q8_0, Q4_0 or Q4_1. Inexact.")
@click.option(
    "--approximate", is_flag=True, help="Drop a soft cap or swap an activation that the target lacks. Inexact."
)
@click.option("--text-file", metavar="FILE", help="Measure the loss on this text.")
@click.option("--max-kl", type=float, metavar="NATS", help="Write nothing if the loss is greater.")
@click.option("--distill", metavar="FILE", help="Train against the original on this text.")
@click.option("--steps", type=Integer(min=0), metavar="N", help="Steps of training.")
@click.option("--minutes", type=Number(min=0), default=20, metavar="N", help="The most time for distilling.")
@click.option("--force", is_flag=True, help="Replace an output that exists.")
@click.option("--dry-run", is_flag=True, help="List the rewrites, and write nothing.")
@common.text_or_json_option
@common.config_option
@common.ignore_option
@common.isolated_option
@common.guarded
def fix(
    source: str,
    output: str | None,
    target: str | None,
    context: int | None,
    adapter: str | None,
    quantize: str | None,
    approximate: bool,
    text_file: str | None,
    max_kl: float | None,
    distill: str | None,
    steps: int | None,
    minutes: float,
    force: bool,
    dry_run: bool,
    format: str,
    config: str | None,
    ignore: Sequence[str],
    isolated: bool,
) -> int:
    """Write a checkpoint that the target admits, and say what that cost. The source is never changed.

    The exit code is 0 if it was written, 1 if something cannot be mended or the loss is past --max-kl, and else 2.
    """
    from enginecheck.repair.fixing import fix as fix_checkpoint

    common.one_of(format, ("text", "json"), "--format")
    chosen = with_defaults(isolated, source, target=[target] if target else None, config=config, ignore=ignore)
    if len(chosen.target) != 1:
        raise common.UsageError("pyproject.toml names several targets; choose one with --target")
    try:
        with _sigterm_as_interrupt(), Meter("Fixing") as meter:
            result = fix_checkpoint(
                source,
                output,
                chosen.target[0],
                context=context,
                config=chosen.config,
                ignore=chosen.ignore,
                adapter=adapter,
                quantize=quantize,
                approximate=approximate,
                text=text_file,
                max_kl=max_kl,
                distill=distill,
                steps=steps,
                seconds=60 * minutes,
                force=force,
                dry_run=dry_run,
                progress=meter,
                curve=lambda step, kl: write(f"step {step}: KL {kl:.4g} on held-out text\n", error=True),
            )
    except NotFixed as refused:
        result = refused.result
    except (CheckpointError, FixError, TargetError) as error:
        report = Report(source, os.fspath(chosen.target[0]), error=str(error), error_code=common.error_code(error))
        result = Fixed(report.source, output, report)
    if format == "json":
        write(dumps(result.to_dict()))
    elif result.report.error is None:
        show(_page(result))
    else:
        complain(result.report.error)
    return {"admitted": 0, "refused": 1}.get(result.report.verdict, 2)


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """SIGTERM raises KeyboardInterrupt, so that partial output is removed as on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _page(result: Fixed) -> Page:
    page, report = Page(width()), result.report
    if not report.admitted:
        text.lay_out(Outcome([replace(report, unchecked=(), memory=None)]), page)
    elif result.written:
        page.paragraph(Span(f"✓ wrote {result.output}, which {report.target} admits", "green", separator=", "))
    else:
        page.paragraph(Span(f"Dry run: {report.target} would admit the result. Nothing was written.", "bold"))
    page.blank()
    marks = {True: Span("exact", "dim"), False: Span("inexact", "yellow")}
    rows: list[tuple[Span, str]] = [(marks[rewrite.exact], rewrite.message) for rewrite in result.rewrites]
    if report.admitted:
        rows = rows or [(marks[True], "a copy: no rewrite is needed")]
        rows += [(Span("warning", "yellow"), warning.message) for warning in report.warnings]
    if result.source_bytes and result.output_bytes:
        sizes = f"{in_bytes(result.source_bytes)} → {in_bytes(result.output_bytes)}"
        rows.append((Span("size", "bold"), f"{sizes} ({result.output_bytes / result.source_bytes - 1:+.0%})"))
    if result.measured == IDENTICAL:
        rows.append((Span("verified", "bold"), IDENTICAL.text))
    elif measured := result.measured:
        over = f"{measured.tokens:,} tokens of {measured.text}" if measured.tokens else measured.text
        if result.exact or measured.kl is None:
            label = Span("verified" if result.exact else "loss", "bold")
            rows.append((label, f"a relative error of {measured.relative_error:.1e} over {over}"))
        else:
            loss = f"KL divergence {measured.kl:.3g} and top-1 agreement {measured.top1:.1%} over {over}"
            rows.append((Span("loss", "bold"), loss))
    page.table(rows, 2)
    if result.distillation:
        _curve(page, result.distillation)
    if not report.admitted:
        page.blank()
        page.paragraph("Nothing was written.", 2)
    return page


def _curve(page: Page, done: Distillation) -> None:
    page.blank()
    page.paragraph(Span(f"KL on held-out text{', resumed' if done.resumed else ''}", "bold"), 2)
    most = max((kl for _, kl in done.curve if kl < float("inf")), default=0.0) or 1.0
    bars = [(step, kl, "#" * round(_BAR * min(kl / most, 1))) for step, kl in done.curve]
    page.table([(f"step {step}", f"{kl:.4g}", bar + " best" * (step == done.step)) for step, kl, bar in bars], 2)
    if done.timed_out:
        page.paragraph("The time ran out. The same command with --force goes on from here.", 2)
