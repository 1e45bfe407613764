"""Dense feed-forward blocks, and the activations by transformers' names."""

from enginecheck.families.builder import Builder, Projection
from enginecheck.families.config import Config
from enginecheck.program import TracedTensor
from enginecheck.program.gating import gated

_ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "quick_gelu", "relu", "relu2", "sigmoid", "tanh")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
}


def activation(m: Builder, key: str = "hidden_act", config: Config | None = None) -> str:
    """The op for the activation that a key names, by default in the builder's own config."""
    name = (config or m.config).text(key)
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
    scales: bool = True,
    limit: float | None = None,
    late_limit: bool = False,
    up_shift: float = 0.0,
) -> TracedTensor:
    """down(activation(gate) * up). A `fused` matrix holds the gate, then up. The limits are as for experts.

    Some architectures in llama.cpp load a GGUF's `scales` and do not apply them. Those stay unread, and so refuse.
    """
    width = width or m.config.size("intermediate_size")
    if fused:
        gate, up = _projection(m, f"{module}.gate_up_proj", 2 * width, m.hidden, bias, scales).split(width, width)
    else:
        gate, up = (_projection(m, f"{module}.{n}_proj", width, m.hidden, bias, scales) for n in ("gate", "up"))
    y = gated(gate(x), up(x), function or activation(m), limit, late_limit, up_shift)
    return _projection(m, f"{module}.down_proj", m.hidden, width, bias, scales)(y)


def plain_ffn(
    m: Builder,
    x: TracedTensor,
    *,
    module: str = "mlp",
    width: int | None = None,
    function: str | None = None,
    bias: bool = False,
    scales: bool = True,
) -> TracedTensor:
    """down(activation(up))."""
    width = width or m.config.size("intermediate_size")
    y = _projection(m, f"{module}.up_proj", width, x.size(), bias, scales)(x).activate(function or activation(m))
    return _projection(m, f"{module}.down_proj", m.hidden, width, bias, scales)(y)


def _projection(m: Builder, role: str, outputs: int, inputs: int, bias: bool, scales: bool) -> Projection:
    found = m.projection(role, outputs, inputs, bias)
    return found if scales else found._replace(scale=None)
