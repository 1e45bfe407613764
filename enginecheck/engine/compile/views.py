"""From a program's weight nodes to what kernels read: stored matrices as they lie, and small float32 vectors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.calls import Floats, Indices
from enginecheck.loader.formats.blocks import Blocks
from enginecheck.loader.formats.types import FLOATS
from enginecheck.loader.stored import Stored
from enginecheck.loader.weights import Weights
from enginecheck.lowering.admission import is_transposed
from enginecheck.lowering.units.base import leaf
from enginecheck.program import Graph, TracedTensor
from enginecheck.program.graph import stored
from enginecheck.program.interpreter import interpret
from enginecheck.program.reference import OPS


class Matrices(NamedTuple):
    """A matrix or a bank, whose view is `item[rows][:, columns]` for each of `items`. None is all, in order.

    A view that is no run of whole rows is applied to a product's input or output, which costs next to nothing and
    leaves the weights mapped.
    """

    items: tuple[Stored, ...]
    rows: Indices | None
    columns: Indices | None

    def spread(self, bias: Floats | None) -> Floats | None:
        """A bank's bias, moved to the stored rows that it belongs to."""
        if bias is None or self.rows is None:
            return bias
        whole = np.zeros((len(self.items), self.items[0].rows), np.float32)
        whole[:, self.rows] = bias
        return whole


class Views:
    """Resolves each weight node once, so that views of the same stored rows are the same objects."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self.precision = weights, weights.precision
        self._stored: dict[tuple[TracedTensor, int], tuple[Stored, ...]] = {}
        self._copies: dict[TracedTensor, tuple[Stored, ...]] = {}  # transposed whole
        self._vectors: dict[TracedTensor, Floats] = {}

    def __getitem__(self, name: str) -> Floats:
        return self._weights.array(name)

    def vector(self, node: TracedTensor) -> Floats:
        """The value of a small constant."""
        if node not in self._vectors:
            value = self[node.attrs["name"]] if node.op == "weight" else interpret(Graph(node), self)
            self._vectors[node] = np.array(value, np.float32, order="C")
        return self._vectors[node]

    def computed(self, node: TracedTensor) -> Floats:
        """The value of a constant, which is not kept."""
        return np.asarray(interpret(Graph(node), self), np.float32)

    def optional(self, node: TracedTensor | None) -> Floats | None:
        """The value of a small constant that may be absent."""
        return self.vector(node) if node else None

    def flattened(self, node: TracedTensor) -> Stored:
        """A stored tensor as a matrix with one row for each entry of its first axis."""
        whole = self._weights[node.attrs["name"]]
        raw = whole.decode(slice(None)).view(np.uint8) if whole.raw is None else whole.raw
        columns = whole.rows * whole.columns // node.size(0)
        return Blocks("F32" if whole.raw is None else whole.format, raw.reshape(node.size(0), -1), columns)

    def is_float(self, name: str) -> bool:
        """Whether a tensor is stored as plain floats, which can be transposed."""
        return self._weights[name].format in FLOATS

    def matrices(self, node: TracedTensor, keep: bool = True) -> Matrices:
        """A view that the lowering has accepted. A transposed copy serves later views too, if it is to be kept."""
        if node.op == "weight":  # most are, and loading waits for this
            return Matrices(self._items(node, node.size(0) if node.rank == 3 else 1), None, None)
        if node.op == "sinusoids":
            return Matrices((Blocks("F32", self.vector(node).view(np.uint8), node.size()),), None, None)
        if node.op == "reshape" and leaf(node).op == "weight" and node.size() > leaf(node).size():  # a convolution
            return Matrices((self.flattened(node.inputs[0]),), None, None)
        chain = [node]
        while chain[-1].inputs:
            chain.append(chain[-1].inputs[0])
        base = chain.pop()
        if chain and chain[-1].op == "reshape":
            base = chain.pop()
        axes = [np.arange(base.size(axis), dtype=np.int32) for axis in (-2, -1)]
        for step in reversed(chain):
            if step.op == "transpose":
                axes.reverse()
            else:
                axis = step.attrs["axis"] - step.rank
                axes[axis] = OPS[step.op](axes[axis], **{**step.attrs, "axis": 0})
        rows, columns = axes
        items = self._items(leaf(base), base.size(0) if base.rank == 3 else 1)
        if is_transposed(node):
            if len(columns) < base.size(-2) or not keep:
                items, columns = _cut(items, columns)
                items = tuple(map(_transposed, items))
            else:
                items = self._copies[base] = self._copies.get(base) or tuple(map(_transposed, items))
        items, rows = _cut(items, rows)
        return Matrices(items, _unless_all(rows, items[0].rows), _unless_all(columns, items[0].columns))

    def _items(self, node: TracedTensor, count: int) -> tuple[Stored, ...]:
        if (node, count) not in self._stored:
            items = [self._weights[name] for name in stored(node)[0]]
            if len(items) > count:
                items = [_fused(items)]
            elif len(items) < count:
                rows = items[0].rows // count
                items = [items[0].narrow(index * rows, rows) for index in range(count)]
            self._stored[node, count] = tuple(items)
        return self._stored[node, count]


def _cut(items: tuple[Stored, ...], rows: Indices) -> tuple[tuple[Stored, ...], Indices]:
    """The items without the rows around a run, and that run's new numbers."""
    if _is_run(rows) and len(rows) < items[0].rows:
        return tuple(item.narrow(int(rows[0]), len(rows)) for item in items), rows - rows[0]
    return items, rows


def _fused(items: list[Stored]) -> Stored:
    """One matrix of the items' rows. It has their format, unless they differ in it or are stored in parts."""
    raws = [item.raw for item in items if item.raw is not None and item.format == items[0].format]
    if len(raws) == len(items):
        fused = Blocks(items[0].format, np.concatenate(raws), items[0].columns)
    else:
        fused = Blocks(
            "F32", np.concatenate([item.decode(slice(None)) for item in items]).view(np.uint8), items[0].columns
        )
    for item in items:
        item.release()
    return fused


def _transposed(item: Stored) -> Stored:
    copy = item.transposed()
    item.release()
    return copy


def _is_run(index: NDArray[np.int32]) -> bool:
    return bool((index[1:] - index[:-1] == 1).all())


def _unless_all(index: Indices, size: int) -> Indices | None:
    return None if len(index) == size and _is_run(index) else np.ascontiguousarray(index)
