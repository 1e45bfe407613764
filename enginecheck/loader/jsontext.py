"""JSON in bounded time and memory, and config.json as people and transformers write it."""

import json
import re
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

from enginecheck.loader import limits
from enginecheck.loader.faults import Damaged
from enginecheck.loader.other_files import reject_other_file
from enginecheck.refusals import CheckpointError, Findings
from enginecheck.refusals.words import shown

Pairs = list[tuple[str, Any]]

_FLOATS = ("Infinity", "-Infinity", "NaN")


def parse_object(text: str, build: Callable[[Pairs], Any] | None = None, **hooks: Any) -> dict[str, Any]:
    """A JSON object. A fault is a ValueError."""
    brackets = text.count("{") + text.count("[")
    if brackets + text.count(",") > limits.JSON_VALUES:
        raise ValueError(f"it has more values than the limit of {limits.JSON_VALUES:,}")
    if brackets > limits.JSON_DEPTH and _depth(text) > limits.JSON_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {limits.JSON_DEPTH}")
    value = json.loads(text, object_pairs_hook=build, **hooks)
    if not isinstance(value, dict):
        raise ValueError("it is not an object")
    return value


def _depth(text: str) -> int:
    brackets = re.sub(r'(?s)(?:"(?:[^"\\]++|\\.)*+"?|[^][{}"]++)++', "", text)
    return max(accumulate(1 if char in "[{" else -1 for char in brackets), default=0)


def parse_file(
    data: bytes, name: str, findings: Findings, build: Callable[[Pairs], Any] | None = None
) -> dict[str, Any]:
    """A JSON file in any of the encodings that editors save."""
    encoding = json.detect_encoding(data)
    try:
        value = parse_object(data.decode(encoding), build)
    except ValueError as error:
        reject_other_file(data)
        raise Damaged(f"is not valid JSON: {shown(error)}. Repair it, or download it again.") from None
    if encoding != "utf-8":
        how = "starts with a byte order mark (BOM)" if encoding == "utf-8-sig" else f"is in {encoding.upper()}"
        findings.warn("file.encoding", f"{shown(name)} {how}, which transformers cannot read", name)
    return value


def parse_config(data: bytes, name: str, findings: Findings) -> dict[str, Any]:
    """A config as transformers reads it: the last of two equal keys wins, and non-finite floats have two spellings."""
    repeated: dict[str, None] = {}

    def build(pairs: Pairs) -> Any:
        value = dict(pairs)
        if len(value) < len(pairs):
            repeated.update((key, None) for key, each in pairs if each is not value[key] and each != value[key])
        return _untagged(value)

    config = parse_file(data, name, findings, build)
    for key in list(repeated)[:20]:
        findings.warn("file.repeated-key", f"{shown(name)} gives {shown(key)} two values; the last is used", key)
    return config


def config_from(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a mapping, as `parse_config` would read it from a file: string keys, lists and decoded floats."""

    def copy(value: Any, depth: int) -> Any:
        if not isinstance(value, Mapping | list | tuple):
            return value
        if depth > limits.JSON_DEPTH:
            raise CheckpointError(
                f"The given config is nested deeper than the limit of {limits.JSON_DEPTH}.", code="source.limit"
            )
        if isinstance(value, Mapping):
            return _untagged({str(key): copy(each, depth + 1) for key, each in value.items()})
        return [copy(each, depth + 1) for each in value]

    return {str(key): copy(each, 2) for key, each in values.items()}


def _untagged(value: dict[str, Any]) -> Any:
    """transformers saves a float that JSON lacks as `{"__float__": "Infinity"}`."""
    return float(value["__float__"]) if len(value) == 1 and value.get("__float__") in _FLOATS else value
