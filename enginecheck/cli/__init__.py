"""The command line: arguments and settings in, one library call, output out.

A command is a module here with a click command of the same name, which returns its exit code, and a line in COMMANDS.
Only the one that is asked for is imported.
"""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from io import StringIO

from enginecheck.collector import RARELY

COMMANDS = {
    "check": "Give the verdict; this is what happens with no command.",
    "run": "Load a model, and generate text or classify an image.",
    "serve": "Load a model, and serve OpenAI's API for it.",
    "fix": "Write a checkpoint that a target admits, and say what that cost.",
    "inspect": "Show a checkpoint's family, size, formats and units.",
    "diff": "Say whether two checkpoints are the same model.",
    "verify": "Measure logits against the reference interpreter.",
    "probe": "Try a tiny twin of a checkpoint in an installed engine.",
    "targets": "List or show targets, or write one for some checkpoints.",
    "explain": "Say what the code of a refusal, warning or note means.",
}
INTERRUPTED = 130


def main() -> None:
    """The entry point."""
    gc.set_threshold(RARELY)  # what imports and a check allocate lives until the end, so collecting it is wasted
    code = invoke(sys.argv[1:])
    gc.freeze()
    if code == INTERRUPTED:
        os._exit(code)  # an orderly exit would wait for every thread that is still reading
    sys.exit(code)


def invoke(arguments: Sequence[str]) -> int:
    """Run one command line, and give its exit code."""
    named = bool(arguments) and arguments[0] in COMMANDS
    try:
        return _run(
            arguments[0] if named else "check", " ".join(["enginecheck", *arguments[:named]]), arguments[named:]
        )
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `--help | head`
        return 0
    except Exception as error:  # such as a broken installation; Python's own exit code would read as a refusal
        print(f"enginecheck: internal error: {error!a}", file=sys.stderr)
        return 2


def _run(name: str, usage: str, arguments: Sequence[str]) -> int:
    import click

    from enginecheck.cli.output import show_message, width

    command: click.Command = getattr(import_module(f"{__name__}.{name}"), name)
    try:
        with command.make_context(
            usage, list(arguments), help_option_names=["-h", "--help"], show_default=True, terminal_width=width()
        ) as context:
            return int(command.invoke(context))
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except click.ClickException as error:
        error.show(message := StringIO())
        show_message(*message.getvalue().split("\n")[:-1])
        return 2
