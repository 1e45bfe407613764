"""How a verdict leaves a command: in the chosen format, and in the files of --output."""

import os
from collections.abc import Iterable, Sequence

from enginecheck.cli import common
from enginecheck.cli.common import UsageError
from enginecheck.cli.output import is_stream, save, show, width, write
from enginecheck.loader.sources.folders import file_identity
from enginecheck.lowering.target import ALL, selected, shipped, shipped_path
from enginecheck.refusals.formats import FORMATS, Outcome, render, text
from enginecheck.refusals.formats.page import Page, Span
from enginecheck.refusals.formats.reasons import has_details


def output_files(arguments: Sequence[str], format: str, targets: Sequence[str] = ()) -> list[tuple[str, str]]:
    """The format and path of each --output. Raises UsageError for one that cannot or must not be written."""
    common.one_of(format, FORMATS, "--format")
    files = [_output_file(each, format) for each in arguments]
    _require_distinct(files, targets)
    return files


def deliver(outcome: Outcome, format: str, files: Sequence[tuple[str, str]], targets: Sequence[str] = ()) -> None:
    """Write the files, and print the verdict: as text, if the chosen format has gone to a file.

    `targets` are the names that a check was given.
    """
    for name, path in files:
        save(path, render(name, outcome))
    if format == "text" or format in dict(files):
        show(_page(outcome, targets))
    else:
        write(render(format, outcome), encoding="utf-8")


def _page(outcome: Outcome, targets: Sequence[str]) -> Page:
    """`-t all` gives the matrix alone. It and a plain verdict each end with a line that points to the other."""
    page, first = text.lay_out(outcome, Page(width()), details=ALL not in targets), outcome.reports[0]
    if ALL in targets and any(has_details(outcome, each) for each in outcome.reports if each.error is None):
        page.paragraph(Span("For every finding and its remedy, name one target, or add `-o html=FILE`.", "dim"))
    elif list(targets) == ["builtin"] and outcome.is_single and first.target == "builtin" and first.error is None:
        page.blank()
        page.paragraph(Span("For vLLM, Ollama, llama.cpp, MLX and the other targets, add `-t all`.", "dim"))
    return page


def target_files(targets: Iterable[str]) -> list[str]:
    """The files that targets are read from."""
    return [shipped_path(each) if each in shipped() else each for each in selected(targets)]


def _output_file(argument: str, default_format: str) -> tuple[str, str]:
    """The format and path of an --output. An unwritable path fails here, before the check starts."""
    name, named, path = argument.partition("=")
    name, path = (name, path) if named and name in FORMATS else (default_format, argument)
    if not path or os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or os.curdir):
        raise UsageError(f"--output {argument!r} is no file in a folder that exists")
    if not os.access(path if os.path.exists(path) else os.path.dirname(os.path.realpath(path)), os.W_OK):
        raise UsageError(f"cannot write {path}: Permission denied")
    return name, path


def _require_distinct(outputs: Sequence[tuple[str, str]], targets: Sequence[str]) -> None:
    """No report may replace a target, the project's settings or another report."""
    if not outputs:
        return
    from pathlib import Path

    files = target_files(targets)
    files += [str(folder / "pyproject.toml") for folder in (Path.cwd(), *Path.cwd().parents)]
    formats: dict[object, str] = {}
    for name, path in outputs:
        common.require_no_input(path, files=files)
        if not is_stream(path) and (other := formats.setdefault(file_identity(path), name)) != name:
            raise UsageError(f"--output {path!r} is given for both {other} and {name}")
