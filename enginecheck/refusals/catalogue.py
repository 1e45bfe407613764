"""What each stable code means. The tables in `codes/` are the one source for remedies, `explain` and the docs."""

import os
import tomllib
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

_FOLDER = os.path.join(os.path.dirname(__file__), "codes")


CAUSES = {
    "checkpoint": "a fault of the checkpoint",
    "target": "a limit of the target",
    "unknown": "enginecheck cannot tell",
}


class Entry(NamedTuple):
    """One code. `kind` is a Refusal's class name, "warning", "note", "difference" or "error".

    A refusal has one of CAUSES. A remedy's code spans may hold placeholders; see `remedies.filled`.
    A feature also has `what`, its name in a refusal, and `keys`, the config keys that can show it, likeliest first.
    A target file inherits it only if it is of that `schema` or later.
    """

    code: str
    kind: str
    meaning: str
    remedy: str = ""
    what: str = ""
    keys: Sequence[str] = ()
    cause: str = ""
    schema: int = 1


@cache
def table(name: str) -> dict[str, Entry]:
    """The entries of `codes/<name>.toml`. Its table `defaults` has the fields that an entry leaves out."""
    with open(os.path.join(_FOLDER, f"{name}.toml"), "rb") as file:
        entries = tomllib.load(file)
    shared = entries.pop("defaults", {})
    return {code: Entry(code, **shared | fields) for code, fields in entries.items()}


@cache
def catalogue() -> dict[str, Entry]:
    """Every entry, in the order of the codes."""
    names = [name.removesuffix(".toml") for name in os.listdir(_FOLDER) if name.endswith(".toml")]
    return dict(sorted(entry for name in names for entry in table(name).items()))


def examples() -> dict[str, dict[str, str]]:
    """For the common codes, `why` one matters and an `example`. Only `explain` reads them."""
    with open(os.path.join(os.path.dirname(__file__), "examples.toml"), "rb") as file:
        return tomllib.load(file)
