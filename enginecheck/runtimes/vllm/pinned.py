"""The classes that this release of vLLM knows. fixtures/vllm/record.py writes pinned.toml."""

import os
from functools import cache
from typing import Any

from enginecheck.lowering.strict_toml import read_toml

VLLM = "vLLM 0.32"


@cache
def pinned() -> dict[str, Any]:
    """`registered` classes, others that it runs through `transformers`, and the last release of `removed` ones."""
    tables = read_toml(os.path.join(os.path.dirname(__file__), "pinned.toml"))
    return {name: frozenset(value.split()) if isinstance(value, str) else value for name, value in tables.items()}
