"""The reference interpreter: runs any Graph op by op, whether or not a target admits it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from enginecheck.program.graph import Graph, stored
from enginecheck.program.reference import OPS, Array
from enginecheck.program.shapes import Dims, ShapeError
from enginecheck.program.tensor import TracedTensor


class Arrays(Protocol):
    """Arrays by name: a dict, or something that reads each on demand."""

    def __getitem__(self, name: str, /) -> ArrayLike: ...


def interpret(graph: Graph, values: Arrays) -> Array:
    """The graph's output for the given inputs and weights. It computes in float32, or in float64 if they are."""
    return np.asarray(next(value for node, value in steps(graph, values) if node is graph.output))


def steps(graph: Graph, values: Arrays) -> Iterator[tuple[TracedTensor, Array]]:
    """Each node with its value. A weight is fetched when it is needed, and every value dropped after its last use."""
    uses = Counter(each for node in graph.nodes for each in node.inputs)
    indices = {node.inputs[0] for node in graph.nodes if node.op in ("embed", "positions")}
    lengths: dict[str, int] = {}
    live: dict[TracedTensor | None, Any] = {}
    for node in graph.nodes:
        if node.op == "stack":
            names, shape = stored(node)
            value = np.stack([_fetch(values, name, shape, lengths) for name in names])
        elif node.op in ("input", "weight"):
            value = _fetch(values, node.attrs["name"], node.shape, lengths, whole=node in indices)
        else:
            attrs = dict(node.attrs)
            if node.op == "reshape":
                attrs["shape"] = [lengths[dim] if isinstance(dim, str) else dim for dim in node.shape]
            value = OPS[node.op](*(live.get(each) for each in node.inputs), **attrs)
        for each in node.inputs:
            uses[each] -= 1
            if not uses[each]:
                live.pop(each, None)
        live[node] = value
        yield node, value


def _fetch(values: Arrays, name: str, shape: Dims, lengths: dict[str, int], whole: bool = False) -> Array:
    try:
        given = values[name]
    except KeyError:
        raise ValueError(f"the program reads {name!r} of {shape}, and no such value was given") from None
    value = np.asarray(given)
    sizes = zip(shape, value.shape, strict=False)
    wanted = tuple(lengths.setdefault(dim, size) if isinstance(dim, str) else dim for dim, size in sizes)
    if value.ndim != len(shape) or value.shape != wanted:
        raise ShapeError(f"{name!r} was traced as {shape} and given as {value.shape}")
    keep = whole or (value.dtype == np.float64 and isinstance(given, np.ndarray))
    return value if keep else value.astype(np.float32, copy=False)
