"""The edits of config.json that sweep 2 tries. Each is a dict of dotted keys, as `support.edited` takes."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

from tests.support import REMOVE

THRESHOLD = 16  # the length at which the mutants' ropes change

_ACTIVATIONS = ("silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2", "tanh")
_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|decoder_layers")
_WIDTH = re.compile(r"(?!.*(window|chunk|group)).*(_size|_dim|_rank|n_embd|n_inner|d_model|d_head|d_state)")
# Keys that say how to train, sample or label, for which one other value is enough.
_UNRELATED = re.compile(r".*(drop|initializer|init_|loss|_token_i|summary_|use_cache|output_router|_version).*")
_NEVER = re.compile(r"model_type|(vision|audio|vq)_config")
_STRAYS = (
    {"is_causal": False},
    {"is_causal": True},
    {"is_encoder_decoder": True, "decoder_sliding_window": 5},
    {"sliding_window": 5},
    {"attention_chunk_size": 5},
    {"partial_rotary_factor": 0.5},
    {"head_dim": 24},
    {"num_key_value_heads": 1},
    {"num_kv_shared_layers": 1},
    {"rope_theta": 70.0},
    {"rope_scaling": None},
    {"original_max_position_embeddings": THRESHOLD},
    {"tie_word_embeddings": True},
    {"attention_bias": True},
    {"hidden_act": "relu"},
    {"per_layer_config": {"1": {"sliding_window": 5}}},
    {"per_layer_config": {"1": {"intermediate_size": 16}}},
)
_ROPE_STRAYS = {"partial_rotary_factor": 0.5, "factor": 2.0, "attention_factor": 1.25}
_YARN_STRAYS = {"beta_fast": 2.0, "beta_slow": 0.25, "truncate": False, "mscale": 0.5, "mscale_all_dim": 0.75}


def mutants(config, model):
    """The edits of `config`, from which transformers has loaded `model`: those of one of its keys, and the rest."""
    inner = config.get("text_config")
    text, prefix = (inner, "text_config.") if inner else (config, "")
    text_class = type(model.config.get_text_config())
    source = _source(text_class)
    choices = _choices(text_class, source)
    inside = [*_strays(text), *_other_depth(text), *_ropes(text, model), *_aliases(text, text_class, choices)]
    inside += [{key: value} for key, values in _hidden_keys(text, text_class, source, choices) for value in values]
    edits = [{prefix + key: value for key, value in edit.items()} for edit in inside]
    if inner:
        edits += [{"is_causal": False}, {"sliding_window": 5}, {"final_logit_softcapping": 2.0}]
    return list(_changes(config, "", choices)), edits


def _changes(table, prefix, choices):
    """Each key removed, null, and at other values."""
    for key, value in table.items():
        if _NEVER.fullmatch(key):
            continue
        others = [] if isinstance(value, dict) else _other_values(key, value, choices)
        for other in [REMOVE, None, *(others[:1] if _UNRELATED.fullmatch(key) else others)]:
            yield {prefix + key: other}
        if isinstance(value, dict):
            yield from _changes(value, f"{prefix}{key}.", choices)


def _other_values(key, value, choices):
    if value is None:
        values = choices.get(key) or [True, 2, 0.5]
    elif isinstance(value, bool):
        values = [not value]
    elif isinstance(value, int):
        values = _other_integers(key, value)
    elif isinstance(value, float):
        values = [value * 4] if "eps" in key else [value / 2 or 0.5, 1.0, 0.0]
    elif isinstance(value, str):
        values = _ACTIVATIONS if value in _ACTIVATIONS else [*choices.get(key, ()), "other"]
        values = ["float16"] if key == "dtype" else values
    else:
        values = _other_lists(value)
    return [each for each in values if each != value]


def _other_integers(key, value):
    if re.search("window$|window_size|chunk_size|position|n_ctx", key):
        return [3, 1, 0, 100] if value < THRESHOLD else [value // 2, value * 2]
    if _WIDTH.fullmatch(key):
        return [value + 8, 0] if re.search("per_layer|shared|lora", key) else [value + 8]
    if _DEPTH.fullmatch(key):
        return [value + 1, 1]
    return [value * 2 or 2, 1, 0] if re.search("head|experts$", key) else [value + 1, 1, 0]


def _other_lists(values):
    if not values or isinstance(values[0], dict | list):
        return [[0], [1]] if not values else [[]]
    others = [values[::-1], [values[0]] * len(values), [values[-1]] * len(values), values[:-1], []]
    if all(isinstance(each, float) for each in values):
        others.append([each * 1.5 + 0.25 for each in values])
    return others


def _strays(text):
    """Keys that transformers' shared code reads from any config."""
    yield from (edit for edit in _STRAYS if not edit.keys() <= text.keys() or "per_layer_config" in edit)
    depth = _depth(text)[1]
    if "layer_types" not in text:
        mixed = (["sliding_attention", "full_attention"] * depth)[:depth]
        yield {"layer_types": ["full_attention"] * depth}
        yield {"layer_types": mixed, "sliding_window": 5}
    elif "linear_attention" in text["layer_types"]:
        legacy = {"linear_attention": "mamba", "full_attention": "attention"}
        yield {"layer_types": [legacy.get(kind, kind) for kind in text["layer_types"]]}
    if "use_sliding_window" in text:
        yield {"use_sliding_window": True, "sliding_window": 5, "layer_types": REMOVE}


def _depth(text):
    return next(((key, value) for key, value in text.items() if _DEPTH.fullmatch(key)), ("num_hidden_layers", 2))


def _per_layer_keys(text):
    depth = _depth(text)[1]
    lists = [key for key, value in text.items() if isinstance(value, list) and len(value) == depth]
    return dict.fromkeys([*lists, "per_layer_config"], REMOVE)


def _other_depth(text):
    """Enough layers for the default pattern of layer kinds to show, and the keys that set it."""
    derived = _per_layer_keys(text)
    if len(derived) > 1:
        derived |= {"global_head_dim": 16} if "per_layer_config" in text else {}
        yield derived | {_depth(text)[0]: 7}
        for key, value in text.items():
            if type(value) is int and re.search("interval|pattern|step|period|every|dense", key):
                yield derived | {_depth(text)[0]: 4, key: value + 1}


def _ropes(text, model):
    """Each type of rope, as transformers 5 and as transformers 4 spell it."""
    own = text.get("rope_parameters")
    if not own:
        yield {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
        return
    places = {f"rope_parameters.{key}": value for key, value in own.items() if isinstance(value, dict)}
    places = places or {"rope_parameters": own}
    frequencies = {key: len(each) for key, each in model.named_buffers() if re.search("(?<!original_)inv_freq$", key)}
    for place, table in places.items():
        kind = place.partition(".")[2]
        pairs = next((count for key, count in frequencies.items() if kind in key and "vis" not in key), 4)
        strays = _ROPE_STRAYS | (_YARN_STRAYS if table.get("rope_type") == "yarn" else {})
        yield from ({f"{place}.{key}": value} for key, value in strays.items() if key not in table)
        kept = {key: table[key] for key in table if re.match("partial_rotary|mrope|llama_4|original_max", key)}
        for scaling, beside in rope_types(pairs):
            yield beside | {place: kept | {"rope_theta": 70.0} | scaling}
    old = {"rope_parameters": REMOVE, "rope_theta": 70.0}
    yield old
    yield old | {"partial_rotary_factor": 0.5}
    yield old | {"rope_scaling": {"type": "linear", "factor": 2.0}}
    yield old | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}}
    yield {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}


def rope_types(pairs):
    """(the rope block, keys beside it). The ids run past every threshold."""
    short = {"original_max_position_embeddings": THRESHOLD}
    wide = {"original_max_position_embeddings": 40}  # YaRN's ramp then spans a pair, and its ends matter
    factors = {
        "short_factor": [1 + index / 8 for index in range(pairs)],
        "long_factor": [2 + index / 2 for index in range(pairs)],
    }
    yield {"rope_type": "linear", "factor": 2.0}, {}
    yield {"rope_type": "dynamic", "factor": 2.0}, {"max_position_embeddings": THRESHOLD}
    yield {"rope_type": "yarn", "factor": 4.0, "mscale": 0.5, "mscale_all_dim": 0.75} | wide, {}
    yield {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0} | short, {}
    yield {"rope_type": "longrope"} | factors | short, short
    yield {"rope_type": "proportional", "partial_rotary_factor": 0.5}, {}


def _aliases(text, config_class, choices):
    """A key under its other name: in its place, and beside it with another value."""
    for alias, key in config_class.attribute_map.items():
        if key in text and alias not in text:
            yield {key: REMOVE, alias: text[key]}
            yield from ({alias: value} for value in _other_values(key, text[key], choices)[:1])


def _hidden_keys(text, config_class, source, choices):
    """Keys that the family's code reads although `save_pretrained` did not write them, with values to try."""
    reads = r'(?:[gh][ea][ts]attr\((?:\w+\.)*(?:\w*config|self), |kwargs\.(?:pop|get)\()"([a-z]\w+)"(?:, ([\w.]+))?'
    defaults = dict(re.findall(reads, source))
    own_fields = {field.name for field in dataclasses.fields(config_class)} & set(config_class.__annotations__)
    strays = {key for edit in _STRAYS for key in edit}
    for key in sorted((defaults.keys() | own_fields) - text.keys() - strays - {"layer_types", "rope_parameters"}):
        default = defaults.get(key, "")
        if key in choices:
            yield key, choices[key]
        elif default in ("True", "False"):
            yield key, [default == "False"]
        elif re.search("theta|base", key):
            yield key, [70.0]
        else:
            yield key, [8] if _WIDTH.fullmatch(key) else [2] if default.isdigit() else [2, 0.5]


def _source(config_class):
    """The family's configuration file, and its modelling file but for reads of a call's own keyword arguments."""
    folder = Path(inspect.getfile(config_class)).parent
    modelling = "".join(path.read_text() for path in sorted(folder.glob("modeling_*.py")))
    return Path(inspect.getfile(config_class)).read_text() + re.sub(r"kwargs\.|attr\(self, ", "", modelling)


def _choices(config_class, source):
    """Values worth trying for a key: those its annotation allows, and the strings that the code compares it with."""
    samples = {bool: [True, False], int: [8], float: [2.0]}
    found = {}
    for field in dataclasses.fields(config_class):
        for kind in typing.get_args(field.type) or [field.type]:
            literal = typing.get_origin(kind) is typing.Literal
            values = typing.get_args(kind) if literal else [[0], [1]] if kind == list[int] else samples.get(kind, [])
            found[field.name] = [*found.get(field.name, []), *values]
    for key, value in re.findall(r'\.(\w+) [!=]= "(\w+)"', source):
        found.setdefault(key, []).append(value)
    return {key: values for key, values in found.items() if values}
