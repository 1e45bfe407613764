"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped gate."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import Banks, banks, routing_by_logits
from enginecheck.families.blocks.layers import slides, window_if
from enginecheck.families.blocks.rope import from_gguf, head_size, rope, stored_factor
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_SWISHES = {1.702: "quick_gelu", 1.0: "silu"}


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    sliding, rotary = slides(m, period=2), rope(m)
    if m.gguf and sliding:
        rotary = from_gguf(m, head_size(m), c.optional_positive("rope_local_base_freq"), stored_factor(m))
    return attention(m, x, rotary, bias=c.flag("attention_bias"), window=window_if(m, sliding), sinks=True)


def stored_experts(m: Builder, count: int) -> tuple[Banks, list[TracedTensor]]:
    """The banks and their biases. In safetensors the outputs of gate and up alternate."""
    if m.gguf or m.mlx:
        width = m.config.size("moe_intermediate_size" if m.gguf else "intermediate_size")
        outputs, end = {"gate": width, "up": width, "down": m.hidden}, ".bias" if m.gguf else "_bias"
        return banks(m, width), [m.weight(f"mlp.experts.{name}_proj{end}", count, n) for name, n in outputs.items()]

    def bank(role: str, outputs: int, inputs: int) -> TracedTensor:
        # Floats are stored [in, out], and MXFP4 [out, in].
        if m.has(role) and m.tensors[m.name(role)].format != "MXFP4":
            return m.weight(role, count, inputs, outputs).t()
        return m.weight(role, count, outputs, inputs)

    width = m.config.size("intermediate_size")
    both, down = bank("mlp.experts.gate_up_proj", 2 * width, m.hidden), bank("mlp.experts.down_proj", m.hidden, width)
    bias = m.weight("mlp.experts.gate_up_proj_bias", count, 2 * width)
    gate, up, gate_bias, up_bias = (each.narrow(1, start, 1, width) for each in (both, bias) for start in (0, 1))
    return (gate, up, down), [gate_bias, up_bias, m.weight("mlp.experts.down_proj_bias", count, m.hidden)]


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    count, alpha = c.size("num_experts"), c.number("swiglu_alpha")
    if alpha not in _SWISHES:
        m.refuse("ffn.unknown", f"a gate of x * sigmoid({alpha:g} * x)", "swiglu_alpha")
    weights = m.linear(x, "mlp.gate", count, bias=True).route(routing_by_logits(m, "softmax", normalize=True))
    limit = c.number("swiglu_limit", least=0)
    return x.experts(weights, *stored_experts(m, count), _SWISHES.get(alpha, "silu"), limit, up_shift=1.0)


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36, "head_dim": 64}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"attention_bias": True, "sliding_window": 128, "layer_types": None}
    | {"rope_theta": 150000.0, "rope_parameters": _YARN}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    aliases={"num_experts": "num_local_experts"},
    names={"mlp.gate": "mlp.router"},
    gguf=Gguf(
        inert=("feed_forward_length",), names={"post_attention_layernorm": "post_attention_norm"}, head="required"
    ),
)
