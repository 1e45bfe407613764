"""The verdict: open a source, trace it, lower it, and gather every finding into one Report."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from enginecheck.checks.text import check_text_headers
from enginecheck.checks.waivers import Waivers
from enginecheck.families import Traced, trace_checkpoint
from enginecheck.loader import Checkpoint, Progress, open_checkpoint, open_config
from enginecheck.loader.formats.schemes import fold_quantized
from enginecheck.lowering import Plan, Target, load_target
from enginecheck.lowering.admission import feature_refusals, format_refusals, limit_refusals
from enginecheck.lowering.plan import draft
from enginecheck.lowering.target import TargetLike
from enginecheck.refusals import Findings, Model, Report
from enginecheck.refusals.kinds import KINDS

Source = str | os.PathLike[str]
ConfigLike = Source | Mapping[str, Any] | None

_ORDER = {kind: place for place, kind in enumerate(KINDS.values())}


@dataclass
class Examined:
    """A source, as far as it can be judged without a target. `plan` has the units that were found."""

    source: str
    checkpoint: Checkpoint
    traced: Traced
    plan: Plan | None
    findings: Findings
    waivers: Waivers
    unchecked: list[str]

    def refusals_by(self, target: Target) -> Findings:
        """What `target` lacks for this model."""
        found = Findings()
        if self.plan:
            found.refusals += feature_refusals(self.plan.steps, target, self.traced.keys)
            found.refusals += limit_refusals(self.plan.steps, target, self.plan.context)
            found.refusals += format_refusals(self.plan.graph, self.traced.tensors, target)
        return found

    def report(self, target: Target) -> Report:
        """The verdict for one target."""
        found = self.refusals_by(target)
        found.extend(self.findings)
        refusals, waived = self.waivers.split(
            sorted(dict.fromkeys(found.refusals), key=lambda each: _ORDER[type(each)])
        )
        warnings, muted = self.waivers.split(dict.fromkeys(found.warnings))
        notes = tuple(dict.fromkeys(found.notes))
        model, unchecked = self.model(), tuple(self.unchecked)
        return Report(self.source, target.name, refusals, warnings, notes, None, model, unchecked, waived + muted)

    def model(self) -> Model:
        """What the checkpoint is."""
        tensors, traced = self.checkpoint.tensors.values(), self.traced
        formats: Counter[str] = Counter()
        for (format, shape), count in Counter([info[1:3] for info in tensors]).items():
            formats[format.removeprefix("?")] += count * prod(shape)
        declared = (
            sum(prod(map(int, shape)) for shape in traced.graph.weights.values()) if traced.graph and not tensors else 0
        )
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
        )


def examine(
    source: Source,
    context: int | None = None,
    config: ConfigLike = None,
    ignore: Iterable[str] = (),
    config_only: bool = False,
    progress: Progress | None = None,
) -> Examined:
    """Read a source's headers, and trace and lower its program. Raises CheckpointError if it is unreadable."""
    if context is not None and (type(context) is not int or context < 1):
        raise ValueError(f"context must be a whole number above 0, not {context!r}")
    waivers = Waivers(ignore)
    checkpoint = open_config(source) if config_only else open_checkpoint(source, config=config, progress=progress)
    fold_quantized(checkpoint)
    traced = trace_checkpoint(checkpoint, context, config_only, waivers.covers)
    findings, plan = Findings(), None
    findings.extend(checkpoint.findings)
    findings.extend(traced.findings)
    if traced.graph:
        plan, gaps = draft(traced.graph, context or traced.limit)
        findings.refusals += gaps
        if context and traced.limit and context > traced.limit:
            message = f"a context of {context:,} is longer than the model's own, {traced.limit:,}"
            findings.warn("config.long-context", message)
        if not config_only:
            check_text_headers(checkpoint, traced.graph.output.size(), findings)
    unchecked = ["tensors (only the config was seen)"] if config_only else ["weight values (--deep)"]
    return Examined(os.fspath(source), checkpoint, traced, plan, findings, waivers, unchecked)


def check(
    source: Source,
    target: TargetLike = "builtin",
    context: int | None = None,
    config: ConfigLike = None,
    ignore: Iterable[str] = (),
    *,
    config_only: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Whether `target` computes the model in `source`, and if not, every reason.

    Raises CheckpointError for what is no readable checkpoint, and TargetError for what is no valid target.
    """
    allowed = load_target(target)
    return examine(source, context, config, ignore, config_only, progress).report(allowed)
