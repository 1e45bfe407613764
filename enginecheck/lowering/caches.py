"""What a session carries from token to token: the shapes of its KV caches and recurrent states.

The engine allocates by these, and the memory estimate counts by them.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from enginecheck.lowering.admission import is_transposed
from enginecheck.lowering.units.base import leaf
from enginecheck.program import TracedTensor as Node
from enginecheck.program.graph import stored
from enginecheck.program.shapes import volume

IsFloat = Callable[[str], bool]
"""Whether the tensor of this name is stored as plain floats, which can be transposed."""


class CacheShape(NamedTuple):
    """One position of a KV cache."""

    heads: int
    key_size: int
    value_size: int


def caches(nodes: Iterable[Node], is_float: IsFloat) -> list[CacheShape]:
    """The caches of these nodes. Layers that share keys and values share one."""
    found = {cache_key(node): cache_shape(node, is_float) for node in nodes if node.op in ("attend", "latent_attend")}
    return list(found.values())


def cache_key(attention: Node) -> object:
    """Equal for the attention ops that share a cache."""
    return attention.inputs[1:3] if attention.op == "attend" else attention


def cache_shape(attention: Node, is_float: IsFloat) -> CacheShape:
    """The cache of an `attend` or a `latent_attend` op."""
    if attention.op == "attend":
        k, v = attention.inputs[1:3]
        return CacheShape(k.size(-2), k.size(), v.size())
    latent, k_rope, keys, values = attention.inputs[2:]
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
    if node.op == "causal_conv":  # the inputs under all taps but the last
        return volume(node.shape)[0] * int(node.inputs[1].size() - 1)
    if node.op in ("delta_rule", "scan"):  # for each output value, a vector as long as a head of k, or a group of B
        return volume(node.shape)[0] * int(node.inputs[1 if node.op == "delta_rule" else 2].size())
    return 0
