"""`enginecheck SOURCE...`: the verdict."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import click

from enginecheck.checks.batch import check_many
from enginecheck.cli import COMMANDS, common, executors, reporting
from enginecheck.cli.common import UsageError
from enginecheck.cli.defaults import Defaults, with_defaults
from enginecheck.cli.numbers import Integer
from enginecheck.cli.output import complain, write
from enginecheck.cli.progress import Meter
from enginecheck.examine.devices import parse_gpu, parse_kv_dtype
from enginecheck.families.config import MOST
from enginecheck.loader import expand_source
from enginecheck.loader.sources.locating import Located
from enginecheck.lowering import Target, load_target
from enginecheck.lowering.target import relabelled, selected
from enginecheck.refusals import Report
from enginecheck.refusals.formats import FORMATS, Outcome
from enginecheck.refusals.sizes import parse_size
from enginecheck.version import __version__


class _DefaultCommand(click.Command):
    """Its help is also the program's, and so lists the commands."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands, each with its own --help"):
            formatter.write_dl(list(COMMANDS.items()))


@click.command(cls=_DefaultCommand)
@click.argument("sources", nargs=-1, metavar="[SOURCE]...", help=common.SOURCE_HELP)
@click.option(
    "--target",
    "-t",
    multiple=True,
    metavar="NAME",
    help="builtin (the default), another that `targets` lists, all, or a TOML file. Repeatable.",
)
@click.option("--format", metavar="NAME", help=f"One of {', '.join(FORMATS)}.")
@click.option("--output", "-o", multiple=True, metavar="[FORMAT=]FILE", help="Write the report to a file. Repeatable.")
@common.context_option
@common.config_option
@click.option("--config-only/--no-config-only", default=None, help="Judge config.json alone, with no tensors.")
@click.option("--deep/--no-deep", default=None, help="Also read every weight, and the tokenizer.")
@click.option("--base", metavar="MODEL", help="The model that it was made from, to compare with.")
@click.option("--adapter", metavar="DIR", help="A LoRA adapter to check against it.")
@click.option("--memory", metavar="SIZE", help="Of each device, such as 24GiB. Refuse what needs more.")
@click.option("--sessions", type=Integer(1, MOST), metavar="N", help="Sessions at once, each of the whole context.")
@click.option("--tensor-parallel", type=Integer(1, MOST), metavar="N", help="Devices that share the model.")
@click.option("--kv-dtype", metavar="TYPE", help="The cache's type, such as fp8 or q8_0.")
@click.option("--gpu", metavar="NAME", help="A name or a capability, such as H100 or 9.0.")
@click.option("--strict/--no-strict", default=None, help="Exit with 1 on a warning too.")
@common.ignore_option
@click.option("--jobs", "-j", type=common.COUNT, metavar="N", help="Sources at a time.")
@click.option("--scheduler", metavar="ADDRESS", help="Check on a Dask cluster.")
@common.isolated_option
@click.option("--version", is_flag=True, help="Show the version and exit.")
@common.guarded
def check(
    sources: Sequence[str],
    target: Sequence[str],
    format: str | None,
    output: Sequence[str],
    context: int | None,
    config: str | None,
    config_only: bool | None,
    deep: bool | None,
    base: str | None,
    adapter: str | None,
    memory: str | None,
    sessions: int | None,
    tensor_parallel: int | None,
    kv_dtype: str | None,
    gpu: str | None,
    strict: bool | None,
    ignore: Sequence[str],
    jobs: int | None,
    scheduler: str | None,
    isolated: bool,
    version: bool,
) -> int:
    """Say whether an engine computes each checkpoint, and if not, every reason.

    The exit code is 0 for admitted, 1 for refused, and 2 for unreadable or wrong usage.
    """
    if version:
        write(f"enginecheck {__version__}\n")
        return 0
    if not sources:
        raise UsageError("give a checkpoint, such as `enginecheck model.safetensors`, or see `enginecheck --help`")
    chosen = with_defaults(
        isolated,
        target=target,
        format=format,
        context=context,
        config=config,
        config_only=config_only,
        deep=deep,
        memory=_parsed("--memory", parse_size, memory),
        sessions=sessions,
        tensor_parallel=tensor_parallel,
        kv_dtype=_parsed("--kv-dtype", parse_kv_dtype, kv_dtype),
        gpu=_parsed("--gpu", lambda name: parse_gpu(name).name, gpu),
        strict=strict,
        ignore=ignore,
        jobs=jobs,
    )
    if chosen.config_only and chosen.deep:
        if bool(config_only) == bool(deep):
            raise UsageError("--deep reads the weights, which --config-only leaves out")
        chosen = chosen._replace(config_only=bool(config_only), deep=bool(deep))  # flags come first
    files = reporting.output_files(output, chosen.format, chosen.target)
    paths = [path for _, path in files]
    outcome = Outcome(_reports(sources, chosen, base, adapter, scheduler, paths), chosen.strict)
    reporting.deliver(outcome, chosen.format, files)
    _hints(outcome, sources[0], chosen.ignore)
    return outcome.exit_code


def _parsed(flag: str, parse: Callable[[str], object], value: str | None) -> object:
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def _targets(names: Sequence[str]) -> list[Target]:
    """The targets without duplicates. If two have the same name, the second is labelled with its path."""
    targets: dict[str, Target] = {}
    for name in selected(names):
        target = load_target(name)
        if targets.setdefault(target.name, target) != target:
            label = name if name not in targets else f"{name} (2)"
            targets[label] = relabelled(target, label)
    return list(targets.values())


def _reports(
    sources: Sequence[str],
    chosen: Defaults,
    base: str | None,
    adapter: str | None,
    scheduler: str | None,
    outputs: Sequence[str],
) -> list[Report]:
    targets = _targets(chosen.target)
    base, adapter, config = (each and Located(each) for each in (base, adapter, chosen.config))  # resolved only once

    def for_worker(source: str) -> str:
        """An absolute path for a Dask worker, whose working directory may differ."""
        return os.path.abspath(source) if scheduler and os.path.lexists(source) else source

    with executors.dask(scheduler) if scheduler else executors.threads(chosen.jobs) as pool, Meter("Checking") as meter:
        expanded = (pool.map if pool and not scheduler else map)(expand_source, dict.fromkeys(sources))
        models = list(dict.fromkeys(model for each in expanded for model in each))
        for path in outputs:
            common.require_no_input(path, [*models, base, adapter, config])
        reports = check_many(
            [for_worker(model) for model in models],
            targets,
            chosen.context,
            config and for_worker(config),
            chosen.ignore,
            chosen.deep,
            memory=chosen.memory,
            sessions=chosen.sessions,
            tensor_parallel=chosen.tensor_parallel,
            kv_dtype=chosen.kv_dtype,
            gpu=chosen.gpu,
            config_only=chosen.config_only,
            base=base and for_worker(base),
            adapter=adapter and for_worker(adapter),
            executor=pool if scheduler or len(models) > 1 else None,
            progress=meter,
        )
    return [replace(each, source=models[at // len(targets)]) for at, each in enumerate(reports)]


def _hints(outcome: Outcome, first: str, ignore: Sequence[str]) -> None:
    refused = {
        name for report in outcome.reports for each in report.refusals for name in (each.kind, each.code, each.key)
    }
    for name in refused.intersection(ignore):
        complain(
            f"--ignore {name} leaves a refusal: it waives warnings, and unknown keys or unread tensors by name", "note"
        )
    if outcome.reports[0].error is not None and first.isalpha() and not os.path.lexists(first):
        from difflib import get_close_matches

        for command in get_close_matches(first, COMMANDS, 1, 0.7):
            complain(f"did you mean `enginecheck {command}`? A command comes before any option", "note")
