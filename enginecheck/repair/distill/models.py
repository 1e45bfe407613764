"""Running a model on token ids, and measuring one against another."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from enginecheck.compare.metrics import agreement, kl_divergence
from enginecheck.program import Graph, TracedTensor, Tracer
from enginecheck.program.gradients import sigmoid, without_rule
from enginecheck.program.gradients_attention import bands, grouped, ungrouped
from enginecheck.program.interpreter import Arrays, steps
from enginecheck.program.reference import OPS, Array
from enginecheck.program.tape import Tape
from enginecheck.repair.distill.settings import DistillError
from enginecheck.repair.distill.windows import Ids


@dataclass(frozen=True)
class Network:
    """A language model's graph, whose input is "ids", and its weights by the graph's names."""

    graph: Graph
    weights: Arrays


class Score(NamedTuple):
    """KL(teacher ‖ student) in nats a token, and the share of the tokens after which both favour the same one."""

    kl: float
    agreement: float
    tokens: int


def _attend(q: Array, k: Array, v: Array, sinks: Array | None, **attrs: Any) -> Array:
    q, k, v = (grouped(each, k.shape[-2]) for each in (q, k, v))
    return ungrouped(np.concatenate([band.weights @ v[..., band.keys, :] for band in bands(q, k, sinks, **attrs)], -2))


# The reference's plain forms of these two would take a third of the time.
_OPS: dict[str, Callable[..., Any]] = {**OPS, "attend": _attend, "silu": lambda x: x * sigmoid(x)}


class Overlay:
    """Weights, with some values added or replaced."""

    def __init__(self, weights: Arrays, others: Mapping[str, Array]) -> None:
        self._weights, self._others = weights, others

    def __getitem__(self, name: str) -> Any:
        return self._others[name] if name in self._others else self._weights[name]


def stream(model: Network, tape: Tape | None = None, **inputs: Array) -> Iterator[tuple[TracedTensor, Array]]:
    """Each node with its value. A weight is looked up only when its node is reached."""
    return steps(model.graph, Overlay(model.weights, inputs), tape, _OPS)


def run(model: Network, tape: Tape | None = None, **inputs: Array) -> Array:
    """The model's output."""
    return deque(stream(model, tape, **inputs), maxlen=1)[0][1]


def require_gradients(graph: Graph) -> None:
    """Raise, naming each op of the graph that has no gradient."""
    if missing := without_rule(graph):
        raise DistillError(f"this model cannot be distilled: there is no gradient rule for {', '.join(missing)}")


class Teacher:
    """A model that remembers what goes into its head for each window, which is far smaller than the logits."""

    def __init__(self, model: Network) -> None:
        cut = next((node for node in reversed(model.graph.nodes) if node.op == "linear"), model.graph.output)
        cut = cut.inputs[0] if cut.op == "linear" else cut
        tracer = Tracer()
        copies: dict[TracedTensor | None, Any] = {None: None, cut: tracer.input("hidden", cut.shape)}
        for node in model.graph:
            if node is not cut:
                copies[node] = tracer.node(node.op, *(copies[each] for each in node.inputs), **node.attrs)
        self._body = Network(Graph(cut), model.weights)
        self._head = Network(Graph(copies[model.graph.output]), model.weights)
        self._hidden: dict[bytes, Array] = {}

    def logits(self, ids: Ids) -> Array:
        """[len(ids), vocabulary]."""
        key = ids.tobytes()
        if key not in self._hidden:
            self._hidden[key] = run(self._body, ids=ids)
        return run(self._head, ids=ids, hidden=self._hidden[key])

    def measure(self, student: Network, sequences: Iterable[Ids]) -> Score:
        """How far the student is, over all positions of all the sequences."""
        parts = [compare(self.logits(ids), run(student, ids=ids)) for ids in sequences]
        if not parts:
            raise DistillError("there is no text to compare the models on")
        tokens = [part.tokens for part in parts]
        kl, same = np.average([part[:2] for part in parts], 0, tokens)
        return Score(float(kl), float(same), sum(tokens))


def compare(want: Array, got: Array, grad: Array | None = None) -> Score:
    """The divergence of two sets of logits. `grad`, which may be `got`, is set to the gradient of `kl` by `got`."""
    if want.shape != got.shape:
        raise DistillError(f"the teacher has {want.shape[-1]:,} tokens and the student {got.shape[-1]:,}")
    same = agreement(want, got)  # before `got` is overwritten
    return Score(kl_divergence(want, got, got.dtype, grad), same, len(want))


def divergence(teacher: Network, student: Network, sequences: Iterable[Sequence[int]]) -> Score:
    """How far the student is from the teacher on these sequences of ids. Neither needs gradients."""
    return Teacher(teacher).measure(student, (np.array(ids, np.int64) for ids in sequences if len(ids)))
