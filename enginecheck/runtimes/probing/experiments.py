"""Find why an engine's logits differ: edit the twin on the reference's side until the reference gives them too."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from enginecheck.runtimes.probing.agreement import overall_error
from enginecheck.runtimes.probing.edits import Edit, older_reading
from enginecheck.runtimes.probing.trials import Trial
from enginecheck.writer.drafts import REMOVE

Guess = tuple[Edit, ...]

_WORK = 2e11  # tokens × parameters for all experiments together
_FEWEST, _MOST = 40, 700  # experiments
_BEAM, _DEPTH = 3, 4


def find_cause(trial: Trial) -> Guess | None:
    """The fewest edits that were found to give the engine's logits, or None."""
    search = _Search(trial)
    older = tuple(older_reading(trial.subject.config))
    # Without the whole block, a family has its default rope, which may be a scaled one.
    blocks = {each.path[: each.path.index("rope_parameters") + 1] for each in older}
    found = search.among([older] if older else []) or search.among((edit,) for edit in trial.subject.edits())
    found = found or search.among((Edit(path),) for path in blocks)
    useful = [guess[0] for guess in search.scores() if len(guess) == 1]
    for size in range(_DEPTH - 1):
        # The closest guesses so far, each with one more edit.
        starts = [*([older] if older and not size else []), *search.scores()[:_BEAM]]
        for start in starts:
            found = found or search.among(_with(start, edit) for edit in useful)
    for first in useful:
        found = found or search.among(_with((first,), edit) for edit in useful)
    return found and search.simplified(found)


def _with(guess: Guess, edit: Edit) -> Guess:
    return *(each for each in guess if each.path != edit.path), edit


class _Search:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._subject = trial, trial.subject
        self._feed = trial.differing()[0]
        self._left = min(max(_WORK / len(self._feed.ids) / trial.subject.parameters, _FEWEST), _MOST)
        self._programs: set[Hashable] = {None, trial.subject.program(())}
        self._unedited = trial.rows(self._feed)
        self._scored: list[tuple[float, Guess]] = []

    def among(self, guesses: Iterable[Guess]) -> Guess | None:
        """The first that explains the difference. Each distinct program is computed once."""
        for guess in guesses:
            if self._left <= 0:
                break
            self._left -= self._subject.tracing_cost
            if (program := self._subject.program(guess)) in self._programs:
                continue
            self._programs.add(program)
            self._left -= 1
            rows = self._trial.rows(self._feed, guess)
            if overall_error(rows, self._trial.tolerance) <= self._trial.tolerance and self._explains(guess):
                return guess
            if not np.isinf(rows).all() and not np.array_equal(rows, self._unedited, equal_nan=True):
                # By the logarithm, so that a guess which mends only the first positions ranks high.
                self._scored.append((float(np.nanmean(np.log(rows + self._trial.tolerance / 10))), guess))
        return None

    def scores(self) -> list[Guess]:
        """The guesses that changed the logits, the closest first."""
        return [guess for _, guess in sorted(self._scored, key=lambda each: each[0])]

    def _explains(self, guess: Sequence[Edit]) -> bool:
        return self._trial.agrees(guess, decoding=False if self._feed.prefix is None else None)

    def simplified(self, guess: Guess) -> Guess:
        """Without the edits that it does not need, and with a stated value for a dropped key where one is the same."""
        for edit in guess:
            rest = tuple(each for each in guess if each is not edit)
            if rest and self._explains(rest):
                guess = rest
        for edit in [each for each in guess if each.kind == "key" and each.value is REMOVE]:
            stated = (each for each in self._subject.edits() if each.path == edit.path and each.value is not REMOVE)
            program = self._subject.program(guess)
            others = [_with(guess, each) for each in stated]
            guess = next((other for other in others if self._subject.program(other) == program), guess)
        return guess
