"""What is trained. Each trained weight has a change, which starts at 0 and is measured in the weight's own size."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from enginecheck.repair.distill.grids import FORMATS, Floats, Grid, blocked
from enginecheck.repair.distill.models import Network, Overlay

Changes = Mapping[str, Floats]


class _Trained(Protocol):
    def zero(self) -> Floats: ...

    def values(self, change: Floats) -> Floats: ...

    def gradient(self, grad: Floats) -> Floats: ...


class _Float:
    """Every value moves."""

    def __init__(self, start: Floats) -> None:
        size = np.float32(abs(start).mean() or 0.02)  # a bias may be all zeros
        self._start, self._size = start, size if start.ndim > 1 else (abs(start) + size) / 2

    def zero(self) -> Floats:
        return np.zeros(self._start.shape, np.float32)

    def values(self, change: Floats) -> Floats:
        return self._start + change * self._size

    def gradient(self, grad: Floats) -> Floats:
        return grad * self._size


class _Scales(NamedTuple):
    """The codes stay. Each block is stretched about its middle, and moved if it has an offset."""

    start: Grid
    shape: tuple[int, ...]

    def zero(self) -> Floats:
        return np.zeros((1 + FORMATS[self.start.format].offset, *self.start.scales.shape), np.float32)

    def grid(self, change: Floats) -> Grid:
        scales, offsets = self.start.scales, self.start.offsets
        if len(change) > 1:
            offsets = offsets + scales * (change[1] * 4 - change[0] * 7.5)
        return replace(self.start, scales=scales * (1 + change[0]), offsets=offsets)

    def values(self, change: Floats) -> Floats:
        return self.grid(change).values().reshape(self.shape)

    def gradient(self, grad: Floats) -> Floats:
        grad = blocked(grad.reshape(self.start.codes.shape))
        stretch = np.einsum("rbi,rbi->rb", grad, blocked(self.start.codes).astype(np.float32))
        if not FORMATS[self.start.format].offset:
            return np.asarray(stretch[None] * self.start.scales)
        total = grad.sum(-1)
        return np.asarray(np.stack((stretch - total * 7.5, total * 4)) * self.start.scales)


class Student:
    """With `grids`, their scales and the model's vectors are trained; without, all its weights."""

    def __init__(self, model: Network, grids: Mapping[str, Grid], floats: Mapping[str, Floats]) -> None:
        self._graph, self._grids = model.graph, grids
        # Beside 4-bit matrices, an 8-bit one has nothing to win that is worth its gradient.
        coarse = {name: grid for name, grid in grids.items() if grid.format != "Q8_0"} or grids
        self._scales = {name: _Scales(grid, np.shape(model.weights[name])) for name, grid in coarse.items()}
        fixed = {name: grids[name].values().reshape(np.shape(model.weights[name])) for name in grids.keys() - coarse}
        self._fixed = Overlay(model.weights, fixed)
        # A small change to a rope's frequency is a large one at positions that training does not reach.
        divisors = {node.inputs[1].attrs.get("name") for node in model.graph if node.op == "rope" and node.inputs[1]}
        self._floats = {
            name: _Float(np.asarray(floats[name] if name in floats else model.weights[name]))
            for name, shape in model.graph.weights.items()
            if name not in grids and name not in divisors and (len(shape) == 1 or not grids)
        }
        self.trained: dict[str, _Trained] = {**self._scales, **self._floats}

    def model(self, changes: Changes) -> Network:
        """The model as it would be written, with its scales rounded to float16."""
        values = {name: each.values(changes[name]) for name, each in self.trained.items()}
        return Network(self._graph, Overlay(self._fixed, values))

    def blocks(self, changes: Changes) -> dict[str, np.typing.NDArray[np.uint8]]:
        """The ggml blocks of each quantised tensor."""
        grids = {**self._grids, **{name: each.grid(changes[name]) for name, each in self._scales.items()}}
        return {name: grid.packed() for name, grid in grids.items()}

    def floats(self, changes: Changes) -> dict[str, Floats]:
        """The float weights that are trained."""
        return {name: each.values(changes[name]) for name, each in self._floats.items()}
