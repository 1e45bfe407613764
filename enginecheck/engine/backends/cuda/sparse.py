"""Launches the calls of sparse_calls.py."""

from enginecheck.engine.backends.cuda.launcher import Launcher, ceil, threads_for
from enginecheck.engine.backends.cuda.source import WARP
from enginecheck.engine.backends.cuda.workspace import StepShape
from enginecheck.engine.calls import Buffer, Cache
from enginecheck.engine.sparse_calls import Compress, LookupIds, MixStreams, Select, Sinkhorn, SparseAttend, SparseCall

HEADS = 4  # in a block of attention
FARTHEST = (1 << 31) - 1  # a window may be of any length


def launch(to: Launcher, call: SparseCall, rows: int, shape: StepShape) -> None:
    """Queue the kernels that give `rows` rows of the call's result."""
    match call:
        case Select(out, q, weights, k, cache):
            offset, chunk = _append(to, cache, k, shape), _chunk(call)
            values = (out, q, weights, shape.table, to.workspace.scratch, offset, cache.ratio)
            to.launch("select_entries", (rows,), threads_for(chunk), *values, weights.width, k.width, out.width, chunk)
        case SparseAttend():
            _attend(to, call, shape)
        case Compress(out, x, gates, bias, ratio, state):
            tables = (shape.table, shape.segment_table, to.layout.states[state.index])
            sizes = (ratio, x.width // out.width, out.width)
            to.across("compress", shape.segments, out.width, out, x, gates, bias, *tables, *sizes)
        case Sinkhorn(out, x, size, iterations, eps):
            to.across("sinkhorn", rows, 1, out, x, size, iterations, eps)
        case MixStreams(out, x, weights, y, gates):
            to.across("mix_streams", rows, out.width, out, x, weights, y, gates, gates.width, out.width)
        case LookupIds(out, ids, table):
            to.across("lookup_ids", rows, out.width, out, ids, table, out.width)


def scratch_bytes(call: SparseCall, tokens: int) -> int:
    return 16 * tokens * (call.out.width + _chunk(call)) if isinstance(call, Select) else 0


def _chunk(call: Select) -> int:
    """Ranking takes the square of the picks plus this many new entries, which costs least if they are equal."""
    return max(call.out.width, WARP)


def _append(to: Launcher, cache: Cache | None, rows: Buffer | None, shape: StepShape) -> int:
    """Gives the cache's offset in a page."""
    if not (cache and rows):
        return 0
    offset = to.layout.caches[cache.index]
    to.across("append_entries", shape.rows, rows.width, shape.table, rows, offset, cache.ratio, rows.width)
    return offset


def _attend(to: Launcher, call: SparseAttend, shape: StepShape) -> None:
    cache = next(each for each in (call.cache, call.recent_cache) if each)
    offsets = (_append(to, call.cache, call.entries, shape), _append(to, call.recent_cache, call.recent, shape))
    seen = (call.cache.ratio if call.cache else 0, min(call.window, FARTHEST) if call.recent else 0)
    picks = (call.picks.width if call.picks else 0, call.group)
    sizes = (call.heads, cache.heads, cache.key_size, cache.value_size, call.out.width // call.heads)
    values = (call.out, call.q, shape.table, call.picks, call.sinks, *offsets, *seen, *picks, *sizes, call.scale)
    warps = min(HEADS, call.heads)
    to.launch("sparse_attend", (shape.rows, ceil(call.heads, warps)), warps * WARP, *values, floats=warps * WARP)
