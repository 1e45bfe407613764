"""From a source to the draft that a target admits. Only biases, gains and tensors that are to be cast are read."""

from collections.abc import Iterable
from typing import NamedTuple

from enginecheck.checks.judging import judge
from enginecheck.examine.examined import Examined
from enginecheck.examine.lora import RESIZED, Adapter
from enginecheck.loader import Progress
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Target
from enginecheck.refusals import Refusal
from enginecheck.repair import formats, layouts
from enginecheck.repair.casting import Caster
from enginecheck.repair.merging import merged
from enginecheck.repair.restructure import rewritings
from enginecheck.repair.stating import both_spellings, stated
from enginecheck.writer import tensors
from enginecheck.writer.drafts import Draft
from enginecheck.writer.records import FixError

_PREFIX = "program.wrapper-prefix"


class Planned(NamedTuple):
    """`original` is what the output is held to: the source, with its adapter. With `refusals`, nothing is written."""

    original: Draft
    output: Draft
    refusals: tuple[Refusal, ...] = ()
    unrounded: Draft | None = None
    formats: dict[str, str] | None = None  # of the matrices that are quantised


def as_draft(examined: Examined, weights: Weights, context: int | None = None) -> Draft:
    """A checkpoint as it is, under the names that its program has."""
    found = {name: tensors.stored(weights, info.name, info) for name, info in examined.traced.tensors.items()}
    return Draft(examined, examined.checkpoint.config or {}, examined.checkpoint.types, found, context)


def planned(
    source: Draft,
    target: Target,
    adapter: tuple[Adapter, Weights] | None,
    quantize: str | None,
    approximate: bool,
    progress: Progress,
) -> Planned:
    """Only the rewrites that the target needs or that were asked for, and the rope's spellings."""
    examined, original = source.source, source
    faults = list(examined.waivers.split(examined.findings.refusals)[0])
    wrapped = next((each for each in faults if each.code == _PREFIX), None)
    if wrapped and len(source.tensors) == len(examined.checkpoint.tensors):
        faults.remove(wrapped)
        original = original.noting("fix.prefix", "rename the tensors as the model's class expects")
    if examined.checkpoint.stored:
        original = original.noting("fix.spelling", "write the text model alone, in llama.cpp's spelling")
    faults += [each for each in adapter[0].findings.refusals if each.code != RESIZED] if adapter else []
    if faults:
        # A rewrite would hide these: it writes what was understood, and so drops a key or a tensor that was not.
        rest = [each for each in judge(examined, target).refusals if each.code not in (*layouts.EXACT, _PREFIX)]
        return Planned(source, source, tuple(dict.fromkeys((*faults, *rest))))
    if adapter:
        original = merged(original, *adapter)
    if (quantize or approximate) and not examined.traced.generates:
        raise FixError("only a language model can be quantised or approximated")
    schemes = [name for name, each in source.tensors.items() if not each.raw]
    best: Planned | None = None
    caster = Caster(target, progress)
    for draft in rewritings(original, target, approximate):
        unrounded = both_spellings(draft)
        chosen = formats.quantized_formats(unrounded, quantize, target) if quantize else {}
        output, overflows = caster.cast(formats.quantized(unrounded, quantize or "", chosen), chosen)
        output = formats.widened(output, target, schemes, chosen)
        if refusals := judge(output.examined, target).refusals:
            output = stated(output, target)
            refusals = judge(output.examined, target).refusals
        found = Planned(original, output, refusals + overflows, unrounded, chosen)
        if not found.refusals:
            return found
        if best is None or len(found.refusals) < len(best.refusals):
            best = found
    before = judge(original.examined, target).refusals
    if best:
        return best._replace(refusals=_in_the_source(best.refusals, before))
    if before:
        return Planned(original, original, before)
    raise FixError(
        f"{examined.traced.family} has no key that records a context of {source.context:,} and changes nothing else; "
        "leave out --context, and give it to the check and to the engine instead"
    )


def _in_the_source(left: tuple[Refusal, ...], before: Iterable[Refusal]) -> tuple[Refusal, ...]:
    """The refusals with the source's own keys, where it has them too."""
    own = {each: each for each in before}
    return tuple(own.get(each, each) for each in left)
