"""`diff`: whether two checkpoints, in any container and quantisation, are the same function of their weights."""

from collections.abc import Iterable

from enginecheck.compare.checkpoints import compare
from enginecheck.examine.headers import examine
from enginecheck.examine.options import Options, Source
from enginecheck.loader import Progress
from enginecheck.refusals.comparison import Diff


def diff(
    a: Source,
    b: Source,
    deep: bool = False,
    *,
    context: int | None = None,
    ignore: Iterable[str] = (),
    text_only: bool = False,
    progress: Progress | None = None,
) -> Diff:
    """Compare programs, vocabularies, special tokens, stop sets and chat templates; with `deep`, the weights too.

    The programs are compared on up to `context` tokens, by default the longer of the two models' own. Raises
    CheckpointError for what is no readable checkpoint.
    """
    options = Options(context=context, ignore=ignore, text_only=text_only, progress=progress)
    first, second = (examine(each, options) for each in (a, b))
    return compare(first, second, context, deep, progress)
