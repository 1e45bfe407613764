"""Distils a draft against its source."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from enginecheck.loader import Progress
from enginecheck.repair import measuring
from enginecheck.repair.distill import FORMATS, DistillSettings, Event, Network, distill, require_gradients, windows
from enginecheck.repair.result import Distillation
from enginecheck.writer import tensors
from enginecheck.writer.drafts import Draft
from enginecheck.writer.records import FixError

Curve = Callable[[int, float], object]
"""Told the number of steps taken, and the KL on held-out text after them."""


def _model(draft: Draft) -> Network:
    if not (draft.examined.plan and draft.examined.traced.generates):
        raise FixError("only a language model can be distilled")
    return Network(draft.examined.plan.graph, draft)


class DistillJob:
    """One distillation. The constructor raises for whatever would prevent it, before any work starts."""

    def __init__(self, teacher: Draft, student: Draft, text: str, settings: DistillSettings) -> None:
        require_gradients(_model(student).graph)
        if not (codec := measuring.codec_of(teacher)):
            raise FixError("--distill needs the source's tokenizer, and it has no usable one")
        self._teacher = teacher
        self._settings = replace(settings, length=measuring.window(teacher))
        self._ids, self._prefix = codec.encode(text, add_special=False), codec.lexicon.prefix
        held_out = windows(self._ids, self._settings.length, self._prefix, settings.held_out).held_out
        self.sample = measuring.Sample(held_out.tolist(), "held-out text")

    def run(
        self, floats: Draft, student: Draft, formats: Mapping[str, str], state: Path, progress: Progress, curve: Curve
    ) -> tuple[Draft, Distillation]:
        """`floats` is the student before its matrices were rounded to `formats`."""

        def tell(event: Event) -> None:
            if event.stage == "held-out":
                curve(event.done, event.kl or 0.0)
            else:
                progress("Rounding" if event.stage == "round" else "Training", event.done, event.total)

        trained = {name: format for name, format in formats.items() if format in FORMATS}
        learner = _model(student.with_tensors({name: floats.tensors[name] for name in trained}))
        result = distill(
            _model(self._teacher),
            learner,
            self._ids,
            trained,
            self._settings,
            prefix=self._prefix,
            state=state,
            progress=tell,
        )
        for stage in ("Rounding", "Training"):
            progress(stage, 1, 1)
        changes = {
            name: tensors.encoded(
                student.tensors[name].shape, trained[name], blocks.reshape(-1, blocks.shape[-1]).__getitem__
            )
            for name, blocks in result.blocks.items()
        }
        changes |= {
            name: tensors.held(np.asarray(values)) for name, values in result.floats.items() if name not in formats
        }
        points = tuple((event.done, event.kl or 0.0) for event in result.curve if event.stage == "held-out")
        return student.with_tensors(changes), Distillation(
            result.step, result.steps, points, result.resumed, result.timed_out
        )
