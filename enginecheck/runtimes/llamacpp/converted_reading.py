"""The predicted GGUF as a `Reading`, which names the config key behind each fault and each difference."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from enginecheck.examine.examined import Examined, examine_checkpoint
from enginecheck.examine.needs import UNKNOWN_KEY
from enginecheck.loader import Checkpoint, TensorInfo
from enginecheck.lowering import Plan
from enginecheck.refusals import MissingTensor, Notice, Program, Refusal, UnreadTensor
from enginecheck.refusals.comparison import Difference
from enginecheck.runtimes.llamacpp.assertions import metadata_faults
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ORIGINAL, ConverterConfig
from enginecheck.runtimes.llamacpp.extras import is_read
from enginecheck.runtimes.runtime import OTHER_ENGINE, Reading

_UNTIE = "Store a copy of the embedding as the head, and set `KEY` to `false` in config.json."
_REMOVE = "Remove the waived tensors, such as `TENSOR`, from the safetensors files: the converter would keep them."
_DENSE = "Convert with `--sentence-transformers-dense-modules`, and then compare the two with `enginecheck diff`."

# The keys that can make a converted tensor missing, unread or of another shape. The first pattern that fits counts.
_TENSOR_KEYS = {
    r"^(output|token_embd)\.weight": "tie_word_embeddings",
    r"attn_\w+\.bias": "attention_bias attention_out_bias qkv_bias use_bias bias",
    r"(ssm_conv1d|shortconv\.\w+)\.bias": "use_conv_bias conv_bias mamba_conv_bias",
    r"(?<!exp_probs_b)\.bias": "mlp_bias use_bias bias mamba_proj_bias projectors_bias",
    r"_shexp": "shared_expert_intermediate_size n_shared_experts moe_num_shared_experts",
    r"exp_probs_b": "use_expert_bias mlp_layer_types",
    r"ffn_": "mlp_only_layers decoder_sparse_step moe_layers mlp_layer_types n_inner ffn_hidden_size intermediate_size",
    r"attn_[qk]_norm": "use_qk_norm qk_layernorm head_dim",
    r"attn_q(_a|_b)?\.|attn_q_a_norm": "q_lora_rank head_dim",
    r"attn_": "head_dim num_key_value_heads multi_query",
    r"position_embd": "n_ctx",
    r"per_layer_token_embd": "vocab_size_per_layer_input",
    r"rope_f": "rope_parameters rope_scaling",
}
# Keys behind a difference that only one family has.
_FAMILY_KEYS = {
    "score scale": "scale_attn_weights scale_attn_by_inverse_layer_idx attn_config",
    "activation": "swiglu_alpha",
    "query temperature": "attn_temperature_tuning floor_scale attn_scale",
}
_ROPE_KEY = re.compile(r"[\w-]+\.rope\.(freq_base|scaling\.(type|factor|original_context_length))")
# What llama.cpp assumes for the keys of a rope block, where it does not get them.
_DEFAULT_ROPE = {
    **{"attention_factor": None, "beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1},
    **{"mscale": None, "mscale_all_dim": None, "rope_type": "default", "type": "default", ORIGINAL: None},
    **{"rotary_pct": 1, "mrope_section": None},
}
_NO_ROPE_KEYS = ("no_rope_layers", "no_rope_layer_interval", "layer_types", "sliding_window_pattern")
_TOP_LEVEL_ROPE_KEYS = ("partial_rotary_factor", "rotary_pct", ORIGINAL)


class ConvertedReading(Reading):
    """`waived` are the source's unread tensors that are waived, and that conversion keeps all the same."""

    def __init__(self, source: Checkpoint, header: Header, waived: Sequence[str]) -> None:
        infos = {name: TensorInfo(name, "F32", shape, 0, 0, 0) for name, shape in header.tensors.items()}
        converted = Checkpoint(source.name, "gguf", header.metadata, infos, (), source.folder, types=header.types)
        super().__init__(converted, header.generated)
        self._header, self._config, self._waived = header, header.config, waived

    def original(self, examined: Examined) -> Examined:
        """With the folded factors at what conversion leaves of them."""
        if not self._header.folded:
            return examined
        source = replace(examined.checkpoint, config={**(examined.checkpoint.config or {}), **self._header.folded})
        return replace(examined, traced=examine_checkpoint(source, examined.options).traced)

    def makes_up_for(self, difference: Difference) -> bool:
        """Ropes that differ only in their pairs, where Q and K are reordered to suit."""
        return self._header.halved and difference.code == "diff.rope" and not difference.certain

    def faults(self, theirs: Examined) -> list[Refusal]:
        """Those of tracing, other than keys that llama.cpp ignores, and llama.cpp's assertions."""
        header = self._header
        faults = [each for each in theirs.traced.findings.refusals if not _is_ignored_key(each, header.architecture)]
        return faults + metadata_faults(header.metadata, header.types, header.architecture)

    def unloadable(self, fault: Refusal) -> Refusal:
        """`llamacpp.unloadable`, or `llamacpp.unverified` where enginecheck cannot follow the GGUF's program."""
        config, key = self._config, self._header.origins.get(fault.key or "")
        if tensor := getattr(fault, "tensor", None):
            keys = next((keys for pattern, keys in _TENSOR_KEYS.items() if re.search(pattern, tensor)), "").split()
            keys = [each for each in keys if each in config.values or each in config.given]
            keys.sort(key=lambda each: not _is_changed(config, each))
            key = config.path(keys[0]) if keys else None
        what, advice, key = fault.message, OTHER_ENGINE, key or fault.key
        if fault.code in (UNKNOWN_KEY, "attention.unknown", "ffn.unknown"):
            why = f"what llama.cpp would compute from the GGUF is not known: {what}"
            return Program(why, code="llamacpp.unverified", key=key)
        if isinstance(fault, MissingTensor):
            what = f"it would lack {tensor}"
            advice = _UNTIE if tensor == "output.weight" and key != tensor else advice
        elif isinstance(fault, UnreadTensor):
            what = f"it would hold {tensor}, which llama.cpp does not use in {self._header.architecture}"
            advice = _REMOVE if self._waived else advice
        refusal = Program(f"the GGUF would not load: {what}", code="llamacpp.unloadable", key=key, advice=advice)
        return refusal.with_placeholders(TENSOR=next(iter(self._waived), None))

    def drift(self, difference: Difference) -> Refusal:
        """`llamacpp.drift`, under the likeliest key."""
        config = self._config
        own = [config.path(key) for key in _FAMILY_KEYS.get(difference.what, "").split() if _is_changed(config, key)]
        keys = list(dict.fromkeys((*own, *_rope_keys(difference, config), *difference.keys)))
        why = f"conversion would change the {_change(difference)}"
        if keys and keys[0].removeprefix(config.prefix).partition(".")[0] not in config.given:
            why += f"; config.json has no {keys[0]}"
        if keys[1:]:
            why += f"; see also {', '.join(keys[1:4])}"
        biases = [name for name in self._waived if name.endswith(".bias") and difference.code == "diff.bias"]
        advice, key = _REMOVE if biases else "" if keys else OTHER_ENGINE, next(iter(keys), None)
        if self._header.architecture == "gemma-embedding" and difference.b == "none" and not difference.layers:
            advice = _DENSE
        refusal = Program(why, code="llamacpp.drift", key=key, advice=advice, layers=difference.layers)
        return refusal.with_placeholders(TENSOR=next(iter(biases), None))

    def near(self, difference: Difference) -> Notice:
        """`llamacpp.near`."""
        why = f"{_change(difference)}; that is within its own rounding"
        return Notice("llamacpp.near", why, next(iter(difference.keys), None))

    def hidden_drifts(self, plan: Plan) -> list[Refusal]:
        """Without a causal mask, llama.cpp's windows, chunks and short convolutions differ from transformers'."""
        if self._header.halved and not self._suits_halves(plan):
            why = "conversion would change the model: it reorders Q and K for other pairs than the rope has"
            return [
                Program(why, code="llamacpp.drift", key=self._config.path(f"{self._config.rope_key}.mrope_section"))
            ]
        masks = {node.attrs["mask"] for node in plan.graph.nodes if "mask" in node.attrs}
        local = self._header.architecture in ("llama4", "lfm2", "lfm2moe")
        symmetric = self._header.architecture in ("modern-bert", "gemma-embedding")  # as in transformers
        if symmetric or not any(not mask.causal and (mask.window or local) for mask in masks):
            return []
        why = "conversion would change the model: without a causal mask, llama.cpp's windows and convolutions differ"
        return [Program(why, code="llamacpp.drift", key=self._config.path("is_causal"))]

    def _suits_halves(self, plan: Plan) -> bool:
        """Whether the source rotates adjacent pairs, and the sections make llama.cpp rotate halves."""
        sections = self._header.metadata.get(f"{self._header.architecture}.rope.dimension_sections", [0])
        return all(sections[:2]) and all(node.attrs["rope"].adjacent for node in plan.graph if node.op == "rope")


def _is_ignored_key(refusal: Refusal, architecture: str) -> bool:
    """A key that llama.cpp does not read, or a rope key that is unread because no layer has that rope."""
    key = refusal.key or ""
    ignored = _ROPE_KEY.fullmatch(key) or not is_read(key.removeprefix(f"{architecture}."), architecture)
    return refusal.code == UNKNOWN_KEY and bool(ignored)


def _is_changed(config: ConverterConfig, key: str) -> bool:
    """Whether config.json has another value than the family's default."""
    return key in config.given and config.given[key] != config.family.defaults.get(key)


def _change(difference: Difference) -> str:
    return f"{difference.what}: {difference.a}, and in llama.cpp {difference.b}"


def _rope_keys(difference: Difference, config: ConverterConfig) -> list[str]:
    """The keys of the rope block that are not at the value that llama.cpp assumes."""
    if difference.code != "diff.rope":
        return []
    thetas = config.given.get("layer_rope_theta")
    if isinstance(thetas, list) and any(each != config.rope.get("rope_theta") for each in thetas):
        return [config.path("layer_rope_theta")]
    if "none" in (difference.a, difference.b):
        return [config.path(key) for key in _NO_ROPE_KEYS if config.given.get(key)]
    if ("adjacent" in difference.a) != ("adjacent" in difference.b):
        return [config.path("rope_interleave")] if "rope_interleave" in config.given else []
    given = config.given.get(config.rope_key) or {}
    blocks = {f"{config.rope_key}.{kind}.": block for kind, block in given.items() if isinstance(block, Mapping)}
    blocks |= {f"{config.rope_key}.": given, "": {key: config.given.get(key) for key in _TOP_LEVEL_ROPE_KEYS}}
    return [
        config.path(start + key)
        for key, default in _DEFAULT_ROPE.items()
        for start, block in blocks.items()
        if block.get(key) not in (default, None)
    ]
