"""The wording of what a measured engine stops at, or computes in another way."""

import json
from functools import cached_property

from enginecheck.examine.examined import Examined
from enginecheck.refusals import Notice, Program, Refusal
from enginecheck.refusals.comparison import Difference
from enginecheck.refusals.words import shown
from enginecheck.runtimes.measured.effects import graph_with, program_of, with_config
from enginecheck.runtimes.measured.reading import ReadConfig, Substitution
from enginecheck.runtimes.measured.settings import value_at, with_value
from enginecheck.runtimes.runtime import Reading

ENDLESS = 1 << 30  # a window or a cap that never acts, in a family that must have one


class MeasuredReading(Reading):
    """`failures` are the refusals for the settings that the engine was seen to fail on."""

    def __init__(self, examined: Examined, read: ReadConfig, engine: str, failures: list[Refusal]) -> None:
        super().__init__(with_config(examined.checkpoint, read.config), StoredValues(examined))
        self._examined, self._read, self._engine, self._failures = examined, read, engine, failures

    def faults(self, theirs: Examined) -> list[Refusal]:
        """Only those that the engine's reading adds: the checkpoint's own are reported as they are."""
        own = set(self._examined.findings.refusals)
        return [*self._failures, *(each for each in theirs.traced.findings.refusals if each not in own)]

    def unloadable(self, fault: Refusal) -> Refusal:
        """A reading that does not fit the tensors is an error or another model, and which is not known."""
        if fault in self._failures or fault in self._examined.findings.refusals:
            return fault
        cause = self._likeliest((fault.key or "",), rope=False)
        why = f"{self.says(cause)}, and that does not fit the checkpoint"
        return Program(why, code="target.drift", key=cause.setting.where)

    def drift(self, difference: Difference) -> Refusal:
        """`target.drift`, under the key that the engine reads in another way."""
        cause = self._likeliest(difference.keys, difference.code == "diff.rope")
        why = f"{self.says(cause)}, which changes the {difference.what} from {difference.a} to {difference.b}"
        return Program(why, code="target.drift", key=cause.setting.where, layers=difference.layers)

    def near(self, difference: Difference) -> Notice:
        """`target.near`."""
        return Notice("target.near", f"{self._engine} differs by less than 16 bits round: {difference}")

    def says(self, made: Substitution) -> str:
        """What the engine does with one setting."""
        setting = made.setting
        if made.how == "ignores":
            if setting.key.endswith("type") and setting.value == "absent":
                return f"{self._engine} ignores a {setting.where} that has no {setting.key.rpartition('.')[2]}"
            return f"{self._engine} ignores {setting.where}"
        used = made.other or ("none" if made.value in (None, ENDLESS) else shown(json.dumps(made.value), 60))
        if setting.value == "absent":
            return f"{self._engine} uses {used} for {setting.where}, which the config leaves out"
        return f"{self._engine} ignores {setting.where} and uses {used}"

    def _likeliest(self, keys: tuple[str, ...], rope: bool) -> Substitution:
        names = {key.rpartition(".")[2] for key in keys}

        def rank(made: Substitution) -> tuple[bool, bool]:
            return rope != ("rope" in made.setting.where), made.setting.path[-1] not in names

        return min(self._causes, key=rank)

    @cached_property
    def _causes(self) -> list[Substitution]:
        """The substitutions without which the engine would have another program."""
        made, config, source = self._read.substitutions, self._read.config, self._examined.checkpoint.config
        if len(made) == 1:
            return made
        theirs = program_of(graph_with(self._examined, config))
        undone = [with_value(config, each.setting.path, value_at(source, each.setting.path)) for each in made]
        changed = [program_of(graph_with(self._examined, each)) != theirs for each in undone]
        return [each for each, matters in zip(made, changed, strict=True) if matters] or made


class StoredValues(dict[str, list[float]]):
    """The small tensors of a checkpoint, such as a GGUF's rope factors, read when they are asked for."""

    def __init__(self, examined: Examined) -> None:
        self._checkpoint = examined.checkpoint

    def __missing__(self, name: str) -> list[float]:
        from enginecheck.loader.formats.small import read_small

        return read_small(self._checkpoint, name)
