"""The verdict: open a source, trace it, lower it, and gather every finding into one Report."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

from enginecheck.examine import fit, tying
from enginecheck.examine.waivers import Waivers
from enginecheck.families import Traced, trace_checkpoint
from enginecheck.families.config import MOST
from enginecheck.loader import Checkpoint, Progress, open_checkpoint, open_config
from enginecheck.loader.formats.schemes import fold_quantized
from enginecheck.loader.vocabulary import ABSENT, SideFiles, declared_stops
from enginecheck.lowering import Plan, Target, load_target
from enginecheck.lowering.admission import feature_refusals, format_refusals, limit_refusals
from enginecheck.lowering.plan import draft
from enginecheck.lowering.target import TargetLike
from enginecheck.refusals import Findings, Memory, Model, Program, Report
from enginecheck.refusals.addresses import without_secrets
from enginecheck.refusals.kinds import KINDS
from enginecheck.refusals.sizes import in_bytes, parse_size
from enginecheck.text.checks import check_text, check_text_headers

if TYPE_CHECKING:
    from enginecheck.text.codec import Codec

Source = str | os.PathLike[str]
ConfigLike = Source | Mapping[str, Any] | None

_TOKENIZER = "tokenizer and chat template (--deep)"
_ORDER = {kind: place for place, kind in enumerate(KINDS.values())}


@dataclass(eq=False, repr=False)
class Examined:
    """A source, as far as it can be judged without a target. `plan` has the units that were found."""

    source: str
    checkpoint: Checkpoint
    traced: Traced
    plan: Plan | None
    findings: Findings
    waivers: Waivers
    unchecked: list[str]
    memory: int | None = None  # the caller's limit
    codec: "Codec | None" = None
    tokenizer_checked: bool = False

    def check_tokenizer(self, checkpoint: Checkpoint | None = None) -> "Codec | None":
        """Parse and try the tokenizer, if that is still to do. `checkpoint` is a copy that has its files."""
        if not self.tokenizer_checked:
            self.codec = check_text(checkpoint or self.checkpoint, self.traced.vocabulary or 0, self.findings)
            self.tokenizer_checked = True
            self.unchecked = [what for what in self.unchecked if what != _TOKENIZER]
        return self.codec

    def report(self, target: Target) -> Report:
        """The verdict for one target."""
        found, memory = Findings(), self.estimate(target)
        if self.plan:
            found.refusals += feature_refusals(self.plan.steps, target, self.traced.keys)
            found.refusals += limit_refusals(self.plan.steps, target, self.plan.context)
            found.refusals += format_refusals(self.plan.graph, self.traced.tensors, target)
        if memory and (too_much := fit.refusal(memory)):
            found.refuse(too_much)
        if self.plan and not memory and (limit := self.memory_limit(target)):
            why = f"its memory cannot be estimated, so it cannot be held to the limit of {in_bytes(limit)}"
            found.refuse(Program(why, code="limit.memory-unknown"))
        if target.runtime == "llama.cpp":
            from enginecheck.runtimes.llamacpp import judge

            found = judge(self, target, found)
        else:
            found.extend(self.findings)
        out = "fixed.gguf" if self.checkpoint.container == "gguf" else "fixed"
        ordered = sorted(dict.fromkeys(found.refusals), key=lambda each: _ORDER[type(each)])
        refusals, waived = self.waivers.split(
            each.with_placeholders(TARGET=target.origin or None, OUT=out) for each in ordered
        )
        warnings, muted = self.waivers.split(dict.fromkeys(found.warnings))
        notes = tuple(dict.fromkeys(found.notes))
        model, unchecked = self.model(), (*self.unchecked, *(["memory"] if self.plan and not memory else []))
        return Report(
            self.source, target.name, refusals, warnings, notes, None, model, unchecked, waived + muted, memory
        )

    def memory_limit(self, target: Target) -> int | None:
        """The lower of the caller's limit and the target's."""
        return min((limit for limit in (self.memory, target.limits.get("memory")) if limit), default=None)

    def estimate(self, target: Target) -> Memory | None:
        """The memory that it takes. None without a plan, or for a config alone whose scheme has no known size."""
        if not self.plan:
            return None
        tokenizer = bool(self.traced.vocabulary) and not any(note.code == ABSENT for note in self.findings.notes)
        return fit.for_checkpoint(self.checkpoint, self.plan, self.traced.tensors, tokenizer, self.memory_limit(target))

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


def require_options(context: int | None, config_only: bool, deep: bool) -> None:
    """Raise ValueError for options that no source can be checked with."""
    if context is not None and (type(context) is not int or not 1 <= context <= MOST):
        raise ValueError(f"context must be a whole number above 0, not {context!r}")
    if config_only and deep:
        raise ValueError("a deep check reads the weights, which a check of the config alone does not have")


def examine(
    source: Source,
    context: int | None = None,
    config: ConfigLike = None,
    ignore: Iterable[str] | None = (),
    config_only: bool = False,
    progress: Progress | None = None,
    deep: bool = False,
    memory: int | str | None = None,
    base: Source | None = None,
    adapter: Source | None = None,
    merged: Source | None = None,
) -> Examined:
    """Read a source's headers, and trace and lower its program. Raises CheckpointError if it is unreadable.

    `merged` is an adapter that the caller checks and merges itself. Like `adapter`, it may lie beside the weights.
    """
    require_options(context, config_only, deep)
    waivers, limit = Waivers(ignore or ()), None if memory is None else parse_size(memory)
    if config_only:
        checkpoint = open_config(source, config)
    else:
        checkpoint = open_checkpoint(source, config=config, progress=progress, adapter=adapter or merged)
    fold_quantized(checkpoint)
    traced = trace_checkpoint(checkpoint, context, config_only, waivers.covers)
    findings, plan = Findings(), None
    findings.extend(checkpoint.findings)
    findings.extend(traced.findings)
    if traced.graph:
        plan, gaps = draft(traced.graph, context or traced.limit)
        findings.refusals += gaps
        if context and traced.limit and traced.vocabulary and context > traced.limit:
            message = f"a context of {context:,} is longer than the model's own, {traced.limit:,}"
            findings.warn("config.long-context", message)
        if traced.vocabulary and not config_only:
            check_text_headers(checkpoint, traced.vocabulary, findings)
    unchecked = ["tensors (only the config was seen)"] if config_only else [] if deep else ["weight values (--deep)"]
    if traced.vocabulary and not config_only and not any(note.code == ABSENT for note in findings.notes):
        unchecked.append(_TOKENIZER)
    examined = Examined(without_secrets(source), checkpoint, traced, plan, findings, waivers, unchecked, limit)
    if deep:
        _look_deep(examined, progress)
    elif traced.tied_copy and tying.seem_to_differ(checkpoint, *(traced.tensors[name] for name in traced.tied_copy)):
        tying.warn(checkpoint, traced.tied_copy[0], findings)
    if base is not None:
        from enginecheck.checks.drift import drift

        findings.extend(drift(examined, examine(base, context, None, waivers.patterns, config_only, progress), context))
    if adapter is not None:
        from enginecheck.checks.adapter import review_adapter

        review_adapter(examined, adapter, deep, progress)
    return examined


def _look_deep(examined: Examined, progress: Progress | None) -> None:
    from enginecheck.checks.values import Scan
    from enginecheck.loader.weights import Weights

    checkpoint, traced, findings = examined.checkpoint, examined.traced, examined.findings
    with closing(Weights(checkpoint, progress)) as weights:
        scan = Scan(weights, traced, findings)
        scan.values(progress)
        if traced.tied_copy and scan.differ(*traced.tied_copy):
            tying.warn(checkpoint, traced.tied_copy[0], findings)
        codec = examined.check_tokenizer() if traced.vocabulary else None
        if examined.plan and traced.vocabulary:
            scan.routers(examined.plan)
            stops = codec.stop_ids if codec else declared_stops(checkpoint, SideFiles(checkpoint.folder))
            scan.stop_rows(examined.plan, stops)
            scan.norm_gains(examined.plan)


def check(
    source: Source,
    target: TargetLike = "builtin",
    context: int | None = None,
    config: ConfigLike = None,
    ignore: Iterable[str] | None = (),
    deep: bool = False,
    *,
    memory: int | str | None = None,
    config_only: bool = False,
    base: Source | None = None,
    adapter: Source | None = None,
    progress: Progress | None = None,
) -> Report:
    """Whether `target` computes the model in `source`, and if not, every reason.

    With a `base`, the source is a fine-tune of that model, and is refused for any drift from it. A LoRA
    `adapter` is checked against the source, which is its base.
    Raises CheckpointError for what is no readable checkpoint, and TargetError for what is no valid target.
    """
    allowed = load_target(target)
    return examine(source, context, config, ignore, config_only, progress, deep, memory, base, adapter).report(allowed)
