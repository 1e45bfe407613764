"""The products in a gated FFN and in gated attention, which families trace and units expand into."""

from enginecheck.program.tensor import TracedTensor


def gated(
    gate: TracedTensor,
    up: TracedTensor,
    activation: str,
    limit: float | None = None,
    late_limit: bool = False,
    up_shift: float = 0.0,
) -> TracedTensor:
    """activation(gate) * up. The other arguments are as in `TracedTensor.experts`."""
    if limit is None:
        gate = gate.activate(activation)
    else:
        up = up.clamp(-limit, limit)
        gate = (
            gate.activate(activation).clamp(high=limit) if late_limit else gate.clamp(high=limit).activate(activation)
        )
    return gate * (up + up_shift if up_shift else up)


def gated_heads(heads: TracedTensor, factors: TracedTensor, by_head: bool) -> TracedTensor:
    """The merged heads times `factors`, of which there is one for each value, or for each head."""
    return (heads * factors.unsqueeze(-1)).merge_heads() if by_head else heads.merge_heads() * factors
