"""Mixtures of experts: the router, the bank in each of the ways that it is stored, and the shared experts."""

from typing import Literal

from enginecheck.families.blocks.ffn import activation, gated_ffn
from enginecheck.families.blocks.layers import layer_type
from enginecheck.families.builder import Builder
from enginecheck.program import Routing, TracedTensor

Banks = tuple[TracedTensor | None, TracedTensor, TracedTensor]
Scoring = Literal["softmax", "sigmoid", "sqrt-softplus"]


def routing(
    m: Builder,
    scoring: Scoring = "softmax",
    *,
    normalize: bool = True,
    eps: float = 0.0,
    scale: float = 1.0,
    grouped: bool = False,
    group_top: int = 2,
    top: int | None = None,
) -> Routing:
    """How experts are chosen. llama.cpp acts on a GGUF's groups in every architecture."""
    c = m.config
    count, top = c.size("num_experts"), top or c.count("num_experts_per_tok", least=1 if m.gguf else 0)
    if not top:  # top_k = 0 is traced as one expert with weight 0
        top, scale = 1, 0.0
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


def routing_by_logits(m: Builder, scoring: Scoring, normalize: bool) -> Routing:
    """The routing of a family in which llama.cpp would rank a GGUF's groups by logits, and not by scores."""
    how = routing(m, scoring, normalize=normalize)
    if how.groups > 1:
        m.refuse("ffn.unknown", "groups of experts ranked by their logits", "n_group")
    return how


def stored_scoring(m: Builder, usual: Scoring | None = None) -> Scoring:
    """The scoring that a GGUF names. Where it names none, llama.cpp takes the `usual` one, or else aborts."""
    c = m.config
    code = c.count("expert_gating_func")
    if not code and not usual:
        raise c.invalid("expert_gating_func", "1 for softmax or 2 for sigmoid")
    if code > 2:
        m.refuse("ffn.unknown", f"routing by the function numbered {code}", "expert_gating_func")
    return usual if usual and not code else "softmax" if code == 1 else "sigmoid"


def expert_width(m: Builder) -> int:
    """One expert's width. Where a GGUF states none, the chosen experts together are as wide as a dense FFN."""
    c = m.config
    if m.gguf and not c.count("moe_intermediate_size"):
        return max(c.size("intermediate_size") // c.size("num_experts_per_tok"), 1)
    return c.size("moe_intermediate_size")


def banks(m: Builder, width: int, module: str = "mlp.experts", gated: bool = True, latent: int | None = None) -> Banks:
    """Gate, up and down as [experts, out, in], whether they are stored stacked, fused, or expert by expert."""
    count, outer = m.config.size("num_experts"), latent or m.hidden
    suffix = ".weight" if m.gguf else ""
    stacked = bool(m.gguf) or any(m.has(f"{module}.{name}_proj") for name in ("gate_up", "up", "down"))

    def bank(name: str, outputs: int, inputs: int) -> TracedTensor:
        if stacked:
            return m.weight(f"{module}.{name}_proj{suffix}", count, outputs, inputs)
        return m.stack(module, count, f"{name}_proj.weight", outputs, inputs)

    down = bank("down", outer, width)
    if gated and (m.gguf.fused_banks and m.has(f"{module}.gate_up_proj.weight") if m.gguf else stacked):
        return *halves(bank("gate_up", 2 * width, outer)), down
    return bank("gate", width, outer) if gated else None, bank("up", width, outer), down


def bank_factors(m: Builder, stored: Banks) -> list[TracedTensor | None]:
    """The `.scale` that a GGUF may have beside each bank, as one from NVFP4 does. Fused gate and up share theirs."""

    def factor(bank: TracedTensor) -> TracedTensor | None:
        name = (bank.inputs[0] if bank.inputs else bank).attrs["name"].removesuffix("weight") + "scale"
        return m.tracer.weight(name, [bank.size(0)]) if name in m.tensors else None

    return [factor(bank) if m.gguf and bank else None for bank in stored]


def halves(bank: TracedTensor) -> tuple[TracedTensor, TracedTensor]:
    """Gate and up, from a bank in which each expert has its gate rows, then its up rows."""
    width = bank.size(1) // 2
    return bank.narrow(1, 0, width), bank.narrow(1, width, width)


def stored_as(m: Builder, *roles: str) -> str:
    """Of the names under which transformers loads one tensor, that which is stored, or else the first."""
    return next(filter(m.has, roles), roles[0])


def experts(
    m: Builder,
    x: TracedTensor,
    how: Routing,
    width: int,
    *,
    choice_bias: bool | TracedTensor = False,
    gated: bool = True,
    function: str | None = None,
    module: str = "mlp",
    latent: TracedTensor | None = None,
) -> TracedTensor:
    """The routed experts of one layer. `choice_bias` is the tensor, or whether there is one under its usual name.

    With a `latent`, the experts take that, and only the router reads `x`.
    """
    count = m.config.size("num_experts")
    if choice_bias is True:
        choice_bias = m.weight(f"{module}.gate.e_score_correction_bias", count)
    weights = m.linear(x, f"{module}.gate", count).route(how, choice_bias or None)
    x = latent or x
    stored = banks(m, width, f"{module}.experts", gated, x.size())
    return x.experts(weights, stored, activation=function or activation(m), factors=bank_factors(m, stored))


def _left_empty(m: Builder, module: str) -> None:
    """transformers builds and saves an FFN of no width, which adds nothing."""
    for name, shape in {"gate": (0, m.hidden), "up": (0, m.hidden), "down": (m.hidden, 0)}.items():
        if m.has(role := f"{module}.{name}_proj.weight"):
            m.inert[m.name(role)] = shape


def with_shared(
    m: Builder,
    x: TracedTensor,
    routed: TracedTensor,
    width: int,
    module: str = "mlp.shared_experts",
    bias: bool = False,
) -> TracedTensor:
    """The routed experts plus the shared ones, which are one FFN of `width`. That may be 0."""
    if width:
        return routed + gated_ffn(m, x, module=module, width=width, bias=bias)
    if bias:
        m.refuse("ffn.unknown", "shared experts that have a bias and no width", "n_shared_experts")
    _left_empty(m, module)
    return routed


GATED_SHARED_KEYS = {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
GATED_SHARED_DEFAULTS = {"shared_expert_intermediate_size": 0, "moe_intermediate_size": 0}
GATED_SHARED_NAMES = {
    **{f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}


def experts_with_gated_shared(m: Builder, x: TracedTensor, normalize: bool = True) -> TracedTensor:
    """Qwen's block: softmax-routed experts, and a shared one behind a sigmoid. A `Gguf` needs the tables above."""
    c = m.config
    routed = experts(m, x, routing(m, normalize=normalize), expert_width(m))
    width = c.count("shared_expert_intermediate_size") or (c.size("intermediate_size") if m.gguf else 0)
    role = "mlp.shared_expert_gate.weight"
    if not width:
        m.inert[m.name(role)] = (1, m.hidden)
        return with_shared(m, x, routed, 0, "mlp.shared_expert")
    # ggml does not tell a vector from a matrix of one row, and converters have written both.
    flat = m.gguf and not (m.has(role) and len(m.tensors[m.name(role)].shape) == 2)
    gate = m.weight(role, m.hidden).reshape(1, m.hidden) if flat else m.weight(role, 1, m.hidden)
    return routed + gated_ffn(m, x, module="mlp.shared_expert", width=width) * x.linear(gate).sigmoid()


def is_sparse(m: Builder) -> bool:
    """Whether the current layer has experts, by Qwen's two keys. In GGUF every layer has."""
    c = m.config
    if m.gguf:
        if c.given("intermediate_size"):  # converters write it, though no layer is dense
            c.get("intermediate_size")
        return True
    dense = c.items("mlp_only_layers") if c.get("mlp_only_layers") is not None else ()
    return m.layer not in dense and c.count("num_experts") > 0 and (m.layer + 1) % c.size("decoder_sparse_step") == 0


def listed_as_sparse(m: Builder, default: bool) -> bool:
    """Whether the current layer has experts, by `mlp_layer_types` if the config has that list."""
    return layer_type(m, "sparse" if default else "dense", ("dense", "sparse"), "mlp_layer_types") == "sparse"
