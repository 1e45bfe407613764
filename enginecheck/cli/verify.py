"""`enginecheck verify SOURCE`: run the model, and measure it against a reference."""

from pathlib import Path
from typing import Annotated

import typer

from enginecheck.checks.verifying import verify as measure
from enginecheck.cli import common
from enginecheck.cli.output import show, width, write
from enginecheck.cli.progress import Meter
from enginecheck.refusals.formats.comparisons import verification_page
from enginecheck.refusals.formats.json_report import dumps
from enginecheck.refusals.formats.page import Page

app = common.new_app()


@app.command()
@common.guarded
def verify(
    source: common.Source,
    against: Annotated[str | None, typer.Option(metavar="OTHER", help="A checkpoint to take as the reference.")] = None,
    logits: Annotated[
        str | None, typer.Option(metavar="FILE", help="Your engine's ids and logits: .npz or JSON.")
    ] = None,
    text: Annotated[str | None, typer.Option("--text", metavar="TEXT", help="In place of the built-in text.")] = None,
    text_file: Annotated[str | None, typer.Option(metavar="FILE", help="The same, from a UTF-8 file.")] = None,
    tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens to take from the text.")] = 256,
    max_kl: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="Fail beyond this; 0.01, or no limit with --against.")
    ] = None,
    format: common.TextOrJson = "text",
    backend: Annotated[str, typer.Option(metavar="NAME", help="The engine's backend.")] = "auto",
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default, one for each core.")] = None,
    context: common.Context = None,
    config: common.Config = None,
    ignore: common.Ignore = None,
) -> int:
    """Run the engine beside the reference interpreter, or measure against another checkpoint or your own logits.

    The exit code is 1 beyond --max-kl or if the model is refused, and 2 for any other failure.
    """
    with common.failing_in(format, {"source": common.without_secrets(source)}), Meter("Running") as meter:
        if text_file is not None:
            text = _read(text_file, text)
        found = measure(
            source,
            against,
            logits,
            text,
            max_kl,
            tokens=tokens,
            backend=backend,
            threads=threads,
            context=context,
            config=config,
            ignore=ignore or (),
            progress=meter,
        )
    if format == "json":
        write(dumps(found.to_dict()))
    else:
        show(verification_page(found, Page(width())))
    return 0 if found.passed else 1


def _read(path: str, given: str | None) -> str:
    if given is not None:
        raise ValueError("give --text or --text-file, not both")
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
