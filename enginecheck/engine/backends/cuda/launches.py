"""Launches each kind of call. The arguments are in the order of the kernels' parameters."""

from enginecheck.engine import calls
from enginecheck.engine.backends.cuda import products, sparse
from enginecheck.engine.backends.cuda.launcher import Launcher, ceil, threads_for
from enginecheck.engine.backends.cuda.sessions import padded
from enginecheck.engine.backends.cuda.source import ACTIVATIONS, WARP
from enginecheck.engine.backends.cuda.sparse import FARTHEST, HEADS
from enginecheck.engine.backends.cuda.workspace import StepShape
from enginecheck.engine.sparse_calls import SparseCall

SHARED_FLOATS = 12 << 10  # what every device gives a block without being asked
MOST_THREADS = 512  # for a block that reduces a row
WARPS_A_PROCESSOR = 16  # attention is split along the positions until there are this many
MOST_SPLITS = 64


def launch(to: Launcher, call: calls.Call, rows: int, shape: StepShape) -> None:
    """Queue the kernels that give `rows` rows of the call's result."""
    if isinstance(call, SparseCall):
        sparse.launch(to, call, rows, shape)
        return
    match call:
        case calls.Lookup():
            products.lookup(to, call, rows)
        case calls.MatMul():
            products.matmul(to, call, rows)
        case calls.BankMatMul():
            products.bank_matmul(to, call, rows)
        case calls.Attend():
            _attend(to, call, shape)
        case calls.Convolve() | calls.DeltaRule() | calls.Scan():
            _recur(to, call, shape)
        case calls.Normalize(out, x, size, eps, centered, gain, bias):
            runs = x.width // size
            _reduce(to, "normalize", rows * runs, size, out, x, gain, bias, size, runs, eps, centered)
        case calls.Softmax(out, x):
            _reduce(to, "softmax", rows, x.width, out, x, x.width)
        case calls.RoundInt8(out, x):
            _reduce(to, "round_int8", rows, x.width, out, x, x.width)
        case calls.Route(out, scores, bias, groups, keep, top):
            values = (out, scores, bias, scores.width, out.width, groups, keep, top)
            to.launch("route", (rows,), threads_for(scores.width), *values, floats=shared_floats(call))
        case _:
            name, *arguments = _by_value(call, shape)
            to.across(str(name), rows, call.out.width, call.out, *arguments, call.out.width)


def _by_value(call: calls.Call, shape: StepShape) -> tuple[object, ...]:
    """The kernel that takes a thread for each result, and its arguments between `out` and `width`."""
    match call:
        case calls.Activate(_, x, function, a, b, times):
            return "activate", x, times, ACTIVATIONS.index(function), a, b
        case calls.Xielu(_, x, positive, negative, beta, eps):
            return "xielu", x, positive, negative, beta, eps
        case calls.Combine(_, x, y, op):
            return "combine", x, y, y.width, op == "add"
        case calls.Affine(_, x, scale, shift):
            return "affine", x, scale, shift
        case calls.Gather(_, sources, index):
            return "gather", sources[0], sources[-1], sources[0].width, sources[-1].width, index
        case calls.Rotate(_, x, table, size, adjacent):
            return "rotate", x, table, table.width // 2, size, adjacent
        case calls.Pick(_, x, ids, normalize, eps):
            return "pick", x, ids, x.width, normalize, eps
        case calls.SparseMix(_, x, ids, reach):
            return "sparse_mix", x, ids, x.width, reach
        case calls.Mix(out, x, weights):
            return "mix", x, weights, x.width // out.width
        case calls.KeepRows(_, x):
            return "take_rows", x, shape.kept_table
    raise NotImplementedError(f"the cuda backend has no kernel for {type(call).__name__}")


def shared_floats(call: calls.Call) -> int:
    """The least shared memory that a block of the call takes, where that grows with the model."""
    if isinstance(call, calls.Route):
        return 2 * (call.scores.width + call.groups)
    return padded(call.cache) + WARP if isinstance(call, calls.Attend) else 0


def scratch_bytes(call: calls.Call, tokens: int, processors: int) -> int:
    if isinstance(call, calls.Attend):
        # Rounding the number of splits up at most doubles the warps.
        return 4 * 2 * WARPS_A_PROCESSOR * processors * (call.cache.value_size + 2)
    if isinstance(call, SparseCall):
        return sparse.scratch_bytes(call, tokens)
    return products.scratch_bytes(call, tokens)


def _reduce(to: Launcher, name: str, blocks: int, size: int, *values: object) -> None:
    threads = threads_for(ceil(size, 4), MOST_THREADS)
    to.launch(name, (blocks,), threads, *values, floats=threads // WARP)


def _attend(to: Launcher, call: calls.Attend, shape: StepShape) -> None:
    cache, rows, offset = call.cache, shape.rows, to.layout.caches[call.cache.index]
    sizes = (cache.heads, cache.key_size, cache.value_size, cache in to.layout.halved)
    if call.k:
        to.across("append", rows, cache.heads * padded(cache), shape.table, call.k, call.v, offset, *sizes)
    splits = min(MOST_SPLITS, ceil(WARPS_A_PROCESSOR * to.device.processors, rows * call.heads))
    warps = min(HEADS, call.heads, SHARED_FLOATS // shared_floats(call))
    out = call.out if splits == 1 else to.workspace.scratch
    reach = (min(call.window, FARTHEST), min(call.chunk, FARTHEST), call.causal)
    values = (out, call.q, shape.table, call.span, call.sinks, call.slopes, offset, call.heads, *sizes, *reach)
    grid, floats = (rows, ceil(call.heads, warps), splits), warps * shared_floats(call)
    by_row = call.query_bias or call.key_bias
    terms = (call.bias, call.query_bias, call.key_bias, by_row.width // call.heads if by_row else 0)
    scores = (call.scale, call.softcap, call.buckets, call.reach, *terms, call.cross)
    to.launch("attend", grid, warps * WARP, *values, *scores, floats=floats)
    if splits > 1:
        threads = threads_for(cache.value_size)
        floats = threads // WARP + splits
        to.launch("merge", (rows * call.heads,), threads, call.out, out, splits, cache.value_size, floats=floats)


def _recur(to: Launcher, call: calls.Convolve | calls.DeltaRule | calls.Scan, shape: StepShape) -> None:
    state, width = (shape.segment_table, to.layout.states[call.state.index]), call.out.width
    match call:
        case calls.Convolve(out, x, taps, bias):
            to.across("convolve", shape.segments, width, out, x, taps, bias, *state, len(taps), width)
        case calls.DeltaRule(out, q, k, v, decay, beta, heads):
            sizes = (beta.width, heads, k.width // heads, decay.width > beta.width, width)
            to.across("delta_rule", shape.segments, WARP * width, out, q, k, v, decay, beta, *state, *sizes)
        case calls.Scan(out, x, dt, b, c, a, d, groups):
            sizes = (dt.width, groups, b.width // groups, call.by_column, width)
            to.across("scan", shape.segments, WARP * width, out, x, dt, b, c, a, d, *state, *sizes)
