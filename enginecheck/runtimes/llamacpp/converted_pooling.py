"""The keys that conversion writes for what follows an encoder's last layer."""

from collections.abc import Mapping
from typing import Any

from enginecheck.loader.vocabulary import SideFiles
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible

ENCODER_TASKS = frozenset(("embed", "classify"))

_POOLINGS = {"mean": 1, "cls": 2, "lasttoken": 3}
_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls", "pooling_mode_lasttoken": "lasttoken"}
_SETTINGS = "embedding_config.json"


def pooling_keys(h: Header, c: ConverterConfig) -> None:
    """The pooling of an embedding, and the pooling and activation of a classifier."""
    modules = h.source.pipeline.modules if h.source.pipeline else ()
    if module := next((each for each in modules if each.type.endswith("Pooling")), None):
        h.put("pooling_type", "u32", _pooling(module.settings, module.file))
    elif (named := SideFiles(h.source.folder).table(_SETTINGS).get("pooling")) is not None:
        if named != "last_token":
            raise Unconvertible(_SETTINGS, f"it does not know the pooling {named!r:.60} in {_SETTINGS}")
        h.put("pooling_type", "u32", _POOLINGS["lasttoken"])
    if pooling := _one_of(c, "classifier_pooling", ("cls", "mean")):
        h.put("classifier.pooling_type", "u32", _POOLINGS[pooling])
    if activation := _one_of(c, "classifier_activation", ("gelu", "silu", "tanh")):
        h.put("classifier.activation", "str", activation)


def _pooling(settings: Mapping[str, Any], file: str) -> int:
    mode = next((mode for flag, mode in _FLAGS.items() if settings.get(flag)), settings.get("pooling_mode"))
    if not isinstance(mode, str) or mode not in _POOLINGS:
        raise Unconvertible(file, f"it needs {file} to name one pooling, of {', '.join(_POOLINGS)}")
    return _POOLINGS[mode]


def _one_of(c: ConverterConfig, key: str, values: tuple[str, ...]) -> str | None:
    value: str | None = c.get(key)
    if value is not None and value not in values:
        raise Unconvertible(c.last, f"it takes only {' or '.join(values)} as {key}")
    return value


def labels(c: ConverterConfig) -> list[str]:
    """The classes' names. Two that start with LABEL_0 are taken for transformers' default, and left out."""
    named = {int(number): name for number, name in (c.get("id2label") or {}).items()}
    if not all(isinstance(name, str) for name in named.values()):
        raise Unconvertible("id2label", "it needs a name for each class in id2label")
    if (count := c.get("num_labels")) is not None and count != len(named):
        named = {number: f"LABEL_{number}" for number in range(min(count, 1 << 16))}
    return [] if len(named) == 2 and named[0] == "LABEL_0" else [name for _, name in sorted(named.items())]
