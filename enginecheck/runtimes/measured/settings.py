"""A checkpoint's config as settings, the units in which an engine is measured and a checkpoint is looked up.

`hidden_act=silu`, `head_dim=null` and `rope_theta=absent` are settings, and so is `rope_theta` for any ordinary number.
A value has a setting of its own wherever code is likely to branch on it.
"""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from enginecheck.examine.examined import Examined
from enginecheck.families import choosing, classes
from enginecheck.families.accounts.keys import INERT
from enginecheck.families.config import Config
from enginecheck.program import Graph
from enginecheck.refusals import Findings
from enginecheck.runtimes.measured.encoders import encoder_settings, is_encoder

KeyPath = tuple[str, ...]
Values = Mapping[str, Any]

ABSENT: Any = ...
TOGETHER = " + "  # between the names of settings that fail only together
USUAL_VOCABULARY = "absent, and the usual one inside"
OTHER_HEAD = "config.tied-head"  # how the codes start that say that a tied head is stored with other values
SCHEME, NO_SCHEME = "quantisation", "absent"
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
_ODD_DEPTHS = (46, 62)  # engines know Gemma's 27B models by their depth, and give them another score scale
_SCHEME_KEYS = ("quantization_config", "quantization", "compression_config")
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


def settings_of(
    examined: Examined, config: Values, asks: Collection[str], needs: Collection[str] = ()
) -> list[Setting]:
    """Those of the examined config, or of an edit of it. A key that only engines know counts if it is in `asks`.

    Its absence counts if its setting's key is in `needs`.
    """
    if examined.checkpoint.container == "gguf":
        return list(_gguf_settings(examined, config, needs))
    start, prefix, reader, aliases = text_config(config)
    section, read = value_at(config, start), {key.rpartition(".")[2] for key in examined.traced.keys}
    section = section if isinstance(section, Mapping) else {}
    found = [Setting(("architectures",), "architectures", classes.declared(config).name or "absent", True)]
    found += _tying(examined, config, start)
    found.append(quantisation(config))
    if is_encoder(examined):
        found += [Setting((place,), key, value, True) for place, key, value in encoder_settings(examined, config)]
    endless = [key for key, value in section.items() if isinstance(value, list) and math.inf in value]
    if endless and b'"__float__"' in (examined.checkpoint.folder.read("config.json") or b""):
        found.append(Setting((*start, endless[0]), "infinity", "tagged", True))
    has_rope = "rope_theta" in read
    if has_rope:
        found += _rope_settings(section, reader.defaults, start, prefix, needs)
    special = {TIE, "architectures", "quantization_config", *((*BLOCKS, *BESIDE_BLOCKS) if has_rope else ())}
    synonyms = {aliases[key] for key in section if key in aliases}
    needed = [key.removeprefix(prefix) for key in needs if key.startswith(prefix) and "." not in key[len(prefix) :]]
    for key in {**section, **reader.defaults, **dict.fromkeys(needed)}:
        value = section.get(key, ABSENT)
        own = key in reader.defaults or key in aliases or key in reader.read or key in read
        if key in special or not (
            key in reader.defaults or key in needed or ((own or key in asks) and is_model_key(key))
        ):
            continue
        if (value is ABSENT and key in synonyms) or (key in aliases and section.get(aliases[key], ABSENT) == value):
            continue
        found.append(_setting((*start, key), prefix + key, value, section, reader.defaults.get(key)))
    if start:
        found.append(_outer_vocabulary(config, section, reader.defaults))
    for key, value in config.items() if start else ():
        if (
            key not in (TIE, "vocab_size")
            and key in asks
            and is_model_key(key)
            and not (isinstance(value, Mapping) and key.endswith("_config"))
        ):
            found.append(_setting((key,), key, value, config))
    return found


def quantisation(config: Values) -> Setting:
    """The scheme that a config declares."""
    for path in ((*start, key) for start in ((), ("text_config",)) for key in _SCHEME_KEYS):
        if isinstance(scheme := value_at(config, path), Mapping) and scheme:
            return Setting(path, SCHEME, str(scheme.get("quant_method", "an unnamed method"))[:40], True)
    return Setting(_SCHEME_KEYS[:1], SCHEME, NO_SCHEME, True)


def is_read(examined: Examined, setting: Setting) -> bool:
    """Whether the reference looks at its key. Rope's are merged from several places, so any of them may count."""
    return setting.where in examined.traced.keys or "rope" in setting.where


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
    if is_encoder(examined):  # also those of other heads, at which an engine may stop
        return {re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in examined.checkpoint.tensors}
    infos = map(traced.tensors.get, (*(traced.graph.weights if traced.graph else ()), *traced.inert))
    names = {info.name.translate(_DIGITS): info.name for info in infos if info}
    # Of w1, w2 and w3, which always come together, one stands for all.
    return {re.sub(r"(?<=\.)\d+(?=\.)|(?<=\.w)\d(?=\.)", "*", name) for name in names.values()}


def exact_name(setting: Setting, value: Any) -> str:
    """The name of just this number, for a key of which only some numbers are vouched for."""
    return f"{setting.key}={value:.9g}" if type(value) in (int, float) and abs(value) < 1e300 else setting.name


def is_model_key(key: str) -> bool:
    """Whether it may change the logits."""
    return not INERT.fullmatch(key) and not _NOT_THE_MODEL.fullmatch(key)


def _setting(path: KeyPath, key: str, value: Any, section: Values, default: Any = None) -> Setting:
    heads = next((section[each] for each in ("num_attention_heads", "n_head", "n_heads") if each in section), None)
    if path[-1] == "query_pre_attn_scalar" and (depth := section.get("num_hidden_layers")) in _ODD_DEPTHS:
        key = f"{key} in {depth} layers"
        if _is_derived(value, heads, section.get("hidden_size")):
            return Setting(path, key, "derived", True)
    if type(value) is int and type(heads) is int and not CORE.search(key):
        if path[-1] == "head_dim" and _is_derived(value, heads, section.get("hidden_size")):
            return Setting(path, key, "derived", True)
        if key == "pooler_hidden_size" and value == section.get("hidden_size"):
            return Setting(path, key, "derived", True)
        if path[-1] in ("num_key_value_heads", "num_kv_heads") and value == heads:
            return Setting(path, key, "heads", True)
    return Setting(path, key, _text(value, counts=not isinstance(default, float), core=bool(CORE.search(key))))


def _is_derived(size: Any, heads: Any, width: Any) -> bool:
    return type(size) is int and type(heads) is int and size * heads == width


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


def _outer_vocabulary(config: Values, section: Values, defaults: Values) -> Setting:
    """An engine may take the size from outside `text_config`, and have the family's usual one for its default there."""
    outer, inner = config.get("vocab_size"), section.get("vocab_size", defaults["vocab_size"])
    absent = USUAL_VOCABULARY if inner == defaults["vocab_size"] else "absent"
    return Setting(
        ("vocab_size",), "outer vocab_size", absent if outer is None else "same" if outer == inner else "other", True
    )


def _tying(examined: Examined, config: Values, start: KeyPath) -> Iterator[Setting]:
    """A multimodal config has the flag at two levels, and engines differ in which they read."""
    levels = [_text(value_at(config, (*each, TIE))) for each in dict.fromkeys([(), start])]
    differs = any(each.code.startswith(OTHER_HEAD) for each in (*examined.findings.warnings, *examined.findings.notes))
    yield Setting((TIE,), TIE, " and inside ".join(levels) + ", and another head is stored" * differs, True)
    if examined.traced.tied_copy and not differs:
        yield Setting((TIE,), "tied head", "stored", True)


def rope_kind(block: Values) -> str:
    """The scaling of a rope block, or "by-layer" for a block of blocks."""
    if any(isinstance(each, Mapping) for each in block.values()):
        return "by-layer"
    return str(block.get("rope_type", block.get("type", "default")))[:40]


def _rope_settings(
    section: Values, defaults: Values, start: KeyPath, prefix: str, needs: Collection[str]
) -> Iterator[Setting]:
    given = {key: section[key] for key in BLOCKS if isinstance(section.get(key), Mapping) and section[key]}
    inner = [
        each for block in given.values() for each in (block.values() if rope_kind(block) == "by-layer" else [block])
    ]
    inner = [each for each in inner if isinstance(each, Mapping)]
    if len(given) == 2 and not _same_scaling(*given.values()):
        yield Setting((*start, BLOCKS[0]), prefix + BLOCKS[0], "overridden", True)
    for key, block in given.items():
        yield from _block_settings(block, (*start, key), prefix + key, section, needs)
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
    # These kinds work out a band from theta, which a converter may do before its default applies.
    for block in inner if "rope_theta" not in section else ():
        if rope_kind(block) in ("llama3", "yarn") and "rope_theta" not in block:
            yield Setting((*start, "rope_theta"), f"{prefix}rope_theta under {rope_kind(block)}", "absent")


def _same_scaling(new: Values, old: Values) -> bool:
    new = new.get("full_attention") or new
    a, b = ({key: each[key] for key in each if key not in ("type", "rope_type", *BESIDE_BLOCKS)} for each in (new, old))
    return a == b and rope_kind(new) == rope_kind(old)


def _block_settings(
    block: Values, path: KeyPath, name: str, section: Values, needs: Collection[str]
) -> Iterator[Setting]:
    kind = rope_kind(block)
    yield Setting(path, name, kind, True)
    if kind == "by-layer":
        for key, inner in block.items():
            if isinstance(inner, Mapping):
                yield from _block_settings(inner, (*path, key), f"{name}.{key}", section, needs)
            else:
                yield Setting((*path, key), f"{name}.{key}", _text(inner))
        return
    if kind != "default":
        # llama3 came with `rope_type`, and an engine may know it by that key and the older kinds by `type`.
        spelling = f"{name}.{kind}" if kind == "llama3" else name
        if block.get("type") == block.get("rope_type"):
            yield Setting(path, f"{spelling}.type", "repeated", True)
        for key in ("type", "rope_type"):
            if block.get(key) != kind:
                yield Setting(path, f"{spelling}.{key}", _text(block.get(key, ABSENT)), True)
    needed = {"yarn": ("factor", ORIGINAL), "llama3": (ORIGINAL,), "longrope": ("factor", ORIGINAL)}.get(kind, ())
    starts = (f"{name}.{kind}", name)
    needed += tuple(
        key for start, _, key in (each.rpartition(".") for each in needs) if start in starts and "type" not in key
    )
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


def _gguf_settings(examined: Examined, config: Values, needs: Collection[str]) -> Iterator[Setting]:
    prefix = f"{examined.traced.family}."
    kind, heads = config.get(f"{prefix}rope.scaling.type"), config.get(f"{prefix}attention.head_count")
    width = config.get(f"{prefix}embedding_length")
    for path in {**config, **dict.fromkeys((*examined.traced.keys, *(prefix + key for key in needs)))}:
        key, value = path.removeprefix(prefix), config.get(path, ABSENT)
        if key == path or key.startswith(_TOWERS) or key == "vocab_size":
            continue
        if key.startswith("rope.scaling.") and key != "rope.scaling.type" and kind:
            key = key.replace("scaling.", f"scaling.{str(kind)[:40]}.")
        text = _text(value, counts=type(value) is int, core=bool(CORE.search(key)))
        if isinstance(value, Sequence) and not text:
            text = "list"
        if key == "block_count" and value in _ODD_DEPTHS and prefix.startswith("gemma"):
            yield Setting((path,), key, str(value), True)
        elif key in ("attention.key_length", "attention.value_length") and _is_derived(value, heads, width):
            yield Setting((path,), key, "derived", True)
        elif key == "attention.head_count_kv" and value == heads:
            yield Setting((path,), key, "heads", True)
        else:
            yield Setting((path,), key, text, key == "rope.scaling.type")
