"""What a probe runs: a twin together with the reference that says what its logits should be."""

import json
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from enginecheck.refusals import Refusal
from enginecheck.runtimes.probing.agreement import Logits, ProbeInput
from enginecheck.runtimes.probing.edits import (
    LENGTH,
    Edit,
    KeyPath,
    Values,
    alternatives,
    applied,
    leaves,
    likelihood,
    value_at,
)
from enginecheck.writer.drafts import REMOVE

UNVERIFIED = "probe.unverified"

_HEADS = re.compile(r"heads?$|head_count")
_PAST = 16  # tokens that a long input has beyond the last threshold
# What a long input may cost: tokens × parameters, and attention scores. Each is some seconds of one core.
_MOST_PRODUCTS, _MOST_SCORES = 3e10, 3e8
_SMALL = 3e7  # parameters of a source whose twin can keep every size


class Subject(ABC):
    """`config` is the twin's, and `real` the source's. `context` is the most real tokens that the verdict is for."""

    reference: str  # its name
    path: Path
    scratch: Path
    config: Values
    real: Values
    ids: Sequence[int]
    prefix: int
    context: int
    parameters: int
    real_parameters: int
    heads: int  # of attention, in all layers together
    faults: Sequence[Refusal] = ()  # what writing the twin found, or could not keep
    tracing_cost = 0.1  # of `program`, as a share of that of `logits`
    near: tuple[Edit, ...] = ()  # the engine's differences that are below 16-bit rounding, which trials allow for
    routed: bool = False  # it has experts
    complete: bool = False  # it has the real thresholds, and ids beyond those that lie within the context

    @abstractmethod
    def logits(self, feed: ProbeInput, edits: Sequence[Edit] = ()) -> Logits | None:
        """The reference's rows for the last so many ids. None if the edits leave no model that fits the weights."""

    @abstractmethod
    def program(self, edits: Sequence[Edit]) -> Hashable | None:
        """Equal for edits that give the same model. None as for `logits`."""

    @abstractmethod
    def matters_from(self, edits: Sequence[Edit]) -> int | None:
        """The fewest tokens at which the source computes something else with these edits; None if it never does."""

    @abstractmethod
    def thresholds(self) -> Collection[int]:
        """The source's lengths beyond which it computes differently: windows, chunks and rope's."""

    @abstractmethod
    def keeping(self, keys: Sequence[str]) -> "Subject | None":
        """Another twin, with the real values of these keys too. None if there is none."""

    def switches(self) -> Collection[int]:
        """The twin's lengths beyond which rope changes for all positions."""
        return ()

    def defaults(self) -> Mapping[KeyPath, Any]:
        """The values that the reference takes for absent keys."""
        return {}

    def other_edits(self) -> Sequence[Edit]:
        """The guesses that are not about keys."""
        return ()

    @cached_property
    def changed(self) -> list[KeyPath]:
        """The keys that the twin does not have as the source has, other than the vocabulary's size."""
        real = dict(leaves(self.real))
        paths = [path for path, value in leaves(self.config) if real.get(path, REMOVE) != value]
        return [path for path in paths if "vocab_size" not in path[-1]]

    def feeds(self) -> list[ProbeInput]:
        """The ids; and their start alone, where rope is another for short inputs."""
        switches = [each for each in self.switches() if 1 < each < len(self.ids) - 1]
        whole = ProbeInput(tuple(self.ids), max([self.prefix, *(each + 1 for each in switches)]))
        return [whole, *(ProbeInput(whole.ids[:each], max(each - 4, 1)) for each in sorted(switches)[:1])]

    def edits(self) -> Iterator[Edit]:
        """Every guess, the likeliest first."""
        defaults, given = self.defaults(), dict(leaves(self.config))
        yield from (each for each in self.other_edits() if each.kind == "rounding")
        for path in sorted({**given, **defaults}, key=lambda each: (each not in given, likelihood(each))):
            yield from alternatives(path, self.config, self.real, defaults.get(path, REMOVE))
        yield from (each for each in self.other_edits() if each.kind != "rounding")

    def variant(self, edits: Sequence[Edit]) -> Path:
        """The twin with another config, for the engine to load."""
        folder = self.new_folder()
        folder.mkdir()
        for file in self.path.iterdir():
            if file.name != "config.json":
                (folder / file.name).hardlink_to(file)
        (folder / "config.json").write_text(json.dumps(applied(self.config, edits)))
        return folder

    def new_folder(self) -> Path:
        """A path that is still free."""
        return Path(tempfile.mkdtemp(dir=self.scratch), "twin")

    def with_real_heads(self) -> "Subject | None":
        """For an engine that infers the number of heads from the depth. None if it is real already, or too large."""
        heads = [".".join(path) for path in self.changed if _HEADS.search(path[-1])]
        return self.keeping(heads) if heads else None

    def unshrunk(self, paths: Collection[KeyPath] = ()) -> "Subject | None":
        """A twin with the real lengths and `paths`, and with ids as long as they need if that is quick.

        None if that would be this one again.
        """
        small = self.real_parameters <= _SMALL
        keep = [".".join(each) for each in self.changed if small or each in paths or LENGTH.search(each[-1])]
        within = [each + _PAST for each in self.thresholds() if each < self.context]
        length = max(2, min(self.context, max([len(self.ids), *within])))
        if not keep and length == len(self.ids):
            return None
        if other := self.keeping(keep):
            other.near = self.near
            other.complete = length * other.parameters <= _MOST_PRODUCTS and length**2 * other.heads <= _MOST_SCORES
            length = length if other.complete else min(length, len(other.ids))
            other.ids = np.random.default_rng(1).choice(other.ids, length).tolist()
            other.prefix = max(1, length - _PAST // 2)
        return other

    def is_stated(self, path: KeyPath) -> bool:
        """Whether the source has this key."""
        return value_at(self.real, path) is not REMOVE
