"""Cross-attention. Its caches lie among a session's others, and a routine of their own fills them."""

from enginecheck.engine import calls
from enginecheck.engine.calls import Buffer
from enginecheck.engine.compile.emitter import Emitter
from enginecheck.program import TracedTensor as Node
from enginecheck.program.task import SOURCE


def on_source(node: Node) -> bool:
    """Whether the node has a row for each of the encoder's, and not for each of the decoder's tokens."""
    return node.shape[:1] == (SOURCE,)


def attend_across(e: Emitter, node: Node) -> Buffer:
    """A decoder's queries over a cache that is already filled."""
    q = e.values[node.inputs[0]]
    options = {"span": e.spans[node], "cross": True}
    return e.call(calls.Attend, q.width, q, None, None, e.cache(node)[0], node.size(-2), node.attrs["scale"], **options)


def append_source(e: Emitter, node: Node) -> None:
    """Attend is the kernel that appends. With a window of 1 its result, which nothing reads, costs next to nothing."""
    k, v = (e.values[each] for each in node.inputs[1:3])
    e.call(calls.Attend, v.width, k, k, v, e.cache(node)[0], node.size(-2), 1.0, window=1)
