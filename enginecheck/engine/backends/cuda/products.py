"""Launches the calls that read stored weights."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from enginecheck.engine import calls
from enginecheck.engine.backends.cuda.formats import DEVICE_FORMATS, module_of, row_bytes
from enginecheck.engine.backends.cuda.launcher import Launcher, ceil, threads_for
from enginecheck.engine.backends.cuda.placement import aligned
from enginecheck.engine.backends.cuda.source import BAND, TILE, WARP
from enginecheck.engine.backends.readers import weights
from enginecheck.loader.stored import Stored

FEW = 16  # up to this many tokens our kernels multiply by the stored weights; beyond, cuBLAS does
BUSY = 8  # from this many picks a matrix, on average, a bank's picks are sorted by matrix
WIDENED_BYTES = 256 << 20  # the most weights that are held as float32 at once
PARTS = 3  # the products in one launch
THREADS = 128


class Operands(NamedTuple):
    """A matrix, with the addresses of its bias and its result."""

    matrix: Stored
    bias: int
    out: int


def scratch_bytes(call: calls.Call, tokens: int) -> int:
    """Widened weights or inputs in BF16, and before them a bank's order, inputs and results."""
    if tokens <= FEW or not isinstance(call, calls.MatMul | calls.BankMatMul):
        return 0
    widened = max((4 * _widened_rows(each) * each.columns for each in weights(call) if each.format != "F32"), default=0)
    if isinstance(call, calls.MatMul):
        return max(widened, 2 * tokens * call.x.width)
    return max(widened, 2 * tokens * picks_of(call) * call.bank[0].columns) + sum(_sorted_sizes(call, tokens))


def picks_of(call: calls.BankMatMul) -> int:
    return call.out.width // call.bank[0].rows


def lookup(to: Launcher, call: calls.Lookup, rows: int) -> None:
    _expand(to, to.workspace[call.out], call.table, 0, rows, to.workspace[call.ids])


def matmul(to: Launcher, call: calls.MatMul, rows: int) -> None:
    group = [Operands(each.matrix, to.placement[each.bias], to.workspace[each.out]) for each in call.products]
    _multiply(to, group, to.workspace[call.x], rows, to.workspace.scratch)


def bank_matmul(to: Launcher, call: calls.BankMatMul, rows: int) -> None:
    picks, height, columns = picks_of(call), call.bank[0].rows, call.bank[0].columns
    sharing = picks * columns // call.x.width  # the picks that one input serves
    if rows > FEW and rows * picks >= BUSY * len(call.bank):
        _by_member(to, call, rows, sharing)
        return
    buffers = (to.workspace[call.out], to.workspace[call.x], to.workspace[call.ids])
    for module in dict.fromkeys(map(module_of, call.bank)):
        threads = threads_for(columns // DEVICE_FORMATS[module].unit, THREADS)
        values = (*buffers, to.placement.members(call.bank, module), to.placement[call.bias], height, columns)
        grid, floats = (ceil(height, BAND), rows * picks), BAND * threads // WARP
        to.device.launch(module, "multiply_picks", grid, threads, *values, picks, sharing, floats=floats)


def _by_member(to: Launcher, call: calls.BankMatMul, rows: int, sharing: int) -> None:
    """Read the ids on the host, and give each matrix all of its inputs at once."""
    picks, height, columns = picks_of(call), call.bank[0].rows, call.bank[0].columns
    if call.ids:
        to.device.download(to.mirrors[call.ids][:rows], to.workspace[call.ids])
    to.device.wait()  # also for the last copy out of `orders`
    ids = to.mirrors[call.ids][:rows].ravel() if call.ids else np.tile(np.arange(picks), rows)
    order = np.argsort(ids, kind="stable")
    orders = np.concatenate([order // sharing, np.argsort(order)], out=to.orders[: 2 * len(ids)])
    sizes, index = _sorted_sizes(call, rows), to.workspace.scratch
    inputs, results, widened = (index + sum(sizes[:count]) for count in (1, 2, 3))
    to.device.upload(index, orders)
    to.across("take_rows", len(ids), columns, inputs, call.x, index, columns)
    first = 0
    for member, count in enumerate(np.bincount(ids).tolist()):
        if count:
            bias = 0 if call.bias is None else to.placement[call.bias] + 4 * member * height
            operands = Operands(call.bank[member], bias, results + 4 * first * height)
            _multiply(to, [operands], inputs + 4 * first * columns, count, widened)
            first += count
    to.across("take_rows", len(ids), height, call.out, results, index + 8 * len(ids), height)


def _sorted_sizes(call: calls.BankMatMul, tokens: int) -> list[int]:
    return [aligned(tokens * picks_of(call) * size) for size in (16, 4 * call.bank[0].columns, 4 * call.bank[0].rows)]


def _multiply(to: Launcher, group: Sequence[Operands], x: int, tokens: int, scratch: int) -> None:
    if tokens > FEW:
        for operands in group:
            _by_cublas(to, operands, x, tokens, scratch)
        return
    by_module = defaultdict(list)
    for matrix, bias, out in group:
        by_module[module_of(matrix)].append((to.placement[matrix], bias, out, matrix.rows))
    columns = group[0].matrix.columns
    name, tile = ("multiply_one", 1) if tokens == 1 else ("multiply_few", TILE)
    for module, parts in by_module.items():
        threads = threads_for(columns // DEVICE_FORMATS[module].unit, THREADS)
        parts += [(0, 0, 0, 0)] * (-len(parts) % PARTS)
        for first in range(0, len(parts), PARTS):
            some = parts[first : first + PARTS]
            grid = (sum(ceil(rows, BAND) for *_, rows in some) * ceil(tokens, tile),)
            floats = BAND * tile * threads // WARP
            to.device.launch(module, name, grid, threads, *some, x, columns, tokens, floats=floats)


def _by_cublas(to: Launcher, operands: Operands, x: int, tokens: int, scratch: int) -> None:
    matrix, bias, out = operands
    if matrix.format == "F32":
        to.device.multiply(out, matrix.rows, x, to.placement[matrix], tokens, matrix.rows, matrix.columns)
    elif matrix.format == "BF16" and to.tensor_cores:
        to.across("round_bf16", tokens, matrix.columns, scratch, x, matrix.columns)
        to.device.multiply(out, matrix.rows, scratch, to.placement[matrix], tokens, matrix.rows, matrix.columns, "BF16")
    else:
        factors = "TF32" if to.tensor_cores else "F32"  # TF32 has the digits of float16
        for first in range(0, matrix.rows, _widened_rows(matrix)):
            count = min(_widened_rows(matrix), matrix.rows - first)
            _expand(to, scratch, matrix, first, count)
            to.device.multiply(out + 4 * first, matrix.rows, x, scratch, tokens, count, matrix.columns, factors)
    if bias:
        to.across("affine", tokens, matrix.rows, out, out, None, bias, matrix.rows)


def _widened_rows(matrix: Stored) -> int:
    return min(matrix.rows, max(1, WIDENED_BYTES // (4 * matrix.columns)))


def _expand(to: Launcher, out: int, matrix: Stored, first: int, count: int, ids: int = 0) -> None:
    module = module_of(matrix)
    units = matrix.columns // DEVICE_FORMATS[module].unit
    threads = threads_for(units)
    values = (out, to.placement[matrix] + first * row_bytes(matrix), ids, matrix.rows - first, matrix.columns)
    to.device.launch(module, "expand", (count, ceil(units, threads)), threads, *values)
