"""Trace and lower: a Checkpoint becomes a Graph, a Plan, and its faults and needs."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING, Any

from enginecheck.examine.options import Options
from enginecheck.examine.towers import DeclaredTower, towers_of
from enginecheck.examine.waivers import Waivers
from enginecheck.families import Traced, trace_checkpoint
from enginecheck.families.parts import Part
from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import ABSENT
from enginecheck.lowering import Plan, Target
from enginecheck.lowering.plan import find_units
from enginecheck.program.task import TRANSCRIBE
from enginecheck.refusals import Findings, Model, Refusal
from enginecheck.text.checks import check_text

if TYPE_CHECKING:
    from enginecheck.text.codec import Codec

TOKENIZER_UNCHECKED = "tokenizer and chat template (--deep)"


@dataclass(eq=False, repr=False)
class Examined:
    """A checkpoint, as far as it can be judged without a target. `plan` has the units that were found."""

    source: str
    checkpoint: Checkpoint
    options: Options
    traced: Traced
    plan: Plan | None
    unlowered: list[Refusal]  # the parts of the program that are no unit; `findings` has them too
    findings: Findings
    unchecked: list[str] = field(default_factory=list)
    codec: "Codec | None" = None
    tokenizer_checked: bool = False
    embedder: "Examined | None" = None  # a language model in a sentence-transformers folder, with its modules
    parts: "list[tuple[Part, Plan]]" = field(default_factory=list)  # for each of `traced.parts`
    towers: list[DeclaredTower] = field(default_factory=list)

    def other_parts(self, target: Target | None = None) -> "list[tuple[Part, Plan]]":
        """The streams beside the main one: `parts`, and the towers that are computed, on a target or on any."""
        towers = (tower.on(target) if target else tower.examined() for tower in self.towers)
        return [*self.parts, *((each.part, each.program.plan) for each in towers if each.part and each.program)]

    @property
    def waivers(self) -> Waivers:
        """What the caller's `ignore` takes out."""
        return self.options.waivers

    @property
    def has_tokenizer(self) -> bool:
        """Whether it is a language model that may come with one."""
        return self.traced.takes_text and not any(note.code == ABSENT for note in self.findings.notes)

    def check_tokenizer(self, checkpoint: Checkpoint | None = None) -> "Codec | None":
        """Parse and try the tokenizer, if that is still to do. `checkpoint` is a copy that has its files."""
        if not self.tokenizer_checked:
            source, traced = checkpoint or self.checkpoint, self.traced
            self.codec = check_text(source, traced.vocabulary or 0, self.findings, traced.generates, self.codec)
            self.tokenizer_checked = True
            self.unchecked = [what for what in self.unchecked if what != TOKENIZER_UNCHECKED]
        return self.codec

    def findings_without(self, keys: Collection[str], tensors: Collection[str]) -> Findings:
        """A copy of the findings, with the refusals of tracing as they would be without these keys and tensors."""
        refusals = self.findings.refusals
        if keys or tensors:
            config = {key: value for key, value in (self.checkpoint.config or {}).items() if key not in keys}
            infos = {name: info for name, info in self.checkpoint.tensors.items() if name not in tensors}
            again = examine_checkpoint(replace(self.checkpoint, config=config, tensors=infos), self.options)
            first = {*self.traced.findings.refusals, *self.unlowered}
            refusals = [each for each in refusals if each not in first]
            refusals += [*again.traced.findings.refusals, *again.unlowered]
        return Findings(list(refusals), list(self.findings.warnings), list(self.findings.notes))

    def setting(self, *keys: str) -> Any:
        """The value of the first of these keys that the config sets, at its top or in text_config."""
        config = self.checkpoint.config or {}
        places = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
        return next((each[key] for each in places for key in keys if each.get(key)), None)

    def model(self) -> Model:
        """What the checkpoint is."""
        tensors, traced = self.checkpoint.tensors.values(), self.traced
        formats: Counter[str] = Counter()
        for (format, shape), count in Counter([info[1:3] for info in tensors]).items():
            formats[format.removeprefix("?")] += count * prod(shape)
        declared = sum(prod(map(int, shape)) for shape in traced.weights.values()) if not tensors else 0
        return Model(
            self.checkpoint.name,
            self.checkpoint.container,
            parameters=formats.total() or declared,
            bytes=sum([info.nbytes for info in tensors]),
            formats=dict(formats.most_common()),
            family=traced.family,
            layers=traced.layers,
            context=self.plan.context if self.plan else traced.limit,
            vocabulary=traced.vocabulary,
            task=task.name if (task := (self.embedder or self).traced.task) else None,
        )


def examine_checkpoint(checkpoint: Checkpoint, options: Options, source: str = "", embed: bool = False) -> Examined:
    """Trace and lower a checkpoint, whether it is stored, predicted or yet to be written.

    An embedding model that can also generate is examined as a generator, unless it is to `embed`.
    """
    traced = trace_checkpoint(checkpoint, options.context, options.config_only, options.waivers.covers, embed)
    context = options.context or traced.limit
    plan, unlowered = find_units(traced.graph, context, whole=traced.encodes) if traced.graph else (None, [])
    parts = []
    for part in traced.parts if plan else ():
        longest = part.limit if traced.task == TRANSCRIBE else min(options.context or part.limit, part.limit)
        part_plan, more = find_units(part.graph, longest, whole=True)
        parts.append((part, part_plan))
        unlowered += more
    towers = towers_of(checkpoint, traced, options)
    findings = Findings()
    findings.extend(checkpoint.findings)
    findings.extend(traced.findings)
    findings.refusals += unlowered
    return Examined(
        source or checkpoint.name, checkpoint, options, traced, plan, unlowered, findings, parts=parts, towers=towers
    )
