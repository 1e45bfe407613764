"""The Features account: hold what a plan's units need against what a target lists."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import gcd

from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.types import FLOATS, STACKED
from enginecheck.lowering.descent import Step
from enginecheck.lowering.listing import feature_lines, format_lines, listing
from enginecheck.lowering.target import FORMATS, Target
from enginecheck.lowering.units.base import Need, Unit, leaf, name_of
from enginecheck.lowering.units.stream import Block, Branch, Embedding
from enginecheck.program import Graph
from enginecheck.program import TracedTensor as Node
from enginecheck.program.graph import stored
from enginecheck.program.task import NAMES, Task
from enginecheck.refusals import Format, Limit, Program, Refusal
from enginecheck.refusals.features import features, in_layer
from enginecheck.refusals.words import listed

# The inputs of an op that an engine reads in their stored format. It decodes every other weight once, as a vector.
_ROLES = {
    "embed": ("embedding", (1,)),
    "compress": ("embedding", (2,)),  # a table of positions, which quantisers treat as any other
    "patch_embed": ("matrix", (1,)),
    "linear": ("matrix", (1,)),
    "grouped_linear": ("matrix", (1,)),
    "experts": ("matrix", (2, 3, 4)),
    "latent_attend": ("matrix", (4, 5)),
}


def needs(unit: Unit) -> list[Need]:
    """What a unit and all those inside it need."""
    return [need for part in unit.parts() for need in part.needs()]


def step_needs(step: Step) -> list[Need]:
    """What a step needs. To see later tokens is one feature in an encoder, and another in a decoder."""
    found = needs(step.unit)
    if not step.whole:
        return found
    return [Need("attention.encoder") if need.code == "attention.bidirectional" else need for need in found]


def task_refusal(task: Task | None, target: Target) -> Refusal | None:
    """The refusal of a task that the target does not list. A vision model needs only its units listed."""
    if task is None or task.input == "images" or task.listed.issubset(target.tasks):
        return None
    what = f"the task {task.name}" + " by an encoder-decoder" * task.encoder_decoder
    if target.runtime:
        return Program(f"whether {target.runtime} computes {what} is not known", code="task.unmeasured")
    line = f"tasks = {json.dumps([name for name in NAMES if name in {*target.tasks, *task.listed}])}"
    advice = listing("task.unlisted", target, "", [line])
    return Program(what, code="task.unlisted", advice=advice)


def feature_refusals(steps: Iterable[Step], target: Target, keys: Collection[str] = ()) -> list[Refusal]:
    """One refusal a layer for each feature that the target lacks. `keys` are the config keys that the family read."""
    refusals: dict[Refusal, None] = {}
    lacking_anywhere: set[str] = set()
    for step in steps:
        lacking = [need for need in step_needs(step) if need.code not in target.features]
        lacking_anywhere.update(need.code for need in lacking)
        for need in _without_knock_ons(step.unit, lacking, target) if lacking else ():
            feature = features()[need.code]
            shown_by = key_among(keys, feature.keys) or (name_of(need.weight) if need.weight else None)
            refusal = in_layer(need.code, step.layer, feature.what.format(need.figure), shown_by)
            refusals.setdefault(refusal.with_placeholders(N=need.figure))
    advice = {code: _advice(code, lacking_anywhere, target) for code in {each.code for each in refusals}}
    return [replace(each, advice=advice[each.code]) for each in refusals]


def _advice(code: str, lacking: set[str], target: Target) -> str:
    """The line lists every variant that its unit lacks, so that pasting a second remedy does not undo the first."""
    unit = code.partition(".")[0]
    codes = [code, *(each for each in lacking if each.startswith(f"{unit}."))]
    return listing(code, target, "units", feature_lines(target, codes))


def key_among(keys: Collection[str], names: Iterable[str]) -> str | None:
    """The first of `names` that is the end of one of a checkpoint's `keys`, as the checkpoint spells it."""
    return next((key for name in names for key in keys if f".{key}".endswith(f".{name}")), None)


def _without_knock_ons(unit: Unit, lacking: list[Need], target: Target) -> list[Need]:
    """Where a whole unit is missing, its variants go without saying."""
    missing = {need.code for need in lacking if need.code.endswith(".unit")}
    if not missing or not isinstance(unit, Block):
        return lacking
    kept = [need for need in unit.needs() if not (need.code == "experts.shared" and "experts.unit" in missing)]
    for part in unit.parts():
        if isinstance(part, Branch):
            around = [each for norm in (part.before, part.after, unit.norm) if norm for each in norm.needs()]
            inside = needs(part.core)
            absent = [need for need in inside if need.code in missing]
            shared = "experts.unit" in missing and any(need.code == "experts.shared" for need in unit.needs())
            kept += [*part.needs(), *around, *(absent if absent or shared else inside)]
    codes = {need.code for need in lacking}
    return [need for need in kept if need.code in codes]


def limit_refusals(steps: Sequence[Step], target: Target, context: int | None) -> list[Refusal]:
    """The sizes that are beyond the target's limits, or no multiple of what it requires."""
    refusals: list[Refusal] = []
    for step in steps:
        if isinstance(step.unit, Embedding) and step.unit.positions and context:
            learned = step.unit.positions.size(0) - step.unit.offset
            if context > learned:
                key = name_of(step.unit.positions)
                refusals.append(Limit("learned positions", learned, context, code="limit.positions", key=key))
    if not (target.limits or target.multiples or target.sets):
        return refusals
    for name, values in sizes(steps, context).items():
        what = name.replace("_", " ")
        if max(values) > target.limits.get(name, max(values)):
            code = f"limit.{name.replace('_', '-')}"
            advice = listing(code, target, "limits", [f"{name} = {max(values)}"])
            refusals.append(Limit(what, target.limits[name], max(values), code=code, advice=advice))
        multiple = target.multiples.get(name, 1)
        for value in sorted(value for value in values if value % multiple):
            advice = listing("limit.multiple", target, "multiples", [f"{name} = {gcd(multiple, *values)}"])
            refusals.append(Limit(what, multiple, value, code="limit.multiple", advice=advice))
        allowed = target.sets.get(name, values)
        for value in sorted(values - allowed):
            advice = listing("limit.set", target, "sets", [f"{name} = {sorted(allowed | values)}"])
            why = f"{what}: needs {value:,}, and the target has only {listed(sorted(allowed), 12)}"
            refusals.append(Program(why, code="limit.set", advice=advice))
    return refusals


def family_refusals(names: Sequence[str], target: Target) -> list[Refusal]:
    """Whether the target allows a family. `names` has its own name, and for a GGUF also its `model_type`."""
    if target.allowed_families is None or not names or target.allowed_families.intersection(names):
        return []
    why = (
        f"the family {names[0][:80]} is not among the target's: {listed(sorted(target.allowed_families), 8) or 'none'}"
    )
    return [Program(why, code="target.family").with_placeholders(FAMILY=names[0][:80])]


def sizes(steps: Sequence[Step], context: int | None) -> dict[str, set[int]]:
    """Every value that each limited size takes."""
    found = {"layers": {len({step.layer for step in steps} - {None})}} | ({"context": {context}} if context else {})
    for step in steps:
        for part in step.unit.parts():
            for name, value in part.sizes().items():
                found.setdefault(name, set()).add(value)
        if isinstance(width := step.output.shape[-1], int) and isinstance(step.unit, Block):
            found.setdefault("hidden_size", set()).add(width)
    return found


def expert_tables(graph: Graph) -> list[Node]:
    """The weights that hold whole numbers, and so have none of the `roles`: each token id's experts."""
    return [table for node in graph.nodes if node.op == "route" for table in node.inputs[4:]]


def roles(graph: Graph) -> Iterator[tuple[str, Sequence[str], bool]]:
    """The stored tensors by role, and whether they are read transposed. A tied embedding has two roles."""
    seen = set(expert_tables(graph))
    for node in graph.nodes:
        role, places = _ROLES.get(node.op, ("", ()))
        for place in places:
            if weight := node.inputs[place]:
                seen.add(leaf(weight))
                # Latent attention has a form for either orientation of its keys.
                flipped = is_transposed(weight) and (node.op, place) != ("latent_attend", 4)
                yield role, stored(leaf(weight))[0], flipped
    for node in graph.nodes:
        if not node.inputs and node not in seen:
            yield "vector", stored(node)[0], False


def is_transposed(node: Node) -> bool:
    """Whether a view has the stored tensor's last two axes swapped."""
    flipped = False
    while node.inputs:
        flipped ^= node.op == "transpose"
        node = node.inputs[0]
    return flipped


def readable_formats(target: Target, role: str, transposed: bool) -> frozenset[str]:
    """Those that a target reads in a role. Quantised blocks must run along a product's input."""
    listed = target.formats[role]
    return listed.intersection((*FLOATS, *STACKED)) if transposed else listed.difference(STACKED)


def format_refusals(graph: Graph, tensors: Mapping[str, TensorInfo], target: Target, fold: int = 8) -> list[Refusal]:
    """The tensors in a format that the target does not read in their role. More than `fold` of a format are one."""
    unread: dict[str, dict[str, None]] = {}
    unlisted: dict[str, set[str]] = {}  # the roles in which listing a format would admit it
    for role, names, flipped in roles(graph):
        allowed = readable_formats(target, role, flipped)
        for name in names:
            info = tensors.get(name)
            # A format that starts with "?" belongs to a scheme that is refused as a whole.
            if info and info.format not in allowed and not info.format.startswith("?"):
                unread.setdefault(info.format, {})[info.name] = None
                if info.format in FORMATS and info.format not in target.formats[role]:
                    unlisted.setdefault(info.format, set()).add(role)
    for table in expert_tables(graph):
        if (info := tensors.get(table.attrs["name"])) and info.format not in ("I32", "I64", "F32"):
            unread.setdefault(info.format, {})[info.name] = None
    refusals: list[Refusal] = []
    for format, stored_so in unread.items():
        advice = listing(Format.default_code, target, "formats", format_lines(target, format, unlisted.get(format, ())))
        if len(stored_so) > fold:
            detail = f"so are {len(stored_so) - 1:,} more tensors"
            refusals.append(Format(next(iter(stored_so)), format, detail=detail, advice=advice))
        else:
            refusals += [Format(name, format, advice=advice) for name in stored_so]
    return refusals
