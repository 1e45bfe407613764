"""Runs tiny checkpoints in an engine, and holds its logits against the reference's."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from enginecheck.program import Graph
from enginecheck.runtimes.measuring.tiny import TOKENS, Tiny
from enginecheck.runtimes.probing.agreement import Logits, ProbeInput, overall_error, row_errors
from enginecheck.runtimes.probing.interpreted import rope_switches
from enginecheck.runtimes.probing.process import EngineProcess
from enginecheck.runtimes.probing.runner import Runner

_MOST_SAID = 110  # characters of an engine's error
_NOISE = re.compile(r"\S*/\S+/\S*\s?|\d+ validation errors? for \w+\s+(Value error, )?")  # paths; pydantic's preamble


@dataclass(frozen=True, eq=False)
class TinyRun:
    """One tiny checkpoint in the engine. `seen` is empty if there was an `error`."""

    tiny: Tiny
    seen: dict[ProbeInput, Logits]
    error: str = ""
    tolerance: float = 0
    top_k: bool = False

    def distance(self, graph: Graph | None) -> float:
        """How far a program's logits are from the engine's, in tolerances."""
        if not (self.seen and graph and self.tiny.fits(graph)):
            return float("inf")
        same = not rope_switches(graph)  # cached decoding gives the rows of one pass
        feeds = {feed: ProbeInput(feed.ids) if same else feed for feed in self.seen}
        wanted = {feed: self.tiny.logits(graph, feed) for feed in set(feeds.values())}
        errors = (row_errors(wanted[feeds[feed]], got, self.top_k) for feed, got in self.seen.items())
        return max(overall_error(each, self.tolerance) for each in errors) / self.tolerance


def watching(runner: Runner) -> tuple[Runner, dict[str, str]]:
    """The runner that also records which keys are looked up, with its options."""
    return replace(runner, script=Path(__file__).with_name("script.py")), {"script": str(runner.script)}


class MeasuredEngine:
    """A running engine, started with `watching`. A `quick` one is also given values that few checkpoints have."""

    def __init__(self, process: EngineProcess, scratch: Path, quick: bool = False) -> None:
        self._process, self._scratch, self.quick = process, scratch, quick

    def run(self, tiny: Tiny) -> TinyRun:
        """Raises EngineError."""
        runner, seen = self._process.runner, dict[ProbeInput, Logits]()
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        path = tiny.write(folder / "tiny")
        try:
            for feed in tiny.feeds():
                answer = self._process.run(path, feed.ids, feed.prefix or 1, TOKENS, tiny.task)
                if answer.logits is None:
                    said = " ".join(_NOISE.sub("", str(answer.error)).split())
                    return TinyRun(tiny, {}, said if len(said) <= _MOST_SAID else f"{said[:_MOST_SAID]}...")
                if (logits := tiny.as_logits(answer.logits)) is None:
                    other = "an output of another shape" if tiny.task else "logits for another vocabulary"
                    return TinyRun(tiny, {}, f"it gives {other}")
                seen |= {ProbeInput(feed.ids): logits} | ({} if answer.decoded is None else {feed: answer.decoded})
        finally:
            shutil.rmtree(folder)
        return TinyRun(tiny, seen, "", runner.tolerance(answer.precision), runner.top_k)

    def asked(self, kinds: Sequence[str]) -> list[str]:
        """The keys that it has looked up in configs of these model types; none if that cannot be watched."""
        return list(self._process.ask(call="asked", arguments={"kinds": list(kinds)})["keys"])
