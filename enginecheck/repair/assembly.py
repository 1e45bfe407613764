"""Puts a new program's stored tensors together from claims on its views: "this view is that old one, times 0.22"."""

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


class Unlike(Exception):
    """No weights make the new program compute what the old one does."""


class _Claim(NamedTuple):
    old: Node | float
    factor: float
    order: tuple[int, ...] | None
    small: bool
    rough: bool


class Assembly:
    """Small tensors are worked out at once. Matrices are made row by row, when they are written."""

    def __init__(self, source: Draft) -> None:
        self._source = source
        self._claims: dict[Node, _Claim] = {}

    def value(self, node: Node) -> Floats:
        """A small term of the old program."""
        return np.asarray(interpret(Graph(node), self._source), np.float32)

    def claim(
        self,
        old: Node | float,
        new: Node,
        factor: float = 1.0,
        order: tuple[int, ...] | None = None,
        small: bool = False,
        rough: bool = False,
    ) -> None:
        """`new` is `old[order] * factor`. A number stands for a term that is the same throughout."""
        if math.isclose(factor, 1, rel_tol=2e-7):
            factor, rough = 1.0, False
        claim = _Claim(old, factor, order, small, rough)
        if self._claims.setdefault(new, claim) != claim:  # such as a tied head beside a scaled embedding
            raise Unlike

    def tensors(self) -> dict[str, Tensor]:
        """Every stored tensor that a claim reaches."""
        groups: dict[Node, dict[Node, _Claim]] = {}
        for new, claim in self._claims.items():
            for node in Graph(new):
                if not node.inputs:
                    groups.setdefault(node, {})[new] = claim
        made: dict[str, Tensor] = {}
        for node, claims in groups.items():
            names, first = stored(node)[0], next(iter(claims.values()))
            in_place = all(
                not each.order and each.factor == first.factor and _spelled(each.old) == _spelled(new)
                for new, each in claims.items()
            )
            if in_place and (first.factor == 1 or not first.small):
                made |= {name: tensors.scaled(self._source.tensors[name], first.factor, first.rough) for name in names}
            elif node.op != "weight":
                raise Unlike
            else:
                made[names[0]] = self._small(node, claims) if first.small else self._matrix(node, claims)
        return made

    def _small(self, node: Node, claims: dict[Node, _Claim]) -> Tensor:
        values, format = np.zeros(_shape(node), np.float32), "F32"
        for new, (old, factor, order, *_) in claims.items():
            value = self.value(old) if isinstance(old, Node) else np.full(_shape(new), old)
            value = (value[list(order)] if order else value).astype(np.float64) * factor
            if new.op == "shift":
                new, value = new.inputs[0], value - new.attrs["amount"]
            if value.shape != new.shape:
                raise Unlike
            values[_rows(new)] = value
            if isinstance(old, Node) and not self._source.gguf:
                format = self._source.tensors[stored(leaf(old))[0][0]].format
        return tensors.held(values, format)

    def _matrix(self, node: Node, claims: dict[Node, _Claim]) -> Tensor:
        parts, places = [], []
        for new, (old, factor, order, _, rough) in claims.items():
            if not isinstance(old, Node) or old.rank != 2:
                raise Unlike
            rows = _rows(old)[list(order)] if order else _rows(old)
            if (len(rows), old.size()) != new.shape:
                raise Unlike
            part = tensors.gathered(self._source.tensors[leaf(old).attrs["name"]], rows)
            parts.append(tensors.scaled(part, factor, rough))
            places.append(_rows(new))
        place = np.concatenate(places)
        if not np.array_equal(np.sort(place), np.arange(node.size(0))):
            raise Unlike
        return tensors.gathered(tensors.joined(parts), np.argsort(place))


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(map(int, node.shape))


def _rows(view: Node) -> Rows:
    """Which stored rows a view has, where it only picks and reorders them."""
    if view.op == "weight":
        return np.arange(view.size(0))
    if view.op not in ("narrow", "regroup") or view.attrs["axis"]:
        raise Unlike
    return np.asarray(OPS[view.op](_rows(view.inputs[0]), **view.attrs))


def _spelled(term: Node | float | None) -> Hashable:
    """A term in a form that is equal between traces."""
    if not isinstance(term, Node):
        return term
    return term.op, tuple(term.attrs.items()), tuple(map(_spelled, term.inputs))
