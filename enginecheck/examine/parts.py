"""The memory of a model's parts beside its main stream. Each takes its whole input in one step."""

from collections import Counter
from collections.abc import Mapping, Sequence

from enginecheck.loader import TensorInfo
from enginecheck.lowering import Plan
from enginecheck.program.shapes import volume

_LIVE, _LIVE_ON_STREAM = 3, 8  # buffers of one width that a step holds at once


def parts_bytes(main: Plan, plans: Sequence[Plan], tensors: Mapping[str, TensorInfo]) -> tuple[int, int]:
    """Their own weights, and what their longest inputs take. A value that is not stored takes two bytes."""
    shapes = {name: shape for plan in plans for name, shape in plan.graph.weights.items()}
    own = shapes.keys() - main.graph.weights.keys()
    weights = sum(tensors[name].nbytes if name in tensors else 2 * volume(shapes[name])[0] for name in own)
    return weights, sum(_working(plan) for plan in plans if plan.steps)


def _working(plan: Plan) -> int:
    """The buffers, and the keys and values of one layer."""
    from enginecheck.examine.footprint import row_bytes

    stream = next((step.input for step in plan.steps if step.layer is not None), plan.steps[0].output)
    nodes = (
        node for node in plan.graph if node.shape[:1] == stream.shape[:1] and node.op != "reshape" and not node.constant
    )
    widths, hidden = Counter(volume(node.shape[1:])[0] for node in nodes), stream.size()
    live = [
        each for each, count in widths.items() for _ in range(min(count, _LIVE_ON_STREAM if each == hidden else _LIVE))
    ]
    return (plan.context or 0) * (row_bytes(live, False) + 8 * hidden)
