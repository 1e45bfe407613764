"""Feed-forward blocks: dense, a bank of experts, and the one that mixes in a per-layer embedding."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from enginecheck.lowering.units.base import (
    Mismatch,
    Need,
    Unit,
    constant,
    leaf,
    operands,
    peel,
    peel_attr,
    unwrap,
    view,
)
from enginecheck.lowering.units.parts import Linear, Normalization, activation_need, bias_needs, normed, scaled
from enginecheck.program import ACTIVATIONS, Routing
from enginecheck.program import TracedTensor as Node
from enginecheck.program.gating import gated
from enginecheck.program.sparse import route_by_table


@dataclass(eq=False, repr=False)
class FeedForward(Unit):
    """down(activation(gate) * up), or down(activation(up)) without a gate. Then times sigmoid(`output_gate`).

    `inner_norm` comes before `down`. The limits are as for a bank of experts.
    """

    gate: Linear | None
    up: Linear
    activation: str
    down: Linear
    output_gate: Linear | None = None
    inner_norm: Normalization | None = None
    xielu: tuple[Node, ...] = ()  # that activation's parameters
    limit: float | None = None
    late_limit: bool = False
    up_shift: float = 0.0

    @property
    def opening(self) -> Linear | None:
        """`output_gate`, under its released name."""
        return self.output_gate

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        output_gate = None
        if node.op == "mul":
            sigmoid, node = operands(node, "mul", lambda each: each.op == "sigmoid" and each.size() == 1)
            output_gate, _ = Linear.match(sigmoid.inputs[0])
        down, node = Linear.match(node)
        norm, node = Normalization.peel(node)
        if node.op != "mul":
            up, x = Linear.match(unwrap(node, *ACTIVATIONS, "xielu"))
            return cls(None, up, node.op, down, output_gate, norm, tuple(map(constant, node.inputs[1:]))), x
        activated, other = operands(node, "mul", lambda each: peel(each, "clamp")[0].op in ACTIVATIONS)
        activated, late = peel(activated, "clamp")
        gate, x = Linear.match(peel(activated.inputs[0], "clamp")[0])
        other, up_shift = peel_attr(other, "shift", "amount")
        other, limit = peel_attr(other, "clamp", "high")
        limits = (limit, late is not None, up_shift or 0.0)
        return cls(gate, Linear.match(other)[0], activated.op, down, output_gate, norm, (), *limits), x

    def expand(self, x: Node) -> Node:
        y = self.up.expand(x)
        if not self.gate:
            y = y.xielu(*self.xielu) if self.xielu else y.activate(self.activation)
        else:
            y = gated(self.gate.expand(x), y, self.activation, self.limit, self.late_limit, self.up_shift)
        y = self.down.expand(normed(self.inner_norm, y))
        return y * self.output_gate.expand(x).sigmoid() if self.output_gate else y

    def needs(self) -> Iterator[Need]:
        yield Need("ffn.unit")
        yield Need("ffn.gated" if self.gate else "ffn.plain")
        yield activation_need(self.activation)
        yield from bias_needs("ffn.bias", self.gate, self.up, self.down, self.output_gate)
        if self.gate and leaf(self.gate.weight) is leaf(self.up.weight):
            yield Need("ffn.fused-gate-up", weight=self.up.weight)
        if self.output_gate:
            yield Need("ffn.output-gate", weight=self.output_gate.weight)
        if self.inner_norm:
            yield Need("ffn.inner-norm", weight=self.inner_norm.gain)
        if (self.limit is not None and not self.late_limit) or self.up_shift:
            yield Need("ffn.clamped")
        if self.late_limit:
            yield Need("ffn.clamped-late", self.limit)

    def sizes(self) -> dict[str, int]:
        return {"ffn_size": self.up.width}

    def describe(self) -> str:
        return f"{'gated' if self.gate else 'plain'} FFN of {self.up.width}, {self.activation}"


@dataclass(eq=False, repr=False)
class Experts(Unit):
    """A router and a bank of FFNs. A router with a norm of its own reads the residual stream, not the block's input.

    Latent experts work in a narrower width, between the projections `into` and `out`. The router reads the whole one.
    """

    router_norm: Normalization | None
    router: Linear
    routing: Routing
    choice_bias: Node | None
    scales: Node | None
    banks: tuple[Node | None, Node, Node]
    biases: tuple[Node | None, ...]
    activation: str
    limit: float | None
    up_shift: float
    weigh_input: bool
    into: Linear | None = None
    out: Linear | None = None
    late_limit: bool = False
    ids: Node | None = None
    table: Node | None = None  # of each token id's experts, which then need no ranking
    factors: tuple[Node | None, ...] = (None, None, None)

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        out, node = Linear.match(node) if node.op == "linear" else (None, node)
        into, x = Linear.match(unwrap(node, "experts")) if out else (None, unwrap(node, "experts"))
        route, gate, up, down, *terms = node.inputs[1:]
        router, source = Linear.match(unwrap(route, "route"))
        router_norm = None if source is x else Normalization.peel(source)[0]
        choice = (route.attrs["routing"], constant(route.inputs[1]), constant(route.inputs[2]))
        weights = ((gate and view(gate), view(up), view(down)), tuple(map(constant, terms[:3])))
        settings = {name: node.attrs[name] for name in ("activation", "limit", "up_shift", "weigh_input")}
        settings["late_limit"] = "late_limit" in node.attrs
        settings |= {"factors": tuple(map(constant, terms[3:]))} if terms[3:] else {}
        if route.inputs[3:]:
            ids, table = route.inputs[3:]
            if (ids.op, table.op) != ("input", "weight"):
                raise Mismatch(route)
            settings |= {"ids": ids, "table": table}
        return cls(router_norm, router, *choice, *weights, **settings, into=into, out=out), x

    def expand(self, x: Node) -> Node:
        source = self.router_norm.expand(x.inputs[0] if x.inputs else x) if self.router_norm else x
        logits = self.router.expand(source)
        if self.ids and self.table:
            weights = route_by_table(logits, self.routing, self.ids, self.table)
        else:
            weights = logits.route(self.routing, self.choice_bias, self.scales)
        y = self.into.expand(x) if self.into else x
        settings = (self.activation, self.limit, self.up_shift, self.weigh_input, self.late_limit)
        y = y.experts(weights, self.banks, self.biases, *settings, self.factors)
        return self.out.expand(y) if self.out else y

    def needs(self) -> Iterator[Need]:
        yield Need("experts.unit", self.router.width)
        yield Need(f"experts.{self.routing.scoring}")
        yield Need("experts.normalized" if self.routing.normalize else "experts.unnormalized")
        yield activation_need(self.activation)
        bias = self.router.bias or next(filter(None, self.biases), None)
        yield from bias_needs("ffn.bias", self.into, self.out)
        variants = {
            "latent": self.into and self.into.weight,
            "plain": self.banks[0] is None,
            "bias": bias,
            "weight-scale": next(filter(None, self.factors), None),
            "hash": self.table,
            "choice-bias": self.choice_bias,
            "biased-logits": self.routing.biased_logits,
            "groups": self.routing.keep < self.routing.groups,
            "scale": self.scales or self.routing.scale != 1,
            "clamped": (self.limit is not None and not self.late_limit) or self.up_shift != 0,
            "clamped-late": self.late_limit,
            "weighted-input": self.weigh_input,
            "router-norm": self.router_norm and (self.router_norm.gain or True),
        }
        for name, shown in variants.items():
            if shown:
                yield Need(f"experts.{name}", weight=shown if isinstance(shown, Node) else None)

    def sizes(self) -> dict[str, int]:
        return {"experts": self.router.width, "ffn_size": self.banks[1].size(1)}

    def describe(self) -> str:
        return f"{self.routing.top} of {self.router.width} experts of {self.banks[1].size(1)}, {self.activation}"


@dataclass(eq=False, repr=False)
class PerLayerInput(Unit):
    """A gated FFN whose `up` half is this layer's own embedding of the token, plus a projection of the first one."""

    gate: Linear
    activation: str
    ids: Node
    table: Node
    table_scale: float | None
    embedded: Node
    projection: Linear
    projection_scale: float | None
    norm: Normalization | None
    scale: float | None
    down: Linear

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        down, node = Linear.match(node)
        activated, side = operands(node, "mul", lambda each: each.op in ACTIVATIONS)
        gate, x = Linear.match(activated.inputs[0])
        side, scale = peel_attr(side, "scale", "factor")
        looked_up, projected = operands(side, "add", lambda each: peel_attr(each, "scale", "factor")[0].op == "embed")
        looked_up, table_scale = peel_attr(looked_up, "scale", "factor")
        norm, projected = Normalization.peel(projected)
        projected, projection_scale = peel_attr(projected, "scale", "factor")
        projection, embedded = Linear.match(projected)
        own = (looked_up.inputs[0], view(looked_up.inputs[1], table=True), table_scale)
        return cls(gate, activated.op, *own, embedded, projection, projection_scale, norm, scale, down), x

    def expand(self, x: Node) -> Node:
        projected = normed(self.norm, scaled(self.projection_scale, self.projection.expand(self.embedded)))
        side = scaled(self.scale, projected + scaled(self.table_scale, self.ids.embed(self.table)))
        return self.down.expand(self.gate.expand(x).activate(self.activation) * side)

    def needs(self) -> Iterator[Need]:
        yield Need("per-layer-input.unit")
        yield activation_need(self.activation)
        yield from bias_needs("ffn.bias", self.gate, self.projection, self.down)

    def describe(self) -> str:
        return f"per-layer input of {self.gate.width}"
