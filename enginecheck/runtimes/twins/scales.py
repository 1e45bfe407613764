"""How large each value in a twin's program should be, as a root mean square.

The residual stream is small, so that a norm's epsilon matters. All branches together add about as much as the
embedding, so that rounding errors do not grow with depth. Attention is sharp, and caps and clamps are reached.
"""

import math

from enginecheck.lowering.units.base import leaf
from enginecheck.program import Graph
from enginecheck.program import TracedTensor as Node

NORMS = ("rms_norm", "layer_norm")
_SCORES, _LOGITS, _ROUTER = 2.0, 2.0, 1.5
_BRANCHES = 2.0  # the variance that all branches add, where the embedding's is 1


def stream_scale(graph: Graph) -> float:
    """A size at which epsilon is about 1% of the stream's variance, and which real embeddings have."""
    return max(0.02, 10 * math.sqrt(max((node.attrs["eps"] for node in graph if node.op in NORMS), default=0)))


def head_of(graph: Graph) -> Node:
    """The linear node that gives the logits."""
    node = graph.output
    while node.op != "linear":
        node = node.inputs[0]
    return node


def wanted_scales(graph: Graph, stream: float, tied: bool) -> dict[Node, float]:
    """The size of each node that has a reason for one; others should be 1. A `tied` head has the embedding's values."""
    wanted: dict[Node, float] = {}
    head = head_of(graph)
    node, branches = head.inputs[0], []
    while node.op != "embed":
        operands = sorted((each for each in node.inputs if each and not each.constant), key=lambda each: each.depth)
        if node.op == "add" and any(each.op == "embed" and each.inputs[0].op == "positions" for each in operands):
            operands.sort(key=lambda each: each.inputs[0].op == "positions")
            _want(wanted, operands[1], stream / 2)
        elif node.op == "add":
            branches.append(operands[1])
        elif node.op in ("mix_streams", "add_to_streams"):
            branches.append(node.inputs[1])
        if node is not head.inputs[0]:
            _want(wanted, operands[0] if node.op in NORMS else node, stream)
            _want(wanted, node, stream)
        node = operands[0]
    wanted.setdefault(node, stream)
    for branch in branches:
        _want(wanted, branch, stream * math.sqrt(_BRANCHES / max(len(branches), _BRANCHES)))
    cap = graph.output.attrs.get("cap", 0)
    _want(wanted, graph.output, max(_LOGITS, cap / 4))
    if tied:
        _want(wanted, head.inputs[0], wanted[head] / (wanted[node] * math.sqrt(head.inputs[0].size())))
    for node in graph:
        _want_inputs(wanted, node)
    for node in graph:
        if node.op == "clamp" and node not in wanted and math.isfinite(node.attrs["high"]):
            _want(wanted, node, node.attrs["high"] / 2)
    return wanted


def _want_inputs(wanted: dict[Node, float], node: Node) -> None:
    if node.op == "route":
        _want(wanted, node.inputs[0], _ROUTER)
    elif node.op == "compress":
        _want(wanted, node.inputs[1], _SCORES)
    elif node.op in ("attend", "sparse_attend", "latent_attend") and node.attrs["scale"]:
        scores = min(max(_SCORES, (node.attrs.get("softcap") or 0) / 12), 2 * _SCORES)
        latent = node.op == "latent_attend"
        size = node.inputs[0].size() + (node.inputs[1].size() if latent else 0)
        each = math.sqrt(scores / (abs(node.attrs["scale"]) * math.sqrt(size)))
        for place in (0, 1, 3) if latent else (0, 1):
            _want(wanted, node.inputs[place], each)
        if latent:
            wanted[leaf(node.inputs[4])] = each


def _want(wanted: dict[Node, float], node: Node, size: float) -> None:
    """Record a node's size, and pass it back to the nearest nodes whose weights decide it."""
    wanted[node] = size
    inputs = [each for each in node.inputs if each and not each.constant]
    if node.op == "scale":
        _want(wanted, inputs[0], size / (abs(node.attrs["factor"]) or 1))
    elif node.op == "rope":
        _want(wanted, inputs[0], size / (abs(node.attrs["rope"].magnitude) or 1))
    elif node.op in ("reshape", "transpose", "temperature", "clamp", "softcap"):
        _want(wanted, inputs[0], size)
    elif node.op == "mul" and len(inputs) == 2:
        for each in inputs:
            if each.op == "sigmoid":
                _want(wanted, inputs[inputs[0] is each], 2 * size)
    elif node.op == "add" and not _is_residual(inputs):
        for each in inputs:
            _want(wanted, each, size / math.sqrt(len(inputs)))


def _is_residual(operands: list[Node]) -> bool:
    """Whether one operand of a sum is computed from the other."""
    first, *rest = sorted(operands, key=lambda each: each.depth)
    pending, seen = rest, set(rest)
    while pending:
        for each in pending.pop().inputs:
            if each and each.depth >= first.depth and each not in seen:
                seen.add(each)
                pending.append(each)
    return first in seen
