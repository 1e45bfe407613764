"""Adam on the student's changes, through the tape."""

import math
from dataclasses import dataclass, field

import numpy as np

from enginecheck.program.tape import Tape, backward
from enginecheck.repair.distill.decay import WeightDecay
from enginecheck.repair.distill.grids import Floats
from enginecheck.repair.distill.models import Score, Teacher, compare, run
from enginecheck.repair.distill.settings import Event
from enginecheck.repair.distill.student import Student
from enginecheck.repair.distill.windows import Ids

_MOMENTUM, _SPREAD = 0.9, 0.99


@dataclass
class Training:
    """Everything that the steps so far have left. The arrays are replaced, never changed, so they can be shared."""

    changes: dict[str, Floats]
    means: dict[str, Floats]  # of the gradients, and of their squares
    squares: dict[str, Floats]
    best: dict[str, Floats]
    before: Score
    after: Score
    best_step: int = 0
    step: int = 0
    unit: float = 0.0  # a step of this size would remove all of the first window's divergence, if that were linear
    curve: list[Event] = field(default_factory=list)

    @classmethod
    def start(cls, student: Student, teacher: Teacher, held_out: Ids) -> "Training":
        """Step 0."""
        zeros = {name: each.zero() for name, each in student.trained.items()}
        before = teacher.measure(student.model(zeros), held_out)
        return cls(dict(zeros), dict(zeros), dict(zeros), dict(zeros), before, before)

    def learn(self, student: Student, teacher: Teacher, ids: Ids, rate: float, decay: WeightDecay) -> float:
        """Take one step, and return the window's divergence before it."""
        tape = Tape(only=student.trained)
        logits = run(student.model(self.changes), tape, ids=ids)
        grad = np.empty_like(logits)
        kl = compare(teacher.logits(ids), logits, grad).kl
        grads = {name: student.trained[name].gradient(each) for name, each in backward(tape, grad).items()}
        self.step += 1
        slope = sum(float(abs(each).sum()) for each in grads.values())
        if not (math.isfinite(kl) and 0 < slope < math.inf):
            return kl
        # The right size differs a hundredfold between models and between kinds of damage. This is Polyak's.
        self.unit = self.unit or kl / slope
        rate *= self.unit * math.sqrt(1 - _SPREAD**self.step) / (1 - _MOMENTUM**self.step)
        for name in student.trained:
            grad = decay.transform(grads.pop(name), self.changes[name])
            self.means[name] = mean = self.means[name] * _MOMENTUM + grad * (1 - _MOMENTUM)
            self.squares[name] = square = self.squares[name] * _SPREAD + grad * grad * (1 - _SPREAD)
            self.changes[name] = self.changes[name] - mean * rate / (np.sqrt(square) + 1e-12)
        return kl

    def judge(self, student: Student, teacher: Teacher, held_out: Ids) -> float:
        """Measure this step, and keep it if it is the best."""
        found = teacher.measure(student.model(self.changes), held_out)
        if found.kl < self.after.kl:
            self.after, self.best, self.best_step = found, dict(self.changes), self.step
        return found.kl


def schedule(step: int, steps: int) -> float:
    """The share of the rate for a step counted from 0: up over the first tenth, and then down."""
    return min((step + 1) / max(steps / 10, 1), (steps - step) / (steps * 0.9), 1)
