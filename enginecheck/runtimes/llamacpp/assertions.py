"""llama.cpp's assertions on a GGUF's metadata, which a valid model can fail."""

from collections.abc import Mapping, Sequence
from typing import Any

from enginecheck.refusals import Program, Refusal
from enginecheck.runtimes.llamacpp.extras import KEYS, LABELS, RANK, is_read
from enginecheck.runtimes.llamacpp.loading import (
    FFN_KEY,
    HEADS_KEY,
    KV_HEADS_KEY,
    MOST_LAYERS,
    PATTERN_KEY,
    UNUSED_WINDOW,
    Assertions,
    Numbers,
    loading,
)

# Keys that it reads from every file, whether or not the family has a use for them.
_TYPES = {"general.name": "str", "general.file_type": "u32"}
_OWN_TYPES = dict.fromkeys(("embedding_length_out", "attention.key_length_swa", "attention.value_length_swa"), "u32")
_OWN_TYPES |= {name: kind for name, (kind, _) in KEYS.items()} | {"rope.section_order": "str"}
_BY_LAYER = (FFN_KEY, HEADS_KEY, KV_HEADS_KEY, "expert_feed_forward_length", "expert_used_count")


def metadata_faults(metadata: Mapping[str, Any], types: Mapping[str, str], architecture: str) -> list[Refusal]:
    """A refusal for each key of a wrong type, or with a value that fails one of llama.cpp's assertions."""
    own = _OWN_TYPES | dict(loading(architecture).types)
    wanted = _TYPES | {f"{architecture}.{name}": kind for name, kind in own.items() if is_read(name, architecture)}
    faults = [
        (key, f"{key} is stored as {types[key]}, and must be {kind}")
        for key, kind in wanted.items()
        if types.get(key, kind) != kind
    ]
    keys = Numbers(metadata, architecture)
    for rules in (_choices, _layers, _attention, loading(architecture).assertions, _experts):
        faults += [(f"{architecture}.{name}", why) for name, fails, why in rules(keys) if fails]
    return [Program(why, code="llamacpp.metadata", key=key) for key, why in faults]


def _choices(keys: Numbers) -> Assertions:
    for name, (_, values) in KEYS.items():
        if values and isinstance(value := keys.get(name), type(next(iter(values)))):
            yield (
                name,
                value not in values,
                f"{name} is {value!r:.60}, and must be one of {', '.join(map(str, values))}",
            )


def _layers(keys: Numbers) -> Assertions:
    architecture, own = keys.architecture, loading(keys.architecture)
    yield (
        "block_count",
        keys.size("block_count") > MOST_LAYERS >= keys.depth,
        f"llama.cpp loads at most {MOST_LAYERS} blocks",
    )
    for name in _BY_LAYER:
        uneven = len(set(keys.listed(name)[: keys.depth])) > 1 and name not in own.uneven
        yield name, uneven, f"{name} differs by layer, and in {architecture} llama.cpp takes the first layer's for all"
    window = keys.get("attention.sliding_window")
    cached = own.window_cache[0 if window is None else 2 if window else 1]
    yield PATTERN_KEY, cached and keys.depth > 0 and not any(keys.sliding(0)), UNUSED_WINDOW
    labels, width = keys.get(LABELS), keys.size("embedding_length")
    many = isinstance(labels, Sequence) and len(labels) > width and architecture != "qwen3"
    yield LABELS, many and keys.get("pooling_type") == RANK, f"there are more labels than the {width} values to score"


def _attention(keys: Numbers) -> Assertions:
    architecture, width = keys.architecture, keys.size("embedding_length")
    heads = keys.by_layer("attention.head_count")[0]
    head = keys.size("attention.key_length") or (width // heads if heads else 0)
    if is_read(name := "rope.dimension_sections", architecture) and keys.get(name) is not None:
        yield name, len(keys.listed(name)) != 4, "the rope's sections must be a list of four"
        yield name, 0 < head < sum(keys.listed(name)), f"the rope's sections add up to more than a head of {head}"
    yield (
        "attention.key_length",
        loading(architecture).square and head * heads not in (0, width),
        f"in {architecture}, {heads} heads of {head} must add up to embedding_length, {width}",
    )


def _experts(keys: Numbers) -> Assertions:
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
