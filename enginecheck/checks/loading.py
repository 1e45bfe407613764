"""`load`: check a source, and make an engine of what is admitted."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from enginecheck.checks.deferred import DeferredText
from enginecheck.checks.verdict import ConfigLike, Source, examine
from enginecheck.loader import Progress
from enginecheck.lowering import load_target
from enginecheck.lowering.target import TargetLike
from enginecheck.refusals import Refused

if TYPE_CHECKING:
    from enginecheck.engine.engine import Engine


def load(
    source: Source,
    backend: str | None = "auto",
    threads: int | None = None,
    *,
    target: TargetLike | None = "builtin",
    context: int | None = None,
    config: ConfigLike = None,
    ignore: Iterable[str] | None = (),
    deep: bool = False,
    memory: int | str | None = None,
    base: Source | None = None,
    progress: Progress | None = None,
) -> "Engine":
    """An engine that computes the model in `source`. It takes `check`'s options, and raises Refused with its reasons.

    The model must pass `builtin` as well as `target`, since it is the builtin engine that runs it.
    """
    from enginecheck.engine.engine import Engine
    from enginecheck.loader.weights import Weights

    backend, ignore = "auto" if backend is None else backend, ignore or ()
    asked, builtin = load_target("builtin" if target is None else target), load_target("builtin")
    examined = examine(source, context, config, ignore, progress=progress, deep=deep, memory=memory, base=base)
    report = examined.report(asked)
    if report.admitted and asked is not builtin:
        report = examined.report(builtin)
    if not report.admitted or not examined.plan:
        raise Refused(report)
    checkpoint = examined.checkpoint
    weights = Weights(checkpoint, progress)
    try:
        weights.fetch()
        if not examined.traced.vocabulary:
            from enginecheck.engine.vision.engine import VisionEngine

            return VisionEngine(examined.plan, weights, examined.report(asked), checkpoint, backend, threads)
        text = DeferredText(examined, asked)
        return Engine(examined.plan, weights, text.report, text.codec, backend, threads)
    except Refused as refused:  # a device with too little memory
        raise Refused(replace(report, refusals=refused.refusals)) from None
    finally:
        weights.close()
