"""Lowers a vision tower: an embedding, blocks and a projector. Each must expand to what was traced."""

from typing import NamedTuple

from enginecheck.lowering.descent import Step
from enginecheck.lowering.plan import Plan
from enginecheck.lowering.units.base import Mismatch, Unit
from enginecheck.lowering.units.tower import Merge, Projector, TowerBlock, TowerEmbedding
from enginecheck.program import Graph, ShapeError
from enginecheck.program import TracedTensor as Node
from enginecheck.program.canonical import canonical
from enginecheck.program.pictures import Geometry, Processor
from enginecheck.program.towers import Splice
from enginecheck.refusals import Refusal
from enginecheck.refusals.features import in_layer


class TowerProgram(NamedTuple):
    """A tower that can be computed. `processor` is the reason, if the checkpoint has no usable one."""

    plan: Plan  # its context is the patches of the largest picture
    splice: Splice
    geometry: Geometry
    kind: str  # of its processor
    processor: Processor | str


def find_tower_units(graph: Graph, patches: int) -> tuple[Plan, list[Refusal]]:
    """The plan for pictures of up to so many `patches`, or one without steps and the reason."""
    graph = canonical(graph)
    try:
        return Plan(graph, tuple(_steps(graph)), patches), []
    except (Mismatch, ShapeError) as error:
        return Plan(graph, (), patches), [in_layer("program.unlowered", None, f"the op {error} where no unit has it")]


def _steps(graph: Graph) -> list[Step]:
    adds = [node for node in graph if node.op == "add" and not any(each.constant for each in node.inputs)]
    count = sum(node.op == "patch_attend" for node in graph)
    if not count:
        raise Mismatch(graph.output)
    node, steps = max(adds, key=lambda each: each.depth), list[Step]()
    for layer in reversed(range(count)):
        block, source = TowerBlock.match(node)
        _require(block.expand(source), node)
        steps.insert(0, Step(layer, block, source, node))
        node = source
    embedding, pixels = TowerEmbedding.match(node)
    _require(embedding.expand(pixels), node)
    projector = Projector.match(graph.output, {node: -1} | {step.output: layer for layer, step in enumerate(steps)})
    _require(projector.expand(steps[-1].output), graph.output)
    for unit in (*(step.unit for step in steps), *Unit.parts(projector)):
        if isinstance(unit, TowerBlock | Merge):
            _require(embedding.grid(pixels), unit.grid)
    return [Step(None, embedding, pixels, node), *steps, Step(None, projector, steps[-1].output, graph.output)]


def _require(expanded: Node, traced: Node) -> None:
    if expanded is not traced:
        raise Mismatch(traced)
