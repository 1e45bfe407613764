"""The names that the pinned llama.cpp knows. `python -m fixtures.conversions.names` writes the file."""

import os
import tomllib
from functools import cache


@cache
def _table() -> dict[str, str]:
    with open(os.path.join(os.path.dirname(__file__), "pinned.toml"), "rb") as file:
        return tomllib.load(file)


@cache
def known(kind: str) -> frozenset[str]:
    """One list: "classes", "architectures", "tokenizers", "pre-tokenizers", "keys" or "keys-<architecture>"."""
    return frozenset(_table()[kind].split())
