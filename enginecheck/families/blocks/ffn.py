"""Dense feed-forward blocks, and the activations by transformers' names."""

from enginecheck.families.builder import Builder
from enginecheck.program import TracedTensor

_ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "quick_gelu", "relu", "relu2", "sigmoid", "tanh")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
}


def activation(m: Builder, key: str = "hidden_act") -> str:
    """The op for the activation that a key names."""
    name = m.config.text(key)
    if name not in _ACTIVATIONS:
        m.refuse("ffn.unknown", f"the activation {name[:40]!r}", key)
    return _ACTIVATIONS.get(name, "silu")


def gated_ffn(
    m: Builder,
    x: TracedTensor,
    *,
    module: str = "mlp",
    width: int | None = None,
    function: str | None = None,
    bias: bool = False,
    fused: bool = False,
) -> TracedTensor:
    """down(activation(gate) * up). A `fused` matrix holds the gate, then up."""
    width = width or m.config.size("intermediate_size")
    if fused:
        gate, up = m.projection(f"{module}.gate_up_proj", 2 * width, bias=bias).split(width, width)
    else:
        gate, up = (m.projection(f"{module}.{name}_proj", width, bias=bias) for name in ("gate", "up"))
    return m.linear(gate(x).activate(function or activation(m)) * up(x), f"{module}.down_proj", m.hidden, bias)


def plain_ffn(
    m: Builder,
    x: TracedTensor,
    *,
    module: str = "mlp",
    width: int | None = None,
    function: str | None = None,
    bias: bool = False,
) -> TracedTensor:
    """down(activation(up))."""
    y = m.linear(x, f"{module}.up_proj", width or m.config.size("intermediate_size"), bias)
    return m.linear(y.activate(function or activation(m)), f"{module}.down_proj", m.hidden, bias)
