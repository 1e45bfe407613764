"""Draws a twin's weights while running its program, each scaled so that its op's output has the wanted size."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from enginecheck.lowering.units.base import leaf
from enginecheck.program import Graph
from enginecheck.program import TracedTensor as Node
from enginecheck.program.graph import stored
from enginecheck.program.reference import OPS, Array
from enginecheck.program.sparse_reference import index_scores
from enginecheck.runtimes.twins.scales import NORMS, head_of, wanted_scales

_DENSE_TOKENS = 48  # enough to measure sizes; only routers and indexers need every token
_BIAS = 0.4  # of the size of the output that it is added to
_ROUTER_TRIES, _ROUTER_NOISE = 40, 1e-3
_INDEX_MARGIN = 1e-4  # between the last key that an indexer picks and the next, as a share of a row's largest score


class WeightSink(Protocol):
    """Where the weights go. Each method returns the values as they will be read back."""

    def matrix(self, name: str, deviation: float) -> Array:
        """Draw a tensor around 0."""

    def put(self, name: str, values: Array) -> Array:
        """Store these values."""

    def read(self, name: str) -> Array | None:
        """A tensor that has been stored."""


def draw_weights(graph: Graph, ids: Sequence[int], store: WeightSink, stream: float, seed: int, tied: bool) -> None:
    """Fill `store` with every weight of `graph` that it lacks. `stream` is the size of the residual stream."""
    routed = any(node.op in ("route", "select") for node in graph)
    _Run(graph, store, wanted_scales(graph, stream, tied), seed, tied).run(ids if routed else ids[:_DENSE_TOKENS])


class _Run:
    def __init__(self, graph: Graph, store: WeightSink, wanted: dict[Node, float], seed: int, tied: bool) -> None:
        self.graph, self.store, self.wanted = graph, store, wanted
        self.random = np.random.default_rng(seed)
        self.live: dict[Node, Array] = {}
        self.last_norm = head_of(graph).inputs[0] if tied else None

    def run(self, ids: Sequence[int]) -> None:
        nodes = [node for node in self.graph if not node.constant]
        uses = Counter(each for node in nodes for each in node.inputs)
        for node in nodes:
            self.live[node] = np.array(ids) if node.op == "input" else self.apply(node, self.operands(node))
            for each in node.inputs:
                uses[each] -= 1
                if not uses[each]:
                    self.live.pop(each, None)

    def apply(self, node: Node, operands: Sequence[Array | None]) -> Array:
        attrs = dict(node.attrs)
        if node.op == "reshape":
            attrs["shape"] = [-1 if isinstance(dim, str) else dim for dim in node.shape]
        return np.asarray(OPS[node.op](*operands, **attrs))

    def operands(self, node: Node) -> list[Array | None]:
        """The op's inputs. The weights among them are drawn now, by the part that they play in it."""
        size, inputs = self.wanted.get(node, 1.0), node.inputs
        x = self.live.get(inputs[0])
        if node.op == "embed":
            return [x, self.matrix(inputs[1], size)]
        if node.op == "linear":
            return self.linear(node)
        if node.op in NORMS:
            # Random signs keep a tied head from predicting the input token with certainty.
            gain = self.vector(inputs[1], 0.6 * size, 1.4 * size, signed=node is self.last_norm)
            return [x, gain, *(self.bias(each, size) for each in inputs[2:])]
        if node.op == "causal_conv":
            return [x, self.matrix(inputs[1], inputs[1].size() ** -0.5), self.bias(inputs[2], size)]
        if node.op == "latent_attend":
            deviation = self.wanted.get(leaf(inputs[4]), 1.0) / _norm(self.live[inputs[2]])
            return [self.matrix(each, deviation) if each.constant else self.live[each] for each in inputs]
        if node.op == "grouped_linear":
            return [x, self.matrix(inputs[1], size * math.sqrt(inputs[1].size(0)) / _norm(self.live[inputs[0]]))]
        if node.op == "route" and inputs[3:]:
            draws = self.random.random((inputs[4].size(0), node.size())).argsort()[:, : inputs[4].size()]
            return [x, None, None, self.live[inputs[3]], self.store.put(inputs[4].attrs["name"], draws)]
        if node.op == "select" and inputs[2]:
            return self.select(node)
        if node.op == "route":
            return self.route(node)
        if node.op == "experts":
            return self.experts(node, size)
        return [self.live[each] if each in self.live else self.other(node, place) for place, each in enumerate(inputs)]

    def other(self, node: Node, place: int) -> Array | None:
        each = node.inputs[place]
        if node.op in ("attend", "compressed_attend"):  # sinks, which must rival the largest scores
            return self.vector(each, 2.0, 5.0)
        if node.op == "rope":
            return self.vector(each, 1.0, 4.0)
        is_rate = node.op == "mul" and any(other.op == "softplus" for other in node.inputs)
        if is_rate or (node.op, place) == ("scan", 4):  # slow enough a decay for a state to carry
            return self.vector(each, -0.5, -0.01)
        return self.bias(each, 1.0) if node.op in ("add", "compress") else self.vector(each, 0.85, 1.15)

    def linear(self, node: Node, again: bool = False) -> list[Array | None]:
        x, size = self.live[node.inputs[0]], self.wanted.get(node, 1.0)
        scale = self.vector(node.inputs[3], 0.6, 1.4)
        deviation = size / (_norm(x) * (1 if scale is None else _rms(scale)))
        self.router_input = node, x
        return [x, self.matrix(node.inputs[1], deviation, again), self.bias(node.inputs[2], size), scale]

    def route(self, node: Node) -> list[Array | None]:
        """Draw the router again until no token's choice is a near tie, which rounding could decide either way."""
        router, routing = node.inputs[0], node.attrs["routing"]
        reach = 0.15 if routing.scoring == "sigmoid" else 0.4 / node.size()
        rest = [self.vector(node.inputs[1], -reach, reach), self.vector(node.inputs[2], 0.6, 1.4)]
        logits, (last, x) = self.live[router], self.router_input
        for attempt in range(_ROUTER_TRIES if last is router else 0):
            noise = self.random.choice([-1, 1], (16, *logits.shape)) * _ROUTER_NOISE * 0.9**attempt
            chosen = self.apply(node, [np.concatenate(([logits], logits + noise, logits - noise)), *rest]) != 0
            if (chosen == chosen[0]).all():
                break
            self.live[router.inputs[0]] = self.live.get(router.inputs[0], x)
            logits = self.apply(router, self.linear(router, again=True))
        return [logits, *rest]

    def select(self, node: Node) -> list[Array | None]:
        """The same for an indexer, by the weights of its heads."""
        (q, k, weights), (last, x), top = (self.live[each] for each in node.inputs), self.router_input, node.size()
        for attempt in range(_ROUTER_TRIES if last is node.inputs[2] else 0):
            scores = -np.sort(-index_scores(q, k, weights, node.attrs["ratio"]))
            scores = scores[np.isfinite(scores).sum(1) > top, : top + 1]
            margin = _INDEX_MARGIN * 0.9**attempt * np.abs(scores).max(1, initial=0)
            if not scores.size or (scores[:, -2] - scores[:, -1] > margin).all():
                break
            self.live.setdefault(last.inputs[0], x)
            weights = self.apply(last, self.linear(last, again=True))
        return [q, k, weights]

    def experts(self, node: Node, size: float) -> list[Array | None]:
        x, weights = (self.live[each] for each in node.inputs[:2])
        gate, up, down, *biases = node.inputs[2:8]
        inner = (node.attrs["limit"] or 2) / 2
        # The size of an expert's activations, from one expert that is one value wide.
        sample, unit = self.random.normal(0, inner, (256, 2)), np.eye(2)[:, None, None]
        banks = (unit[0] if gate else None, unit[1], np.ones((1, 2, 1)), None, None, None)
        activations = _rms(self.apply(node, [sample, np.resize(weights.max(-1), (256, 1)), *banks]))
        deviation = size / (activations * math.sqrt(down.size()) * _norm(weights) / _rms(weights.max(-1)))
        matrices = [
            self.matrix(gate, inner / _norm(x)),
            self.matrix(up, inner / _norm(x)),
            self.matrix(down, deviation),
        ]
        factors = [self.vector(each, 0.5, 1.5) for each in node.inputs[8:]]
        return [x, weights, *matrices, *map(self.bias, biases, (inner, inner, size)), *factors]

    def matrix(self, node: Node | None, deviation: float, again: bool = False) -> Array | None:
        return None if node is None else self.constant(node, lambda name, _: self.store.matrix(name, deviation), again)

    def bias(self, node: Node | None, size: float) -> Array | None:
        return self.vector(node, -_BIAS * size * math.sqrt(3), _BIAS * size * math.sqrt(3))

    def vector(self, node: Node | None, low: float, high: float, signed: bool = False) -> Array | None:
        """A term whose values are uniform in a range, whatever is done to the stored tensor to get it."""

        def draw(name: str, shape: Any) -> Array:
            values = self.random.uniform(low, high, shape) * (self.random.choice([-1, 1], shape) if signed else 1)
            return self.store.put(name, _as_stored(node, values))

        return None if node is None else self.constant(node, draw)

    def constant(self, node: Node, draw: Callable[[str, Any], Array], again: bool = False) -> Array:
        if node.op not in ("weight", "stack"):
            return self.apply(node, [self.constant(each, draw, again) for each in node.inputs])
        names, shape = stored(node)
        found = [None if again else self.store.read(name) for name in names]
        values = [draw(name, shape) if each is None else each for name, each in zip(names, found, strict=True)]
        return np.stack(values) if node.op == "stack" else values[0]


def _as_stored(node: Node | None, values: Array) -> Array:
    """Undo the elementwise ops between a stored tensor and its use, such as Gemma's 1 + gain or Mamba's -exp(A_log)."""
    while node and node.inputs:
        if node.op == "shift":
            values = values - node.attrs["amount"]
        elif node.op == "scale":
            values = values / (node.attrs["factor"] or 1)
        elif node.op == "neg":
            values = -values
        elif node.op == "exp":
            values = np.log(values)
        node = node.inputs[0]
    return values


def _rms(values: Array) -> float:
    return math.sqrt(float(np.square(values).mean())) or 1.0


def _norm(rows: Array) -> float:
    """The typical length of a row."""
    return _rms(rows) * math.sqrt(rows.shape[-1])
