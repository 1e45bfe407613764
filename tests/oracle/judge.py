"""Hold enginecheck's answer for one checkpoint against a reference's. Nothing here imports a reference."""

import collections
import enum
import json
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np

import enginecheck
from tests.support import REMOVE, decode, relative_error


class Outcome(enum.Enum):
    """How one checkpoint came out. The values are the words in the printed table."""

    CRASH = "CRASH"  # enginecheck raised something other than its own two exceptions
    WRONG = "WRONG"  # admitted, and the reference computes something else
    REFUSED = "refused"  # the reference runs it
    LENIENT = "lenient"  # admitted, and the reference does not run it
    MATCH = "match"
    REJECTED = "rejected"  # neither runs it


class Result(NamedTuple):
    """One line of a sweep."""

    label: str
    outcome: Outcome
    detail: str = ""
    added: bool = False  # the mutant adds a key or changes several, where the others change or remove one

    def __str__(self):
        return f"{self.outcome.value:8}{self.label}: {self.detail}"


class Answer(NamedTuple):
    """What enginecheck made of a checkpoint: logits, a reason for giving none, or a crash."""

    logits: np.ndarray | None = None
    decoded: np.ndarray | None = None
    reason: str = ""
    crashed: bool = False


def answer(source, ids, decoded_ids, prefix, backend="numpy"):
    """Check and load `source`, then run `ids` in one pass and `decoded_ids` token by token after the prefix."""
    try:
        engine = enginecheck.load(source, backend=backend)
        if engine.context < len(ids):
            engine.close()
            engine = enginecheck.load(source, context=len(ids), backend=backend)
        with engine, np.errstate(all="ignore"):
            return Answer(engine.logits(ids), decode(engine, decoded_ids, prefix))
    except enginecheck.Refused as refused:
        return Answer(reason=str(refused.refusals[0]))
    except enginecheck.CheckpointError as error:
        return Answer(reason=f"unreadable: {error}")
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Answer(reason=f"{in_short(error)} at {Path(frame.filename).name}:{frame.lineno}", crashed=True)


def compare(label, ours, logits, decoded, tolerance):
    """The result where the reference runs. `decoded` is None where it runs only in one pass."""
    if ours.logits is None:
        return Result(label, Outcome.CRASH if ours.crashed else Outcome.REFUSED, ours.reason)
    errors = {"one pass": relative_error(ours.logits, logits)}
    if decoded is not None:
        errors["token by token"] = relative_error(ours.decoded, decoded)
    outcome = Outcome.MATCH if max(errors.values()) <= tolerance else Outcome.WRONG
    return Result(label, outcome, ", ".join(f"{how} {error:.0e}" for how, error in errors.items()))


def without_reference(label, ours, why, admitted=Outcome.LENIENT):
    """The result where the reference does not run, for the reason given."""
    if ours.crashed:
        return Result(label, Outcome.CRASH, ours.reason)
    return Result(label, Outcome.REJECTED if ours.logits is None else admitted, why)


def defects(results):
    """The false admits and the crashes, in words."""
    return [str(result) for result in results if result.outcome in (Outcome.CRASH, Outcome.WRONG)]


def admitted_share(results):
    """The share that is admitted of what the reference runs."""
    counts = collections.Counter(result.outcome for result in results)
    admitted = counts[Outcome.MATCH] + counts[Outcome.WRONG]
    return admitted / max(admitted + counts[Outcome.REFUSED], 1)


def shares(results):
    """How many of the mutants that the reference runs are admitted, of the config's own keys and of added ones."""
    words = []
    for title, added in (("own keys", False), ("added keys", True)):
        counts = collections.Counter(result.outcome for result in results if result.added == added)
        admitted = counts[Outcome.MATCH] + counts[Outcome.WRONG]
        words.append(f"{title} {admitted}/{admitted + counts[Outcome.REFUSED]}")
    return ", ".join(words)


def table(title, results, shown=(Outcome.CRASH, Outcome.WRONG, Outcome.REFUSED), width=200):
    """A line of totals, then a line for each result of the outcomes shown."""
    counts = collections.Counter(result.outcome for result in results)
    totals = ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome if counts[outcome])
    lines = [f"  {result}"[:width] for outcome in shown for result in results if result.outcome is outcome]
    return "\n".join([f"{title}: {totals}; {admitted_share(results):.1%} admitted ({shares(results)})", *lines])


def describe(edit):
    """An edit in a few words."""
    words = (f"-{key}" if value is REMOVE else f"{key}={_brief(value)}" for key, value in edit.items())
    return " ".join(words).replace("original_max_position_embeddings", "original…")


def in_short(error):
    """An exception on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


def _brief(value):
    text = json.dumps(value, separators=(",", ":"), default=lambda array: f"<{list(array.shape)}>").replace('"', "")
    return text if len(text) < 70 else text[:68] + "…"
