"""Turns the parts of quantised safetensors weights into one tensor each, or refuses them. Reads no weight."""

from collections.abc import Mapping
from operator import attrgetter

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.formats.types import FLOATS

CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
"""The keys that `fold_quantized` accounts for, at the top of the config and in `text_config`."""


def fold_quantized(checkpoint: Checkpoint) -> None:
    """Rewrite `checkpoint.tensors`, and add to `checkpoint.findings`. Call it once, between opening and tracing.

    A quantised module becomes one tensor with the name and shape of its float weight. Where a refusal already accounts
    for that tensor, its format starts with `REFUSED`.
    """
    if checkpoint.container != "safetensors":
        return
    blocks = declared_blocks(checkpoint.config or {})
    formats = set(map(attrgetter("format"), checkpoint.tensors.values()))
    floats_only = bool(formats) and formats.issubset(FLOATS)
    if blocks or not floats_only:
        # Most checks end above, and start-up time counts.
        from enginecheck.loader.formats.applying import apply_scheme

        apply_scheme(checkpoint, blocks, floats_only)


def declared_blocks(config: Mapping[str, object]) -> dict[str, object]:
    """The declared blocks by their keys, the ruling one first."""
    text = config.get("text_config")
    places = [("", config), *([("text_config.", text)] if isinstance(text, Mapping) else [])]
    return {prefix + key: place[key] for key in CONFIG_KEYS for prefix, place in places if place.get(key)}
