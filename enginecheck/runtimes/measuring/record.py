"""What has been learned about one family in one engine."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from enginecheck.examine.examined import Examined
from enginecheck.lowering.family_tables import FamilyTable
from enginecheck.runtimes.measured import effects
from enginecheck.runtimes.measured.reading import NULL, ReadConfig, Substitution, read_config
from enginecheck.runtimes.measured.settings import (
    ABSENT,
    TOGETHER,
    Setting,
    exact_name,
    is_read,
    tensor_names,
    value_at,
    with_value,
)
from enginecheck.runtimes.measuring.runs import TinyRun
from enginecheck.runtimes.measuring.tiny import Tiny
from enginecheck.runtimes.probing.agreement import ProbeInput, overall_error, row_errors
from enginecheck.runtimes.probing.edits import THETA

_WAKES_NO_KEY = re.compile(r"rope\.(?!dynamic)|activation\.|.*(bias|grouped)")
_CLEARLY = 2  # tolerances by which another value must move the logits


class Record:
    """The entries of a FamilyTable, while they grow."""

    def __init__(self) -> None:
        self.asks: set[str] = set()
        self.variants: set[str] = set()
        self.tensors: set[str] = set()
        self.reads: set[str] = set()
        self.accepts: set[str] = set()
        self.fails: dict[str, str] = {}
        self._substitutions: dict[str, dict[str, Any]] = defaultdict(dict)
        # By key, the numbers that agreed, and whether they had an effect. They stay valid if other numbers fail.
        self._numbers: dict[tuple[str, bool], set[str]] = defaultdict(set)
        self._only_these: set[str] = set()
        self._changes = 0  # to what a reading depends on
        self._readings: dict[tuple[Tiny, int, int], ReadConfig] = {}
        self._idle: set[tuple[str, str, frozenset[str]]] = set()  # a setting, its value, and the variants beside it

    def table(self) -> FamilyTable:
        """As it stands."""
        reads, accepts = self.reads - self._only_these, self.accepts - self._only_these
        for (key, effective), numbers in self._numbers.items():
            if key not in reads and (effective or key not in accepts):
                (reads if effective else accepts).update(numbers)
        made = {how: dict(sorted(self._substitutions[how].items())) for how in ("fixed", "follows", "defaults")}
        return FamilyTable(
            variants=tuple(sorted(self.variants)),
            tensors=tuple(sorted(self.tensors)),
            asks=tuple(sorted(self.asks)),
            reads=tuple(sorted(reads - self.fails.keys())),
            accepts=tuple(sorted(accepts - reads - self.fails.keys())),
            ignores=tuple(sorted(self._substitutions["ignores"])),
            fixed=made["fixed"],
            follows=made["follows"],
            defaults=made["defaults"],
            fails=dict(sorted(self.fails.items())),
        )

    def read(self, tiny: Tiny) -> ReadConfig:
        """How the engine is expected to read a checkpoint."""
        key = tiny, len(self.asks), self._changes
        if key not in self._readings:
            self._readings[key] = read_config(tiny.examined, self.table(), self.asks)
        return self._readings[key]

    def substitute(self, made: Substitution, name: str = "") -> None:
        """Record that the engine has another value in a setting's place."""
        name = name or (made.setting.key if made.how == "defaults" else made.setting.name)
        self._substitutions[made.how][name] = made.other or (NULL if made.value is None else made.value)
        self._changes += 1
        if made.how != "defaults":
            self.reads.discard(name)
            self._only_these.add(name)

    def fail(self, names: Iterable[str], error: str) -> None:
        """Record that the engine stops at these settings together, or gets them wrong."""
        self.fails[name := TOGETHER.join(sorted(names))] = error
        self._only_these.add(name)
        self._changes += 1

    def doubt(self, key: str) -> None:
        """Vouch for no other numbers under this key than those that agreed."""
        self._only_these.add(key)

    def credit(self, run: TinyRun, read: ReadConfig, changed: Collection[Setting]) -> None:
        """Record what a run vouches for, in which the engine computed the model of `read`.

        Of the settings that are not `changed`, one that had no effect before is tested again only beside new variants.
        """
        theirs = run.tiny.under(read.config)
        self.variants |= effects.variants_of(theirs.plan) if theirs.plan else set()
        beside = frozenset(code for code in run.tiny.variants if not _WAKES_NO_KEY.match(code))
        self.tensors |= tensor_names(run.tiny.examined)
        for setting in read.settings:
            if setting.name in self.reads:
                continue
            value, name = value_at(read.config, setting.path), setting.name
            if setting not in changed and ((name, repr(value), beside) in self._idle or run.tiny.is_slow):
                continue
            self._idle.add((name, repr(value), beside))
            sized = run.tiny.is_slow and value is ABSENT  # in such a checkpoint, only sizes are left out
            effective = (
                setting.structural
                or (sized and "layer_types" not in name)
                or _would_show(run, theirs, setting, setting in changed)
            )
            if setting.value in ("0", "1"):
                self._numbers[setting.key, effective].add(name)
            elif setting.value == "" or setting.value.startswith("["):
                numbers = self._numbers[setting.key, effective]
                numbers |= {exact_name(setting, value)} - {name}
                if effective and value is not ABSENT and effects.is_default(theirs, read.config, setting.path):
                    name = f"{setting.key}=default"
                elif not effective and not setting.value and len(numbers) < 2 and type(value) in (int, float):
                    continue  # the engine may act on it, and one value that fits proves nothing of others
            (self.reads if effective else self.accepts).add(name)


def _would_show(run: TinyRun, theirs: Examined, setting: Setting, changed: bool) -> bool:
    """Whether the logits would be others, had the engine another value there."""
    config, plan, tiny = theirs.checkpoint.config or {}, theirs.plan, run.tiny
    if not plan or not is_read(theirs, setting):
        return False
    own, valid = effects.program_of(plan.graph), 0
    current = effects.value_in_effect(theirs.checkpoint, config, setting.path)
    values = effects.other_values(setting.path[-1], current)
    if changed and not setting.value and THETA.search(setting.path[-1]):
        values = [current * 15, *values]  # an engine that ignored this odd theta would have about the usual one
    for value in values:
        if valid > 1:
            break
        if not (graph := effects.graph_with(theirs, with_value(config, setting.path, value))):
            continue
        valid += 1
        if graph.weights != plan.graph.weights:
            return True
        for feed in tiny.feeds() if effects.program_of(graph) != own else ():
            errors = row_errors(tiny.logits(plan.graph, ProbeInput(feed.ids)), tiny.logits(graph, ProbeInput(feed.ids)))
            if _CLEARLY * run.tolerance < overall_error(errors, run.tolerance) < math.inf:
                return True
    # A size that others determine has no second value, and an absent list no nearby one. Both shape the model.
    return not valid and not isinstance(value_at(config, setting.path), str | dict)
