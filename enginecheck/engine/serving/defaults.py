"""What a checkpoint says about generating: its sampling settings, and its stop tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.vocabulary import GENERATION, SideFiles, generation_stops

_GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_TOP_K = 50  # what transformers samples with if the checkpoint names none


class CheckpointDefaults(NamedTuple):
    """`sampling` has RequestSettings by name, or is the reason why they cannot be read."""

    sampling: Mapping[str, Any] | str = {}
    stop_ids: frozenset[int] = frozenset()  # these serve a checkpoint that has no tokenizer


def checkpoint_defaults(checkpoint: Checkpoint) -> CheckpointDefaults:
    """From generation_config.json as transformers reads it, or from a GGUF's metadata."""
    files, config = SideFiles(checkpoint.folder), checkpoint.config or {}
    stops = frozenset(generation_stops(checkpoint, files))
    if checkpoint.container == "gguf":
        found = {name: config[key] for name, key in _GGUF_KEYS.items() if key in config}
        sampled = bool(found.keys() - {"repetition_penalty"})
    else:
        generation = files.table(GENERATION)
        if GENERATION in files.damaged:
            return CheckpointDefaults(files.damaged[GENERATION], stops)
        table = config if files.text(GENERATION) is None else generation
        found = {name: table[name] for name in _GGUF_KEYS if table.get(name) is not None}
        if sampled := bool(table.get("do_sample")):
            found.setdefault("top_k", _TOP_K)
    if found.get("top_k") in (0, -1):  # either turns it off
        del found["top_k"]
    return CheckpointDefaults(found | {"temperature": found.get("temperature", 1.0) if sampled else 0.0}, stops)
