"""What each stable code means. The tables in `codes/` are the one source for remedies, `explain` and the docs."""

import os
import tomllib
from functools import cache
from typing import NamedTuple

_FOLDER = os.path.join(os.path.dirname(__file__), "codes")


class Entry(NamedTuple):
    """One code. `kind` is a Refusal's class name, "warning" or "note"."""

    code: str
    kind: str
    meaning: str
    remedy: str = ""


@cache
def table(name: str) -> dict[str, Entry]:
    """The entries of `codes/<name>.toml`."""
    with open(os.path.join(_FOLDER, f"{name}.toml"), "rb") as file:
        return {code: Entry(code, **fields) for code, fields in tomllib.load(file).items()}


@cache
def catalogue() -> dict[str, Entry]:
    """Every entry, in the order of the codes."""
    names = [name.removesuffix(".toml") for name in os.listdir(_FOLDER) if name.endswith(".toml")]
    return dict(sorted(entry for name in names for entry in table(name).items()))
