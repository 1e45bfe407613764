"""`load`: check a source, and make an engine of what is admitted."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from enginecheck.checks.deferred import DeferredText
from enginecheck.checks.judging import judge
from enginecheck.checks.verdict import examine_fully
from enginecheck.collector import collecting_rarely
from enginecheck.examine.examined import Examined, examine_checkpoint
from enginecheck.examine.options import ConfigLike, Options, Source
from enginecheck.examine.towers import VISION
from enginecheck.families.classes import declared
from enginecheck.families.tasks import asks_to_embed
from enginecheck.loader import Progress
from enginecheck.loader.vocabulary import SideFiles
from enginecheck.lowering import load_target
from enginecheck.lowering.target import TargetLike
from enginecheck.program.task import GENERATE
from enginecheck.refusals import Refused

if TYPE_CHECKING:
    from enginecheck.engine.encoder.text import TextEncoder
    from enginecheck.engine.engine import Engine
    from enginecheck.engine.vision.vision import Vision
    from enginecheck.loader.weights import Weights


@collecting_rarely()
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
    text_only: bool = False,
    as_family: str | None = None,
    precision: str = "exact",
    memory: int | str | None = None,
    base: Source | None = None,
    progress: Progress | None = None,
) -> "Engine":
    """An engine that computes the model in `source`. It takes `check`'s options, and raises Refused with its reasons.

    The model must pass `builtin` as well as `target`, since it is the builtin engine that runs it.
    `precision="fast"` rounds activations to BF16 or int8 where that is quicker, and keeps the cache in 16 bits.
    """
    from enginecheck.engine.engine import Engine, headless, with_embedder, within, wrap_encoder
    from enginecheck.loader.weights import Weights

    backend = "auto" if backend is None else backend
    asked, builtin = load_target("builtin" if target is None else target), load_target("builtin")
    options = Options(
        context=context,
        config=config,
        ignore=ignore,
        deep=deep,
        text_only=text_only,
        as_family=as_family,
        precision=precision,
        memory=memory,
        base=base,
        progress=progress,
    )
    examined = examine_fully(source, options)
    report = judge(examined, asked)
    if report.admitted and asked is not builtin:
        report = judge(examined, builtin)
    if not report.admitted or not examined.plan or not (task := examined.traced.task):
        raise Refused(report)
    checkpoint = examined.checkpoint
    weights = Weights(checkpoint, progress, precision)
    try:
        weights.fetch()
        if task.input == "images":
            from enginecheck.engine.encoder.encoder import Encoder

            vision = Encoder(task, examined.plan, weights, checkpoint, backend, threads)
            return wrap_encoder(vision, judge(examined, asked))
        text = DeferredText(examined, asked)
        if task.encoder_decoder:
            from enginecheck.engine.encoder_decoder.model import EncoderDecoder
            from enginecheck.examine.generation import generation_settings

            plans, bare = (examined.parts[0][1], examined.plan), declared(checkpoint.config or {}).is_bare
            settings = generation_settings(examined)
            model = EncoderDecoder(task, plans, weights, checkpoint, settings, text.codec, backend, threads, bare=bare)
            return wrap_encoder(model, text.report)
        encoder = _text_encoder(examined, weights, text, backend, threads)
        if encoder and task != GENERATE:
            return wrap_encoder(encoder, text.report)
        tower, defaults = vision_of(examined), text.defaults
        engine = Engine(
            examined.plan, weights, text.report, text.codec, backend, threads, vision=tower, defaults=defaults
        )
        if (sizes := report.memory) and sizes.limit:
            within(engine, sizes.limit - sizes.weights - sizes.working)
        if encoder:
            return with_embedder(engine, encoder)
        return headless(engine) if declared(checkpoint.config or {}).is_bare else engine
    except Refused as refused:  # a device with too little memory
        raise Refused(replace(report, refusals=refused.refusals)) from None
    finally:
        weights.close()


def vision_of(examined: Examined) -> "Vision | str":
    """An admitted model's tower, or why it takes no picture."""
    tower = next((each for each in examined.towers if each.name == VISION), None)
    if not tower:
        return "it has no vision tower"
    if not (program := tower.examined().program):
        return f"its vision tower was not loaded ({tower.examined().unchecked})"
    from enginecheck.engine.vision.vision import Vision
    from enginecheck.loader.weights import Weights

    files = SideFiles(examined.checkpoint.folder)
    template = None if files.text("chat_template.jinja") else files.table("chat_template.json").get("chat_template")
    weights = Weights(examined.checkpoint, precision=examined.options.precision)
    return Vision(program, weights, template if isinstance(template, str) else None)


def _text_encoder(
    examined: Examined, weights: "Weights", text: DeferredText, backend: str, threads: int | None
) -> "TextEncoder | None":
    """The model itself if it does not generate. Of one that does, its use as an embedding model, if it has one."""
    if examined.traced.generates and not asks_to_embed(examined.checkpoint):
        return None
    from enginecheck.engine.encoder.text import TextEncoder
    from enginecheck.loader.weights import Weights

    if examined.embedder:
        weights = Weights(examined.embedder.checkpoint, examined.options.progress, examined.options.precision)
        examined = examined.embedder
    elif examined.traced.generates:
        examined = examine_checkpoint(examined.checkpoint, examined.options, embed=True)
    if not (examined.traced.encodes and examined.traced.task and examined.plan) or examined.unlowered:
        return None
    task, limit = examined.traced.task, examined.traced.limit or 0
    return TextEncoder(task, examined.plan, weights, examined.checkpoint, text.codec, limit, backend, threads)
