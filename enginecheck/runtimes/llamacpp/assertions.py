"""llama.cpp's assertions on a GGUF's metadata, which a valid model can fail."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from enginecheck.refusals import Program, Refusal
from enginecheck.runtimes.llamacpp.extras import KEYS, LABELS, RANK, is_read

# Keys that it reads from every file, whether or not the family has a use for them.
_TYPES = {"general.name": "str", "general.file_type": "u32"}
_OWN_TYPES = dict.fromkeys(("embedding_length_out", "attention.key_length_swa", "attention.value_length_swa"), "u32")
_OWN_TYPES |= {name: kind for name, (kind, _) in KEYS.items()} | {"rope.section_order": "str"}
_MORE_TYPES = {
    **{name: {"vocab_size": "u32"} for name in ("llama", "deepseek2")},
    "phi3": {"attention.sliding_window": "u32"},
}
# In these, heads × head size must equal embedding_length.
_NO_HEAD_DIM = ("qwen2", "qwen2moe", "starcoder2", "cohere2", "olmo2", "gpt2", "gptneox", "phi3", "lfm2")
# Whether an architecture makes a cache for windows, by its sliding_window: absent, 0, or above 0.
_WINDOW_CACHE = {
    **dict.fromkeys(("gemma2", "gemma4", "cohere2", "gpt-oss"), (True, True, True)),
    **dict.fromkeys(("gemma3", "olmo2"), (False, False, True)),
    "llama4": (True, False, True),
}
_DELTA_NETS = ("qwen35", "qwen35moe", "qwen3next")
_SECTIONED = ("glm4", "glm4moe", "qwen35", "qwen35moe")
_FFN, _HEADS, _KV_HEADS = "feed_forward_length", "attention.head_count", "attention.head_count_kv"
_BY_LAYER = (_FFN, _HEADS, _KV_HEADS, "expert_feed_forward_length", "expert_used_count")
_UNEVEN = {"gemma4": (_FFN, _HEADS, _KV_HEADS), "lfm2": (_KV_HEADS,)}
_MOST_LAYERS = 512

Assertions = Iterator[tuple[str, bool, str]]  # a key, whether it is at fault, and why


def metadata_faults(metadata: Mapping[str, Any], types: Mapping[str, str], architecture: str) -> list[Refusal]:
    """A refusal for each key of a wrong type, or with a value that fails one of llama.cpp's assertions."""
    own = _OWN_TYPES | _MORE_TYPES.get(architecture, {})
    wanted = _TYPES | {f"{architecture}.{name}": kind for name, kind in own.items() if is_read(name, architecture)}
    faults = [
        (key, f"{key} is stored as {types[key]}, and must be {kind}")
        for key, kind in wanted.items()
        if types.get(key, kind) != kind
    ]
    keys = _Numbers(metadata, architecture)
    for rules in (_choices, _layers, _attention, _experts):
        faults += [(f"{architecture}.{name}", why) for name, fails, why in rules(keys) if fails]
    return [Program(why, code="llamacpp.metadata", key=key) for key, why in faults]


class _Numbers:
    """The numbers under an architecture's name. What is absent or of another type counts as 0, or as no list."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.architecture, self._metadata = architecture, metadata
        self.depth = self.size("block_count") - self.size("nextn_predict_layers")

    def get(self, name: str) -> Any:
        return self._metadata.get(f"{self.architecture}.{name}")

    def size(self, name: str) -> int:
        return value if type(value := self.get(name)) is int else 0

    def listed(self, name: str) -> list[int]:
        value = self.get(name)
        return [each for each in value if isinstance(each, int)] if isinstance(value, Sequence) else []

    def by_layer(self, name: str) -> list[int]:
        return self.listed(name) or [self.size(name)]


def _choices(keys: _Numbers) -> Assertions:
    for name, (_, values) in KEYS.items():
        if values and isinstance(value := keys.get(name), type(next(iter(values)))):
            yield (
                name,
                value not in values,
                f"{name} is {value!r:.60}, and must be one of {', '.join(map(str, values))}",
            )


def _layers(keys: _Numbers) -> Assertions:
    architecture = keys.architecture
    yield (
        "block_count",
        keys.size("block_count") > _MOST_LAYERS >= keys.depth,
        f"llama.cpp loads at most {_MOST_LAYERS} blocks",
    )
    for name in _BY_LAYER:
        uneven = len(set(keys.listed(name)[: keys.depth])) > 1 and name not in _UNEVEN.get(architecture, ())
        yield name, uneven, f"{name} differs by layer, and in {architecture} llama.cpp takes the first layer's for all"
    if architecture in _WINDOW_CACHE:
        window, name = keys.get("attention.sliding_window"), "attention.sliding_window_pattern"
        cached = _WINDOW_CACHE[architecture][0 if window is None else 2 if window else 1]
        slides = any(keys.listed(name)) if keys.listed(name) else keys.get(name) != 1
        yield name, cached and not slides, "llama.cpp aborts if a sliding window is set and no layer uses it"
        shallow = architecture == "llama4" and cached and keys.depth < 4
        yield "block_count", shallow, "llama4 needs a fourth layer, the first without rope, or llama.cpp aborts"
    if architecture in _DELTA_NETS:
        name, why = "attention.recurrent_layers", f"{architecture} must have a recurrent layer"
        recurs = keys.listed(name)
        yield name, bool(recurs) and not any(recurs[: keys.depth]), why
        yield "full_attention_interval", not recurs and keys.get("full_attention_interval") == 1, why
    if architecture == "lfm2":
        kv_heads = keys.by_layer("attention.head_count_kv")
        yield "attention.head_count_kv", all(kv_heads), "lfm2 must have a convolution layer"
        yield "shortconv.l_cache", keys.size("shortconv.l_cache") == 1, "a convolution must be at least 2 long"
    labels, width = keys.get(LABELS), keys.size("embedding_length")
    many = isinstance(labels, Sequence) and len(labels) > width and architecture != "qwen3"
    yield LABELS, many and keys.get("pooling_type") == RANK, f"there are more labels than the {width} values to score"


def _attention(keys: _Numbers) -> Assertions:
    architecture, width = keys.architecture, keys.size("embedding_length")
    heads = keys.by_layer("attention.head_count")[0]
    head = keys.size("attention.key_length") or (width // heads if heads else 0)
    yield (
        "rope.dimension_sections",
        architecture in _SECTIONED and 0 < head < sum(keys.listed("rope.dimension_sections")),
        f"the rope's sections add up to more than a head of {head}",
    )
    yield (
        "attention.key_length",
        architecture in _NO_HEAD_DIM and head * heads not in (0, width),
        f"in {architecture}, {heads} heads of {head} must add up to embedding_length, {width}",
    )
    lite = keys.depth in (26, 27) or (keys.depth, keys.size("vocab_size")) == (48, 128256)
    yield (
        "attention.q_lora_rank",
        architecture == "deepseek2" and not lite and keys.get("attention.q_lora_rank") is None,
        "q_lora_rank is missing, and llama.cpp allows that only in a model of 26 or 27 layers",
    )


def _experts(keys: _Numbers) -> Assertions:
    experts, groups, kept = (keys.size(f"expert_{name}count") for name in ("", "group_", "group_used_"))
    used = max(keys.by_layer("expert_used_count"))
    yield "expert_used_count", used > experts or used == 0 < experts, f"{used} of {experts} experts are used"
    yield "expert_group_count", 0 < groups >= experts, f"{groups} groups must be fewer than the {experts} experts"
    if 1 < groups < experts:
        yield "expert_group_count", experts % groups > 0, f"{groups} groups must divide the {experts} experts"
    yield (
        "expert_group_used_count",
        groups > 1 and not 0 < kept < groups,
        f"expert_group_used_count must be between 1 and {groups - 1}",
    )
