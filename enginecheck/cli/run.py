"""`enginecheck run SOURCE INPUT`: load a model, and do its task."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from enginecheck.checks.loading import load
from enginecheck.cli import common
from enginecheck.cli.common import UsageError
from enginecheck.cli.defaults import Defaults, with_defaults
from enginecheck.cli.numbers import Integer
from enginecheck.cli.output import complain, is_terminal, show, width, write
from enginecheck.cli.progress import Meter
from enginecheck.refusals.formats.page import Page, Span
from enginecheck.refusals.formats.text import notices
from enginecheck.refusals.words import visible

if TYPE_CHECKING:
    from enginecheck.engine.engine import Engine

_LOAD_OPTIONS = ("context", "config", "ignore", "text_only", "as_family", "precision")

_MAX_INPUT_BYTES = 64 << 20

# Unprintable characters that ordinary text has: line ends, tabs, wide and fixed spaces, and the two joiners.
_UNESCAPED = "\n\t\xa0\u2009\u202f\u3000\u200c\u200d"


@click.command()
@common.source_argument
@click.argument("prompt", metavar="INPUT", help="The prompt or text (- is standard input), or an image or sound file.")
@click.option("--image", "images", multiple=True, metavar="FILE", help="A picture to go with the prompt. Repeatable.")
@click.option("--max-tokens", type=Integer(min=0), default=256, metavar="N", help="The most tokens to generate.")
@click.option("--temperature", default=0.0, metavar="T", help="0 always takes the likeliest token.")
@click.option("--top-k", type=Integer(), metavar="K", help="Sample among the K likeliest tokens.")
@click.option("--top-p", type=float, metavar="P", help="Sample among the likeliest that sum to P.")
@click.option("--seed", type=Integer(), metavar="N", help="Makes sampling repeatable.")
@click.option("--system", metavar="TEXT", help="A system message before the prompt.")
@click.option("--raw", is_flag=True, help="Continue the prompt, without the chat template.")
@click.option("--top", type=common.COUNT, default=5, metavar="N", help="The classes, or the words for a mask, to list.")
@click.option("--pair", metavar="TEXT", help="The second text of a pair, or the passage for a question.")
@click.option("--prompt-name", metavar="NAME", help="One of an embedding model's prompts, such as query.")
@click.option("--language", metavar="NAME", help="The language of a sound, such as fr. By default it is detected.")
@click.option("--translate", is_flag=True, help="Write a sound's text in English.")
@click.option("--task", metavar="NAME", help="generate or embed, for a model that does both.")
@click.option("--backend", default="auto", metavar="NAME", help="auto, cuda, native or numpy.")
@common.threads_option
@common.precision_option
@click.option("--target", metavar="NAME", help="A target to pass as well as builtin.")
@common.context_option
@common.config_option
@common.text_only_option
@common.as_family_option
@common.ignore_option
@common.isolated_option
@common.guarded
def run(
    source: str,
    prompt: str,
    images: Sequence[str],
    max_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    system: str | None,
    raw: bool,
    top: int,
    pair: str | None,
    prompt_name: str | None,
    language: str | None,
    translate: bool,
    task: str | None,
    backend: str,
    threads: int | None,
    precision: str | None,
    target: str | None,
    context: int | None,
    config: str | None,
    text_only: bool | None,
    as_family: str | None,
    ignore: Sequence[str],
    isolated: bool,
) -> int:
    """Check and load a model, and print its text as it comes, or its embedding, classes, tags, words or span.

    Standard output gets the answer alone. The exit code is 1 if the model is refused, and 2 for any other failure.
    """
    from enginecheck.engine.backends import choice
    from enginecheck.engine.decoder.sampling import Sampler

    # The targets in pyproject.toml are left out: they describe other engines, and this runs the builtin one.
    chosen = with_defaults(
        isolated,
        source,
        context=context,
        config=config,
        ignore=ignore,
        text_only=text_only,
        as_family=as_family,
        precision=precision,
    )
    common.one_of(backend, choice.NAMES, "--backend")
    if raw and system is not None:
        raise UsageError("--system needs the chat template, which --raw leaves out")
    piped = _standard_input() if prompt == "-" else None
    try:
        Sampler(temperature, top_k, top_p, seed)  # validates the flags before any download
        with load_engine(source, backend, threads, target, chosen) as engine:
            if task not in (None, *engine.tasks):
                raise UsageError(f"--task is {task}, and this model can only {' or '.join(engine.tasks)}")
            if engine.task == "transcribe":
                if images or (system, pair, prompt_name) != (None, None, None) or temperature:
                    raise UsageError("a speech model takes only a sound, and decodes it greedily")
                pieces = engine.transcribe(prompt if piped is None else piped, language=language, translate=translate)
                _stream(piece if at else piece.lstrip() for at, piece in enumerate(pieces))
                return 0
            if language is not None or translate:
                raise UsageError("--language and --translate are for a model that transcribes")
            prompt = prompt if piped is None else _decoded(piped)
            if (task := task or engine.task) != "generate":
                from enginecheck.cli.results import show_result

                if images:
                    raise UsageError("--image is for a language model with a vision tower")
                show_result(engine, task, prompt, pair, prompt_name, top)
                return 0
            if pair is not None or prompt_name is not None:
                raise UsageError("--pair and --prompt-name are not for a model that generates")
            parts = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": prompt}]
            messages: list[dict[str, object]] = [{"role": "system", "content": system}]
            messages.append({"role": "user", "content": parts if images else prompt})
            asked = prompt if system is None else messages
            _stream(
                engine.generate(
                    asked,
                    max_tokens,
                    temperature,
                    seed,
                    top_k=top_k,
                    top_p=top_p,
                    chat=False if raw else None,
                    images=images if system is None else (),
                )
            )
    except (ValueError, RuntimeError) as error:  # a bad argument, input or tokenizer; a backend that is not there
        raise UsageError(str(error)) from None
    return 0


def load_engine(source: str, backend: str, threads: int | None, target: str | None, chosen: Defaults) -> "Engine":
    """Load with a progress bar, and say what runs the model."""
    options = {name: getattr(chosen, name) for name in _LOAD_OPTIONS}
    with Meter("Loading") as meter:
        engine = load(source, backend, threads, target=target or "builtin", progress=meter, **options)
    _show_backend(engine, backend)
    return engine


def _show_backend(engine: "Engine", asked: str) -> None:
    """Print what runs the model, and its warnings, on standard error."""
    from enginecheck.engine.backends import choice

    page = Page(width(error=True))
    page.paragraph(Span(f"backend: {engine.backend}" + (f" ({engine.detail})" if engine.detail else ""), "dim"))
    if engine.fallbacks:
        page.paragraph(Span(f"computed by NumPy: {', '.join(engine.fallbacks)}", "dim"))
    notices(page, engine.report, ("Warning", "Waived"))
    show(page, error=True)
    if (asked, engine.backend) == ("auto", "numpy") and (native_missing := choice.native_missing()):
        complain(f"running on NumPy, which is slower than the native backend: {native_missing}", "note")


def _standard_input() -> bytes:
    if sys.stdin is None:
        raise UsageError("standard input is closed")
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise UsageError(f"the prompt on standard input is over the limit of {_MAX_INPUT_BYTES >> 20} MiB")
    return data


def _decoded(data: bytes) -> str:
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"standard input is not UTF-8: see byte {error.start}") from None
    return text.removesuffix("\n").removesuffix("\r")


def _stream(pieces: Iterable[str]) -> None:
    """Control characters are escaped for a terminal; a pipe gets the text unchanged, in UTF-8."""
    terminal, last = is_terminal(), ""
    for last in pieces:
        if not (write(visible(last, _UNESCAPED)) if terminal else write(last, encoding="utf-8")):
            return
    if not last.endswith("\n"):
        write("\n")
