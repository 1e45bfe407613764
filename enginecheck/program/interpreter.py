"""The reference interpreter: runs any Graph op by op, whether or not a target admits it."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from enginecheck.program.gradients import gradients, without_rule
from enginecheck.program.graph import Graph, stored
from enginecheck.program.reference import OPS, Array
from enginecheck.program.shapes import Dims, ShapeError
from enginecheck.program.tape import Tape, TapeAction
from enginecheck.program.tensor import TracedTensor


class Arrays(Protocol):
    """Arrays by name: a dict, or something that reads each on demand."""

    def __getitem__(self, name: str, /) -> ArrayLike: ...


def interpret(graph: Graph, values: Arrays, tape: Tape | None = None) -> Array:
    """The graph's output for the given inputs and weights. It computes in float32, or in float64 if they are.

    A `tape` is given what `backward` needs. An op that has no gradient raises ValueError before any value is read.
    """
    return np.asarray(deque(steps(graph, values, tape), maxlen=1)[0][1])


def steps(
    graph: Graph, values: Arrays, tape: Tape | None = None, ops: Mapping[str, Callable[..., Any]] = OPS
) -> Iterator[tuple[TracedTensor, Array]]:
    """Each node with its value. A weight is fetched when it is needed, and every value dropped after its last use."""
    uses = Counter(each for node in graph.nodes for each in node.inputs)
    indices = {node.inputs[0] for node in graph.nodes if node.op in ("embed", "positions")}
    taped = set() if tape is None else _taped(graph, tape.only, indices)
    lengths: dict[str, int] = {}
    live: dict[TracedTensor | None, Any] = {}
    for node in graph.nodes:
        inputs, attrs = [live.get(each) for each in node.inputs], dict(node.attrs)
        if node.op == "stack":
            names, shape = stored(node)
            value = np.stack([_fetch(values, name, shape, lengths) for name in names])
        elif node.op in ("input", "weight"):
            value = _fetch(values, attrs["name"], node.shape, lengths, whole=node in indices)
        else:
            if node.op == "reshape":
                attrs["shape"] = [lengths[dim] if isinstance(dim, str) else dim for dim in node.shape]
            value = ops[node.op](*inputs, **attrs)
            # An op may bring in a length of its own, as cutting an image into patches does.
            lengths |= {
                dim: size for dim, size in zip(node.shape, np.shape(value), strict=True) if isinstance(dim, str)
            }
        if tape is not None and node in taped:
            if node.inputs:
                wanted = [each in taped for each in node.inputs]
                tape.push(TapeAction(node, node.inputs, partial(gradients, node.op, wanted, value, inputs, attrs)))
            else:
                tape.push(TapeAction(node, _names(node), list if node.op == "stack" else lambda grad: [grad]))
        if tape is not None and node is graph.output:
            tape.push(TapeAction(node, [node], partial(_like_output, value)))
        del inputs
        for each in node.inputs:
            uses[each] -= 1
            if not uses[each]:
                live.pop(each, None)
        live[node] = value
        yield node, value


def _names(node: TracedTensor) -> tuple[str, ...]:
    return (node.attrs["name"],) if node.op == "input" else stored(node)[0]


def _taped(graph: Graph, only: frozenset[str] | None, indices: set[TracedTensor]) -> set[TracedTensor]:
    """The nodes through which a wanted gradient flows."""
    if only is not None and (absent := only - graph.inputs.keys() - graph.weights.keys()):
        raise ValueError(f"the program has no input or weight {min(absent)!r}")
    taped: set[TracedTensor] = set()
    for node in graph.nodes:
        wanted = any(only is None or name in only for name in _names(node))
        if node not in indices and (wanted or not taped.isdisjoint(node.inputs)):
            taped.add(node)
    if missing := without_rule(taped):
        raise ValueError(f"there is no gradient rule for {', '.join(missing)}")
    return taped


def _like_output(output: Array, grad: Array) -> list[Array]:
    """The caller's gradient in the output's type. One of another shape would broadcast into wrong answers."""
    if grad.shape != output.shape:
        raise ShapeError(f"the output is {output.shape}, and its gradient was given as {grad.shape}")
    return [grad.astype(output.dtype, copy=False)]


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
