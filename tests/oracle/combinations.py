"""Seeded edits of several config keys at once, for faults that need two keys to meet."""

import random

from tests import support
from tests.oracle.mutants import THRESHOLD, mutants, rope_types
from tests.support import REMOVE

# Keys that transformers reads at one level of a config, and that people write at another.
_ROPE_KEYS = {
    "truncate": False,
    "beta_fast": 2.0,
    "beta_slow": 0.25,
    "attention_factor": 1.25,
    "factor": 3.0,
    "type": "linear",
    "rope_theta": 300.0,
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": THRESHOLD + 4,
    "max_position_embeddings": THRESHOLD + 8,
}
_LEVEL_KEYS = {
    "tie_word_embeddings": (True, False),
    "is_encoder_decoder": (True, False),
    "decoder_sliding_window": (5,),
    "sliding_window": (5, None),
    "is_causal": (True,),
    "rope_theta": (300.0,),
    "rope_scaling": ({"rope_type": "linear", "factor": 2.0},),
    "final_logit_softcapping": (2.0,),
}


def combinations(name, config, model, count, seed, is_admitted):
    """`count` edits. Their single parts are mostly ones that `is_admitted` alone, since a refusal hides the rest."""
    choose = random.Random(f"{name} {seed}")
    singles = [edit for edits in mutants(config, model) for edit in edits]
    prefix = "text_config." if config.get("text_config") else ""
    pairs = {key: len(each) for key, each in model.named_buffers() if key.endswith("inv_freq") and "vis" not in key}

    def single():
        return next((edit for edit in choose.sample(singles, 12) if is_admitted(edit)), {})

    def level():
        key = choose.choice([*_LEVEL_KEYS])
        return {choose.choice(["", prefix]) + key: choose.choice(_LEVEL_KEYS[key])}

    for _ in range(count):
        parts = [_ropes(choose, config.get("text_config") or config, prefix, pairs)] if choose.random() < 0.6 else []
        parts += [choose.choice([single, single, level])() for _ in range(choose.randint(2, 4) - 2 * len(parts))]
        edit = {}
        for part in parts:
            if _applies(config, edit | part):
                edit |= part
        yield edit


def misplaced(config):
    """YaRN, which reads the most keys, with each rope key at each level in turn. Chance alone would miss some."""
    prefix = "text_config." if config.get("text_config") else ""
    own = (config.get("text_config") or config).get("rope_parameters") or {}
    nested = isinstance(own.get("full_attention"), dict)
    place = "rope_parameters.full_attention" if nested else "rope_parameters"
    yarn = {"rope_type": "yarn", "rope_theta": 70.0, "factor": 4.0, "original_max_position_embeddings": 40}
    scaled = {prefix + place: (own["full_attention"] if nested else own) | yarn}
    for level in dict.fromkeys([f"{prefix}{place}.", f"{prefix}rope_parameters.", prefix, ""] if own else []):
        yield from (scaled | {level + key: value} for key, value in _ROPE_KEYS.items())


def _applies(config, edit):
    """An edit cannot reach inside what another part of it has made null."""
    try:
        support.edited(config, edit)
    except (TypeError, AttributeError):
        return False
    return True


def _ropes(choose, text, prefix, pairs):
    """A scaled rope in one block, in either version's spelling, with more of its keys in, around and outside it."""
    own = text.get("rope_parameters")
    if not own:
        return {}
    kind = choose.choice([key for key, value in own.items() if isinstance(value, dict)] or [""])
    types = list(rope_types(next((count for key, count in pairs.items() if kind in key), 4)))
    yarn = [each for each in types if each[0]["rope_type"] == "yarn"]
    scaling, beside = choose.choice(types + 3 * yarn)
    place = f"rope_parameters.{kind}".rstrip(".")
    edit = beside | {place: (own[kind] if kind else own) | {"rope_theta": 70.0} | scaling}
    if choose.random() < 0.3:
        place, kept = "rope_scaling", choose.random() < 0.3
        edit = beside | {place: scaling, "rope_theta": 70.0} | ({} if kept else {"rope_parameters": REMOVE})
    outer = "rope_parameters." if kind and place != "rope_scaling" else ""
    for key in choose.sample(["truncate"] * 2 + [*_ROPE_KEYS], choose.randint(1, 3)):
        edit[choose.choice([f"{place}.", f"{place}.", outer, ""]) + key] = _ROPE_KEYS[key]
    return {prefix + key: value for key, value in edit.items()}
