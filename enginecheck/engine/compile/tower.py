"""A tower's Plan -> two Routines: one with a row for each patch, and one with a row for each token.

NumPy cuts the picture up before the first, and merges the patches between the two.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from enginecheck.engine import calls
from enginecheck.engine.calls import Buffer, Cache, Routine
from enginecheck.engine.compile.compiler import emit, finish
from enginecheck.engine.compile.emitter import Emitter, Positional
from enginecheck.engine.compile.recipes import RECIPES, width
from enginecheck.engine.compile.views import Views
from enginecheck.lowering import Plan
from enginecheck.program import TracedTensor as Node
from enginecheck.program.patches import Array, axial_rotations, paired, windows

_ON_HOST = ("patchify", "patch_positions", "merge_patches")


class TowerStage(NamedTuple):
    """A routine, with the buffer of each node that NumPy computes for it or reads from it."""

    routine: Routine
    inputs: dict[Node, Buffer]
    tables: tuple[Positional, ...]  # each is filled from the patches' grid
    outputs: dict[Node, Buffer]


def compile_tower(plan: Plan, views: Views, taps: Sequence[Node] = ()) -> tuple[TowerStage, TowerStage]:
    """The routines' `tokens` are left for the caller to set. The first also gives the `taps`."""
    nodes = [node for node in plan.graph if not node.constant and node.op not in ("input", "patch_grid")]
    patches, tokens = ([node for node in nodes if node.shape[0] == rows] for rows in ("patches", "tokens"))
    merged = [node.inputs[0] for node in tokens if node.op == "merge_patches"]
    return _stage(patches, [*dict.fromkeys((*merged, *taps))], views), _stage(tokens, [plan.graph.output], views)


def _stage(nodes: list[Node], outputs: list[Node], views: Views) -> TowerStage:
    e = Emitter(views)
    inputs = [node for node in nodes if node.op in _ON_HOST]
    e.values.update({node: e.buffer(width(node)) for node in inputs})
    for node in nodes:
        if node.op == "linear" and node.inputs[0].op == "patchify":  # its matrix may be stored as a convolution's
            weight = node.inputs[1].inputs[0] if node.inputs[1].op == "reshape" else node.inputs[1]
            product = calls.Product(e.buffer(width(node)), views.flattened(weight), views.optional(node.inputs[2]))
            e.calls.append(calls.MatMul(e.values[node.inputs[0]], (product,)))
            e.values[node] = product.out
    emit(e, nodes, recipes=_RECIPES)
    tables = list(e.positional.values())
    buffers = [*(e.values[node] for node in (*inputs, *outputs)), *(each.buffer for each in tables)]
    routine, placed = finish(e, buffers, tokens=0)
    ends = iter(placed)
    taken, given = ({node: next(ends) for node in each} for each in (inputs, outputs))
    return TowerStage(routine, taken, tuple(Positional(next(ends), each.fill) for each in tables), given)


def _axial_rope(e: Emitter, node: Node) -> Buffer:
    size, heads, theta, layout = node.size(), node.size(-2), node.attrs["theta"], node.attrs["layout"]
    table = e.by_position((size, theta, layout), size, lambda grid, _: axial_rotations(grid, size, theta, layout))
    order = paired(size, layout) if layout == "by-axis" else None  # the kernel has the other layouts' pairs
    x = e.gather(e.values[node.inputs[0]], order, heads)
    rotated = e.call(calls.Rotate, x.width, x, table, size, layout == "adjacent")
    return e.gather(rotated, None if order is None else np.argsort(order), heads)


def _spans(grid: Array, window: int) -> Array:
    """The patches come window by window."""
    numbers = windows(grid, window)
    return np.stack([np.searchsorted(numbers, numbers), np.searchsorted(numbers, numbers, side="right") - 1], axis=1)


def _patch_attend(e: Emitter, node: Node) -> Buffer:
    (q, k, v), window = node.inputs[:3], node.attrs["window"]
    shape = (k.size(-2), k.size(), v.size())
    cache = e.caches.setdefault(shape, Cache(len(e.caches), *shape))  # each layer overwrites the one before
    span = e.by_position(window, 2, lambda grid, _: _spans(grid, window), integer=True) if window else None
    buffers = (e.values[each] for each in (q, k, v))
    return e.call(calls.Attend, width(node), *buffers, cache, q.size(-2), node.attrs["scale"], causal=False, span=span)


def _clip(e: Emitter, node: Node) -> Buffer:
    low, high = (e.views.vector(each).item() for each in node.inputs[1:])
    return e.call(calls.Activate, width(node), e.values[node.inputs[0]], "clamp", low, high)


_RECIPES: dict[str, Callable[[Emitter, Node], Buffer]] = {
    **RECIPES,
    "axial_rope": _axial_rope,
    "patch_attend": _patch_attend,
    "clip": _clip,
    "concat": lambda e, node: e.join(e.values[node.inputs[0]], e.values[node.inputs[1]], 1),
}
