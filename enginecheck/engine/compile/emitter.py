"""Collects kernel calls, each with a buffer of its own for its result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from enginecheck.engine import calls
from enginecheck.engine.calls import Buffer, Cache, Call, Floats, State
from enginecheck.engine.compile.views import Matrices, Views
from enginecheck.lowering.caches import cache_key, cache_shape, is_cross, state_size
from enginecheck.program import TracedTensor as Node

Fill = Callable[[NDArray[np.int64], int], NDArray[Any]]
"""The rows of a buffer for some positions, in a sequence that has so many tokens once they are fed."""


class Positional(NamedTuple):
    """A buffer that depends on positions alone, and is filled before each step."""

    buffer: Buffer
    fill: Fill


class Emitter:
    """The calls so far, and the buffer that holds each node's value."""

    def __init__(self, views: Views, fuse: bool = False, whole: bool = False) -> None:
        self.views = views
        self.fuse = fuse  # keep a fused projection whole, so that it has one address
        self.whole = whole  # a step takes whole sequences, so that one cache can serve each layer in turn
        self.calls: list[Call] = []
        self.values: dict[Node, Buffer] = {}
        self.shared: dict[object, Buffer] = {}  # results that are no node's value, and that several nodes use
        self.positional: dict[object, Positional] = {}
        self.caches: dict[object, Cache] = {}
        self.windows: dict[object, int] = {}  # of the caches that may drop old positions, by their keys
        self.states: list[State] = []
        self.hooks: dict[Node, Callable[[Buffer], Buffer]] = {}  # further calls, whose result stands for a node's
        self.spans: dict[Node, Buffer] = {}  # for the attention ops that take one
        self._buffers = 0

    def buffer(self, width: int, integer: bool = False) -> Buffer:
        """A new buffer. `allocation` lets buffers share memory afterwards."""
        self._buffers += 1
        return Buffer(self._buffers - 1, width, integer)

    def call(self, kernel: Callable[..., Call], width: int, *arguments: Any, **options: Any) -> Buffer:
        """Call a kernel, and give its result."""
        out = self.buffer(width, integer=kernel is calls.Route)
        self.calls.append(kernel(out, *arguments, **options))
        return out

    def by_position(self, key: object, width: int, fill: Fill, integer: bool = False) -> Buffer:
        """The buffer that `fill` fills. All layers that ask with one `key` share it."""
        if key not in self.positional:
            self.positional[key] = Positional(self.buffer(width, integer), fill)
        return self.positional[key].buffer

    def cache(self, attention: Node) -> tuple[Cache, bool]:
        """An attention op's cache, and whether this is its first use."""
        key, shape = cache_key(attention), cache_shape(attention, self.views.is_float)
        if self.whole:
            return self.caches.setdefault(shape, Cache(len(self.caches), *shape[:3])), True
        new = key not in self.caches
        cache = Cache(len(self.caches), *shape[:3], is_cross(attention), window=self.windows.get(key, 0))
        return self.caches.setdefault(key, cache), new

    def state(self, node: Node) -> State:
        """A recurrent op's state."""
        self.states.append(State(len(self.states), state_size(node)))
        return self.states[-1]

    def affine(self, x: Buffer, scale: ArrayLike | None = None, shift: ArrayLike | None = None) -> Buffer:
        """x * scale + shift. Either repeats to fill a row."""
        if scale is None and shift is None:
            return x
        return self.call(calls.Affine, x.width, x, row(scale, x.width), row(shift, x.width))

    def gather(self, x: Buffer, index: NDArray[np.integer] | None, runs: int = 1) -> Buffer:
        """The values that `index` picks from each of the equal `runs` of a row."""
        if index is None:
            return x
        whole = (np.arange(runs)[:, None] * (x.width // runs) + index).astype(np.int32).ravel()
        return self.call(calls.Gather, len(whole), (x,), whole)

    def join(self, a: Buffer, b: Buffer, heads: int, shared: bool = False) -> Buffer:
        """Each head of `a` followed by that of `b`, or by all of `b` if that is `shared`."""
        tail = np.arange(b.width) + a.width
        parts = np.arange(a.width).reshape(heads, -1), np.tile(tail, (heads, 1)) if shared else tail.reshape(heads, -1)
        index = np.concatenate(parts, axis=1).astype(np.int32).ravel()
        return self.call(calls.Gather, len(index), (a, b), index)

    def reordered(self, x: Buffer, matrices: Matrices) -> Buffer:
        """`x` in the order of the stored columns."""
        columns = matrices.columns
        return x if columns is None else self.gather(x, np.argsort(columns), x.width // len(columns))

    def bank(self, x: Buffer, ids: Buffer | None, matrices: Matrices, bias: Floats | None = None) -> Buffer:
        """Each pick's product with its matrix of a bank; without `ids`, matrix j serves pick j."""
        items, rows, _ = matrices
        picks = ids.width if ids else len(items)
        x = self.reordered(x, matrices)
        out = self.call(calls.BankMatMul, picks * items[0].rows, x, ids, items, matrices.spread(bias))
        return self.gather(out, rows, picks)


def row(values: ArrayLike | None, width: int) -> Floats | None:
    """Values repeated to fill a row."""
    if values is None:
        return None
    flat = np.asarray(values, np.float32).ravel()
    return flat if len(flat) == width else np.tile(flat, width // len(flat))
