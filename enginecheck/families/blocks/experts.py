"""Mixtures of experts: the router, and the bank in each of the ways that it is stored."""

from typing import Literal

from enginecheck.families.blocks.ffn import activation
from enginecheck.families.builder import Builder
from enginecheck.program import Routing, TracedTensor

Banks = tuple[TracedTensor | None, TracedTensor, TracedTensor]


def routing(
    m: Builder,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    *,
    normalize: bool = True,
    eps: float = 0.0,
    scale: float = 1.0,
    grouped: bool = False,
    group_top: int = 2,
) -> Routing:
    """How experts are chosen. llama.cpp acts on a GGUF's groups in every architecture."""
    c = m.config
    count, top = c.size("num_experts"), c.size("num_experts_per_tok")
    if top > count:
        raise c.invalid("num_experts_per_tok", f"at most the {count} experts")
    if grouped or m.gguf:
        groups, keep = c.count("n_group"), c.count("topk_group")
        if not m.gguf or groups > 1:
            if not groups or count % groups or count // groups < group_top:
                raise c.invalid("n_group", f"a divisor of the {count} experts that leaves {group_top} in a group")
            if not top <= keep * (count // groups) <= count:
                raise c.invalid("topk_group", f"at most n_group, and enough groups for {top} experts")
            if keep < groups:
                return Routing(top, scoring, normalize, eps, scale, groups, keep, group_top)
    return Routing(top, scoring, normalize, eps, scale)


def banks(m: Builder, width: int, module: str = "mlp.experts", gated: bool = True) -> Banks:
    """Gate, up and down as [experts, out, in], whether they are stored stacked, fused, or expert by expert."""
    count = m.config.size("num_experts")
    suffix = ".weight" if m.gguf else ""
    stacked = bool(m.gguf) or any(m.has(f"{module}.{name}_proj") for name in ("gate_up", "up", "down"))

    def bank(name: str, outputs: int, inputs: int) -> TracedTensor:
        if stacked:
            return m.weight(f"{module}.{name}_proj{suffix}", count, outputs, inputs)
        return m.stack(module, count, f"{name}_proj.weight", outputs, inputs)

    down = bank("down", m.hidden, width)
    if gated and (m.has(f"{module}.gate_up_proj.weight") if m.gguf else stacked):
        both = bank("gate_up", 2 * width, m.hidden)
        return both.narrow(1, 0, width), both.narrow(1, width, width), down
    return bank("gate", width, m.hidden) if gated else None, bank("up", width, m.hidden), down


def experts(
    m: Builder,
    x: TracedTensor,
    how: Routing,
    width: int,
    *,
    choice_bias: bool = False,
    gated: bool = True,
    function: str | None = None,
) -> TracedTensor:
    """The routed experts of one layer. A family adds its shared experts to this."""
    count = m.config.size("num_experts")
    bias = m.weight("mlp.gate.e_score_correction_bias", count) if choice_bias else None
    weights = m.linear(x, "mlp.gate", count).route(how, bias)
    return x.experts(weights, banks(m, width, gated=gated), activation=function or activation(m))
