"""Builds each new tensor as a scaled view of an old one."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from enginecheck.lowering.units.base import leaf
from enginecheck.program import Graph
from enginecheck.program import TracedTensor as Node
from enginecheck.program.graph import stored
from enginecheck.program.interpreter import interpret
from enginecheck.program.reference import OPS
from enginecheck.writer import tensors
from enginecheck.writer.drafts import Draft
from enginecheck.writer.tensors import Floats, Rows, Tensor


class NoEquivalent(Exception):
    """No weights make the new program compute what the old one does."""


class _Assignment(NamedTuple):
    old: Node | float
    factor: float
    order: tuple[int, ...] | None
    small: bool
    rough: bool


class Assembly:
    """Small tensors are worked out at once. Matrices are made row by row, when they are written."""

    def __init__(self, source: Draft) -> None:
        self._source = source
        self._assignments: dict[Node, _Assignment] = {}

    def value(self, node: Node) -> Floats:
        """A small term of the old program."""
        return np.asarray(interpret(Graph(node), self._source), np.float32)

    def assign(
        self,
        old: Node | float,
        new: Node,
        factor: float = 1.0,
        order: tuple[int, ...] | None = None,
        small: bool = False,
        rough: bool = False,
    ) -> None:
        """Set `new` to `old[order] * factor`. A number stands for a constant tensor."""
        if math.isclose(factor, 1, rel_tol=2e-7):
            factor, rough = 1.0, False
        assignment = _Assignment(old, factor, order, small, rough)
        if self._assignments.setdefault(new, assignment) != assignment:  # such as a tied head beside a scaled embedding
            raise NoEquivalent

    def tensors(self) -> dict[str, Tensor]:
        """Every stored tensor that was assigned to."""
        groups: dict[Node, dict[Node, _Assignment]] = {}
        for new, assignment in self._assignments.items():
            for node in Graph(new):
                if not node.inputs:
                    groups.setdefault(node, {})[new] = assignment
        made: dict[str, Tensor] = {}
        for node, assignments in groups.items():
            names, first = stored(node)[0], next(iter(assignments.values()))
            in_place = all(
                not each.order and each.factor == first.factor and _spelled(each.old) == _spelled(new)
                for new, each in assignments.items()
            )
            if in_place and (first.factor == 1 or not first.small):
                made |= {name: tensors.scaled(self._source.tensors[name], first.factor, first.rough) for name in names}
            elif node.op != "weight":
                raise NoEquivalent
            else:
                made[names[0]] = self._small(node, assignments) if first.small else self._matrix(node, assignments)
        return made

    def _small(self, node: Node, assignments: dict[Node, _Assignment]) -> Tensor:
        values, format = np.zeros(_shape(node), np.float32), "F32"
        for new, (old, factor, order, *_) in assignments.items():
            value = self.value(old) if isinstance(old, Node) else np.full(_shape(new), old)
            value = (value[list(order)] if order else value).astype(np.float64) * factor
            if new.op == "shift":
                new, value = new.inputs[0], value - new.attrs["amount"]
            if value.shape != new.shape:
                raise NoEquivalent
            values[_rows(new)] = value
            if isinstance(old, Node) and not self._source.gguf:
                format = self._source.tensors[stored(leaf(old))[0][0]].format
        return tensors.held(values, format)

    def _matrix(self, node: Node, assignments: dict[Node, _Assignment]) -> Tensor:
        parts, places = [], []
        for new, (old, factor, order, _, rough) in assignments.items():
            if not isinstance(old, Node) or old.rank != 2:
                raise NoEquivalent
            rows = _rows(old)[list(order)] if order else _rows(old)
            if (len(rows), old.size()) != new.shape:
                raise NoEquivalent
            part = tensors.gathered(self._source.tensors[leaf(old).attrs["name"]], rows)
            parts.append(tensors.scaled(part, factor, rough))
            places.append(_rows(new))
        place = np.concatenate(places)
        if not np.array_equal(np.sort(place), np.arange(node.size(0))):
            raise NoEquivalent
        return tensors.gathered(tensors.joined(parts), np.argsort(place))


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(map(int, node.shape))


def _rows(view: Node) -> Rows:
    """Which stored rows a view has, where it only picks and reorders them."""
    if view.op == "weight":
        return np.arange(view.size(0))
    if view.op not in ("narrow", "regroup") or view.attrs["axis"]:
        raise NoEquivalent
    return np.asarray(OPS[view.op](_rows(view.inputs[0]), **view.attrs))


def _spelled(term: Node | float | None) -> Hashable:
    """A key for a term, which is equal between traces."""
    if not isinstance(term, Node):
        return term
    return term.op, tuple(term.attrs.items()), tuple(map(_spelled, term.inputs))
