"""How far two checkpoints' weights are apart, each seen through its views. They are streamed, and never held."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.views import Views
from enginecheck.loader import Progress, TensorInfo
from enginecheck.lowering.units.base import Mismatch, leaf, view
from enginecheck.program import TracedTensor as Node
from enginecheck.program.graph import stored
from enginecheck.refusals.comparison import TensorError

_VALUES_AT_ONCE = 1 << 20
# Well above what rounding to so many bits a value does to trained weights, and below what mixing them up does (1.4).
_ALLOWED = ((24, 1e-5), (12, 5e-3), (7.5, 0.06), (5.4, 0.1), (3.9, 0.3), (2.5, 0.6), (0, 0.95))


class Reader:
    """One side's weights."""

    def __init__(self, views: Views, tensors: Mapping[str, TensorInfo]) -> None:
        self._views, self._tensors = views, tensors

    def name(self, node: Node) -> str:
        """The stored tensor behind a weight; of a bank, its first."""
        return stored(leaf(node))[0][0]

    def rounding(self, node: Node) -> float:
        """The error that its format explains."""
        info = self._tensors[self.name(node)]
        bits = 8 * info.nbytes / math.prod(info.shape)
        return next(allowed for least, allowed in _ALLOWED if bits >= least)

    def pieces(self, node: Node, rows: int | None) -> Iterator[NDArray[np.float32]]:
        """The values in order, in pieces that depend on the shape alone. `rows` cuts a matrix short."""
        if rows is None:
            yield self._views.vector(node).ravel()
            return
        items, picked, columns = self._views.matrices(node, keep=False)
        step = max(1, _VALUES_AT_ONCE // node.size())
        for item in items:
            for start in range(0, rows, step):
                part = slice(start, min(start + step, rows))
                values = item.decode(part if picked is None else picked[part])
                yield values if columns is None else values[:, columns]
                item.release()


def _is_matrix(node: Node) -> bool:
    try:
        return node.rank > 1 and view(node, table=node.op == "narrow" and node.attrs["axis"] == node.rank - 1) is node
    except Mismatch:
        return False


def compare_weights(
    pairs: Iterable[tuple[Node, Node]], a: Reader, b: Reader, progress: Progress | None
) -> list[TensorError]:
    """The error of each pair of stored tensors, the largest first. Of a fused tensor, its worst part counts."""
    pairs = list(pairs)
    worst: dict[tuple[str, str], tuple[float, float]] = {}
    for done, (first, second) in enumerate(pairs, 1):
        rows = min(first.size(-2), second.size(-2)) if _is_matrix(first) and _is_matrix(second) else None
        apart = size = 0.0
        with np.errstate(all="ignore"):
            for pair in zip(a.pieces(first, rows), b.pieces(second, rows), strict=False):
                want, got = (each[: min(map(len, pair))].astype(np.float64).ravel() for each in pair)
                apart, size = apart + float((got - want) @ (got - want)), size + float(want @ want)
        error = math.sqrt(apart / size) if size else float(apart != 0)
        names = a.name(first), b.name(second)
        found = error if math.isfinite(apart + size) else math.inf, a.rounding(first) + b.rounding(second)
        worst[names] = max(worst.get(names, found), found)
        if progress:
            progress("Comparing weights", done, len(pairs))
    ranked = sorted(worst.items(), key=lambda item: -item[1][0])
    return [TensorError(*names, error if error < math.inf else None, allowed) for names, (error, allowed) in ranked]
