"""What a twin must share with its source, layer by layer: the features that it needs, and their settings."""

from collections.abc import Iterator
from dataclasses import replace

from enginecheck.lowering import Plan
from enginecheck.lowering.admission import needs
from enginecheck.program import TracedTensor as Node

Feature = tuple[int | None, str]
"""A layer, and what it needs in a few words."""


def needed(plan: Plan) -> set[Feature]:
    """The feature codes that a target must list."""
    return {(step.layer, need.code) for step in plan.steps for need in needs(step.unit)}


def features(plan: Plan) -> set[Feature]:
    """Those, and the settings that shrinking must not change."""
    layers = plan.graph.output.tracer.layers
    return needed(plan) | {(layers.get(node), each) for node in plan.graph for each in _settings(node)}


def thresholds(plan: Plan) -> set[int]:
    """The lengths past which the program computes in another way."""
    found: set[int | None] = {*rope_thresholds(plan, "dynamic"), *rope_thresholds(plan, "longrope")}
    for node in plan.graph:
        if mask := node.attrs.get("mask"):
            found |= {mask.window, mask.chunk}
        elif node.op == "select":
            found.add(node.attrs["top"])
        elif node.op == "temperature":
            found.add(node.attrs["temperature"].length)
    return {length for length in found if length}


def rope_thresholds(plan: Plan, scaling: str) -> set[int]:
    """The original lengths of the ropes with this scaling."""
    ropes = (node.attrs["rope"] for node in plan.graph if node.op == "rope")
    return {rope.original for rope in ropes if rope.scaling == scaling}


def _settings(node: Node) -> Iterator[str]:
    if node.op in ("attend", "sparse_attend", "latent_attend"):
        yield f"heads of {node.inputs[0].size()} and {node.size()} with a scale of {node.attrs['scale']:.6g}"
    if node.op == "attend":
        heads = node.size(-2)
        yield _sharing(heads, node.inputs[1].size(-2))
        if node.attrs["slopes"] and heads.bit_count() > 1:
            yield "ALiBi slopes for a number of heads that is no power of two"
    elif node.op in ("scan", "delta_rule"):
        keys = node.inputs[2 if node.op == "scan" else 1]
        yield f"a state of {node.size()} by {keys.size()}, {_sharing(node.size(-2), keys.size(-2))}"
    elif node.op == "rope":
        rope = node.attrs["rope"]
        magnitude = 1 if rope.scaling == "longrope" else rope.magnitude  # LongRoPE's follows from its threshold
        yield str(replace(rope, original=0, band=(), magnitude=magnitude))
    elif node.op == "route":
        routing = node.attrs["routing"]
        chosen = "one" if routing.top == 1 else "all" if routing.top == node.size() else "some"
        yield f"{chosen} of the experts by {replace(routing, top=1, groups=min(routing.groups, 2), keep=1)}"


def _sharing(heads: int, shared: int) -> str:
    return "keys for each head" if shared == heads else "one key head" if shared == 1 else "grouped key heads"


def difference(real: set[Feature], twin: set[Feature]) -> str:
    """The first way in which a twin's features differ from its source's, or nothing."""
    for verb, only in (("loses", real - twin), ("gains", twin - real)):
        if only:
            layer, what = min(only, key=lambda each: (each[0] or 0, each[1]))
            return f"{'the model' if layer is None else f'layer {layer}'} {verb} {what[:200]}"
    return ""
