"""A tower on its backend."""

from dataclasses import replace

import numpy as np

from enginecheck.engine.backends import choice
from enginecheck.engine.backends.base import Backend, Segment
from enginecheck.engine.calls import Floats
from enginecheck.engine.compile.tower import TowerStage, compile_tower
from enginecheck.engine.compile.views import Views
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.program import TracedTensor as Node
from enginecheck.program.patches import PATCH_OPS, Array, windows


class _Runner:
    """A routine whose buffers grow with the largest picture so far."""

    def __init__(self, stage: TowerStage, backend: str, threads: int | None) -> None:
        self.stage, self._choice = stage, (backend, threads)
        self._backend: Backend | None = None
        self._rows = 0

    def __call__(self, inputs: dict[Node, Array], grid: Array) -> dict[Node, Floats]:
        stage, count = self.stage, len(next(iter(inputs.values())))
        if not self._backend or count > self._rows:
            self.close()
            name, threads = self._choice
            self._backend, self._rows = choice.create(name, replace(stage.routine, tokens=count), threads), count
        backend = self._backend
        for node, buffer in stage.inputs.items():
            backend.array(buffer)[:count] = inputs[node]
        for buffer, fill in stage.tables:
            backend.array(buffer)[:count] = fill(grid, count)
        backend.step([Segment(backend.memory(), 0, count)], "all")
        return {node: np.array(backend.array(buffer)[:count]) for node, buffer in stage.outputs.items()}

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend:
            backend.close()


class TowerRunner:
    """Compiles at the first picture, so that text alone pays nothing. One thread at a time may call it."""

    def __init__(self, plan: Plan, weights: Weights, backend: str, threads: int | None, tapped: bool = False) -> None:
        self._plan, self._weights, self._choice = plan, weights, (backend, threads)
        self._taps = [step.output for step in plan.steps[:-1]] if tapped else []
        self._views = Views(weights)
        self._runners: list[_Runner] = []
        self._grid = next(node for node in plan.graph if node.op == "patch_grid")
        self._window = next((node.attrs["window"] for node in plan.graph if node.attrs.get("window")), None)
        for name in plan.graph.weights:
            weights[name]  # maps its file now: a download may be deleted as soon as it is loaded

    def __call__(self, pixels: Floats) -> list[Floats]:
        """The rows for one picture of [channels, height, width], then any taps."""
        if not self._runners:
            self._runners = [
                _Runner(each, *self._choice) for each in compile_tower(self._plan, self._views, self._taps)
            ]
        by_patch, by_token = self._runners
        grid = PATCH_OPS["patch_grid"](pixels, **self._grid.attrs)
        order = np.argsort(windows(grid, self._window), kind="stable")
        grid = grid[order]

        def prepared(node: Node) -> Array:
            if node.op == "patchify":
                return np.asarray(PATCH_OPS[node.op](pixels, **node.attrs)[order])
            return np.asarray(PATCH_OPS[node.op](grid, *map(self._views.optional, node.inputs[1:]), **node.attrs))

        states = by_patch({node: prepared(node) for node in by_patch.stage.inputs}, grid)
        merged = {
            node: PATCH_OPS[node.op](states[node.inputs[0]], grid, **node.attrs) for node in by_token.stage.inputs
        }
        rows = by_token(merged, grid)[self._plan.graph.output]
        return [rows, *(states[tap][np.argsort(order)] for tap in self._taps)]

    def close(self) -> None:
        """End the backends' threads, and let go of the weights."""
        for runner in self._runners:
            runner.close()
        self._runners, self._views = [], Views(self._weights)
        self._weights.close()
