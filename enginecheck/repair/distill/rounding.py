"""Error-compensating rounding of one matrix.

With `moments` = XᵀX of a matrix's inputs X, a row's error e changes its outputs by e @ moments @ e. That is what all of
this lowers: rounding one column at a time while the later ones make up for it (GPTQ), and then, in turns, fitting the
scales to the codes and moving single codes.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from enginecheck.repair.distill.grids import BLOCK, FORMATS, Floats, Grid, blocked, half, inverse, nearest

_TURNS = 2
_FIT_SIZE = 1 << 25  # the most values in the scales' equations at once; rows do not depend on each other
_BAND = 64  # columns whose effect on the others is applied as one matrix product


class Inputs:
    """The second moments of a matrix's inputs, which must be positive definite."""

    def __init__(self, moments: NDArray[np.float64]) -> None:
        self.moments = moments.astype(np.float32)
        # The strongest input is last, and is rounded first, while most others can still make up for it.
        self.order = np.argsort(moments.diagonal(), kind="stable")
        factor = np.linalg.cholesky(moments[np.ix_(self.order, self.order)])
        self.feedback = (factor / factor.diagonal()).T.astype(np.float32, order="C")
        self.importance = np.empty(len(moments), np.float32)  # the cost of an error that has been made up for
        self.importance[self.order] = factor.diagonal() ** 2


def compensated(matrix: Floats, format: str, inputs: Inputs) -> Grid:
    """The grid whose outputs on these inputs are nearest to the matrix's."""
    rows = min(4096, max(256, _FIT_SIZE // (matrix.shape[1] // BLOCK) ** 2))
    parts = []
    for part in np.split(matrix, range(rows, len(matrix), rows)):
        grid = _in_order(part, nearest(part, format, inputs.importance), inputs)
        for _ in range(_TURNS):
            grid = _moved(part, _fitted(part, grid, inputs.moments), inputs.moments)
        parts.append((grid.codes, grid.scales, grid.offsets))
    return Grid(format, *map(np.concatenate, zip(*parts, strict=True)))


def _by_block(grid: Grid) -> tuple[Floats, Floats, Floats]:
    """Scales, their inverses and offsets, as [blocks, rows]."""
    return grid.scales.T.copy(), inverse(grid.scales).T.copy(), grid.offsets.T.copy()


def _in_order(matrix: Floats, grid: Grid, inputs: Inputs) -> Grid:
    kind, (scales, inverses, offsets) = FORMATS[grid.format], _by_block(grid)
    columns = matrix.T[inputs.order]
    errors, codes = np.zeros(columns.shape, np.float32), np.empty(columns.shape, np.int8)
    for stop in range(len(columns), 0, -_BAND):
        start = max(0, stop - _BAND)
        aims = columns[start:stop] + inputs.feedback[start:stop, stop:] @ errors[stop:]
        for at in reversed(range(start, stop)):
            block = inputs.order[at] // BLOCK
            aim = aims[at - start] + inputs.feedback[at, at + 1 : stop] @ errors[at + 1 : stop]
            codes[inputs.order[at]] = code = np.rint((aim - offsets[block]) * inverses[block]).clip(kind.low, kind.high)
            errors[at] = columns[at] - (code * scales[block] + offsets[block])
    return replace(grid, codes=codes.T.copy())


def _fitted(matrix: Floats, grid: Grid, moments: Floats) -> Grid:
    """Each row's best scales for its codes: a small least-squares problem."""
    codes = blocked(grid.codes).astype(np.float32)
    count = codes.shape[1]
    normal = np.zeros((len(codes), count, count))
    for block in range(count):
        start = block * BLOCK
        through = blocked(codes[:, block] @ moments[start : start + BLOCK, start:])
        normal[:, block, block:] = normal[:, block:, block] = np.einsum("rbi,rbi->rb", through, codes[:, block:])
    slopes = np.vecdot(blocked((matrix - grid.values()) @ moments), codes)
    diagonal = np.arange(count)
    normal[:, diagonal, diagonal] = normal[:, diagonal, diagonal] * 1.001 + 1e-20  # a block's codes may all be 0
    change = np.linalg.solve(normal, slopes[..., None].astype(np.float64))[..., 0]
    return replace(grid, scales=half(grid.scales + change.astype(np.float32)))


def _moved(matrix: Floats, grid: Grid, moments: Floats) -> Grid:
    """One pass that sets each code to its best value, given all the others."""
    kind, (scales, inverses, _) = FORMATS[grid.format], _by_block(grid)
    pulls = moments / moments.diagonal()[:, None]
    errors, codes = (matrix - grid.values()).T.copy(), grid.codes.T.astype(np.float32, order="C")
    for block, start in enumerate(range(0, len(codes), BLOCK)):
        aims = pulls[start : start + BLOCK] @ errors
        moves = np.zeros_like(aims)
        for at in range(start, start + BLOCK):
            aim = aims[at - start] - pulls[at, start:at] @ moves[: at - start]
            code = np.rint(codes[at] + aim * inverses[block]).clip(kind.low, kind.high)
            moves[at - start], codes[at] = (code - codes[at]) * scales[block], code
        errors[start : start + BLOCK] -= moves
    return replace(grid, codes=codes.T.astype(np.int8, order="C"))
