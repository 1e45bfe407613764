"""The codes as a page of the manual: docs/refusals.md."""

import re
from collections.abc import Iterable
from dataclasses import fields

from enginecheck.refusals.catalogue import Entry
from enginecheck.refusals.formats.markdown import table
from enginecheck.refusals.kinds import KINDS

COMMAND = "enginecheck explain --format markdown > docs/refusals.md"
MEANINGS = {
    name: (kind.__doc__ or "").partition("\n")[0].partition(". ")[0].rstrip(".") + "." for name, kind in KINDS.items()
}
MEANINGS |= {
    "warning": "Something that may hurt. `--strict` fails on it.",
    "note": "Only for the record.",
    "difference": "A way in which two checkpoints differ.",
}

_INTRODUCTION = f"""# Refusals, warnings and notes

Every finding has a stable code, and `enginecheck explain CODE` prints its entry. A refusal also has a kind, which is
its class in Python and its `kind` in JSON. Beside the fields of its kind it has `code`, `key` (the config key or tensor
that shows it), `detail`, `message` and `remedy`. `--ignore` waives a warning, an unknown key or an unread tensor, and
never a missing unit.

This page is made from `enginecheck/refusals/codes/*.toml` by `{COMMAND}`."""


def by_kind(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """The entries of each kind, in the order in which reports list the kinds."""
    entries = list(entries)
    return {kind: found for kind in MEANINGS if (found := [entry for entry in entries if entry.kind == kind])}


def manual(entries: Iterable[Entry]) -> str:
    """A section for each kind. The remedy that most of a kind's codes share is given once."""
    kinds = by_kind(entries)
    rows = [[f"[{kind}](#{kind.lower()})", _fields(kind), MEANINGS[kind]] for kind in kinds]
    blocks = [_INTRODUCTION, table(["kind", "fields", "meaning"], rows)]
    for kind, found in kinds.items():
        remedies = [entry.remedy for entry in found]
        usual = max(remedies, key=remedies.count)
        usual = usual if remedies.count(usual) > 2 else ""
        blocks += [f"## {kind}", f"Where no remedy is given: {_prose(usual)}" if usual else ""]
        rows = [[f"`{e.code}`", _prose(e.meaning), "" if e.remedy == usual else _prose(e.remedy)] for e in found]
        blocks.append(table(["code", "meaning", "remedy"], rows))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _fields(kind: str) -> str:
    return ", ".join(f"`{each.name}`" for each in fields(KINDS[kind]) if not each.kw_only) if kind in KINDS else ""


def _prose(text: str) -> str:
    """An entry's text for a table's cell. Its only markup is code spans."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"[*<\[]", r"\\\g<0>", part) for part in parts[::2]]
    return "`".join(parts).replace("|", r"\|")
