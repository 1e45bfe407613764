"""The changes that are tried on a family's config: for each key, one value for each of its settings."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from enginecheck.families import choosing
from enginecheck.families.config import Config
from enginecheck.refusals import Findings
from enginecheck.runtimes.measured import effects
from enginecheck.runtimes.measured.settings import (
    ABSENT,
    BLOCKS,
    CORE,
    TIE,
    KeyPath,
    Setting,
    Values,
    is_read,
    text_config,
    value_at,
    with_value,
)
from enginecheck.runtimes.measuring.ropes import Change
from enginecheck.runtimes.measuring.tiny import LAYOUT, VOCABULARY, Tiny
from enginecheck.runtimes.probing.edits import ACTIVATION, CAP, EPSILON, THETA

_MAY_BE_ZERO = re.compile(r"shared|_input$|dense|_layers$|start_index")
_ALWAYS_STATED = re.compile(
    r"intermediate_size|ffn_|feed_forward|experts$|expert_(used_)?count|per_tok|top_?k|moe_k|_rank$|^(qk|v|linear|mamba|index)_"
    r"|n_group$|first_k|\.ssm\."
)
# The prefixes that checkpoints are published under, each with the name of its head if that is not the usual one.
_BODIES = {
    "": "",
    "decoder.": "",
    "model.language_model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
}
# Keys that tools add to configs of any family, with the value at which they say nothing new.
_ADDED: Values = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "bias", "use_sliding_window", "use_mrope"), False),
    **{"sliding_window": None, "partial_rotary_factor": 1.0, "is_causal": True},
}


def applied(plan: Values, changes: Iterable[Change]) -> Values:
    """A config with some changes."""
    edits = {path: value for change in changes for path, value in change.items()}
    for path in sorted(edits, key=len):
        if edits[path] is not ABSENT or value_at(plan, path) is not ABSENT:
            plan = with_value(plan, path, edits[path])
    return plan


def are_compatible(a: Change, b: Change) -> bool:
    """Whether neither undoes the other. Keys in one block may be changed together if both start from the same block."""
    for one, other in ((a, b), (b, a)):
        for path, value in one.items():
            if other.get(path, value) != value or any(
                path[:n] in other and path[:n] not in one for n in range(len(path))
            ):
                return False
    return True


def derived_lists(tiny: Tiny) -> list[KeyPath]:
    """The lists, such as `layer_types`, that only spell out what other keys or the defaults say."""
    start = text_config(tiny.config)[0]
    paths = [(*start, key) for key, value in value_at(tiny.config, start).items() if isinstance(value, list) and value]
    read = [path for path in paths if ".".join(path) in tiny.examined.traced.given]
    return [path for path in read if effects.is_default(tiny.examined, tiny.config, path)]


def key_changes(tiny: Tiny, settings: Sequence[Setting], reads: Collection[str]) -> Iterator[Change]:
    """For the `settings` of a checkpoint that agrees. A size that is in `reads` needs no second value."""
    config, examined = tiny.config, tiny.examined
    for setting in settings:
        path, value = setting.path, value_at(config, setting.path)
        if (
            CORE.search(setting.key)
            or isinstance(value, Mapping)
            or (tiny.task and (setting.structural or setting.key == "dim"))  # DistilBERT's name for the width
            or path[-1] in (TIE, "vocab_size", "architectures", "quantization_config")
        ):
            continue
        own = is_read(examined, setting)
        if not own and setting.value in ("0", "1") and "layers" not in path[-1]:
            yield {path: ABSENT}  # published checkpoints have no other value
            continue
        current = effects.value_in_effect(examined.checkpoint, config, path)
        if path[-1] in BLOCKS:
            values = [ABSENT, None][: 1 + (path[-1] == "rope_scaling")]
        else:
            values = [*_other_values(setting, current, config, setting.key in reads)]
            values += [ABSENT] * (not (_ALWAYS_STATED.search(path[-1]) and type(value) is int))
            values += [current] * (value is ABSENT and current is not None)
            values += [None] * (
                own and not tiny.gguf and not set(BLOCKS).intersection(path) and _may_be_null(setting, tiny)
            )
        if path[-1] == "n_group":
            yield {path: 1, (*path[:-1], "topk_group"): 1}
        yield from ({path: each} for each in values if each != value or type(each) is not type(value))


def _may_be_null(setting: Setting, tiny: Tiny) -> bool:
    default = effects.value_in_effect(
        tiny.examined.checkpoint, with_value(tiny.config, setting.path, ABSENT), setting.path
    )
    return default is None or bool(
        re.search(r"^sliding_window$|cap|attention_chunk_size|q_lora_rank", setting.path[-1])
    )


def _other_values(setting: Setting, value: Any, config: Values, known: bool) -> list[Any]:
    name = setting.path[-1]
    if "mrope_section" in repr(config) and re.search("head_dim|rotary|mrope", name):
        return []  # the sections must add up to the width of the rope
    if ACTIVATION.search(name) and isinstance(value, str):
        return ["gelu", "gelu_pytorch_tanh", "silu"] if "gelu" in value else ["gelu"]
    if re.search(r"key_value_heads$|num_kv_heads$|head_count_kv$", name):
        return [4, 2, 1]
    if re.search(r"(^|\.)(head_dim|key_length)$", name) and "latent" not in name:
        return [64, 32] if value != 64 else [32]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float) or (THETA.search(name) and isinstance(value, int)):
        if CAP.search(name) or "rotary" in name:
            return [*effects.other_values(name, None), *[1.0] * ("rotary" in name)]
        return [float(value) * (4 if EPSILON.search(name) else 0.07 if THETA.search(name) else 0.4)]
    if isinstance(value, int):
        if name.endswith("context_length") and value > 512:
            return [512]
        if re.search(r"kv_lora_rank|^(qk|v|index)_.*dim|_mla$", name):
            return []  # kernels are built for the published sizes
        if re.search("pattern$|interval$", name) and value > 3:
            return [value // 2]  # a longer period would need more layers
        odd = [] if known else [value + 1 if value < 8 else value // 2 if value <= 512 else effects.SHORT]
        counts = [1] * (value < 8 and not re.search("conv|head", name)) + [0] * bool(_MAY_BE_ZERO.search(name))
        return [*odd, *[2] * (odd == [1]), *counts]
    if isinstance(value, list) and value and all(type(each) is float for each in value):
        return [[each * (0.6 + 0.2 * index) for index, each in enumerate(value)]]
    if isinstance(value, list):
        return effects.other_values(name, value)[:1]
    return effects.other_values(name, value)[:1] if value is None else []


def list_changes(seed: Values, paths: Iterable[KeyPath]) -> Iterator[Change]:
    """Each list that the seed has: as it is, in another order, and with one kind of layer throughout."""
    for path in paths:
        value = value_at(seed, path)
        uniform = [[kind] * len(value) for kind in dict.fromkeys(value) if isinstance(kind, str)]
        yield from ({path: each} for each in (value, value[-1:] + value[:-1], *uniform))


def activations(settings: Sequence[Setting]) -> Iterator[Change]:
    """Those that few checkpoints have."""
    paths = [each.path for each in settings if ACTIVATION.search(each.path[-1]) and each.value not in ("true", "false")]
    return ({path: name} for path in paths for name in ("relu", "gelu_pytorch_tanh", "silu"))


def aliases(tiny: Tiny) -> Iterator[Change]:
    """The number of experts under its other name: transformers 5 saves some families under another than they had."""
    start, _, _, names = text_config(tiny.config)
    section = value_at(tiny.config, start)
    for pair in names.items():
        for given, other in (pair, pair[::-1]):
            if given in section and other not in section and "experts" in given:
                yield {(*start, other): section[given], (*start, given): ABSENT}


def added_keys(tiny: Tiny, asks: Collection[str]) -> Iterator[Change]:
    """The keys that tools add, where the engine looks for them."""
    start, _, reader, _ = text_config(tiny.config)
    section = value_at(tiny.config, start)
    added = {**_ADDED, "layer_types": ["full_attention"] * _depth(reader)}
    if "head_dim" not in section and {"num_attention_heads", "hidden_size"} <= section.keys():
        yield {(*start, "head_dim"): section["hidden_size"] // section["num_attention_heads"]}
        yield from ({(*start, "head_dim"): each} for each in (64, None) if "mrope_section" not in repr(section))
    yield from ({(*start, key): value} for key, value in added.items() if key in asks and key not in section)
    if "layer_types" in asks and section.get("sliding_window") and not reader.knows("layer_types"):
        yield {(*start, "layer_types"): ["sliding_attention"] * _depth(reader)}


def _depth(reader: Config) -> int:
    return reader.size("num_hidden_layers")


def tying(tiny: Tiny) -> Iterator[Change]:
    """The flag at each level of the config, a tied head that is stored, and an outer `vocab_size`."""
    start = text_config(tiny.config)[0]
    levels = [(True, True), (False, False), (ABSENT, ABSENT)]
    levels += [(True, ABSENT), (False, ABSENT), (ABSENT, True), (ABSENT, False)] if start else []
    yield from ({(*start, TIE): inner, (TIE,): outer, (LAYOUT, "tied head"): ABSENT} for outer, inner in levels)
    for inner in (ABSENT, False) if start else ():  # such a flag is only the wrapper's default
        yield {(*start, TIE): inner, (TIE,): ABSENT, (LAYOUT, "tied head"): "different"}
    if start:
        yield {("vocab_size",): VOCABULARY}
        yield {("vocab_size",): ABSENT}
    yield {(*start, TIE): True, (TIE,): True, (LAYOUT, "tied head"): True}


def layouts(tiny: Tiny, buffers: Sequence[str]) -> Iterator[Change]:
    """The other names under which checkpoints of the family are published."""
    family = choosing.choose(tiny.config["model_type"], tiny.config, Findings()).family
    if any(".experts.0." in name for name in tiny.examined.checkpoint.tensors):
        yield {(LAYOUT, "stacked"): True}
    for body in family.bodies[1:] if family.bodies[0] != "model." else ():
        if body in _BODIES and not (body == "" and "language_model" in family.bodies[0]):
            yield {(LAYOUT, "body"): body, (LAYOUT, "head"): _BODIES[body] or family.heads[0]}
            if buffers:
                yield {(LAYOUT, "body"): body, (LAYOUT, "buffers"): buffers}
    if buffers or tiny.config["model_type"] in ("llama", "mistral"):
        yield {(LAYOUT, "buffers"): buffers or ["self_attn.rotary_emb.inv_freq"]}
