"""One input through both streams of an encoder-decoder, on the engine or in the reference interpreter."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.compare.dumps import Dump
from enginecheck.compare.runs import Run, interpreted
from enginecheck.engine.encoder_decoder.model import EncoderDecoder
from enginecheck.engine.inputs import Row
from enginecheck.examine.examined import Examined
from enginecheck.examine.generation import generation_settings
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.program.task import CLASSIFY_DECODED, FEATURES, SOURCE
from enginecheck.text.codec import Codec

Inputs = tuple[NDArray[Any], NDArray[Any]]
"""The encoder's ids or frames, and the decoder's ids."""


def both_inputs(examined: Examined, plan: Plan, ids: Sequence[int], dump: Dump | None) -> Inputs:
    """A file's arrays; or the ids for both streams, with seeded noise for a sound."""
    ((_, encoder),), config = examined.parts, examined.checkpoint.config or {}
    source = target = np.array(ids)
    given = dump.inputs if dump else {}
    if examined.traced.task == CLASSIFY_DECODED:
        ends = np.flatnonzero(source == (eos := config.get("eos_token_id", 2)))
        if dump and not len(ends):
            raise ValueError(f"the ids have no EOS token ({eos}), at which this model classifies")
        target = np.array([config.get("decoder_start_token_id", 2), *ids[: ends[-1] if dump else -1]])
    elif dump:
        if "decoder_input_ids" not in given:
            raise ValueError("for an encoder-decoder, the file must hold `decoder_input_ids` as well")
        target = given["decoder_input_ids"]
    if shape := encoder.graph.inputs.get(FEATURES):
        noise = np.random.default_rng(0).uniform(-1, 1, tuple(map(int, shape))).T
        source = np.asarray(given.get("input_features", ()) if dump else noise, np.float32).T
        if source.shape != shape:
            raise ValueError(f"the file must hold `input_features` of {list(shape[::-1])}")
    else:
        _require_ids("ids", source, encoder)
    _require_ids("decoder_input_ids", target, plan)
    return source, target


def vocabulary_of(examined: Examined) -> int:
    """The ids that both streams take."""
    plans = [plan for plan in (examined.plan, examined.parts[0][1]) if plan]
    return min(plan.steps[0].unit.sizes().get("vocabulary", examined.traced.vocabulary or 1) for plan in plans)


def _require_ids(name: str, ids: NDArray[Any], plan: Plan) -> None:
    most, vocabulary = plan.context or 1, plan.steps[0].unit.sizes()["vocabulary"]
    if (
        ids.ndim != 1
        or ids.dtype.kind not in "iu"
        or not 0 < len(ids) <= most
        or not 0 <= min(ids) <= max(ids) < vocabulary
    ):
        raise ValueError(f"there may be 1 to {most:,} {name}, each from 0 to {vocabulary - 1}")


def both_interpreted(examined: Examined, plan: Plan, inputs: Inputs) -> tuple[Run, Run]:
    """The encoder's run, and the decoder's."""
    ((_, encoder),), progress = examined.parts, examined.options.progress
    first = interpreted(examined, encoder, dict.fromkeys(encoder.graph.inputs, inputs[0]), progress)
    return first, interpreted(examined, plan, {"ids": inputs[1], SOURCE: first.logits}, progress)


def both_on_engine(
    examined: Examined, plan: Plan, inputs: Inputs, backend: str, threads: int | None
) -> tuple[Run, Run]:
    """The same on the engine, which keeps only the encoder's output and not its stream."""
    checkpoint, task, (source, target) = examined.checkpoint, examined.traced.task, inputs
    assert task
    with closing(Weights(checkpoint)) as weights:
        plans, settings = (examined.parts[0][1], plan), generation_settings(examined)
        model = EncoderDecoder(
            task, plans, weights, checkpoint, settings, lambda: Codec(checkpoint), backend, threads, tapped=True
        )
    with closing(model):
        encoded = model.encode(Row(source, 0 * source) if source.ndim == 1 else source)
        output, *stream = model.decoder.feed(model.decoder.begin(encoded), target, "all")
        name = f"the {model.backend.name} engine"
        return Run(name, encoded, ()), Run(name, model.head(output[-1:]) if model.labels else output, stream)
