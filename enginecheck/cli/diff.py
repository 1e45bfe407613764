"""`enginecheck diff A B`: whether two checkpoints are the same function of their weights."""

from collections.abc import Sequence

import click

from enginecheck.checks.diffing import diff as compare
from enginecheck.cli import common
from enginecheck.cli.output import show, width, write
from enginecheck.cli.progress import Meter
from enginecheck.refusals.formats.comparisons import diff_page
from enginecheck.refusals.formats.json_report import dumps
from enginecheck.refusals.formats.page import Page


@click.command()
@click.argument("a", help=common.SOURCE_HELP)
@click.argument("b", help="Another, in any container and quantisation.")
@click.option("--deep", is_flag=True, help="Compare the weights too, and rank them by error.")
@common.text_or_json_option
@click.option("--context", type=common.COUNT, metavar="N", help="Compare on up to so many tokens.")
@common.text_only_option
@common.ignore_option
@common.guarded
def diff(
    a: str, b: str, deep: bool, format: str, context: int | None, text_only: bool | None, ignore: Sequence[str]
) -> int:
    """Compare two checkpoints' programs, vocabularies, special tokens, stop sets and chat templates.

    The exit code is 0 if they are the same function of their weights, 1 if not or if it cannot tell, and 2 if
    one is unreadable.
    """
    names = {"a": common.without_secrets(a), "b": common.without_secrets(b)}
    with common.failing_in(format, names), Meter("Comparing") as meter:
        found = compare(a, b, deep, context=context, ignore=ignore, text_only=bool(text_only), progress=meter)
    if format == "json":
        write(dumps(found.to_dict()))
    else:
        show(diff_page(found, Page(width())))
    return 0 if found.same else 1
