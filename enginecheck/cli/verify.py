"""`enginecheck verify SOURCE`: run the model, and measure it against a reference."""

from collections.abc import Sequence
from pathlib import Path

import click

from enginecheck.checks.verifying import verify as measure
from enginecheck.cli import common
from enginecheck.cli.numbers import Number
from enginecheck.cli.output import show, width, write
from enginecheck.cli.progress import Meter
from enginecheck.refusals.formats.comparisons import verification_page
from enginecheck.refusals.formats.json_report import dumps
from enginecheck.refusals.formats.page import Page


@click.command()
@common.source_argument
@click.option("--against", metavar="OTHER", help="A checkpoint to take as the reference.")
@click.option("--logits", metavar="FILE", help="Your engine's ids and logits: .npz or JSON.")
@click.option("--endpoint", metavar="URL", help="A running OpenAI-compatible server to check, as http://host:8000/v1.")
@click.option("--model", metavar="NAME", help="The served model, if the server has several.")
@click.option("--api-key-env", metavar="NAME", help="The variable with the server's key; by default OPENAI_API_KEY.")
@click.option(
    "--timeout",
    type=Number(min=0, min_open=True),
    default=300.0,
    metavar="SECONDS",
    help="For each request to the server.",
)
@click.option("--text", metavar="TEXT", help="In place of the built-in text.")
@click.option("--text-file", metavar="FILE", help="The same, from a UTF-8 file.")
@click.option("--tokens", type=common.COUNT, default=256, metavar="N", help="The most tokens to take from the text.")
@click.option(
    "--max-kl",
    type=Number(min=0),
    metavar="X",
    help="Fail beyond this: 0.01; no limit with --against; with --endpoint, what 4-bit rounding explains.",
)
@click.option(
    "--max-error",
    type=Number(min=0),
    metavar="X",
    help="Fail beyond this relative error. It has a default for models that do not generate.",
)
@common.text_or_json_option
@click.option("--backend", default="auto", metavar="NAME", help="The engine's backend.")
@common.threads_option
@common.precision_option
@common.context_option
@common.config_option
@common.text_only_option
@common.as_family_option
@common.ignore_option
@common.guarded
def verify(
    source: str,
    against: str | None,
    logits: str | None,
    endpoint: str | None,
    model: str | None,
    api_key_env: str | None,
    timeout: float,
    text: str | None,
    text_file: str | None,
    tokens: int,
    max_kl: float | None,
    max_error: float | None,
    format: str,
    backend: str,
    threads: int | None,
    precision: str | None,
    context: int | None,
    config: str | None,
    text_only: bool | None,
    as_family: str | None,
    ignore: Sequence[str],
) -> int:
    """Run the model, and compare it with the reference interpreter, another checkpoint, your logits or a server.

    The exit code is 1 beyond --max-kl, if the model is refused, or if a server differs or shows too little to tell.
    It is 2 for any other failure.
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
            ignore=ignore,
            text_only=bool(text_only),
            as_family=as_family,
            precision=precision or "exact",
            progress=meter,
            endpoint=endpoint,
            model=model,
            api_key_env=api_key_env,
            timeout=timeout,
            max_error=max_error,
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
