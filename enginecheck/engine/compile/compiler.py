"""Plan -> Routine. A plan's graph is what its units expand into, so that compiling the ops compiles the units."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from enginecheck.engine import calls
from enginecheck.engine.calls import Buffer, Routine
from enginecheck.engine.compile.allocation import allocate
from enginecheck.engine.compile.crossing import append_source, on_source
from enginecheck.engine.compile.emitter import Emitter, Positional
from enginecheck.engine.compile.recipes import RECIPES, activate, width
from enginecheck.engine.compile.splicing import SpliceBuffers, splice_buffers, splice_into
from enginecheck.engine.compile.views import Views
from enginecheck.lowering import Plan
from enginecheck.lowering.caches import is_cross, windows
from enginecheck.lowering.units.stream import Block, Embedding
from enginecheck.program import ACTIVATIONS
from enginecheck.program import TracedTensor as Node
from enginecheck.program.graph import walk
from enginecheck.program.reference import OPS
from enginecheck.program.towers import Splice


class Compiled(NamedTuple):
    """A routine, the buffers to fill before a step, and those to read after it."""

    routine: Routine
    ids: Buffer
    positional: tuple[Positional, ...]
    outputs: list[Buffer]  # the logits, then any taps
    hidden: Buffer  # what the head takes
    spliced: SpliceBuffers | None = None


def compile_plan(plan: Plan, views: Views, tokens: int, tapped: bool = False, splice: Splice | None = None) -> Compiled:
    """One step of a language model over at most `tokens` tokens. If `tapped`, it keeps the stream after each unit."""
    e = Emitter(views)
    e.windows = windows(plan.graph)
    ids = e.values[plan.steps[0].input] = e.buffer(1, integer=True)
    spliced = splice_into(e, plan, splice) if splice else []
    emit(e, plan.graph.nodes, _last_block(plan))
    outputs = [e.values[step.output] for step in (plan.steps[-1], *(plan.steps[:-1] if tapped else ()))]
    tables = [each.buffer for each in e.positional.values()]
    routine, (ids, hidden, *ends) = finish(
        e, [ids, e.values[plan.steps[-1].input], *spliced, *tables, *outputs], tokens
    )
    spliced, ends = ends[: len(spliced)], ends[len(spliced) :]
    positional = tuple(map(Positional, ends, (each.fill for each in e.positional.values())))
    return Compiled(routine, ids, positional, ends[len(tables) :], hidden, splice and splice_buffers(spliced, splice))


class Crossed(NamedTuple):
    """A decoder with cross-attention, and the routine that puts the encoder's rows into its caches."""

    routine: Routine
    ids: Buffer
    positional: tuple[Positional, ...]
    outputs: list[Buffer]
    span: Buffer  # of the decoder's routine, as in Attend
    filler: Routine
    source: Buffer  # of the filler


def compile_crossed(plan: Plan, views: Views, tokens: int, tapped: bool) -> Crossed:
    """As `compile_plan`, for an encoder-decoder."""
    e, filler, nodes = Emitter(views), Emitter(views), plan.graph.nodes
    ids = e.values[plan.steps[0].input] = e.buffer(1, integer=True)
    span = e.buffer(2, integer=True)
    e.spans = dict.fromkeys(filter(is_cross, nodes), span)
    emit(e, [node for node in nodes if not on_source(node)], _last_block(plan))
    outputs = [e.values[step.output] for step in (plan.steps[-1], *(plan.steps[:-1] if tapped else ()))]
    routine, (ids, span, *ends) = finish(e, [ids, span, *(b for b, _ in e.positional.values()), *outputs], tokens)
    positional = tuple(map(Positional, ends, (each.fill for each in e.positional.values())))

    source = next(filter(on_source, nodes))
    filler.caches, filler.values[source] = e.caches, filler.buffer(source.size())
    for node in e.spans:  # layer by layer, so that two buffers serve them all
        emit(filler, list(dict.fromkeys([*walk(node.inputs[1]), *walk(node.inputs[2])])))
        append_source(filler, node)
    filling, (rows,) = finish(filler, [filler.values[source]], tokens)
    return Crossed(routine, ids, positional, ends[len(positional) :], span, filling, rows)


def _last_block(plan: Plan) -> Node:
    """What follows it works on each token alone, and so only on those whose logits are wanted."""
    return [step.output for step in plan.steps if isinstance(step.unit, Block | Embedding)][-1]


def emit(
    e: Emitter,
    nodes: Sequence[Node],
    last: Node | None = None,
    recipes: Mapping[str, Callable[[Emitter, Node], Buffer]] = RECIPES,
) -> None:
    """The calls for those of the nodes that have no value yet. After `last`, only the wanted rows go on."""
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for each in node.inputs:
            users[each].append(node)
    gates = {node for node in nodes if node.op in ACTIVATIONS and _only_gates(node, users[node])}
    for node in nodes:
        if node.constant or node in e.values or node in gates:
            continue
        if node.op == "linear":
            _products(e, [each for each in users[node.inputs[0]] if each.op == "linear"])
        elif gate := next((each for each in node.inputs if each in gates), None):
            other = node.inputs[node.inputs[0] is gate]
            e.values[node] = activate(e, e.values[gate.inputs[0]], gate.op, e.values[other])
        else:
            e.values[node] = recipes[node.op](e, node)
        if node in e.hooks:
            e.values[node] = e.hooks[node](e.values[node])
        if node is last:
            e.values[node] = e.call(calls.KeepRows, width(node), e.values[node])


def finish(e: Emitter, ends: list[Buffer], tokens: int) -> tuple[Routine, list[Buffer]]:
    """The routine of the calls so far, and where its inputs and outputs lie."""
    program, widths, slot = allocate(e.calls, ends)
    routine = Routine(program, widths, tuple(e.caches.values()), tuple(e.states), tokens, e.views.precision)
    return routine, [slot[each] for each in ends]


def _only_gates(activation: Node, users: list[Node]) -> bool:
    """Whether the activation is only multiplied by one other buffer, which its kernel can do in the same pass."""
    if len(users) != 1 or users[0].op != "mul":
        return False
    other = users[0].inputs[users[0].inputs[0] is activation]
    return not other.constant and other.shape == activation.shape and other.op not in ACTIVATIONS


def _products(e: Emitter, nodes: list[Node]) -> None:
    """All projections of one input in one call. Those that pick rows of the same stored matrix share its product."""
    x = e.values[nodes[0].inputs[0]]
    if e.fuse and all(node.inputs[1].op == "narrow" for node in nodes):
        return _fused_product(e, x, nodes)
    found = {node: e.views.matrices(node.inputs[1]) for node in nodes}
    batches: dict[Buffer, dict[object, calls.Product]] = defaultdict(dict)
    results = {}
    for node, matrices in found.items():
        (matrix,), (bias, scale) = matrices.items, map(e.views.optional, node.inputs[2:])
        direct = matrices.rows is None and scale is None
        product = calls.Product(e.buffer(matrix.rows), matrix, bias if direct else None)
        product = batches[e.reordered(x, matrices)].setdefault(node if direct else id(matrix), product)
        results[node] = product.out, scale, None if direct else bias
    e.calls += [calls.MatMul(source, tuple(products.values())) for source, products in batches.items()]
    for node, (out, scale, bias) in results.items():
        e.values[node] = e.affine(e.gather(out, found[node].rows), scale, bias)


def _fused_product(e: Emitter, x: Buffer, nodes: list[Node]) -> None:
    """The parts of one fused projection, from a product that reads its matrix and its bias each as a whole."""
    weight, bias = (part and part.inputs[0] for part in nodes[0].inputs[1:3])
    (matrix,) = e.views.matrices(weight).items
    product = calls.Product(e.buffer(matrix.rows), matrix, e.views.optional(bias))
    e.calls.append(calls.MatMul(x, (product,)))
    for node in nodes:
        e.values[node] = e.gather(product.out, OPS["narrow"](np.arange(matrix.rows), **node.inputs[1].attrs))
