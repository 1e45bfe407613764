"""What all units have in common, and the small steps that their `match` methods are made of."""

from collections.abc import Callable, Iterator
from dataclasses import FrozenInstanceError, dataclass, fields
from typing import Any, NamedTuple

from enginecheck.program import TracedTensor as Node
from enginecheck.program.graph import stored


class Need(NamedTuple):
    """A feature that a target must list. `codes/features.toml` has the words for it; `figure` fills their gap."""

    code: str
    figure: Any = None
    weight: Node | None = None  # a tensor that shows the need, where no key does


class Mismatch(Exception):
    """A unit has no place for this node."""

    def __init__(self, node: Node, code: str = "") -> None:
        super().__init__(node.op)
        self.node = node
        self.code = code


@dataclass(eq=False, repr=False)
class Unit:
    """A piece of an engine. Its fields are weights, settings and smaller units."""

    # These four are written once, since generating them for each unit slows every start of the command.
    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        self.__dict__[name] = value

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        values = ", ".join(f"{each.name}={getattr(self, each.name)!r}" for each in fields(self))
        return f"{type(self).__name__}({values})"

    def needs(self) -> Iterator[Need]:
        """The features that this unit's own fields call for. Those of the units inside it are asked for separately."""
        return iter(())

    def sizes(self) -> dict[str, int]:
        """The figures that a target may limit, by their names in the target file."""
        return {}

    def describe(self) -> str:
        """The unit in a few words."""
        return type(self).__name__

    def parts(self) -> "list[Unit]":
        """This unit and all those inside it."""
        found = [self]
        for unit in found:
            for value in vars(unit).values():
                if isinstance(value, Unit):
                    found.append(value)
                elif type(value) is tuple:
                    found += [each for each in value if isinstance(each, Unit)]
        return found


class TowerUnit(Unit):
    """A unit in `tower.py`. What is inside it needs nothing of its own: a target's other units are the text's."""

    def parts(self) -> list[Unit]:
        return [self]

    def expand(self, x: Node) -> Node:
        """The nodes that it stands for."""
        raise NotImplementedError


def peel(node: Node, *ops: str) -> tuple[Node, Node | None]:
    """The node's first input and the node, if it is one of these ops; otherwise the node and None."""
    return (node.inputs[0], node) if node.op in ops else (node, None)


def peel_attr(node: Node, op: str, name: str) -> tuple[Node, Any]:
    """Like `peel`, but with one of the op's attributes in place of the node."""
    return (node.inputs[0], node.attrs[name]) if node.op == op else (node, None)


def unwrap(node: Node, *ops: str) -> Node:
    """The first input of a node that must be one of these ops."""
    if node.op not in ops:
        raise Mismatch(node)
    inner: Node = node.inputs[0]
    return inner


def operands(node: Node, op: str, first: Callable[[Node], bool]) -> tuple[Node, Node]:
    """Both inputs of an `add` or `mul`, starting with one that `first` accepts."""
    if node.op == op:
        for a, b in (node.inputs, node.inputs[::-1]):
            if first(a):
                return a, b
    raise Mismatch(node)


def constant(node: Node | None) -> Any:
    """A small term that depends on weights alone, or None. The engine works it out once, at load."""
    if node is not None and not node.constant:
        raise Mismatch(node)
    return node


def leaf(node: Node) -> Node:
    """The stored tensor at the bottom of a chain of views."""
    while node.inputs:
        node = node.inputs[0]
    return node


def name_of(node: Node) -> str | None:
    """The name of the stored tensor behind a constant."""
    return next(iter(stored(leaf(node))[0]), None)


def view(node: Node, table: bool = False) -> Node:
    """A matrix or a bank of them that an engine can read in its stored format.

    The views are a closed set: swapping the last two axes, reordering either, taking part of the rows, cutting a
    stored matrix's rows into a bank, and fusing a stack of matrices into one.
    A `table` keeps its rows as they are, and may lose columns instead.
    """
    top, narrow_axis = node, -1 if table else -2
    while node.op not in ("weight", "stack"):
        inner = node.inputs[0] if node.inputs else node
        if node.op == "transpose" and node.attrs["perm"] == (*range(node.rank - 2), node.rank - 1, node.rank - 2):
            narrow_axis = -3 - narrow_axis
        elif not (
            (node.op == "narrow" and node.attrs["axis"] - node.rank == narrow_axis)
            or (node.op == "regroup" and node.attrs["axis"] - node.rank >= -2 and not table)
            or (node.op == "reshape" and inner.op == "weight" and inner.shape[-1:] == node.shape[-1:])
            or (node.op == "reshape" and inner.op == "stack" and node.shape[1:] == inner.shape[2:] and not table)
        ):
            raise Mismatch(node)
        node = inner
    if node.op == "stack" and node.rank != 3:
        raise Mismatch(node)
    return top
