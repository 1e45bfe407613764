"""`enginecheck targets`: list them, show one, or write one."""

import os
from typing import Annotated

import typer

from enginecheck.checks.judging import judge
from enginecheck.cli import common
from enginecheck.cli.common import UsageError
from enginecheck.cli.output import complain, save, show, width, write
from enginecheck.cli.progress import Meter
from enginecheck.examine.headers import examine
from enginecheck.examine.options import Options
from enginecheck.loader import expand_source
from enginecheck.lowering.target import load_target, shipped
from enginecheck.lowering.target_writer import smallest_target, to_toml
from enginecheck.refusals.formats import Outcome
from enginecheck.refusals.formats.page import Page, Span

app = common.new_app()


@app.callback(invoke_without_command=True)
def targets(context: typer.Context) -> None:
    """A target says what an engine computes. With no command, list those that come with enginecheck."""
    if context.invoked_subcommand is None:
        list_targets()


@app.command("list")
@common.guarded
def list_targets() -> int:
    """List the targets that come with enginecheck."""
    page = Page(width())
    page.table([(Span(name, "bold"), load_target(name).description) for name in shipped()])
    show(page)
    return 0


@app.command("show")
@common.guarded
def show_target(name: Annotated[str, typer.Argument(metavar="NAME", help="A target's name or file.")]) -> int:
    """Print a target in full, as a TOML file to start from."""
    write(to_toml(load_target(name)), encoding="utf-8")
    return 0


@app.command("new")
@common.guarded
def new_target(
    first: Annotated[list[str], typer.Option("--from", metavar="SOURCE...", help="The checkpoints to admit.")],
    others: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="SOURCE")] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help="Write it to a file.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="By default, the file's name.")] = None,
    limits: Annotated[bool, typer.Option("--limits", help="Also limit each size to the largest found.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    context: common.Context = None,
    ignore: common.Ignore = None,
) -> int:
    """Write the smallest target that admits some checkpoints.

    If one has a fault that no target admits, nothing is written and the exit code is 1.
    """
    if output and not force and os.path.lexists(output):
        raise UsageError(f"{output} exists; --force replaces it")
    with Meter("Reading") as meter:
        sources = [model for source in (*first, *(others or ())) for model in expand_source(source)]
        if output:
            common.require_no_input(output, sources)
        options = Options(context=context, ignore=ignore, progress=meter)
        examined = [examine(source, options) for source in sources]
    target = smallest_target(
        name or os.path.splitext(os.path.basename(output or "custom"))[0],
        f"The smallest target for {', '.join(dict.fromkeys(each.checkpoint.name for each in examined))}.",
        [(each.plan, each.traced.tensors) for each in examined if each.plan],
        limits,
    )
    if refused := [report for each in examined if not (report := judge(each, target)).admitted]:
        for report in refused:
            common.show_reports(Outcome([report]), error=True)
        complain(f"no target admits {', '.join(report.source for report in refused)}, so none was written")
        return 1
    if output:
        save(output, to_toml(target), replace=force)
    else:
        write(to_toml(target), encoding="utf-8")
    return 0
