"""Give a program that multiplies its batch as [batch * tokens, size] its batch axes back."""

from enginecheck.program.graph import Graph
from enginecheck.program.shapes import ACTIVATIONS, Dims, volume
from enginecheck.program.tensor import TracedTensor as Node

_EACH_VALUE = {*ACTIVATIONS, "add", "sub", "mul", "div", "scale", "shift", "neg", "exp", "softcap", "clamp"}
_EACH_ROW = {"linear", "rms_norm", "layer_norm"}


def unflattened(graph: Graph) -> Graph:
    """The same function, with each op on the rows of a flattened batch done on the batch itself.

    The result has a reshape around every such op, and those cancel in its canonical form.
    """
    batch = next(filter(None, map(_batch, graph)), None)
    if batch is None:
        return graph

    def is_flat(node: Node | None) -> bool:
        return node is not None and node.rank == 2 and volume(node.shape[:1]) == volume(batch)

    done: dict[Node, Node] = {}
    for node in graph:
        inputs, attrs = [done.get(each, each) for each in node.inputs], dict(node.attrs)
        places = _by_rows(node) if is_flat(node) and not node.constant else ()
        for place in places:
            if is_flat(inputs[place]):
                inputs[place] = inputs[place].reshape(*batch, inputs[place].shape[-1])
        if places and node.op == "narrow":
            attrs["axis"] = len(batch)
        made = node.tracer.node(node.op, *inputs, **attrs)
        done[node] = made.reshape(node.shape) if places else made
    return Graph(done[graph.output])


def _batch(node: Node) -> Dims | None:
    """The axes that a reshape flattens into the rows of a matrix, or makes of them."""
    if node.op != "reshape" or node.constant:
        return None
    flat, full = sorted((node.shape, node.inputs[0].shape), key=len)
    batch = next((full[:end] for end in range(1, len(full)) if volume(full[:end]) == volume(flat[:1])), ())
    return batch if len(flat) == 2 and len(batch) > 1 else None


def _by_rows(node: Node) -> range:
    """The inputs of which a matrix takes each row by itself."""
    if node.op in _EACH_VALUE:
        return range(len(node.inputs))
    if node.op in _EACH_ROW:
        return range(node.op == "linear" or all(each is None or each.rank == 1 for each in node.inputs[1:]))
    return range(node.op == "narrow" and node.attrs["axis"] == 1)
