"""The names that the pinned llama.cpp knows. `python -m fixtures.conversions.names` writes the file."""

import os
import tomllib
from functools import cache


@cache
def _table() -> dict[str, str]:
    with open(os.path.join(os.path.dirname(__file__), "pinned.toml"), "rb") as file:
        return tomllib.load(file)


@cache
def _classes() -> dict[str, str]:
    return dict(pair.split("=") for pair in _table()["classes"].split())


def converted_to(name: str) -> str:
    """The architecture that the converter declares for a class, or "" if it does not take the class."""
    return _classes().get(name, "")


@cache
def known(kind: str) -> frozenset[str]:
    """One list: "architectures", "tokenizers", "pre-tokenizers", "keys" or "keys-<architecture>"."""
    return frozenset(_table()[kind].split())
