"""Blocks as the gguf package reads them, and their error beside its own rounding."""

import numpy as np
import pytest

from enginecheck.repair.distill import FORMATS, DistillError, quantize
from enginecheck.repair.distill.grids import nearest
from enginecheck.repair.distill.rounding import Inputs, compensated
from tests.repair.distill.models import plainly_rounded, read_back

pytestmark = [pytest.mark.parametrize("format", FORMATS), pytest.mark.filterwarnings("error")]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_gguf_reads_the_values_that_training_sees(format):
    grid = nearest(normal(9, 96), format)
    assert (read_back(grid.packed(), format) == grid.values()).all()


def test_the_search_beats_plain_rounding(format):
    bank = normal(3, 800, 96)
    ours, plain = (
        np.square(each - bank).sum()
        for each in (read_back(quantize(bank, format), format), plainly_rounded(bank, format))
    )
    assert ours < 0.93 * plain


def test_compensation_halves_the_error_of_the_outputs(format):
    matrix, x = normal(40, 160), normal(1000, 30, seed=1) @ normal(30, 160, seed=2) + normal(1000, 160, seed=3)
    ours = read_back(compensated(matrix, format, Inputs(np.float64(x.T @ x))).packed(), format)
    ours, plain = (np.square(x @ (each - matrix).T).sum() for each in (ours, plainly_rounded(matrix, format)))
    assert ours < 0.3 * plain


def test_odd_blocks(format):
    matrix = np.stack([np.zeros(64), np.full(64, -0.75), np.eye(64)[3], np.full(64, 1e-40), np.full(64, 1e9)])
    matrix = matrix.astype(np.float32)
    for blocks in (quantize(matrix, format), compensated(matrix, format, Inputs(np.eye(64))).packed()):
        values = read_back(blocks, format)
        assert np.isfinite(values).all()
        assert abs(values[:4] - matrix[:4]).max() < 1e-3


def test_what_cannot_be_rounded(format):
    with pytest.raises(DistillError, match="multiple of 32"):
        quantize(normal(4, 48), format)
    with pytest.raises(DistillError, match="not finite"):
        quantize(np.full((1, 32), np.nan, np.float32), format)
