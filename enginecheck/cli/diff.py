"""`enginecheck diff A B`: whether two checkpoints are the same function of their weights."""

from typing import Annotated

import typer

from enginecheck.checks.diffing import diff as compare
from enginecheck.cli import common
from enginecheck.cli.output import show, width, write
from enginecheck.cli.progress import Meter
from enginecheck.refusals.formats.comparisons import diff_page
from enginecheck.refusals.formats.json_report import dumps
from enginecheck.refusals.formats.page import Page

app = common.new_app()


@app.command()
@common.guarded
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=common.SOURCE_HELP)],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, in any container and quantisation.")],
    deep: Annotated[bool, typer.Option("--deep", help="Compare the weights too, and rank them by error.")] = False,
    format: common.TextOrJson = "text",
    context: Annotated[int | None, typer.Option(min=1, metavar="N", help="Compare on up to so many tokens.")] = None,
    ignore: common.Ignore = None,
) -> int:
    """Compare two checkpoints' programs, vocabularies, special tokens, stop sets and chat templates.

    The exit code is 0 if they are the same function of their weights, 1 if not or if it cannot tell, and 2 if
    one is unreadable.
    """
    names = {"a": common.without_secrets(a), "b": common.without_secrets(b)}
    with common.failing_in(format, names), Meter("Comparing") as meter:
        found = compare(a, b, deep, context=context, ignore=ignore or (), progress=meter)
    if format == "json":
        write(dumps(found.to_dict()))
    else:
        show(diff_page(found, Page(width())))
    return 0 if found.same else 1
