"""`enginecheck SOURCE...`: the verdict."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import click

from enginecheck.cli import COMMANDS, common, reporting
from enginecheck.cli.checking import CheckRun, Mode
from enginecheck.cli.common import UsageError
from enginecheck.cli.defaults import Defaults, Settings, parse_causes, parse_raised
from enginecheck.cli.numbers import Integer
from enginecheck.cli.output import complain, write
from enginecheck.examine.devices import parse_gpu, parse_kv_dtype
from enginecheck.families.config import MOST
from enginecheck.refusals.formats import FORMATS, Outcome, gating
from enginecheck.refusals.sizes import parse_size
from enginecheck.version import __version__

_PARSERS: dict[str, Callable[[Any], object]] = {
    "memory": parse_size,
    "kv_dtype": parse_kv_dtype,
    "gpu": lambda name: parse_gpu(name).name,
    "fail_on": parse_causes,
    "raised": parse_raised,
}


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
@common.text_only_option
@common.as_family_option
@click.option("--deep/--no-deep", default=None, help="Also read every weight, and the tokenizer.")
@click.option("--base", metavar="MODEL", help="The model that it was made from, to compare with.")
@click.option("--adapter", metavar="DIR", help="A LoRA adapter to check against it.")
@click.option("--mmproj", metavar="FILE", help="A GGUF's tower, if it is not beside the model.")
@click.option("--memory", metavar="SIZE", help="Of each device, such as 24GiB. Refuse what needs more.")
@click.option("--sessions", type=Integer(1, MOST), metavar="N", help="Sessions at once, each of the whole context.")
@click.option("--tensor-parallel", type=Integer(1, MOST), metavar="N", help="Devices that share the model.")
@common.precision_option
@click.option("--kv-dtype", metavar="TYPE", help="The cache's type, such as fp8 or q8_0.")
@click.option("--gpu", metavar="NAME", help="A name or a capability, such as H100 or 9.0.")
@click.option("--strict/--no-strict", default=None, help="Exit with 1 on a warning too.")
@common.ignore_option
@click.option(
    "--fail-on",
    multiple=True,
    metavar="CAUSES",
    help="The refusals that fail: checkpoint,target,unknown (all), or none.",
)
@click.option("--raise", "raised", multiple=True, metavar="CODE", help="Fail on this note or warning. Repeatable.")
@click.option("--baseline", metavar="REPORT", help="An earlier JSON report; only the findings that it lacks fail.")
@click.option("--no-baseline", is_flag=True, help="Leave out the baseline that pyproject.toml names.")
@click.option("--recursive/--no-recursive", "-r", default=None, help="Check every checkpoint below each folder.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Paths to leave out of the search. Repeatable.")
@click.option("--changed", is_flag=True, help="Check the checkpoints that these files belong to, as a hook does.")
@click.option("--jobs", "-j", type=common.COUNT, metavar="N", help="Sources at a time.")
@click.option("--scheduler", metavar="ADDRESS", help="Check on a Dask cluster.")
@common.isolated_option
@click.option("--version", is_flag=True, help="Show the version and exit.")
@common.guarded
def check(
    sources: Sequence[str],
    output: Sequence[str],
    changed: bool,
    no_baseline: bool,
    scheduler: str | None,
    isolated: bool,
    version: bool,
    **flags: Any,
) -> int:
    """Say whether an engine computes each checkpoint, and if not, every reason.

    The exit code is 0 for admitted, 1 for refused, and 2 for unreadable or wrong usage.
    """
    if version:
        write(f"enginecheck {__version__}\n")
        return 0
    if not sources:
        raise UsageError("give a checkpoint, such as `enginecheck model.safetensors`, or see `enginecheck --help`")
    if changed and flags["recursive"]:
        raise UsageError("--changed takes files, and --recursive takes folders; give one of the two")
    if no_baseline and flags["baseline"] is not None:
        raise UsageError("give --baseline or --no-baseline, not both")
    settings = Settings(isolated, **{name: _parsed(name, value) for name, value in flags.items()})
    chosen = settings.common
    mode: Mode = "changed" if changed else "recursive" if chosen.recursive else "named"
    if flags["exclude"] and mode == "named":
        raise UsageError("--exclude leaves paths out of a search; give --recursive too")
    files = reporting.output_files(output, chosen.format, chosen.target)
    run = CheckRun(sources, settings, mode, None if no_baseline else chosen.baseline, scheduler)
    outcome = run.outcome([path for _, path in files])
    if outcome is None:
        complain("none of these files belongs to a checkpoint, so nothing was checked", "note")
        return 0
    reporting.deliver(outcome, chosen.format, files, chosen.target)
    _hints(outcome, sources[0], chosen)
    return outcome.exit_code


def _parsed(name: str, value: Any) -> object:
    try:
        return _PARSERS[name](value) if name in _PARSERS and value not in (None, ()) else value
    except ValueError as error:
        raise UsageError(f"--{'raise' if name == 'raised' else name.replace('_', '-')}: {error}") from None


def _hints(outcome: Outcome, first: str, chosen: Defaults) -> None:
    refused = {
        name for report in outcome.reports for each in report.refusals for name in (each.kind, each.code, each.key)
    }
    for name in refused.intersection(outcome.gate.unmatched_ignores):
        waives = "warnings, and unknown keys, unread tensors or changes from the base by name"
        complain(f"--ignore {name} leaves a refusal: it waives {waives}", "note")
    if chosen.format != "text":
        for sentence in gating.unmatched(outcome):
            complain(sentence, "note")
    if outcome.reports[0].error is not None and first.isalpha() and not os.path.lexists(first):
        from difflib import get_close_matches

        for command in get_close_matches(first, COMMANDS, 1, 0.7):
            complain(f"did you mean `enginecheck {command}`? A command comes before any option", "note")
