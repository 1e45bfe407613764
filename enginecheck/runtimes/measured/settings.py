"""A checkpoint's config as settings, the units in which an engine is measured and a checkpoint is looked up.

`hidden_act=silu`, `head_dim=null` and `rope_theta=absent` are settings, and so is `rope_theta` for any ordinary number.
A value has a setting of its own wherever code is likely to branch on it.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from enginecheck.examine.examined import Examined
from enginecheck.families import choosing, classes
from enginecheck.families.accounts.keys import INERT
from enginecheck.families.config import Config
from enginecheck.program import Graph
from enginecheck.refusals import Findings

KeyPath = tuple[str, ...]
Values = Mapping[str, Any]

ABSENT: Any = ...
TIE = "tie_word_embeddings"
BLOCKS = ("rope_parameters", "rope_scaling")
BESIDE_BLOCKS = ("rope_theta", "partial_rotary_factor")  # transformers 4 has them beside a rope block, and 5 in it
LIMIT = "max_position_embeddings"
ORIGINAL = "original_max_position_embeddings"
CORE = re.compile(
    r"(^|\.)(hidden_size|n_embd|d_model|num_hidden_layers|n_layers?|num_layers|num_attention_heads|n_heads?|num_heads"
    r"|vocab_size|embedding_length|block_count|head_count)$"
)
"""Sizes that every config states, and whose values need no settings of their own."""

# Sampling, and what else is no part of the forward pass.
_NOT_THE_MODEL = re.compile(
    r"(max|min)_length|do_sample|temperature|top_[kp]|typical_p|num_(beams|beam_groups|return_sequences)|.*_penalty"
    r"|early_stopping|.*ngram_size|bad_words_ids|.*suppress_tokens|remove_invalid_values|return_dict_in_generate"
    r"|cache_implementation|tokenizer_class|task_specific_params|finetuning_task|prefix|torchscript|use_bfloat16"
    r"|tf_legacy_loss|gradient_checkpointing|name_or_path|num_labels|summary_.*|.*jitter.*|layerdrop|text_config"
)
_LIMITS = re.compile(r"max_position_embeddings|n_positions|max_seq_len|context_length")
_TOWERS = ("vision.", "audio.", "mm.")
_DIGITS = str.maketrans("", "", "0123456789")


class Setting(NamedTuple):
    """`path` is its place in the config. `value` is empty for an ordinary number or list.

    A `structural` one has an effect wherever it occurs, so that a test of it needs no second value.
    """

    path: KeyPath
    key: str
    value: str
    structural: bool = False

    @property
    def name(self) -> str:
        """As a target file has it."""
        return f"{self.key}={self.value}" if self.value else self.key

    @property
    def where(self) -> str:
        """The key as the checkpoint spells it."""
        return ".".join(self.path)


def value_at(config: Any, path: KeyPath) -> Any:
    """ABSENT if the config lacks it."""
    for key in path:
        config = config.get(key, ABSENT) if isinstance(config, Mapping) else ABSENT
    return config


def with_value(config: Any, path: KeyPath, value: Any) -> Values:
    """A copy with one value set, or removed if it is ABSENT."""
    config = config if isinstance(config, Mapping) else {}
    inner = with_value(config.get(path[0]), path[1:], value) if path[1:] else value
    return {key: each for key, each in {**config, path[0]: inner}.items() if each is not ABSENT}


def text_config(config: Values) -> tuple[KeyPath, str, Config, Mapping[str, str]]:
    """Where the language model's keys are, the start of their settings' names, their reader, and their aliases."""
    family, reader, _ = choosing.choose(str(config["model_type"]), config, Findings())
    if not reader.prefix:
        return (), "", reader, family.aliases
    return ("text_config",), f"{next(iter(family.classes))}.", reader, family.aliases


def settings_of(examined: Examined, config: Values, asks: Collection[str]) -> list[Setting]:
    """Those of the examined config, or of an edit of it. A key that only engines know counts if it is in `asks`."""
    if examined.checkpoint.container == "gguf":
        return list(_gguf_settings(examined, config))
    start, prefix, reader, aliases = text_config(config)
    section, read = value_at(config, start), {key.rpartition(".")[2] for key in examined.traced.keys}
    section = section if isinstance(section, Mapping) else {}
    found = [Setting(("architectures",), "architectures", classes.declared(config).name or "absent", True)]
    found += _tying(examined, config, start)
    has_rope = "rope_theta" in read
    if has_rope:
        found += _rope_settings(section, reader.defaults, start, prefix)
    special = {TIE, *((*BLOCKS, *BESIDE_BLOCKS) if has_rope else ())}
    synonyms = {aliases[key] for key in section if key in aliases}
    for key in {**section, **reader.defaults}:
        value = section.get(key, ABSENT)
        own = key in reader.defaults or key in aliases or key in reader.read or key in read
        if key in special or not (key in reader.defaults or _matters(key, own or key in asks)):
            continue
        if (value is ABSENT and key in synonyms) or (key in aliases and section.get(aliases[key], ABSENT) == value):
            continue
        found.append(_setting((*start, key), prefix + key, value, section, reader.defaults.get(key)))
    for key, value in config.items() if start else ():
        if key != TIE and _matters(key, key in asks) and not (isinstance(value, Mapping) and key.endswith("_config")):
            found.append(_setting((key,), key, value, config))
    return found


def is_idle_limit(setting: Setting, graph: Graph) -> bool:
    """Whether it is the model's longest context, in a model whose rope does not scale and so cannot depend on it."""
    ropes = [node.attrs["rope"].scaling for node in graph if node.op == "rope"] if is_limit(setting) else ()
    return bool(ropes) and not {"dynamic", "longrope"}.intersection(ropes)


def is_limit(setting: Setting) -> bool:
    """Whether it states the model's longest context."""
    return not setting.value and bool(_LIMITS.fullmatch(setting.key.rpartition(".")[2]))


def tensor_names(examined: Examined) -> set[str]:
    """The stored names of the language model's tensors and buffers, with * for the numbers of layers and experts."""
    traced = examined.traced
    infos = map(traced.tensors.get, (*(traced.graph.weights if traced.graph else ()), *traced.inert))
    names = {info.name.translate(_DIGITS): info.name for info in infos if info}
    # Of w1, w2 and w3, which always come together, one stands for all.
    return {re.sub(r"(?<=\.)\d+(?=\.)|(?<=\.w)\d(?=\.)", "*", name) for name in names.values()}


def _matters(key: str, known: bool) -> bool:
    return known and not INERT.fullmatch(key) and not _NOT_THE_MODEL.fullmatch(key)


def _setting(path: KeyPath, key: str, value: Any, section: Values, default: Any = None) -> Setting:
    heads = next((section[each] for each in ("num_attention_heads", "n_head", "n_heads") if each in section), None)
    if type(value) is int and type(heads) is int and not CORE.search(key):
        if path[-1] == "head_dim" and value * heads == section.get("hidden_size"):
            return Setting(path, key, "derived", True)
        if path[-1] in ("num_key_value_heads", "num_kv_heads") and value == heads:
            return Setting(path, key, "heads", True)
    return Setting(path, key, _text(value, counts=not isinstance(default, float), core=bool(CORE.search(key))))


def _text(value: Any, counts: bool = False, core: bool = False) -> str:
    """A count of 1 often takes a path of its own, and a factor of 1 does not."""
    if value is ABSENT:
        return "absent"
    if isinstance(value, str):
        return value[:80] or '""'
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float):
        return "" if core else "0" if not value else "negative" if value < 0 else "1" * (counts and value == 1)
    if isinstance(value, Sequence):
        if all(isinstance(each, str) for each in value):
            return f"[{', '.join(sorted(set(value)))[:120]}]"
        return ""
    return "object"


def _tying(examined: Examined, config: Values, start: KeyPath) -> Iterator[Setting]:
    """A multimodal config has the flag at two levels, and engines differ in which they read."""
    levels = [_text(value_at(config, (*each, TIE))) for each in dict.fromkeys([(), start])]
    yield Setting((TIE,), TIE, " and inside ".join(levels), True)
    if examined.traced.tied_copy:
        found = (*examined.findings.warnings, *examined.findings.notes)
        differs = any(each.code.startswith("config.tied-head") for each in found)
        yield Setting((TIE,), "tied head", "different" if differs else "stored", True)


def rope_kind(block: Values) -> str:
    """The scaling of a rope block, or "by-layer" for a block of blocks."""
    if any(isinstance(each, Mapping) for each in block.values()):
        return "by-layer"
    return str(block.get("rope_type", block.get("type", "default")))[:40]


def _rope_settings(section: Values, defaults: Values, start: KeyPath, prefix: str) -> Iterator[Setting]:
    given = {key: section[key] for key in BLOCKS if isinstance(section.get(key), Mapping) and section[key]}
    inner = [
        each for block in given.values() for each in (block.values() if rope_kind(block) == "by-layer" else [block])
    ]
    inner = [each for each in inner if isinstance(each, Mapping)]
    if len(given) == 2 and not _same_scaling(*given.values()):
        yield Setting((*start, BLOCKS[0]), prefix + BLOCKS[0], "overridden", True)
    for key, block in given.items():
        yield from _block_settings(block, (*start, key), prefix + key, section)
    if "rope_scaling" not in given:
        value = _text(section.get("rope_scaling", ABSENT))
        yield Setting((*start, "rope_scaling"), prefix + "rope_scaling", value, True)
    if not given and defaults.get("rope_parameters"):
        yield Setting((*start, "rope_parameters"), prefix + "rope_parameters", "absent", True)
    for key in BESIDE_BLOCKS:
        value, inside = section.get(key, ABSENT), [each.get(key, ABSENT) for each in inner]
        if inside and all(each is not ABSENT for each in inside):
            if value is not ABSENT and value not in inside:
                yield Setting((*start, key), prefix + key, "overridden", True)
        elif value is not ABSENT or key == "rope_theta" or key in defaults:
            yield Setting((*start, key), prefix + key, _text(value))


def _same_scaling(new: Values, old: Values) -> bool:
    new = new.get("full_attention") or new
    a, b = ({key: each[key] for key in each if key not in ("type", "rope_type", *BESIDE_BLOCKS)} for each in (new, old))
    return a == b and rope_kind(new) == rope_kind(old)


def _block_settings(block: Values, path: KeyPath, name: str, section: Values) -> Iterator[Setting]:
    kind = rope_kind(block)
    yield Setting(path, name, kind, True)
    if kind == "by-layer":
        for key, inner in block.items():
            if isinstance(inner, Mapping):
                yield from _block_settings(inner, (*path, key), f"{name}.{key}", section)
            else:
                yield Setting((*path, key), f"{name}.{key}", _text(inner))
        return
    if kind != "default":
        for key in ("type", "rope_type"):
            if block.get(key) != kind:
                yield Setting(path, f"{name}.{key}", _text(block.get(key, ABSENT)), True)
    needed = {"yarn": ("factor", ORIGINAL), "llama3": (ORIGINAL,), "longrope": (ORIGINAL,)}.get(kind, ())
    for key in {**block, **dict.fromkeys(needed)}:
        value = _text(block.get(key, ABSENT))
        if key == ORIGINAL and key in section and key in block and section[key] != block[key]:
            value = "overridden"
        elif key == ORIGINAL and key not in section and key not in block:
            value = "nowhere"
        elif key.startswith("mscale") and not value and not (block.get("mscale") and block.get("mscale_all_dim")):
            value = "alone"
        if key not in ("type", "rope_type"):
            own = f"{name}.{key}" if key in BESIDE_BLOCKS or key.startswith("mrope") else f"{name}.{kind}.{key}"
            yield Setting((*path, key), own, value, structural=key in needed and bool(value))


def _gguf_settings(examined: Examined, config: Values) -> Iterator[Setting]:
    prefix = f"{examined.traced.family}."
    kind, heads = config.get(f"{prefix}rope.scaling.type"), config.get(f"{prefix}attention.head_count")
    for path in {**config, **dict.fromkeys(examined.traced.keys)}:
        key, value = path.removeprefix(prefix), config.get(path, ABSENT)
        if key == path or key.startswith(_TOWERS) or key == "vocab_size":
            continue
        if key.startswith("rope.scaling.") and key != "rope.scaling.type" and kind:
            key = key.replace("scaling.", f"scaling.{str(kind)[:40]}.")
        text = _text(value, counts=type(value) is int, core=bool(CORE.search(key)))
        if isinstance(value, Sequence) and not text:
            text = "list"
        if key == "attention.head_count_kv" and value == heads:
            yield Setting((path,), key, "heads", True)
        else:
            yield Setting((path,), key, text, key == "rope.scaling.type")
