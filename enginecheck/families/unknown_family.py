"""The refusal of a checkpoint that no family covers: what kind of file it is, or the nearest known family."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from enginecheck.families.accounts.tensors import pattern
from enginecheck.families.builder import Builder
from enginecheck.families.claims import claimed, transformers_types
from enginecheck.families.config import Config, ConfigError, GgufConfig
from enginecheck.families.family import Family
from enginecheck.families.registry import ARCHITECTURES, ENCODERS, FAMILIES, declaration, gguf_family
from enginecheck.loader import Checkpoint
from enginecheck.program import Graph, ShapeError
from enginecheck.program.graph import stored
from enginecheck.refusals import Program, Refusal
from enginecheck.refusals.words import listed

_FEATURE_PATTERNS = {
    "an encoder and a decoder": r"encoder_attn|EncDecAttention|crossattention|cross_attn_",
    "an encoder": r"^(\w+\.)?encoder\.layer\.",
    "latent attention": r"kv_a_proj|attn_kv_a",
    "a sparse-attention indexer": r"indexer",
    "recurrent layers": r"A_log|ssm_a$|time_decay|time_mix",
    "fused QKV": r"qkv|query_key_value|c_attn",
    "separate Q, K and V": r"k_proj|attn_k\.",
    "a QK norm": r"[._]k_(layer)?norm",
    "experts": r"experts|_exps",
    "a gated FFN": r"gate_proj|gate_up_proj|ffn_gate[._]|\.w3\.",
    "a vision tower": r"vision|visual|patch_embed",
}
_NEAREST: dict[object, str | None] = {}
_COMMONEST = ("llama", "qwen2", "qwen3", "mistral", "qwen3_moe", "mixtral", "deepseek_v3", "gemma2", "gpt2")
_CLAIM = "If you know that it computes what {0} does, declare that with `--as-family {0}`."
_ASK = "Ask its publisher for a checkpoint of a known family, or for its code in transformers."
_PROBE = (
    "To test an engine against a transformers that knows this family, run "
    "`enginecheck probe SOURCE --engine NAME --reference-python PYTHON`."
)
_LAYER = re.compile(r"\.(\d{1,6})\.")


def not_a_model(checkpoint: Checkpoint) -> Program | None:
    """The refusal of a valid file that holds something other than a model."""
    config = checkpoint.config or {}
    gguf = checkpoint.container == "gguf"
    kind = config.get("general.type") if gguf else None
    lora = any("lora_" in name for name, _ in zip(checkpoint.tensors, range(8), strict=False))
    if kind == "adapter" or "peft_type" in config or (lora and not config):
        return adapter(checkpoint)
    if gguf and (kind == "mmproj" or config.get("general.architecture") == "clip"):
        return Program("a multimodal projector (mmproj), not a language model", code="program.not-a-model")
    if kind == "imatrix":
        return Program("an importance matrix, not a model", code="program.not-a-model")
    if gguf and not checkpoint.tensors:
        return Program("a vocabulary-only GGUF, with no tensors", code="program.not-a-model")
    return None


def adapter(checkpoint: Checkpoint) -> Program:
    """The refusal of a LoRA adapter, alone or saved unmerged with its base."""
    base = _adapter_base(checkpoint)
    why = f"a LoRA adapter{f' for {str(base)[:200]}' if base else ''}, not a whole model: merge it into its base"
    return Program(why, code="program.adapter")


def _adapter_base(checkpoint: Checkpoint) -> Any:
    config, key = checkpoint.config or {}, "base_model_name_or_path"
    if checkpoint.container == "gguf":
        return config.get("general.base_model.0.name")
    try:
        return config.get(key) or json.loads(checkpoint.folder.read("adapter_config.json") or b"{}").get(key)
    except (ValueError, AttributeError, RecursionError):
        return None


def unknown(checkpoint: Checkpoint, name: object, refusals_of: Callable[[Checkpoint], list[Refusal]]) -> Program:
    """The refusal of a checkpoint with no config, or with a family that is not known.

    `refusals_of` traces it under a claim, which shows whether it looks like the nearest family.
    """
    key = "general.architecture" if checkpoint.container == "gguf" else "model_type"
    patterns = {pattern(each) for each in checkpoint.tensors}
    features = [
        feature for feature, regex in _FEATURE_PATTERNS.items() if any(re.search(regex, each) for each in patterns)
    ]
    hints = []
    if depth := len({found[1] for each in checkpoint.tensors if (found := _LAYER.search(each))}):
        hints.append(f"the tensors suggest {depth} layers{' with ' if features else ''}{', '.join(features)}")
    if nearest := _remembered_nearest(checkpoint, str(name)[:80], patterns):
        hints.append(f"the nearest known family is {nearest}")
    if checkpoint.config is None:
        why = "there is no config.json (--config supplies one)"
        return Program(why, code="program.no-config", detail="; ".join(hints))
    why = f"the config has no {key}" if name is None else f"the family {str(name)[:80]!r} is not known"
    advice = ""
    if checkpoint.container != "gguf":
        as_nearest = refusals_of(claimed(checkpoint, nearest)) if nearest and not _in_transformers(name) else None
        kind, hint, advice = _kind_of_unknown(checkpoint, name, nearest or "", as_nearest)
        why, hints = f"{why}{kind}", [*hints, *filter(None, [hint])]
    return Program(why, code="program.unknown-family", key=key, detail="; ".join(hints), advice=advice)


def _in_transformers(name: object) -> bool:
    return isinstance(name, str) and name in transformers_types()


def _kind_of_unknown(
    checkpoint: Checkpoint, name: object, nearest: str, as_nearest: list[Refusal] | None
) -> tuple[str, str, str]:
    """Whether transformers has the type, it needs its own code, or it looks like `nearest`; a hint; the remedy."""
    if _in_transformers(name):
        return ": transformers has it, and enginecheck does not", "", _PROBE
    fits = as_nearest is not None and all(each.code == "program.unknown-key" for each in as_nearest)
    unread = [each.key or "" for each in as_nearest or ()]
    seen = "tensors and keys" if checkpoint.tensors else "keys"
    alike = f"it looks like {nearest}, by its {seen}" if fits else ""
    if fits and unread:
        alike = f"it looks like {nearest} but for {listed(unread, 5)}, which {nearest} does not read"
    advice = f"{_CLAIM.format(nearest)} {_PROBE}" if fits else _ASK
    mapped = (checkpoint.config or {}).get("auto_map")
    if isinstance(mapped, Mapping) and any(str(auto).startswith("AutoModel") for auto in mapped):
        return ": it needs its own code (auto_map), which is never run", alike, advice
    if fits:
        return f": {alike}", "", advice
    if name is None:
        return "", "", "Set `model_type` in the config."
    return ": it needs its own code, which neither transformers 5.27.1 nor the checkpoint has", "", _PROBE


def _remembered_nearest(checkpoint: Checkpoint, name: str, patterns: set[str]) -> str | None:
    """Tracing every family takes half a second, and a registry has many fine-tunes of one model."""
    config = checkpoint.config or {}
    inner = config.get("text_config")
    # Of the texts in a config, which name the model and its maker, only the keys count.
    values = (inner if isinstance(inner, Mapping) else config).items()
    numbers = frozenset((key, value if isinstance(value, int | float) else None) for key, value in values)
    alike = checkpoint.container, name, hash(frozenset(checkpoint.tensors)), hash(numbers)
    if alike not in _NEAREST:
        _NEAREST[alike] = _nearest(checkpoint, name, patterns)
    return _NEAREST[alike]


def _nearest(checkpoint: Checkpoint, name: str, patterns: set[str]) -> str | None:
    """The family that would read the most of these tensors, or failing those, of these keys."""
    from difflib import SequenceMatcher

    config = checkpoint.config or {}
    inner = config.get("text_config")
    config = inner if isinstance(inner, Mapping) else config
    given = {_without_prefix(each) for each in patterns}
    rated = []
    for each in ARCHITECTURES if checkpoint.container == "gguf" else FAMILIES | ENCODERS:
        model_type = ARCHITECTURES[each] if checkpoint.container == "gguf" else each
        family = gguf_family(each) if checkpoint.container == "gguf" else declaration(model_type)
        if isinstance(family, Family):
            tensors = _overlap(given, _read_patterns(checkpoint, family, config, name)) if given else 0
            keys = _overlap(set(config), set(family.defaults))
            similarity = SequenceMatcher(None, name, each).ratio()
            popularity = -_COMMONEST.index(model_type) if model_type in _COMMONEST else -len(_COMMONEST)
            rated.append((round(tensors, 2), similarity if similarity > 0.7 else 0, round(keys, 1), popularity, each))
    best = max(rated)
    return best[-1] if best[0] >= 0.25 or (not given and (best[1] or best[2] >= 0.2)) else None


def _without_prefix(name: str) -> str:
    return re.sub(r"^((model|language_model|transformer|\w*bert\w*)\.)+", "", name)


def _overlap(a: set[str], b: set[str]) -> float:
    return len(a & b) / max(len(a | b), 1)


def _read_patterns(checkpoint: Checkpoint, family: Family, values: Mapping[str, Any], name: str) -> set[str]:
    """The patterns that a few layers of the family would read, with the checkpoint's boolean keys."""
    flags = {key: value for key, value in values.items() if isinstance(value, bool)}
    config = Config(flags, family.defaults, "", family.keys, family.aliases)
    if checkpoint.container == "gguf" and family.gguf:
        config = GgufConfig(values, checkpoint.types, name, family)
    try:
        m = Builder(family, config, checkpoint.tensors, vocabulary=1)
        m.most_layers = 6
        leaves = (node for node in Graph(family.forward(m)) if node.op in ("weight", "stack"))
        names = {pattern(stored(node)[0][0]) for node in leaves}  # of a stack, one expert stands for all
        return set(map(_without_prefix, names))
    except (ConfigError, ShapeError):
        return set()
