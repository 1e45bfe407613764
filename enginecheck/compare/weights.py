"""How far two checkpoints' weights are apart, each seen through its views. They are streamed, and never held."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from enginecheck.compare.rounding import RUN, Floats, Rounding, disordered, exact, rounding
from enginecheck.engine.calls import Indices
from enginecheck.engine.compile.views import Views
from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.blocks import Rows
from enginecheck.loader.formats.types import FLOATS
from enginecheck.loader.stored import Stored
from enginecheck.loader.weights import Weights
from enginecheck.lowering.units.base import Mismatch, leaf, view
from enginecheck.program import Graph
from enginecheck.program import TracedTensor as Node
from enginecheck.program.graph import stored
from enginecheck.program.interpreter import interpret
from enginecheck.refusals.comparison import TensorError

_VALUES_AT_ONCE = 1 << 20
_MOST_ALLOWED = 0.95  # a matrix of zeros gives 1, and rows that were mixed up 1.4
_ONE_ROW = 3  # how many times its allowance a single row may be off


class Piece(NamedTuple):
    """Some rows. `rounding` is given the other side's values, and whether those are stored as floats."""

    values: Floats
    format: str
    rounding: Callable[[Floats, bool], Rounding]


class WeightReader:
    """One side's weights. `tensors` are by the names that its program has."""

    def __init__(self, weights: Weights, tensors: Mapping[str, TensorInfo]) -> None:
        self.weights, self.tensors, self._views = weights, tensors, Views(weights)

    def name(self, node: Node) -> str:
        """The stored tensor behind a weight; of a bank, its first; of a computed table, its op."""
        return (stored(leaf(node))[0] or (node.op,))[0]

    def is_matrix(self, node: Node) -> bool:
        """Whether its rows can be read where they are stored."""
        if node.rank < 2 or (leaf(node).op == "stack" and node.rank == 2):
            return False
        try:
            return view(node, table=node.op == "narrow" and node.attrs["axis"] == node.rank - 1) is node
        except Mismatch:
            return False

    def matrix(self, node: Node, rows: int, order: Sequence[int] | None = None) -> Iterator[Piece]:
        """The first `rows` of each matrix, taken in `order`, in pieces that depend on the shape alone."""
        items, picked, columns = self._views.matrices(node, keep=False)
        if order:
            picked = np.array(order, np.int32) if picked is None else picked[list(order)]
        for item in items:
            yield from pieces(item, rows, node.size(), picked, columns)

    def term(self, node: Node, order: Sequence[int] | None = None) -> Iterator[Piece]:
        """Any function of weights, whole. Its rounding is how far it moves when they move by theirs."""
        graph, values, moved, formats = Graph(node), {}, {}, set()
        for name in graph.weights:
            item, shape = self.weights[name], self.tensors[name].shape
            flat = item.decode(slice(None))
            own = rounding(item, slice(None), flat, None, False)
            values[name] = flat.reshape(shape)
            moved[name] = (flat + own.typical).reshape(shape)
            formats.add(item.format)
        results = [np.atleast_1d(interpret(graph, each)) for each in (values, moved)]
        here, there = ((each[list(order)] if order else each).reshape(1, -1) for each in results)
        reach = np.abs(there - here) * np.float32(1.05) + exact(here).typical
        bounded = formats.issubset(FLOATS)
        format = max(formats, key=lambda each: (each not in FLOATS, each), default="F32")  # sinusoids have none
        yield Piece(here, format, lambda *_: Rounding(reach, reach if bounded else None, False))


def pieces(
    item: Stored, rows: int, width: int, picked: Indices | None = None, columns: Indices | None = None
) -> Iterator[Piece]:
    """The first `rows` of `item[picked][:, columns]`, which is `width` wide."""

    def rounded(part: Rows, values: Floats, other: Floats, original: bool) -> Rounding:
        if columns is None:
            return rounding(item, part, values, other, original)
        typical, bound, _ = rounding(item, part, values, None, False)
        return Rounding(typical[:, columns], None if bound is None else bound[:, columns], item.format in FLOATS)

    step = max(1, _VALUES_AT_ONCE // width)
    for start in range(0, rows, step):
        run = slice(start, min(start + step, rows))
        part: Rows = run if picked is None else picked[run]
        values = item.decode(part)
        yield Piece(values if columns is None else values[:, columns], item.format, partial(rounded, part, values))
        item.release()


@dataclass
class Distance:
    """Sums over the pieces of B's weight and of `factor` times A's."""

    factor: float = 1.0
    count: int = 0
    size: float = 0.0  # ‖a‖²
    apart: float = 0.0  # ‖b − a‖²
    along: float = 0.0  # a · (b − a)
    explained: list[float] = field(default_factory=lambda: [0.0, 0.0])  # the squared error that each format allows
    values: int = 0  # that moved further than rounding can move one
    rows: int = 0  # the same, for formats that have no bound for one value
    runs: int = 0  # whose values changed places
    quantised: set[str] = field(default_factory=set)  # the formats that are no floats

    def add(self, a: Piece, b: Piece) -> None:
        """Take in the same rows of both sides."""
        factor = np.float32(self.factor)
        want, got = a.values * factor, b.values
        gap = got - want
        by_row = _squares(gap)
        self.count += want.size
        self.size += float(_squares(want).sum())
        self.apart += float(by_row.sum())
        self.along += float(np.einsum("ij,ij->", want, gap, dtype=np.float64))
        floats = a.format in FLOATS, b.format in FLOATS
        self.quantised |= {a.format, b.format}.difference(FLOATS)
        if all(floats) and a.format == b.format and factor == 1:  # the same values round to the same values
            first, second = exact(want), exact(got)
        else:
            first, second = a.rounding(got / factor, floats[1]), b.rounding(want, floats[0])
        allowed = _squares(first.typical) * self.factor**2, _squares(second.typical)
        self.explained = [total + float(more.sum()) for total, more in zip(self.explained, allowed, strict=True)]
        if not by_row.any():
            return
        if first.bound is not None and second.bound is not None:
            self.values += int((np.abs(gap) > first.bound * abs(factor) + second.bound).sum())
        else:
            both = allowed[0] + allowed[1]
            self.rows += int((by_row > _ONE_ROW**2 * np.maximum(both, both.mean())).sum())
        if first.ordered and second.ordered and not all(floats) and want.shape[1] % RUN == 0:
            self.runs += disordered(want, got)

    @property
    def multiple(self) -> float:
        """The factor that brings A's weight nearest to B's."""
        return self.factor * (1 + self.along / self.size) if self.size else self.factor

    def judged(self, a: str, b: str) -> TensorError:
        """The outcome, under the tensors' names."""
        if not math.isfinite(self.apart + self.size):
            return TensorError(a, b, None, 0.0, "values that are not finite")
        error = math.sqrt(self.apart / self.size) if self.size else float(self.apart != 0)
        spread = 1 + 2 / math.sqrt(self.count or 1)  # a mean over few values
        shares = (spread * math.sqrt(each / self.size) if self.size else 0.0 for each in self.explained)
        allowed = math.hypot(*(min(each, _MOST_ALLOWED) for each in shares))
        causes = {
            "": error > allowed,
            f", with {self.values:,} values beyond their own rounding": self.values,
            f", with {self.rows:,} rows beyond their own rounding": self.rows,
            ", with values in another order, which rounding does not cause": self.runs,
        }
        excess = next((f"an error of {error:.2g}{words}" for words, holds in causes.items() if holds), None)
        return TensorError(a, b, error, allowed, excess)


def _squares(values: Floats) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
    sums: np.ndarray[tuple[int], np.dtype[np.float64]] = np.einsum("ij,ij->i", values, values, dtype=np.float64)
    return sums


def distance(pairs: Iterable[tuple[Piece, Piece]], factor: float = 1.0) -> Distance:
    """Over all the pieces."""
    found = Distance(factor)
    with np.errstate(all="ignore"):
        for a, b in pairs:
            found.add(a, b)
    return found


def measure(
    first: Node, second: Node, a: WeightReader, b: WeightReader, factor: float = 1.0, order: Sequence[int] | None = None
) -> Distance:
    """Of two weights in the same place, over the rows that both have. A's are taken in `order`, times `factor`."""
    if a.is_matrix(first) and b.is_matrix(second):
        rows = min(first.size(-2), second.size(-2))
        return distance(zip(a.matrix(first, rows, order), b.matrix(second, rows), strict=True), factor)
    if first.shape != second.shape:
        rows = min(first.size(0), second.size(0))
        return distance(zip(a.term(first, range(rows)), b.term(second, range(rows)), strict=True), factor)
    return distance(zip(a.term(first, order), b.term(second), strict=True), factor)


def ranked(errors: Iterable[TensorError]) -> list[TensorError]:
    """One for each pair of stored tensors, the largest error first. Of a fused tensor, its worst part counts."""

    def size(each: TensorError) -> float:
        return math.inf if each.error is None else each.error

    worst = {(each.a, each.b): each for each in sorted(errors, key=lambda each: (bool(each.excess), size(each)))}
    return sorted(worst.values(), key=lambda each: (-size(each), each.a))
