"""Which findings fail a run. None of this changes a verdict; it decides only the exit code."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from enginecheck.refusals.catalogue import CAUSES
from enginecheck.refusals.kinds import Refusal
from enginecheck.refusals.report import Notice

Finding = Refusal | Notice


class Policy(NamedTuple):
    """The refusals that fail, by their cause, and the notes and warnings that do, by their code."""

    strict: bool = False
    fail_on: Sequence[str] = tuple(CAUSES)
    raised: Sequence[str] = ()


class Gone(NamedTuple):
    """A finding of the baseline that this run does not have."""

    source: str
    target: str
    code: str
    key: str | None
    layer: int | None
    message: str
    source_gone: bool = False


class BaselineMatch(NamedTuple):
    """A run held against a baseline."""

    file: str
    known: Mapping[tuple[str, str], Collection[Finding]]  # by source and target
    gone: Sequence[Gone] = ()
    not_checked: int = 0  # the baseline's findings whose source or target this run did not judge
    moved_from: str | None = None  # the baseline's folder that is taken to be this run's


class PassedOver(NamedTuple):
    """Something in a tree that might be taken for a checkpoint, and why it was not checked."""

    path: str
    why: str


class Gate(NamedTuple):
    """What a run knows beyond its reports."""

    policy: Policy = Policy()
    policies: Mapping[str, Policy] = {}  # of the sources that have their own
    baseline: BaselineMatch | None = None
    root: str | None = None  # the folder that a recursive run searched
    passed_over: Sequence[PassedOver] = ()
    unmatched_ignores: Sequence[str] = ()
    unmatched_globs: Sequence[str] = ()
