"""The kernels that read stored weights."""

import numpy as np

from enginecheck.engine.backends.numpy.step import NumpyStep
from enginecheck.engine.calls import BankMatMul, Floats, Lookup, MatMul
from enginecheck.loader.stored import Stored

DECODED_VALUES = 1 << 19  # the most weights that are held as float32 at once


def multiply(out: Floats, x: Floats, matrix: Stored, bias: Floats | None) -> None:
    stride = max(1, DECODED_VALUES // matrix.columns)
    for first in range(0, matrix.rows, stride):
        rows = slice(first, min(first + stride, matrix.rows))
        out[:, rows] = x @ matrix.decode(rows).T
    if bias is not None:
        out += bias


def lookup(call: Lookup, step: NumpyStep) -> None:
    step[call.out][:] = call.table.decode(step[call.ids][:, 0])


def matmul(call: MatMul, step: NumpyStep) -> None:
    for product in call.products:
        multiply(step[product.out], step[call.x], product.matrix, product.bias)


def bank_matmul(call: BankMatMul, step: NumpyStep) -> None:
    rows, columns = call.bank[0].rows, call.bank[0].columns
    picks = call.out.width // rows
    out = step.split(call.out, picks)
    x = np.broadcast_to(step.split(call.x, call.x.width // columns), (step.rows, picks, columns))
    ids = np.broadcast_to(np.arange(picks), (step.rows, picks)) if call.ids is None else step[call.ids]
    for member in np.unique(ids):
        chosen = ids == member
        result = np.empty((np.count_nonzero(chosen), rows), np.float32)
        bias = None if call.bias is None else call.bias.reshape(-1, rows)[member]
        multiply(result, x[chosen], call.bank[member], bias)
        out[chosen] = result
