"""Keys that an engine could ignore unseen: those with a faint effect on a twin, and those that the twin set itself.

The engine is given an extreme value of each. If its logits do not move, it has a value of its own.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from enginecheck.runtimes.probing.agreement import ProbeInput, is_coarse, overall_error, row_errors
from enginecheck.runtimes.probing.edits import CAP, EPSILON, THETA, Edit, KeyPath, leaves, setting
from enginecheck.runtimes.probing.experiments import Guess
from enginecheck.runtimes.probing.trials import Trial
from enginecheck.writer.drafts import REMOVE

_ROUTING = re.compile(r"per_tok|top_?k|moe_k|n_group|_used_count|group_count")
_SHORT = 8  # tokens
_AS_GOOD = 1.5  # a value whose error is within this factor of the least may be the engine's


class Unread(NamedTuple):
    """A key that the engine does not read, or whose absence it reads otherwise. `edit` has its likeliest value."""

    edit: Edit
    outcome: Literal["same", "differs", "unclear"]


def unread_keys(trial: Trial, assumed: Guess = ()) -> Iterator[Unread]:
    """For a trial that agrees with the reference, given the `assumed` edits."""
    subject, given = trial.subject, dict(leaves(trial.subject.config))
    for path, value in {**subject.defaults(), **given}.items():
        if (extreme := _extreme(trial, path, value)) is None:
            continue
        stressed = (*assumed, setting(path, extreme))
        if subject.program(stressed) in (None, subject.program(assumed)):
            continue
        if path not in given and _has_other_default(trial, path, value):
            yield Unread(Edit(path), "differs")
        elif _ignores(trial, stressed):
            yield _best_fit(trial, assumed, path, value)


def _extreme(trial: Trial, path: KeyPath, value: Any) -> float | None:
    if type(value) not in (int, float) or value <= 0:
        return None
    if EPSILON.search(path[-1]):
        return 4.0
    if CAP.search(path[-1]):
        return 0.05
    if THETA.search(path[-1]) and is_coarse(trial.tolerance):
        return 7.0
    if _ROUTING.search(path[-1]) and path in trial.subject.changed:
        return 1 if value > 1 else 2
    return None


def _has_other_default(trial: Trial, path: KeyPath, default: float) -> bool:
    """Whether stating the reference's default moves the engine's logits further than running it again does."""
    stated = Trial(trial.engine, trial.subject, trial.subject.variant([setting(path, default)]))
    moved = trial.distance(stated) if stated.seen else 0
    return moved > 0 and moved > 3 * trial.distance(Trial(trial.engine, trial.subject))


def _ignores(trial: Trial, stressed: Guess) -> bool:
    subject, feed = trial.subject, next(iter(trial.seen))
    variant = subject.variant(stressed[-1:])
    if len(feed.ids) > _SHORT:  # most keys are read, which a few tokens show
        short = Trial(trial.engine, subject, variant, [ProbeInput(feed.ids[:_SHORT], _SHORT - 1)])
        if short.agrees(stressed) and short.error(stressed[:-1]) > 2 * trial.tolerance:
            return False
    if trial.distance(Trial(trial.engine, subject, variant)) > trial.tolerance / 2:
        return False
    before, after = subject.logits(feed, stressed[:-1]), subject.logits(feed, stressed)
    if before is None or after is None:
        return False
    return overall_error(row_errors(before, after), trial.tolerance) > trial.tolerance


def _best_fit(trial: Trial, assumed: Guess, path: KeyPath, value: float) -> Unread:
    stated = [each for each in trial.subject.edits() if each.path == path and each.value is not REMOVE]
    fits = [(trial.error((*assumed, each)), each) for each in (setting(path, value), *stated)]
    least, best = min(fits, key=lambda fit: fit[0])
    same = {trial.subject.matters_from([each]) is None for error, each in fits if error <= _AS_GOOD * least}
    return Unread(best, "unclear" if len(same) > 1 else "same" if True in same else "differs")
