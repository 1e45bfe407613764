"""Reads the TOML that users write: target files and `[tool.enginecheck]`. Every fault is a ValueError."""

import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_MAX_BYTES = 1 << 20


def read_toml(path: str, only_if_it_names: str = "") -> dict[str, Any]:
    """The document in a file of UTF-8, or of UTF-16 with a byte order mark, as Windows saves it.

    A file that lacks the word `only_if_it_names` gives an empty document, even if it is not valid.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
        if only_if_it_names.encode() not in data.replace(b"\0", b""):  # UTF-16 pads ASCII with zeros
            return {}
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not valid {error.encoding.upper()}; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"it is not valid TOML: {error}{_found_at(text, error)}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _found_at(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Names the character that the parser stopped at, if pasting brought it: a curly quote, a no-break space."""
    if not (place := re.search(r"line (\d+), column (\d+)\)$", str(error))):
        return ""
    line, column = map(int, place.groups())
    found = text.replace("\r\n", "\n").split("\n")[line - 1][column - 1 : column]
    return f", where it has {found!r}" if found and (found in "`\r" or not found.isascii()) else ""


def require_known(names: Iterable[str], allowed: Collection[str], what: str) -> None:
    """Raise for the first name that is not allowed, and suggest the closest one."""
    for name in names:
        if name not in allowed:
            from difflib import get_close_matches

            spellings = {each.lower(): each for each in allowed}
            near = get_close_matches(name[:100].lower(), spellings, 1)
            choices = ", ".join(sorted(allowed)) or "none"
            hint = f"did you mean {spellings[near[0]]!r}?" if near else f"there are {choices}"
            raise ValueError(f"unknown {what} {name[:100]!r}; {hint}")


def checked_table(document: Mapping[str, Any], name: str, allowed: Collection[str]) -> dict[str, Any]:
    """The table `name`, which may be dotted, with only `allowed` keys. It is empty if the document has none."""
    table: object = document
    for part in name.split("."):
        table = table.get(part, {}) if isinstance(table, dict) else {}
    if not isinstance(table, dict):
        raise ValueError(f"{name} must be a table")
    require_known(table, allowed, f"key in [{name}]")
    return table
