"""Tries changes to one config in an engine: many in one checkpoint, and fewer only where the logits differ."""

import json
import re
from collections.abc import Callable, Iterable, Sequence

from enginecheck.runtimes.measured import effects
from enginecheck.runtimes.measured.reading import ReadConfig, Substitution
from enginecheck.runtimes.measured.runtime import ANOTHER_MODEL, EXACT_GELUS, GELUS
from enginecheck.runtimes.measured.settings import (
    ABSENT,
    TIE,
    Setting,
    Values,
    is_read,
    tensor_names,
    value_at,
    with_value,
)
from enginecheck.runtimes.measuring.changes import applied, are_compatible
from enginecheck.runtimes.measuring.explaining import FOLLOWS, explain
from enginecheck.runtimes.measuring.record import Record
from enginecheck.runtimes.measuring.ropes import Change
from enginecheck.runtimes.measuring.runs import MeasuredEngine, TinyRun
from enginecheck.runtimes.measuring.tiny import LAYOUT, InvalidConfig, Tiny, is_tiny
from enginecheck.runtimes.measuring.tiny_encoder import tiny_of
from enginecheck.runtimes.probing.agreement import is_coarse

_KEPT = ("type", "rope_type", TIE, "tied head")  # they mean something only together


class Trials:
    """`is_suspect` says of a setting's name whether the engine has often got it wrong in other families."""

    def __init__(self, engine: MeasuredEngine, record: Record, is_suspect: Callable[[str], bool]) -> None:
        self._engine, self.record, self._is_suspect = engine, record, is_suspect
        self.base: Values = {}
        self._tinies: dict[str, Tiny | None] = {}
        self._blamed: list[Change] = []
        self._runs: dict[Tiny, TinyRun] = {}

    def tiny(self, *changes: Change, base: Values | None = None) -> Tiny | None:
        """None if enginecheck itself would refuse it."""
        plan = applied(base or self.base, changes)
        if (key := json.dumps(plan, sort_keys=True)) not in self._tinies:
            try:
                self._tinies[key] = tiny_of(plan)
            except InvalidConfig:
                self._tinies[key] = None
        return self._tinies[key]

    def run(self, tiny: Tiny) -> TinyRun:
        """Each checkpoint is run once."""
        if tiny not in self._runs:
            self._runs[tiny] = self._engine.run(tiny)
        return self._runs[tiny]

    def agrees(self, tiny: Tiny) -> bool:
        """Whether the engine computes what it is expected to. If so, that is recorded."""
        run, read = self.run(tiny), self.record.read(tiny)
        if agrees := run.distance(tiny.graph_under(read.config)) <= 1:
            self.record.credit(run, read, self._new(tiny, read))
        return agrees

    def find_form_of_gelu(self, tiny: Tiny) -> None:
        """The other form is about one tolerance away, and would make right checkpoints differ now and then."""
        run, read = self.run(tiny), self.record.read(tiny)
        for setting in [each for each in read.settings if each.value in GELUS and not is_coarse(run.tolerance)]:
            other = "gelu_pytorch_tanh" if setting.value in EXACT_GELUS else "gelu"
            theirs = run.distance(tiny.graph_under(with_value(read.config, setting.path, other)))
            if theirs < min(1, run.distance(tiny.plan.graph) / 3):
                self.record.substitute(Substitution(setting, "fixed", other), setting.key)

    def is_explained(self, tiny: Tiny, suspects: Sequence[Setting], most: int | None = None) -> bool:
        """Whether substitutions among `suspects` give the engine's logits. If so, they are recorded."""
        run = self.run(tiny)
        made = explain(run, self.record.read(tiny).config, suspects, self.base, most) if run.seen else None
        for each in made or ():
            self.record.substitute(each)
        return bool(made) and self.agrees(tiny)

    def try_all(self, changes: Iterable[Change]) -> None:
        """A change that another hid in the first round, as a switch hides a size, gets a second one."""
        pending = {repr(each): each for each in map(self._trimmed, changes) if each and self._is_worth_running(each)}
        for group in self._grouped([each for each in pending.values() if self._says_more(each, again=False)]):
            self._try_whole(group)
        for group in self._grouped([each for each in pending.values() if self._says_more(each, again=True)][::-1]):
            self._try_whole(group)

    def _trimmed(self, change: Change) -> Change:
        """Without what the base has already, so that it goes with more other changes."""
        same = [path for path, value in change.items() if repr(value_at(self.base, path)) == repr(value)]
        inside = [
            path
            for path in same
            if path[-1] in _KEPT or any(path[:n] in change and path[:n] not in same for n in range(len(path)))
        ]
        return {path: value for path, value in change.items() if path not in same or path in inside}

    def _is_worth_running(self, *changes: Change) -> bool:
        """Not if it is invalid, or the engine is known to read it as a model that does not fit its tensors."""
        if not (tiny := self.tiny(*changes)):
            return False
        read = self.record.read(tiny)
        if any(each.name in self.record.fails for each in self._new(tiny, read)):
            return False
        return not read.substitutions or bool((graph := tiny.graph_under(read.config)) and tiny.fits(graph))

    def _new(self, tiny: Tiny, read: ReadConfig) -> list[Setting]:
        """The settings whose values are not the base's."""
        base = self.tiny()
        assert base
        usual = self.record.read(base)
        old = {(each.name, repr(value_at(usual.config, each.path))) for each in usual.settings}
        new = [each for each in read.settings if (each.name, repr(value_at(read.config, each.path))) not in old]
        names = {each.name for each in usual.settings}
        return [each for each in new if not (each.structural and each.name in names)]

    def _dropped(self, tiny: Tiny, change: Change) -> list[str]:
        """The names for the absence of keys that only the engine reads, and that have no setting when absent."""
        base = self.tiny()
        assert base
        left = {each.path for each in self.record.read(tiny).settings}
        gone = [
            each for each in self.record.read(base).settings if change.get(each.path) is ABSENT and len(change) == 1
        ]
        return [f"{each.key}=absent" for each in gone if each.path not in left and not each.structural]

    def _says_more(self, change: Change, again: bool) -> bool:
        tiny = self.tiny(change)
        if not tiny or (again and (tiny in self._runs or not self._is_worth_running(change))):
            return False
        read, record = self.record.read(tiny), self.record
        new = self._new(tiny, read)
        if not again:
            return bool(new or self._dropped(tiny, change) or tensor_names(tiny.examined) - record.tensors)
        unproved = [each for each in new if not {each.name, f"{each.key}=default"} & record.reads]
        unproved += [each for each in new if not each.value and each.key not in record.reads and each not in unproved]
        return bool(tensor_names(tiny.examined) - record.tensors) or any(
            each.structural or effects.has_effect(tiny.examined, read.config, each.path, shortest=False)
            for each in unproved
        )

    def _grouped(self, changes: Sequence[Change]) -> list[list[Change]]:
        alone: list[list[Change]] = []
        groups: list[list[Change]] = []
        for change in changes:
            tiny = self.tiny(change)
            assert tiny
            names = [
                each.name for each in self._new(tiny, self.record.read(tiny)) if each.name not in self.record.reads
            ]
            if any(map(self._is_suspect, [*names, *self._dropped(tiny, change)])) or tiny.is_slow or self._hides(tiny):
                alone.append([change])
                continue
            fitting = (each for each in groups if all(are_compatible(change, other) for other in each))
            if group := next((each for each in fitting if self._is_valid(*each, change)), None):
                group.append(change)
            else:
                groups.append([change])
        return alone + groups

    def _is_valid(self, *changes: Change) -> bool:
        """A quick test that they give a tiny model together."""
        base, plan = self.tiny(), applied(self.base, changes)
        assert base
        graph = effects.graph_with(base.examined, {key: value for key, value in plan.items() if key != LAYOUT})
        return graph is not None and is_tiny(graph.weights)

    def _hides(self, tiny: Tiny) -> bool:
        """Whether it lacks a unit of the base, and so all that other changes would do to that unit."""
        base = self.tiny()
        assert base
        return any(code.endswith(".unit") and code != "ffn.unit" for code in base.variants - tiny.variants)

    def _try_whole(self, group: Sequence[Change]) -> None:
        """A change that is to blame may hide two that fail together, so the others are run once more without it."""
        if not self._try(group) and len(rest := [each for each in group if each not in self._blamed]) > 1:
            self._try(rest)

    def _try(self, group: Sequence[Change]) -> bool:
        """Whether all went as expected."""
        group = [each for each in group if self._is_worth_running(each)]
        if not group:
            return True
        tiny = self.tiny(*group) if self._is_worth_running(*group) else None
        if tiny and self.agrees(tiny):
            return True
        if tiny and len(group) == 1:
            self._blamed.append(group[0])
            self._blame(tiny, group[0])
            return False
        if tiny and self._is_quickly_explained(tiny):
            return False
        if tiny and (culprits := self._named_by_error(tiny, group)):
            halves = [culprits, [each for each in group if each not in culprits]]
        else:
            halves = [list(group[: len(group) // 2]), list(group[len(group) // 2 :])]
        results = [self._try(half) for half in halves]
        if all(results) and tiny:
            self._blame_together(list(group))
        return False

    def _is_quickly_explained(self, tiny: Tiny) -> bool:
        """Whether the engine simply ignores some of the changes. Only exact logits can show that of several."""
        new = [each for each in self._new(tiny, self.record.read(tiny)) if each.name not in self.record.reads]
        if {"layer_types", "sliding_window"} <= {each.path[-1] for each in new}:
            return False  # the list may be why it has no window
        given = [each for each in new if value_at(tiny.config, each.path) is not ABSENT]
        return not is_coarse(self.run(tiny).tolerance) and self.is_explained(tiny, given, most=1)

    def _named_by_error(self, tiny: Tiny, group: Sequence[Change]) -> list[Change]:
        """An error often names its key or value, which saves most of a bisection."""
        error = self.run(tiny).error
        words = set(re.findall(r"\w+", error))
        named = [each for each in group if any(words.intersection((path[-1], str(each[path]))) for path in each)]
        return named if len(named) < len(group) else []

    def _blame(self, tiny: Tiny, change: Change) -> None:
        record, run = self.record, self.run(tiny)
        new = self._new(tiny, record.read(tiny))
        unproved = [each for each in new if each.name not in record.reads | record.accepts] or new
        unproved = [each for each in unproved if not (each.name in record.reads and each.structural)] or unproved
        followers = [each for each in record.read(tiny).settings if FOLLOWS.get(each.path[-1]) == "head_dim"]
        if self.is_explained(tiny, [*unproved, *followers]):
            return
        blocks = [each for each in unproved if each.structural and isinstance(value_at(tiny.config, each.path), dict)]
        names = [each.name for each in blocks[:1] or unproved] or self._dropped(tiny, change)
        if len(unproved) == 1 and not unproved[0].value and not is_read(tiny.examined, unproved[0]):
            return record.doubt(unproved[0].key)  # the engine needs a number that fits the model, by a rule of its own
        if names:
            return record.fail(names, run.error or ANOTHER_MODEL)
        if others := tensor_names(tiny.examined) - record.tensors:
            record.fail([min(others)], run.error or ANOTHER_MODEL)

    def _blame_together(self, group: list[Change]) -> None:
        """Each half agreed. Finds changes that fail together, and of which none can be left out."""
        for change in list(group):
            rest = [each for each in group if each is not change]
            if (fewer := self.tiny(*rest)) and self._is_worth_running(*rest) and not self.agrees(fewer):
                group = rest
        self._blamed += group
        tiny = self.tiny(*group)
        assert tiny
        new = self._new(tiny, self.record.read(tiny))
        base = self.tiny()
        assert base
        tensors = sorted(tensor_names(tiny.examined) - tensor_names(base.examined))
        names = [*(each.name for each in new), *tensors[:1] * any(path[0] == LAYOUT for each in group for path in each)]
        if not self.is_explained(tiny, [each for each in new if each.name not in self.record.reads]) and names:
            self.record.fail(names, self.run(tiny).error or ANOTHER_MODEL)
