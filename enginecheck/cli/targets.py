"""`enginecheck targets`: list them, show one, write one, or measure an engine."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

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


@click.group(invoke_without_command=True)
@click.pass_context
def targets(context: click.Context) -> int:
    """A target says what an engine computes. With no command, list those that come with enginecheck."""
    return 0 if context.invoked_subcommand else int(context.invoke(list_targets))


@targets.command("list")
@common.guarded
def list_targets() -> int:
    """List the targets that come with enginecheck."""
    page = Page(width())
    page.table([(Span(name, "bold"), load_target(name).description) for name in shipped()])
    show(page)
    return 0


@targets.command("show")
@click.argument("name", help="A target's name or file.")
@common.guarded
def show_target(name: str) -> int:
    """Print a target in full, as a TOML file to start from."""
    write(to_toml(load_target(name)), encoding="utf-8")
    return 0


@targets.command("new")
@click.option("--from", "first", multiple=True, required=True, metavar="SOURCE...", help="The checkpoints to admit.")
@click.argument("others", nargs=-1, metavar="[SOURCE]...", help="More checkpoints, after the one that --from names.")
@click.option("--output", "-o", metavar="FILE", help="Write it to a file.")
@click.option("--name", metavar="NAME", help="By default, the file's name.")
@click.option("--limits", is_flag=True, help="Also limit each size to the largest found.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@common.context_option
@common.ignore_option
@common.guarded
def new_target(
    first: Sequence[str],
    others: Sequence[str],
    output: str | None,
    name: str | None,
    limits: bool,
    force: bool,
    context: int | None,
    ignore: Sequence[str],
) -> int:
    """Write the smallest target that admits some checkpoints.

    If one has a fault that no target admits, nothing is written and the exit code is 1.
    """
    if output and not force and os.path.lexists(output):
        raise UsageError(f"{output} exists; --force replaces it")
    with Meter("Reading") as meter:
        sources = [model for source in (*first, *others) for model in expand_source(source)]
        if output:
            common.require_no_input(output, sources)
        options = Options(context=context, ignore=ignore, progress=meter)
        examined = [examine(source, options) for source in sources]
    roles = [role for each in examined for role in (each, each.embedder) if role]
    target = smallest_target(
        name or os.path.splitext(os.path.basename(output or "custom"))[0],
        f"The smallest target for {', '.join(dict.fromkeys(each.checkpoint.name for each in examined))}.",
        [(each.plan, each.traced.tensors) for each in roles if each.plan],
        limits,
    )
    tasks = {task.name for each in roles if (task := each.traced.task) and task.input != "images"}
    target = replace(target, tasks=frozenset(tasks) or target.tasks)
    if refused := [report for each in examined if not (report := judge(each, target)).admitted]:
        common.show_reports(Outcome(refused), error=True)
        complain(f"no target admits {', '.join(report.source for report in refused)}, so none was written")
        return 1
    if output:
        save(output, to_toml(target), replace=force)
    else:
        write(to_toml(target), encoding="utf-8")
    return 0


@targets.command("measure")
@click.option("--engine", required=True, metavar="NAME", help="mlx, ollama, transformers or vllm.")
@click.option("--output", "-o", required=True, metavar="FILE", help="The target file to write.")
@click.option("--python", metavar="PATH", help="The Python that has the engine, or its environment.")
@click.option("--family", "families", multiple=True, metavar="NAME", help="Measure only this one. Repeatable.")
@click.option("--name", metavar="NAME", help="By default, the file's name.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@click.option("--add", is_flag=True, help="Keep the tables that the file has, and measure the others.")
@common.guarded
def measure_target(
    engine: str, output: str, python: str | None, families: Sequence[str], name: str | None, force: bool, add: bool
) -> int:
    """Run tiny checkpoints of every family in an installed engine, and write what it computes as a target.

    That takes some minutes. Finished families are kept in FILE.partial, so the same command resumes.
    """
    from enginecheck.checks.measuring import measure
    from enginecheck.runtimes.probing.process import EngineError

    if not (force or add) and os.path.lexists(output):
        raise UsageError(f"{output} exists; --force replaces it, and --add adds to it")
    earlier = load_target(os.path.abspath(output)) if add else None
    if earlier and Path(output).read_text(encoding="utf-8-sig") != to_toml(earlier, extends="builtin"):
        raise UsageError(f"{output} is not as `targets measure` wrote it, and --add would lose the edits")
    journal = f"{output}.partial"
    name = name or (earlier.name if earlier else os.path.splitext(os.path.basename(output))[0])
    try:
        with Meter("Starting the engine") as meter:
            target = measure(engine, name, python, families, journal, progress=meter, earlier=earlier)
    except EngineError as error:
        complain(" ".join(str(error).split()))
        return 2
    save(output, to_toml(target, extends="builtin"), replace=force or add)
    os.remove(journal)
    tables = target.families.values()
    lacking, unknown = sum(bool(each.unsupported) for each in tables), sum(bool(each.unmeasured) for each in tables)
    found = f"{len(tables) - lacking - unknown} measured, {lacking} that it lacks, {unknown} unknown"
    write(f"Wrote {output} for {target.measured}. Families: {found}.\n")
    return 0
