"""What a session carries from token to token: the shapes of its KV caches and recurrent states.

The engine allocates by these, and the memory estimate counts by them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from enginecheck.lowering.admission import is_transposed
from enginecheck.lowering.units.base import Unit, leaf
from enginecheck.lowering.units.kimi_delta import KimiDelta
from enginecheck.lowering.units.recurrent import Convolved, DeltaNet, Mamba2, ShortConv
from enginecheck.lowering.units.scans import LightningAttention, Mamba1
from enginecheck.program import TracedTensor as Node
from enginecheck.program.graph import stored
from enginecheck.program.shapes import volume
from enginecheck.program.task import SOURCE

IsFloat = Callable[[str], bool]
"""Whether the tensor of this name is stored as plain floats, which can be transposed."""


class CacheShape(NamedTuple):
    """One entry of a KV cache, which has one for each `ratio` positions."""

    heads: int
    key_size: int
    value_size: int
    ratio: int = 1


def caches(nodes: Iterable[Node], is_float: IsFloat) -> list[CacheShape]:
    """The caches of these nodes. Layers that share keys and values share one."""
    found: dict[object, list[CacheShape]] = {}
    for node in nodes:
        if node.op in ("select", "sparse_attend", "compressed_attend") or has_picks(node):
            found[node] = entry_caches(node, is_float)
        elif node.op in ("attend", "latent_attend"):
            found[cache_key(node)] = [cache_shape(node, is_float)]
    return [shape for shapes in found.values() for shape in shapes]


def has_picks(node: Node) -> bool:
    """Whether it is latent attention to the keys that an indexer picks."""
    return node.op == "latent_attend" and len(node.inputs) > 6


def entry_caches(node: Node, is_float: IsFloat) -> list[CacheShape]:
    """The caches of an indexer, or of sparse or compressed attention. A value that is part of its key takes no room."""
    if node.op == "sparse_attend":
        return [cache_shape(node, is_float)]
    if node.op == "latent_attend":
        shape = cache_shape(node, is_float)
        return [shape._replace(value_size=0) if is_absorbed(node, is_float) else shape]
    entries = CacheShape(1, node.inputs[1].size(), 0, node.attrs["ratio"])
    if node.op == "select":
        return [entries]
    return [entries._replace(ratio=1), *([entries] if node.inputs[2] else [])]


def is_cross(node: Node) -> bool:
    """Whether it is attention to an encoder's output, so that its cache has that length."""
    return node.op == "attend" and node.inputs[1].shape[0] == SOURCE


def cache_key(attention: Node) -> object:
    """Equal for the attention ops that share a cache."""
    return attention.inputs[1:3] if attention.op == "attend" else attention


def windows(nodes: Iterable[Node]) -> dict[object, int]:
    """By `cache_key`, how far the ops that read a cache look back, for the caches that no op reads whole.

    Of compressed attention's two caches, it is that of the recent positions.
    """
    reaches: dict[object, list[int]] = defaultdict(list)
    for node in nodes:
        if node.op in ("attend", "latent_attend", "compressed_attend") and not has_picks(node):
            mask = node.attrs["mask"]
            reaches[cache_key(node)].append(min(filter(None, (mask.window, mask.chunk)), default=0) * mask.causal)
    return {key: max(each) for key, each in reaches.items() if all(each)}


def sliding_caches(nodes: Sequence[Node], is_float: IsFloat) -> list[CacheShape]:
    """Those of `caches` that have `windows`."""
    sliding = windows(nodes)
    return list({key: caches([node], is_float)[0] for node in nodes if (key := cache_key(node)) in sliding}.values())


def cache_shape(attention: Node, is_float: IsFloat) -> CacheShape:
    """The cache of an `attend`, `sparse_attend` or `latent_attend` op."""
    if attention.op != "latent_attend":
        k, v = attention.inputs[1:3]
        return CacheShape(k.size(-2), k.size(), v.size())
    latent, k_rope, keys, values = attention.inputs[2:6]
    if is_absorbed(attention, is_float):
        return CacheShape(1, latent.size() + k_rope.size(), latent.size())
    return CacheShape(attention.size(-2), keys.size(1) + k_rope.size(), values.size(1))


def is_absorbed(attention: Node, is_float: IsFloat) -> bool:
    """Whether a `latent_attend` op applies its key matrix to the queries, and so caches only the latent.

    That needs the matrix transposed. A quantised one cannot be, unless it is stored so.
    """
    keys = attention.inputs[4]
    return is_transposed(keys) or all(map(is_float, stored(leaf(keys))[0]))


def state_size(node: Node) -> int:
    """The floats in a recurrent op's state, and 0 for any other op."""
    if node.op in ("compress", "run_mean"):  # a running softmax in each column
        return 3 * int(node.inputs[0].size())
    if node.op == "causal_conv":  # the inputs under all taps but the last
        return volume(node.shape)[0] * int(node.inputs[1].size() - 1)
    if node.op in ("delta_rule", "scan"):  # for each output value, a vector as long as a head of k, or a group of B
        return volume(node.shape)[0] * int(node.inputs[1 if node.op == "delta_rule" else 2].size())
    return 0


class Attended(NamedTuple):
    """The cache of one attention layer, before any engine's choices.

    In latent attention the heads are expanded from `rank` values, and share `rope` of their keys' values.
    """

    heads: int
    key_size: int
    value_size: int
    window: int | None = None
    chunk: int | None = None
    rank: int = 0
    rope: int = 0

    def values(self, absorbed: bool = True) -> int:
        """For one position. An engine that has `absorbed` the matrices of latent attention keeps the latent alone."""
        return self.rank + self.rope if self.rank and absorbed else self.heads * (self.key_size + self.value_size)


class StateShape(NamedTuple):
    """The values that one recurrent layer carries. `grouped` of its convolution's belong to Mamba-2's `groups`."""

    convolution: int
    recurrent: int = 0
    grouped: int = 0
    groups: int = 1


def attended(nodes: Iterable[Node]) -> list[Attended]:
    """A cache for each causal attention op. Layers that share keys and values share one."""
    found: dict[object, Attended] = {}
    for node in nodes:
        if node.op in ("attend", "latent_attend") and (mask := node.attrs["mask"]).causal:
            rank, rope = (node.inputs[2].size(), node.inputs[3].size()) if node.op == "latent_attend" else (0, 0)
            heads = node.size(-2) if rank else node.inputs[1].size(-2)
            layer = Attended(heads, node.inputs[0].size() + rope, node.size(), mask.window, mask.chunk, rank, rope)
            found.setdefault(cache_key(node), layer)
        elif node.op == "sparse_attend":
            found[node] = Attended(node.inputs[1].size(-2), node.inputs[1].size(), node.size())
        elif node.op == "compressed_attend":
            found[node] = Attended(1, node.size(), 0, node.attrs["mask"].window)
            if entries := node.inputs[2]:  # each position counts for its share of an entry
                found[entries] = Attended(1, -(-node.size() // node.attrs["ratio"]), 0)
    return list(found.values())


def states(units: Iterable[Unit]) -> list[StateShape]:
    """The state of each recurrent unit."""
    found = []
    for unit in units:
        if isinstance(unit, ShortConv):
            found.append(StateShape(unit.x.width * (unit.taps.size() - 1)))
        elif isinstance(unit, DeltaNet | KimiDelta):
            found.append(StateShape(_history(unit.q, unit.k, unit.v), unit.v.projection.width * unit.k.size))
        elif isinstance(unit, Mamba2):
            grouped, recurrent = _history(unit.b, unit.c), unit.x.projection.width * unit.b.size
            found.append(StateShape(_history(unit.x) + grouped, recurrent, grouped, unit.b.count))
        elif isinstance(unit, Mamba1):
            found.append(StateShape(_history(unit.x), unit.x.projection.width * unit.b.projection.width))
        elif isinstance(unit, LightningAttention):
            found.append(StateShape(0, unit.v.width * unit.k.width // unit.count))
    return found


def _history(*inputs: Convolved) -> int:
    return sum(each.projection.width * (each.taps.size() - 1) for each in inputs)
