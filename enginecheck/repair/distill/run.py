"""`distill`: round, train, and return the best step."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from enginecheck.repair.distill import state as states
from enginecheck.repair.distill.calibration import Rounded, folded, round_model, round_rest
from enginecheck.repair.distill.decay import WeightDecay, WeightDecayConfig
from enginecheck.repair.distill.grids import Floats, require_format
from enginecheck.repair.distill.models import Network, Score, Teacher, require_gradients
from enginecheck.repair.distill.settings import DistillError, DistillSettings, Event
from enginecheck.repair.distill.student import Student
from enginecheck.repair.distill.training import Training, schedule
from enginecheck.repair.distill.windows import Ids, Windows, windows

# The default steps and rate. Rounding leaves little to train away, and a changed program much.
_ROUNDED, _CHANGED = (16, 0.1), (96, 0.7)
_JUDGED_EVERY = 16  # steps
_SAVED_EVERY = 20  # seconds of rounding


@dataclass(frozen=True)
class Distilled:
    """The student at its best step. A weight that is in neither `blocks` nor `floats` is unchanged."""

    blocks: dict[str, NDArray[np.uint8]]  # [rows, bytes a row]
    floats: dict[str, Floats]
    before: Score  # on the held-out windows, after rounding and before training
    after: Score
    step: int
    steps: int
    curve: tuple[Event, ...]
    held_out: Ids
    resumed: bool
    timed_out: bool


@dataclass
class _Job:
    """One call's clock, callback and state file."""

    deadline: float
    tell: Callable[[Event], object]
    path: Path | None
    run: str
    saved: float = 0.0
    timed_out: bool = False

    def lacks(self, seconds: float) -> bool:
        """Whether less time than this is left. If so, the run has timed out."""
        self.timed_out |= time.monotonic() + seconds >= self.deadline
        return self.timed_out

    def save(self, rounded: Rounded, training: Training | None = None) -> None:
        if self.path:
            states.save(self.path, self.run, rounded, training)
        self.saved = time.monotonic()


def distill(
    teacher: Network,
    student: Network,
    ids: Sequence[int],
    formats: Mapping[str, str] | None = None,
    settings: DistillSettings | None = None,
    *,
    prefix: Sequence[int] = (),
    state: str | os.PathLike[str] | None = None,
    progress: Callable[[Event], object] | None = None,
) -> Distilled:
    """Train `student` towards `teacher` on a text's ids, with the weights in `formats` rounded to those formats.

    `prefix` starts each window. A run resumes from the file `state` if that is its own, and leaves it there.
    """
    started, formats, settings = time.monotonic(), dict(sorted((formats or {}).items())), settings or DistillSettings()
    require_gradients(student.graph)
    for name, format in formats.items():
        if name not in student.graph.weights:
            raise DistillError(f"the student has no weight {name!r}")
        require_format(format, student.graph.weights[name], name)
    text = windows(ids, settings.length, prefix, settings.held_out)
    sizes = teacher.graph.output.size(), student.graph.output.size()
    if sizes[0] != sizes[1] or any(each.min() < 0 or each.max() >= sizes[0] for each in text):
        raise DistillError(f"the text's ids, the teacher's {sizes[0]:,} tokens and the student's {sizes[1]:,} differ")
    teacher, student = _read(teacher, student)
    text = text._replace(train=np.random.default_rng(settings.seed).permutation(text.train))

    path = None if state is None else Path(state)
    run = states.fingerprint((teacher, student), text, formats, settings) if path else ""
    session = _Job(started + settings.seconds, progress or (lambda _: None), path, run)
    found = states.load(path, run, formats) if path else None
    rounded, training = found or (Rounded(), None)
    resumed = bool(rounded.grids or training)
    if not found:
        session.save(rounded)  # a place that cannot be written is better found now
    with np.errstate(over="ignore", invalid="ignore"):  # what is not finite is dealt with where it shows
        if len(rounded.grids) < len(formats):
            _round(student, formats, text.train[: settings.calibration], rounded, session)
        guide = Teacher(teacher)
        unrounded = guide.measure(student, text.held_out).kl if formats else math.inf
        learner = Student(student, *folded(student, formats, rounded))
        training = _train(guide, learner, text, settings, unrounded, rounded, training, session)
    floats = learner.floats(training.best)
    return Distilled(
        learner.blocks(training.best),
        {name: each for name, each in floats.items() if not np.array_equal(each, student.weights[name])},
        training.before,
        training.after,
        training.best_step,
        training.step,
        tuple(training.curve),
        text.held_out,
        resumed,
        session.timed_out,
    )


def _read(teacher: Network, student: Network) -> tuple[Network, Network]:
    """Both models in memory. A weight that they have in common is held once."""
    read: list[dict[str, Floats]] = [{}, {}]
    for model, weights in zip((teacher, student), read, strict=True):
        for name in model.graph.weights:
            values = np.asarray(model.weights[name], np.float32)
            if not np.isfinite(values).all():
                raise DistillError(f"{name!r} has values that are not finite")
            weights[name] = read[0][name] if name in read[0] and np.array_equal(read[0][name], values) else values
    return Network(teacher.graph, read[0]), Network(student.graph, read[1])


def _round(student: Network, formats: Mapping[str, str], text: Ids, rounded: Rounded, session: _Job) -> None:
    for _ in round_model(student, formats, text, rounded):
        done = len(rounded.grids) == len(formats)
        if done or session.lacks(0) or time.monotonic() - session.saved >= _SAVED_EVERY:
            session.save(rounded)
        session.tell(Event("round", len(rounded.grids), len(formats)))
        if session.timed_out:
            session.path = None  # so that a later run can still do the rest properly
            round_rest(student, formats, rounded)
            return


def _train(
    teacher: Teacher,
    student: Student,
    text: Windows,
    settings: DistillSettings,
    unrounded: float,
    rounded: Rounded,
    resumed: Training | None,
    session: _Job,
) -> Training:
    decay, began = WeightDecay(WeightDecayConfig(settings.penalty)), time.monotonic()
    training = resumed or Training.start(student, teacher, text.held_out)
    steps, rate = _CHANGED if unrounded > training.before.kl / 2 else _ROUNDED
    steps, rate = steps if settings.steps is None else settings.steps, rate if settings.rate is None else settings.rate
    if not resumed:
        if not np.isfinite(training.before.kl):
            raise DistillError("the models' logits are not finite on this text")
        training.curve.append(Event("held-out", 0, steps, training.before.kl))
    for event in training.curve:
        session.tell(event)
    if training.step < steps:
        session.lacks(time.monotonic() - began)
    while training.step < steps and not session.timed_out:
        began = time.monotonic()
        # Rounding has fitted the first windows, so the others have more to teach.
        ids = text.train[(settings.calibration + training.step) % len(text.train)]
        kl = training.learn(student, teacher, ids, rate * schedule(training.step, steps), decay)
        # One more step, and its measurement, which costs under half a step for each window.
        last = training.step == steps or session.lacks((time.monotonic() - began) * (1 + len(text.held_out) / 2))
        events = [Event("train", training.step, steps, kl)]
        if last or training.step % _JUDGED_EVERY == 0:
            events.append(Event("held-out", training.step, steps, training.judge(student, teacher, text.held_out)))
        training.curve += events
        if len(events) > 1:
            session.save(rounded, training)
        for event in events:
            session.tell(event)
    return training
