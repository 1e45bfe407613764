"""`enginecheck probe SOURCE --engine NAME`: the verdict of an installed engine."""

from collections.abc import Sequence

import click

from enginecheck.checks.probing import probe as run_twin
from enginecheck.cli import common, reporting
from enginecheck.cli.common import UsageError
from enginecheck.cli.defaults import with_defaults
from enginecheck.cli.progress import Meter
from enginecheck.refusals import CheckpointError, Report
from enginecheck.refusals.formats import FORMATS, Outcome
from enginecheck.runtimes.probing.process import EngineError
from enginecheck.runtimes.probing.runner import ENGINES


@click.command()
@common.source_argument
@click.option("--engine", metavar="NAME", help=f"One of {', '.join(ENGINES)}; with --runner, any name.")
@click.option("--python", metavar="PATH", help="The Python that has the engine; by default this one.")
@common.context_option
@click.option("--converter", metavar="PATH", help="llama.cpp's convert_hf_to_gguf.py, for safetensors.")
@click.option("--runner", metavar="COMMAND", help="Runs another engine, as COMMAND CHECKPOINT INPUT OUTPUT.")
@click.option("--reference-python", metavar="PATH", help="Its transformers is the reference for a new family.")
@click.option("--keep", metavar="DIR", help="Leave the twin in this new or empty folder.")
@click.option("--timeout", type=float, default=300, metavar="SECONDS", help="For each run of the engine; 300.")
@click.option("--format", metavar="NAME", help=f"One of {', '.join(FORMATS)}.")
@click.option("--output", "-o", multiple=True, metavar="[FORMAT=]FILE", help="Write the report to a file. Repeatable.")
@common.config_option
@click.option("--config-only/--no-config-only", default=None, help="Probe config.json alone, with no tensors.")
@click.option("--deep/--no-deep", default=None, help="Also check every weight of the source, and its tokenizer.")
@click.option("--strict/--no-strict", default=None, help="Exit with 1 on a warning too.")
@common.ignore_option
@common.isolated_option
@common.guarded
def probe(
    source: str,
    engine: str | None,
    python: str | None,
    context: int | None,
    converter: str | None,
    runner: str | None,
    reference_python: str | None,
    keep: str | None,
    timeout: float,
    format: str | None,
    output: Sequence[str],
    config: str | None,
    config_only: bool | None,
    deep: bool | None,
    strict: bool | None,
    ignore: Sequence[str],
    isolated: bool,
) -> int:
    """Run a tiny twin of the checkpoint in an installed engine, and say whether that computes the model.

    The exit code is 0 for admitted, 1 for refused, and 2 if the source is unreadable or the engine gave no answer.
    """
    if engine is None and runner is None:
        raise UsageError(f"give --engine, one of {', '.join(ENGINES)}, or --runner COMMAND")
    engine = engine or "runner"
    chosen = with_defaults(
        isolated,
        source,
        format=format,
        context=context,
        config=config,
        config_only=config_only,
        deep=deep,
        strict=strict,
        ignore=ignore,
    )
    files = reporting.output_files(output, chosen.format)
    for _, path in files:
        common.require_no_input(path, [source, chosen.config], filter(None, (python, converter, reference_python)))
    try:
        with Meter("Probing") as meter:
            report = run_twin(
                source,
                engine,
                python,
                chosen.context,
                converter=converter,
                keep=keep,
                reference_python=reference_python,
                runner=runner,
                timeout=timeout,
                config=chosen.config,
                config_only=chosen.config_only,
                deep=chosen.deep and not (config_only and deep is None),  # a flag comes before a setting
                ignore=chosen.ignore,
                progress=meter,
            )
    except (CheckpointError, EngineError) as error:
        report = Report(source, engine, error=str(error), error_code=error.code)
    except ValueError as error:
        raise UsageError(str(error)) from None
    outcome = Outcome([report], chosen.strict)
    reporting.deliver(outcome, chosen.format, files)
    return outcome.exit_code
