"""`enginecheck serve SOURCE`: gate a model, and serve OpenAI's routes for it."""

import gc
import ipaddress
import os
from collections.abc import Sequence

import click

from enginecheck.cli import common
from enginecheck.cli.common import UsageError
from enginecheck.cli.defaults import with_defaults
from enginecheck.cli.numbers import Integer
from enginecheck.cli.output import complain, write
from enginecheck.cli.run import load_engine
from enginecheck.refusals.sizes import parse_size
from enginecheck.refusals.words import visible

KEY = "ENGINECHECK_API_KEY"


@click.command()
@common.source_argument
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="The address to listen on.")
@click.option("--port", type=Integer(0, 65535), default=8000, metavar="N", help="0 takes any free port.")
@click.option("--name", metavar="NAME", help="The model's name in the API. By default it is SOURCE.")
@click.option("--checkpoint-defaults", is_flag=True, help="Sample as the checkpoint says, unless a request says else.")
@click.option("--cache-memory", metavar="SIZE", help="The memory for all caches, such as 4GiB.")
@click.option("--running", type=common.COUNT, default=32, metavar="N", help="The requests that share a step.")
@click.option("--waiting", type=Integer(min=0), default=256, metavar="N", help="The requests that may wait.")
@click.option("--max-body", default="16MiB", metavar="SIZE", help="The largest request.")
@click.option("--drain", type=Integer(min=0), default=30, metavar="SECONDS", help="The time to finish after SIGTERM.")
@click.option("--backend", default="auto", metavar="NAME", help="auto, cuda, native or numpy.")
@common.threads_option
@common.precision_option
@click.option("--target", metavar="NAME", help="A target to pass as well as builtin.")
@common.context_option
@common.config_option
@common.as_family_option
@common.text_only_option
@common.ignore_option
@common.isolated_option
@common.guarded
def serve(
    source: str,
    host: str,
    port: int,
    name: str | None,
    checkpoint_defaults: bool,
    cache_memory: str | None,
    running: int,
    waiting: int,
    max_body: str,
    drain: int,
    backend: str,
    threads: int | None,
    precision: str | None,
    target: str | None,
    context: int | None,
    config: str | None,
    as_family: str | None,
    text_only: bool | None,
    ignore: Sequence[str],
    isolated: bool,
) -> int:
    """Check and load a model, and serve OpenAI's chat, completions and embeddings for it.

    If ENGINECHECK_API_KEY is set, requests must bear that key. The exit code is 1 if the model is refused, 0 after
    SIGTERM, and 2 for any other failure.
    """
    from enginecheck.engine.backends import choice

    try:
        from enginecheck.serve import create_app
        from enginecheck.serve.listening import bound, run_app
    except ModuleNotFoundError as error:
        raise UsageError(f"serving needs {error.name}: pip install 'enginecheck[serve]'") from None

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
    if (key := os.environ.get(KEY)) is not None and not key.strip():
        raise UsageError(f"{KEY} is set, but empty")
    memory = None if cache_memory is None else _size(cache_memory, "--cache-memory")
    body = _size(max_body, "--max-body")
    try:
        listener = bound(host, port)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot listen on {host}, port {port}: {error}") from None
    try:
        with listener, load_engine(source, backend, threads, target, chosen) as engine:
            name = name or common.without_secrets(source)
            app = create_app(
                engine,
                name,
                api_key=key,
                max_body=body,
                max_requests=running + waiting,
                checkpoint_defaults=checkpoint_defaults,
            )
            if "generate" in engine.tasks:
                engine.set_limits(memory=memory, running=running, waiting=waiting)
            if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
                complain(f"anyone who can reach {host} can use the model: set {KEY}", "warning")
            gc.freeze()
            gc.set_threshold(700)  # Python's own, which `main` raises for commands that end soon
            run_app(app, listener, drain, lambda url: write(visible(f"serving {name} on {url}") + "\n"))
    except (ValueError, RuntimeError) as error:  # a model or tokenizer that cannot be served; a missing backend
        raise UsageError(str(error)) from None
    return 0


def _size(text: str, flag: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
