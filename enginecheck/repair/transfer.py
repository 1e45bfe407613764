"""Finds the weights with which one plan computes what another does.

The two plans are walked side by side. A scale in which they differ moves into the weight next to it, a bias may come or
go if it is zero, and every other field must be equal. So this knows no family, and an unknown difference stops it.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from enginecheck.lowering import Plan
from enginecheck.lowering.units.attention import Heads, SelfAttention
from enginecheck.lowering.units.base import Unit
from enginecheck.lowering.units.ffn import Experts, FeedForward
from enginecheck.lowering.units.parts import Linear, Normalization
from enginecheck.lowering.units.stream import Block, Branch, Embedding, Head, StreamNorm
from enginecheck.program import TracedTensor as Node
from enginecheck.repair.assembly import Assembly, NoEquivalent
from enginecheck.writer.records import Rewrite

# Each of these is near silu(slope * x) / slope, so that a swap loses far less with the slopes folded in.
_SLOPES = {"silu": 1.0, "gelu": 1.702, "gelu_tanh": 1.702, "quick_gelu": 1.702, "relu": 16.0}


class Transfer:
    """The new plan's residual stream is the old one's divided by `stream`, which its norms' epsilon must allow for."""

    def __init__(self, weights: Assembly, stream: float = 1.0, approximate: bool = False) -> None:
        self._weights = weights
        self._stream = stream
        self._approximate = approximate
        self._logits = 1.0
        self.rewrites: dict[Rewrite, None] = {}

    def plans(self, old: Plan, new: Plan) -> None:
        """Assign every weight of `new`, or raise NoEquivalent."""
        ours, theirs = ([step.unit for step in plan.steps] for plan in (old, new))
        if list(map(type, ours)) != list(map(type, theirs)):
            raise NoEquivalent
        if [type(unit) for unit in ours[-2:]] == [StreamNorm, Head]:
            self._logits = self._ratio(ours[-1], theirs[-1], "scale", "logit")
        for pair in zip(ours, theirs, strict=True):
            self._any(*pair)

    def _note(self, code: str, message: str, exact: bool = True) -> None:
        self.rewrites[Rewrite(code, message, exact)] = None

    def _ratio(self, old: Unit, new: Unit, name: str, what: str) -> float:
        ours, theirs = (1.0 if getattr(unit, name) is None else getattr(unit, name) for unit in (old, new))
        if math.isclose(ours, theirs, rel_tol=2e-7):
            return 1.0
        if not theirs:
            raise NoEquivalent
        self._note("fix.fold", f"fold the {what} scale of {ours:g} into the weights")
        return float(ours / theirs)

    def _rest(self, old: Any, new: Any, *handled: str) -> None:
        for name, ours in vars(old).items():
            theirs = getattr(new, name)
            if name in handled:
                continue
            if self._approximate and name == "softcap" and ours and not theirs:
                what = "logits" if isinstance(old, Head) else "attention scores"
                self._note("fix.approximate", f"drop the soft cap of {ours:g} on the {what}", exact=False)
            elif self._approximate and name == "activation" and ours != theirs:
                self._note("fix.approximate", f"swap the activation {ours} for {theirs}", exact=False)
            else:
                self._any(ours, theirs)

    def _any(self, old: Any, new: Any) -> None:
        if type(old) is not type(new) or (isinstance(old, tuple) and len(old) != len(new)):
            raise NoEquivalent
        match old:
            case Embedding():
                self._embedding(old, new)
            case Block():
                self._block(old, new)
            case StreamNorm():
                self._norm(old.norm, new.norm, self._logits if old.final else 1.0, self._stream)
            case Head():
                if self._logits == 1 and old.scale != new.scale:
                    raise NoEquivalent
                self._linear(old.projection, new.projection, bias_factor=self._logits)
                self._rest(old, new, "projection", "scale")
            case Linear():
                self._linear(old, new)
            case Normalization():
                self._norm(old, new)
            case Unit():
                self._rest(old, new)
            case Node() if old.constant:
                self._weights.assign(old, new, small=old.rank < 2)
            case Node():
                pass  # another unit's result, which is matched with that unit
            case tuple():
                for pair in zip(old, new, strict=True):
                    self._any(*pair)
            case _ if old != new:
                raise NoEquivalent

    def _embedding(self, old: Embedding, new: Embedding) -> None:
        self._weights.assign(old.table, new.table, self._ratio(old, new, "scale", "embedding") / self._stream)
        if old.positions and new.positions and new.positions.size(0) < old.positions.size(0):
            self._weights.assign(old.positions, new.positions, order=tuple(range(new.positions.size(0))))
        else:
            self._any(old.positions, new.positions)
        self._rest(old, new, "table", "scale", "positions")

    def _block(self, old: Block, new: Block) -> None:
        if len(old.branches) != len(new.branches):
            raise NoEquivalent
        factor = self._norm(old.norm, new.norm, self._ratio(old, new, "scale", "residual") / self._stream)
        for ours, theirs in zip(old.branches, new.branches, strict=True):
            self._branch(ours, theirs, factor)
        self._rest(old, new, "branches", "norm", "scale")

    def _branch(self, old: Branch, new: Branch, factor: float) -> None:
        if self._norm(old.before, new.before, self._ratio(old, new, "input_scale", "input"), self._stream) != 1:
            raise NoEquivalent
        factor = self._norm(old.after, new.after, factor * self._ratio(old, new, "scale", "residual"))
        self._rest(old, new, "before", "input_scale", "core", "after", "scale")
        ours: Any = old.core
        theirs: Any = new.core
        if type(ours) is not type(theirs):
            raise NoEquivalent
        if isinstance(ours, FeedForward):
            self._ffn(ours, theirs, factor)
        elif isinstance(ours, Experts):
            self._experts(ours, theirs, factor)
        elif isinstance(ours, SelfAttention):
            self._attention(ours, theirs, factor)
        else:
            last = "out" if hasattr(ours, "out") else "down"
            self._linear(getattr(ours, last), getattr(theirs, last), factor)
            self._rest(ours, theirs, last)

    def _ffn(self, old: FeedForward, new: FeedForward, factor: float) -> None:
        slopes = [_SLOPES.get(each.activation) for each in (old, new)]
        slope = slopes[0] / slopes[1] if slopes[0] and slopes[1] and new.activation != "relu" else 1.0
        first = "gate" if old.gate and new.gate else "up"
        self._linear(getattr(old, first), getattr(new, first), slope, rough=True)
        self._linear(old.down, new.down, factor / slope, rough=slope != 1)
        self._rest(old, new, first, "down")

    def _experts(self, old: Experts, new: Experts, factor: float) -> None:
        self._any(old.banks[:2], new.banks[:2])
        self._weights.assign(old.banks[2], new.banks[2], factor)
        for ours, theirs, scale in zip(old.biases, new.biases, (1.0, 1.0, factor), strict=True):
            self._bias(ours, theirs, scale)
        self._rest(old, new, "banks", "biases")

    def _attention(self, old: SelfAttention, new: SelfAttention, factor: float) -> None:
        self._heads(old.q, new.q, self._ratio(old, new, "scale", "score"))
        for ours, theirs in ((old.k, new.k), (old.v, new.v)):
            if isinstance(ours, Heads) and isinstance(theirs, Heads):
                self._heads(ours, theirs)
            else:
                self._any(ours, theirs)
        self._linear(old.out, new.out, factor)
        self._rest(old, new, "q", "k", "v", "scale", "out")

    def _heads(self, old: Heads, new: Heads, factor: float = 1.0) -> None:
        norms = ("late_norm", "head_norm", "whole_norm")
        for name in norms:
            factor = self._norm(getattr(old, name), getattr(new, name), factor)
        factor *= self._ratio(old, new, "factor", "projection")
        order, rotation = None, old.rotation
        if rotation and new.rotation and rotation.rope.adjacent != new.rotation.rope.adjacent:
            # Scores are sums over a head, so Q and K may both take their rope's pairs in the other order.
            pairs = np.arange(rotation.rope.dims).reshape((-1, 2) if rotation.rope.adjacent else (2, -1)).T
            head = [*pairs.ravel().tolist(), *range(rotation.rope.dims, old.size)]
            order = tuple(index * old.size + place for index in range(old.count) for place in head)
            rotation = replace(rotation, rope=replace(rotation.rope, adjacent=new.rotation.rope.adjacent))
        if (order and any(getattr(old, name) for name in norms)) or (factor != 1 and old.clip is not None):
            raise NoEquivalent
        self._linear(old.projection, new.projection, factor, order=order)
        self._any(rotation, new.rotation)
        self._rest(old, new, "projection", "factor", "rotation", *norms)

    def _norm(
        self, old: Normalization | None, new: Normalization | None, factor: float = 1.0, stream: float = 1.0
    ) -> float:
        """Gives what is left of the factor: all of it, where there is no norm to take it."""
        if not old and not new and stream == 1:
            return factor
        if not (old and new and math.isclose(old.eps, new.eps * stream**2, rel_tol=1e-6)):
            raise NoEquivalent
        if new.gain:
            self._weights.assign(old.gain or 1.0, new.gain, factor, small=True)
        elif old.gain or factor != 1:
            raise NoEquivalent
        self._bias(old.bias, new.bias, factor)
        self._rest(old, new, "eps", "gain", "bias")
        return 1.0

    def _linear(self, old: Linear, new: Linear, factor: float = 1.0, bias_factor: float = 1.0, **how: Any) -> None:
        self._weights.assign(old.weight, new.weight, factor, **how)
        self._bias(old.bias, new.bias, factor * bias_factor, how.get("order"))
        self._rest(old, new, "weight", "bias")

    def _bias(self, old: Node | None, new: Node | None, factor: float, order: tuple[int, ...] | None = None) -> None:
        if new:
            self._weights.assign(old or 0.0, new, factor, order, small=True)
        elif old:
            if self._weights.value(old).any():
                raise NoEquivalent
            self._note("fix.zero-bias", "drop the biases that are all zero")
