"""A model as vLLM sets it up: its precision, its quantisation and its longest context."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from enginecheck.examine.devices import parse_gpu
from enginecheck.examine.examined import Examined
from enginecheck.examine.sizing import matrices
from enginecheck.loader.formats.layout import Layout, Parts
from enginecheck.loader.formats.schemes import declared_blocks
from enginecheck.lowering import Plan
from enginecheck.runtimes.sizing import indexer_size
from enginecheck.runtimes.vllm.splits import Split, splits

MODELOPT_FILE = "hf_quant_config.json"

_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
_LATENT = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "kimi_k2", "youtu")
_LENGTHS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions"),
    *("max_sequence_length", "max_seq_length", "seq_len"),
)
_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


class VllmModel:
    """What the rules and the memory both need. `capability` is None unless a GPU was named."""

    def __init__(self, examined: Examined, plan: Plan) -> None:
        self.examined, self.plan, self.config = examined, plan, examined.checkpoint.config or {}
        self.capability = None if examined.options.gpu is None else parse_gpu(examined.options.gpu).capability
        self.family = str(examined.traced.family)
        self.indexer = indexer_size(examined)
        inner = self.config.get("text_config")
        self.text: Mapping[str, Any] = inner if isinstance(inner, Mapping) else self.config

    def lacks(self, capability: int) -> bool:
        """Whether the GPU is known to be older than this."""
        return self.capability is not None and self.capability < capability

    @property
    def dtype(self) -> str:
        """The type that `--dtype auto` computes in."""
        half = self.examined.setting("dtype", "torch_dtype") == "float16"
        if self.family in _NO_FLOAT16:
            return "f32" if self.lacks(80) else "bf16"
        return "f16" if half or self.lacks(80) else "bf16"

    @property
    def is_latent(self) -> bool:
        """Whether latent attention has vLLM's kernels for it. Otherwise it is expanded into heads."""
        return self.text.get("model_type", self.family) in _LATENT

    @cached_property
    def splits(self) -> list[list[Split]]:
        """How its matrices are fused and cut."""
        return splits(self.plan)

    @cached_property
    def block(self) -> tuple[str, Mapping[str, Any]]:
        """The quantisation that vLLM reads, and the key or file that has it. Empty if there is none."""
        for key, values in declared_blocks(self.config).items():
            if key.endswith("_config") and isinstance(values, Mapping):
                return key, values
        try:
            side = json.loads(self.examined.checkpoint.folder.read(MODELOPT_FILE) or b"{}")
        except (ValueError, RecursionError):  # the loader has refused it
            return "", {}
        values = side.get("quantization", side) if isinstance(side, dict) else None
        return (MODELOPT_FILE, values) if values and isinstance(values, Mapping) else ("", {})

    @property
    def method(self) -> str:
        """Its `quant_method`, or nothing."""
        values = self.block[1]
        return str(values.get("quant_method") or ("modelopt" if "quant_algo" in values else "")).lower()

    @cached_property
    def declared(self) -> dict[str, Layout] | None:
        """The layout that the config gives each quantised matrix. None if the scheme does not say."""
        if not self.block[1]:
            return {}
        from enginecheck.loader.formats.sizes import declared_layouts

        return declared_layouts(self.examined.checkpoint, *matrices(self.plan.graph))[1]

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """The layout of each quantised matrix: the stored one where the loader knows it, or else the declared one."""
        tensors, weights = self.examined.traced.tensors, self.plan.graph.weights
        stored = {name: info.parts for name, info in tensors.items() if info.parts and name in weights}
        declared = {name: each for name, each in (self.declared or {}).items() if name in stored or name not in tensors}
        return declared | {name: parts.layout for name, parts in stored.items() if isinstance(parts, Parts)}

    @cached_property
    def longest(self) -> tuple[int, str] | None:
        """The most that --max-model-len can be, and the key that says so. None if vLLM finds no limit."""
        lengths: dict[str, float] = {key: self.text[key] for key in _LENGTHS if _is_number(self.text.get(key))}
        if (own := self.examined.traced.limit) and not lengths.keys() & {*_LENGTHS[:3]} and self._has_default:
            lengths[_LENGTHS[0]] = own
        if _is_number(self.text.get("model_max_length")):
            lengths = {"model_max_length": self.text["model_max_length"]}
        if not lengths:
            return None
        key = min(lengths, key=lengths.__getitem__)
        return int(lengths[key] * self._rope_factor), key if self.text is self.config else f"text_config.{key}"

    @property
    def _has_default(self) -> bool:
        return any(key.endswith(_LENGTHS[:3]) for key in self.examined.traced.keys)

    @property
    def _rope_factor(self) -> float:
        block = self.text.get("rope_scaling") or self.text.get("rope_parameters")
        if "gemma3" in self.family or not isinstance(block, Mapping):
            return 1
        factor = 1
        for rope in [each for each in block.values() if isinstance(each, Mapping)] or [block]:
            if rope.get("rope_type", rope.get("type")) not in _ALREADY_SCALED and _is_number(rope.get("factor")):
                factor = rope["factor"]
        return factor


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e40
