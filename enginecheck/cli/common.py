"""What the commands share: their options, and the way from an exception to an exit code."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import chain
from typing import Annotated, Any, ParamSpec

import typer

from enginecheck.checks.batch import described
from enginecheck.cli.defaults import SettingsError
from enginecheck.cli.output import OutputError, complain, show, width, write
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

SOURCE_HELP = "A file, folder, hub id, URL or ollama:// name."
Source = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP, show_default=False)]
Context = Annotated[
    int | None, typer.Option(min=1, max=MOST, metavar="N", help="Tokens; by default the model's own limit.")
]
Config = Annotated[str | None, typer.Option(metavar="FILE", help="A config.json in place of the checkpoint's.")]
Ignore = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Waive a warning, unknown key or unread tensor; * matches anything. Repeatable."),
]
TextOrJson = Annotated[str, typer.Option(metavar="NAME", help="text or json.")]
Isolated = Annotated[bool, typer.Option("--isolated", help="Take no defaults from pyproject.toml.")]


class UsageError(Exception):
    """The arguments cannot be acted on. The message says why."""


def new_app(**options: Any) -> typer.Typer:
    """An app whose help and errors are plain text, which needs no rich and takes no markup from an argument."""
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        **options,
    )


def guarded(command: Callable[Arguments, int]) -> Callable[Arguments, None]:
    """Exit with the command's result. Only a refusal gives 1, and whatever else goes wrong a short message and 2."""

    @wraps(command)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        code = 2
        try:
            try:
                code = command(*arguments, **options)
            except Refused as refused:
                show_reports(Outcome([refused.report]), error=True)
                code = 1
        except (CheckpointError, OutputError, SettingsError, TargetError, UsageError) as error:
            complain(str(error))
        except MemoryError:
            complain("out of memory")
        except Exception as error:
            complain(f"internal error: {described(error)}")
        raise typer.Exit(code)

    return run


def show_reports(outcome: Outcome, error: bool = False) -> None:
    """Print reports as text, on standard output or standard error."""
    show(text.lay_out(outcome, Page(width(error))), error)


@contextmanager
def failing_in(format: str, subject: dict[str, str]) -> Iterator[None]:
    """Around a library call whose result is printed as text or JSON. In JSON, a failure is one object too."""
    one_of(format, ("text", "json"), "--format")
    try:
        yield
    except (CheckpointError, ValueError, RuntimeError) as error:  # the last two: a bad argument, file or backend
        if format == "json":
            write(
                dumps({"schema": SCHEMA, **subject, "verdict": "unreadable", "error": without_secrets_in(str(error))})
            )
        raise UsageError(str(error)) from None
    except Refused as refused:
        if format == "json":
            write(dumps(refused.report.to_dict()))
        raise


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
