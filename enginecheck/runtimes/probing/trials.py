"""One checkpoint run in the engine, and how far the reference is from what it gave."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from enginecheck.runtimes.probing.agreement import Logits, ProbeInput, overall_error, row_errors
from enginecheck.runtimes.probing.edits import Edit
from enginecheck.runtimes.probing.process import EngineProcess
from enginecheck.runtimes.probing.subjects import Subject


class Trial:
    """Runs the subject's twin, or a variant of it at `path`. `seen` is empty if the engine would not."""

    def __init__(
        self, engine: EngineProcess, subject: Subject, path: Path | None = None, feeds: Sequence[ProbeInput] = ()
    ) -> None:
        self.engine, self.subject = engine, subject
        self.seen: dict[ProbeInput, Logits] = {}
        for feed in feeds or subject.feeds():
            self.answer = answer = engine.run(path or subject.path, feed.ids, feed.prefix or 1, len(subject.ids))
            if answer.logits is None:
                self.seen.clear()
                break
            self.seen[ProbeInput(feed.ids)] = answer.logits
            if answer.decoded is not None:
                self.seen[feed] = answer.decoded
        self.tolerance = engine.runner.tolerance(self.answer.precision) if self.seen else math.nan

    def rows(self, feed: ProbeInput, edits: Sequence[Edit] = ()) -> NDArray[np.float64]:
        """The error of each row that the engine gave, against the reference with `edits`."""
        want, got = self.subject.logits(feed, (*self.subject.near, *edits)), self.seen[feed]
        if want is None:
            return np.full(len(got), np.inf)
        if got.shape[1] != want.shape[1]:
            self.engine.fail(f"gave logits for {got.shape[1]:,} tokens, and the vocabulary has {want.shape[1]:,}")
        return row_errors(want, got, self.engine.runner.top_k)

    def error(self, edits: Sequence[Edit] = (), decoding: bool | None = None) -> float:
        """The worst over all feeds, or over those with or without cached decoding. NaN if there are none."""
        feeds = [feed for feed in self.seen if decoding in (None, feed.prefix is not None)]
        return max((overall_error(self.rows(feed, edits), self.tolerance) for feed in feeds), default=math.nan)

    def agrees(self, edits: Sequence[Edit] = (), decoding: bool | None = None) -> bool:
        """Whether the engine computes what the reference does with `edits`."""
        return self.error(edits, decoding) <= self.tolerance

    def differing(self) -> list[ProbeInput]:
        """The feeds on which it does not agree, those of one pass first."""
        feeds = sorted(self.seen, key=lambda feed: feed.prefix is not None)
        return [feed for feed in feeds if overall_error(self.rows(feed), self.tolerance) > self.tolerance]

    def distance(self, other: "Trial") -> float:
        """From the engine's own logits in another trial of the same feeds."""
        top_k = self.engine.runner.top_k
        pairs = [(rows, other.seen.get(feed)) for feed, rows in self.seen.items()]
        if any(b is None or a.shape != b.shape for a, b in pairs):
            return math.inf
        return max(overall_error(row_errors(a, b, top_k), self.tolerance) for a, b in pairs if b is not None)
