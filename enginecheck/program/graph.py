"""A traced program."""

from collections.abc import Callable, Iterator
from functools import cached_property

from enginecheck.program.shapes import Dims
from enginecheck.program.tensor import TracedTensor, Tracer


def walk(output: TracedTensor) -> list[TracedTensor]:
    """Every node that `output` depends on, each after its inputs. Programs are too deep for recursion."""
    order: list[TracedTensor] = []
    seen = {output, None}
    path = [(output, iter(output.inputs))]
    while path:
        node, rest = path[-1]
        for each in rest:
            if each not in seen:
                seen.add(each)
                path.append((each, iter(each.inputs)))
                break
        else:
            order.append(node)
            path.pop()
    return order


def stored(node: TracedTensor) -> tuple[tuple[str, ...], Dims]:
    """The names of the stored tensors that a node stands for, and the shape of each. Most nodes stand for none."""
    if node.op == "stack":
        return node.attrs["names"], node.shape[1:]
    return ((node.attrs["name"],) if node.op == "weight" else ()), node.shape


class Graph:
    """The nodes that one output depends on. It holds no weights, no cache and no concrete length."""

    def __init__(self, output: TracedTensor) -> None:
        self.output = output

    @cached_property
    def nodes(self) -> tuple[TracedTensor, ...]:
        """Every node, each after its inputs."""
        return tuple(walk(self.output))

    @cached_property
    def inputs(self) -> dict[str, Dims]:
        """The shape of each input, by name."""
        return {node.attrs["name"]: node.shape for node in self.nodes if node.op == "input"}

    @cached_property
    def weights(self) -> dict[str, Dims]:
        """The shape of each stored tensor that the output depends on, by name."""
        weights: dict[str, Dims] = {}
        for node in self.nodes:
            if not node.inputs:
                weights.update(dict.fromkeys(*stored(node)))
        return weights

    def __iter__(self) -> Iterator[TracedTensor]:
        return iter(self.nodes)

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} nodes, output {self.output.shape})"

    def __str__(self) -> str:
        """A listing, one node a line."""
        numbers = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = []
        for node in self.nodes:
            words = [numbers.get(each, "-") for each in node.inputs]
            words += [f"{name}={value!r}" for name, value in node.attrs.items() if name not in ("shape", "names")]
            lines.append(f"{numbers[node]} = {node.op}({', '.join(words)}) : {list(node.shape)}")
        return "\n".join(lines)


def trace(program: Callable[[Tracer], TracedTensor]) -> Graph:
    """Call `program` with a Tracer, and record the ops that lead to the tensor that it returns."""
    tracer = Tracer()
    output = program(tracer)
    if not isinstance(output, TracedTensor) or output.tracer is not tracer:
        raise TypeError(f"the program must return one tensor of its own trace, not {output!r}")
    return Graph(output)
