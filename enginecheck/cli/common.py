"""What the commands share: their options, and the exit code for each exception."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import chain
from typing import ParamSpec

import click

from enginecheck.checks.batch import described
from enginecheck.cli.defaults import DefaultsError
from enginecheck.cli.numbers import Integer
from enginecheck.cli.output import OutputError, complain, show, width, write
from enginecheck.examine.options import PRECISIONS
from enginecheck.families.config import MOST
from enginecheck.lowering import TargetError
from enginecheck.refusals import CheckpointError, Refused
from enginecheck.refusals.addresses import without_secrets as without_secrets
from enginecheck.refusals.addresses import without_secrets_in
from enginecheck.refusals.formats import Outcome, text
from enginecheck.refusals.formats.json_report import dumps
from enginecheck.refusals.formats.page import Page
from enginecheck.refusals.report import SCHEMA

Arguments = ParamSpec("Arguments")

SOURCE_HELP = "A file, folder, hub id, URL, s3://, gs://, az:// or ollama:// name."
COUNT = Integer(min=1)

source_argument = click.argument("source", help=SOURCE_HELP)
context_option = click.option(
    "--context", type=Integer(1, MOST), metavar="N", help="Tokens; by default the model's own limit."
)
config_option = click.option("--config", metavar="FILE", help="A config.json in place of the checkpoint's.")
ignore_option = click.option(
    "--ignore",
    multiple=True,
    metavar="NAME",
    help="Waive a warning, unknown key or unread tensor; * matches anything. Repeatable.",
)
text_or_json_option = click.option("--format", default="text", metavar="NAME", help="text or json.")
threads_option = click.option("--threads", type=COUNT, metavar="N", help="By default, one for each core.")
text_only_option = click.option("--text-only/--no-text-only", default=None, help="Leave a vision tower out.")
as_family_option = click.option(
    "--as-family",
    metavar="NAME",
    callback=lambda context, option, name: _claimed_family(name),
    help="Your claim that an unknown model_type is this family.",
)
precision_option = click.option(
    "--precision", type=click.Choice(PRECISIONS), help="fast rounds activations and the cache to 16 bits or fewer."
)
isolated_option = click.option("--isolated", is_flag=True, help="Take no defaults from pyproject.toml.")


class UsageError(Exception):
    """The arguments cannot be acted on. The message says why."""


def _claimed_family(name: str | None) -> str | None:
    if name is None:
        return None
    from enginecheck.families.claims import parse_family

    try:
        return parse_family(name)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def guarded(command: Callable[Arguments, int]) -> Callable[Arguments, int]:
    """Turn exceptions into exit codes: 1 for a refusal, and 2 with a short message for anything else."""

    @wraps(command)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> int:
        try:
            try:
                return command(*arguments, **options)
            except Refused as refused:
                show_reports(Outcome([refused.report]), error=True)
                return 1
        except (CheckpointError, OutputError, DefaultsError, TargetError, UsageError) as error:
            complain(str(error))
        except MemoryError:
            complain("out of memory")
        except Exception as error:
            complain(f"internal error: {described(error)}")
        return 2

    return run


def show_reports(outcome: Outcome, error: bool = False) -> None:
    """Print reports as text, on standard output or standard error."""
    show(text.lay_out(outcome, Page(width(error))), error)


@contextmanager
def failing_in(format: str, subject: dict[str, str]) -> Iterator[None]:
    """Wraps a library call. If it fails under `--format json`, the failure is printed as JSON, with `subject`."""
    one_of(format, ("text", "json"), "--format")
    try:
        yield
    except (CheckpointError, ValueError, RuntimeError) as error:  # the last two: a bad argument, file or backend
        if format == "json":
            failure = {"error": without_secrets_in(str(error)), "error_code": error_code(error)}
            write(dumps({"schema": SCHEMA, **subject, "verdict": "unreadable", **failure}))
        raise UsageError(str(error)) from None
    except Refused as refused:
        if format == "json":
            write(dumps(refused.report.to_dict()))
        raise


def error_code(error: Exception) -> str | None:
    """The `error_code` of a failure's JSON. Only an unreadable checkpoint has one."""
    return error.code if isinstance(error, CheckpointError) else None


def require_no_input(output: str, sources: Iterable[str | None] = (), files: Iterable[str] = ()) -> None:
    """Raise UsageError if writing `output` would replace one of `files`, a file of a source, or any weights."""
    from enginecheck.loader.inputs import input_files, is_checkpoint_file
    from enginecheck.loader.sources.folders import file_identity

    if is_checkpoint_file(output):
        raise UsageError(f"--output {output!r} would be written in place of a checkpoint's file")
    written = file_identity(output)
    read = chain(files, (path for source in filter(None, sources) for path in input_files(source, output)))
    for path in read:
        if file_identity(path) == written:
            raise UsageError(f"--output {output!r} would take the place of {path}, an input of this run")


def one_of(value: str, choices: tuple[str, ...], flag: str) -> str:
    """`value`, which must be among `choices`."""
    if value not in choices:
        raise UsageError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
    return value
