"""The places in a graph where matrices that are to be rounded meet an input."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from enginecheck.program import Graph, TracedTensor

Users = Mapping[TracedTensor, Sequence[TracedTensor]]


class Site(NamedTuple):
    """The matrices that read `input`, and nothing else."""

    input: TracedTensor
    names: tuple[str, ...]
    residual: TracedTensor | None  # what the one matrix's output is added to
    producers: tuple[str, ...]  # scaling entry i of these scales column i of the input, and changes nothing else


def sites(graph: Graph, names: Collection[str]) -> list[Site]:
    """The sites of those of the named weights that have one, in the order in which a run reaches their inputs."""
    users: dict[TracedTensor, list[TracedTensor]] = defaultdict(list)
    for node in graph:
        for each in node.inputs:
            users[each].append(node)
    place = {node: number for number, node in enumerate(graph)}
    readers: dict[TracedTensor, dict[str, list[TracedTensor]]] = defaultdict(dict)
    for node in graph:
        if node.op == "weight" and node.attrs["name"] in names and (linears := _linears(node, users)):
            x = linears[0].inputs[0]
            if all(each.inputs[0] is x for each in linears) and place[x] < place[node] and not x.constant:
                readers[x][node.attrs["name"]] = linears
    found: list[Site] = []
    for x in sorted(readers, key=place.__getitem__):
        linears = [each for some in readers[x].values() for each in some]
        residual = _residual(linears[0], users) if len(linears) == 1 else None
        if residual and (place[residual] >= place[x] or any(residual in (s.input, s.residual) for s in found)):
            residual = None  # a run hands over each value once, and only when it has passed it
        producers = _producers(x, users, names) if set(users[x]) == set(linears) else ()
        found.append(Site(x, tuple(readers[x]), residual, producers))
    return found


def _linears(weight: TracedTensor, users: Users) -> list[TracedTensor]:
    """The products that take rows of this weight as their matrix. There are none if it has any other use."""
    linears, views = [], [weight]
    for view in views:
        for user in users[view]:
            if user.op in ("narrow", "regroup") and user.attrs["axis"] == 0:
                views.append(user)
            elif user.op == "linear" and user.inputs[1] is view:
                linears.append(user)
            else:
                return []
    return linears


def _residual(linear: TracedTensor, users: Users) -> TracedTensor | None:
    if [user.op for user in users[linear]] != ["add"] or linear.inputs[1].op != "weight" or linear.inputs[3]:
        return None
    others = [each for each in users[linear][0].inputs if each is not linear and each.shape == linear.shape]
    return others[0] if others else None


def _producers(x: TracedTensor, users: Users, rounded: Collection[str]) -> tuple[str, ...]:
    """A norm's gain and bias, or the `up` matrix and bias of a gated block."""
    choices = [x.inputs[1:]] if x.op in ("rms_norm", "layer_norm") and x.inputs[1] else []
    if x.op == "mul":
        ups = [each for each in x.inputs if each.op == "linear" and each.shape == x.shape and len(users[each]) == 1]
        choices = [up.inputs[1:3] for up in ups if up.inputs[1].attrs.get("name") in rounded]
    for choice in choices:
        weights = [each for each in choice if each]
        if all(each.op == "weight" and len(users[each]) == 1 for each in weights):
            names = tuple(each.attrs["name"] for each in weights)
            if all(each.rank == 1 + (name in rounded) for name, each in zip(names, weights, strict=True)):
                return names
    return ()
