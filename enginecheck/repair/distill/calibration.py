"""Rounding a whole model, one site after another.

The float model and the rounded one run side by side on the same windows, and wait at each site. Its matrices are
rounded so that, from the rounded model's inputs, they give the float model's outputs. So each also makes up for a part
of the errors before it.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.program import TracedTensor
from enginecheck.program.reference import Array
from enginecheck.repair.distill.grids import Floats, Grid, half, inverse, nearest
from enginecheck.repair.distill.models import Network, Overlay, stream
from enginecheck.repair.distill.rounding import Inputs, compensated
from enginecheck.repair.distill.settings import DistillError
from enginecheck.repair.distill.sites import Site, sites
from enginecheck.repair.distill.windows import Ids

_LOUDEST = 4  # times the median token's power; a first token's can be 100,000 times it, and would drown the others
_DAMPING = 0.08
_BALANCE = 0.2  # 0.25 is the optimum if a block's step follows its RMS, and 0 is none


@dataclass
class Rounded:
    """The matrices so far. The columns of one that has `factors` were multiplied by them before it was rounded."""

    grids: dict[str, Grid] = field(default_factory=dict)
    factors: dict[str, Floats] = field(default_factory=dict)

    def values(self, name: str, model: Network) -> Floats:
        """What stands for one of the model's weights."""
        values = self.grids[name].values() / self.factors.get(name, np.float32(1))
        return values.reshape(np.shape(model.weights[name]))


class _Run:
    """One model on one window."""

    def __init__(self, model: Network, ids: Ids, kept: set[TracedTensor | None]) -> None:
        self._steps, self._kept = stream(model, ids=ids), kept
        self._values: dict[TracedTensor | None, Array] = {}

    def reach(self, site: Site) -> tuple[Array, Array | None]:
        """Go on to a site, and return its input and residual."""
        for node, value in self._steps:
            if node is site.input:
                return value, self._values.pop(site.residual, None)
            if node in self._kept:
                self._values[node] = value
        raise LookupError(f"the run has passed {site.names[0]}")


def round_model(model: Network, formats: Mapping[str, str], windows: Ids, rounded: Rounded) -> Iterator[None]:
    """Fill `rounded`, pausing after each site. What it already has is kept."""
    places = sites(model.graph, formats)
    placed = {name for site in places for name in site.names}
    round_rest(model, {name: format for name, format in formats.items() if name not in placed}, rounded)
    yield
    if len(rounded.grids) == len(formats):
        return
    current = {name: rounded.values(name, model) for name in formats if name not in placed}
    student, kept = Network(model.graph, Overlay(model.weights, current)), {site.residual for site in places}
    runs = [(_Run(model, ids, kept), _Run(student, ids, kept)) for ids in windows]
    for site in places:
        seen = ((*original.reach(site), *changed.reach(site)) for original, changed in runs)
        if site.names[0] in rounded.grids:
            deque(seen, maxlen=0)
        else:
            matrices = [np.asarray(model.weights[name]) for name in site.names]
            aim, moments = _least_squares_target(np.concatenate(matrices), seen, site)
            factors = _factors(aim, moments) if site.producers else np.ones(len(moments), np.float32)
            inputs = Inputs(moments / factors / factors[:, None])
            parts = np.split(aim * factors, np.cumsum([len(each) for each in matrices[:-1]], dtype=int))
            grids = {
                name: compensated(part, formats[name], inputs) for name, part in zip(site.names, parts, strict=True)
            }
            rounded.factors |= dict.fromkeys(site.names if site.producers else (), factors)
            rounded.grids |= grids
        current |= {name: rounded.values(name, model) for name in site.names}
        yield


def round_rest(model: Network, formats: Mapping[str, str], rounded: Rounded) -> None:
    """Round what is not yet rounded, without looking at any text."""
    for name, format in formats.items():
        if name not in rounded.grids:
            tensor = np.asarray(model.weights[name])
            rounded.grids[name] = nearest(tensor.reshape(-1, tensor.shape[-1]), format)


def _least_squares_target(
    matrix: Floats, seen: Iterable[tuple[Any, ...]], site: Site
) -> tuple[Floats, NDArray[np.float64]]:
    """The matrix that comes nearest to the float model's outputs, and the damped moments of its inputs."""
    size, tokens = matrix.shape[1], 0
    moments = np.zeros((size, size), np.float32)
    drift = np.zeros((size, len(matrix) if site.residual else size), np.float32)
    for want, wanted_residual, x, residual in seen:
        missing = want - x if residual is None else (want - x) @ matrix.T + (wanted_residual - residual)
        x, missing = x.reshape(-1, size), missing.reshape(-1, missing.shape[-1])
        power = np.vecdot(x, x)[:, None]
        weights = np.sqrt(np.minimum(1, _LOUDEST * np.median(power) * inverse(power)))
        x = x * weights
        moments += x.T @ x
        drift += x.T @ (missing * weights)
        tokens += len(x)
    if not (np.isfinite(moments).all() and np.isfinite(drift).all()):
        raise DistillError(f"the inputs of {site.names[0]} are not finite on this text")
    # The fewer tokens there are for each column, the more of what they show is chance.
    powers = moments.diagonal().astype(np.float64)
    damped = moments + np.diag(
        (_DAMPING + size / tokens) * (powers + np.median(powers)) / 2 + 1e-6 * powers.mean() + 1e-12
    )
    change = np.linalg.solve(damped, drift).T.astype(np.float32)
    return matrix + (change if site.residual else matrix @ change), damped


def _factors(matrix: Floats, moments: NDArray[np.float64]) -> Floats:
    """Enlarge the columns whose errors cost most, so that they get a finer share of their blocks' grids."""
    squares = matrix * matrix
    sizes = (squares * inverse(squares.mean(1, keepdims=True))).mean(0)
    factors = (Inputs(moments).importance / (sizes + 1e-6)) ** _BALANCE
    return np.asarray((factors / np.median(factors)).clip(1 / 8, 8), np.float32)


def folded(model: Network, formats: Mapping[str, str], rounded: Rounded) -> tuple[dict[str, Grid], dict[str, Floats]]:
    """The grids and the changed float weights, with each site's factors folded into its input's producers."""
    grids, floats = dict(rounded.grids), {}
    for site in sites(model.graph, formats):
        if (factors := rounded.factors.get(site.names[0])) is not None:
            for name in site.producers:
                if grid := grids.get(name):
                    scales, offsets = (half(each / factors[:, None]) for each in (grid.scales, grid.offsets))
                    grids[name] = replace(grid, scales=scales, offsets=offsets)
                else:
                    floats[name] = np.asarray(model.weights[name]) / factors
    return grids, floats
