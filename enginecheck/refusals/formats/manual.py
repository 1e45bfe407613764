"""The codes as a page of the manual: docs/refusals.md."""

import re
from collections.abc import Iterable
from dataclasses import fields

from enginecheck.refusals.catalogue import Entry
from enginecheck.refusals.features import features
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
    "error": "Why a source is unreadable: the `code` of a CheckpointError, and `error_code` in JSON.",
}

_INTRODUCTION = f"""# Refusals, warnings and notes

Every finding has a stable code, and `enginecheck explain CODE` prints its entry. A refusal also has a kind, which is
its class in Python and its `kind` in JSON. Beside the fields of its kind it has `code`, `cause`, `key` (the config key
or tensor that shows it), `detail`, `message` and `remedy`. The cause is `checkpoint` (it is broken), `target` (the
engine lacks something) or `unknown` (enginecheck cannot tell).

In a report, a remedy has real values for the words in capitals. "List it" means in a target file, and only if your
engine computes it.

This page is made from `enginecheck/refusals/codes/*.toml` by `{COMMAND}`."""


def by_kind(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """The entries of each kind, in the order in which reports list the kinds."""
    entries = list(entries)
    return {kind: found for kind in MEANINGS if (found := [entry for entry in entries if entry.kind == kind])}


def general_remedy(entry: Entry) -> str:
    """An entry's remedy for any model and target, with the line that a target file needs."""
    unit, _, variant = entry.code.partition(".")
    line = ""
    if entry.code in features():
        line = f"[units]: `{unit} = []`" if variant == "unit" else f'[units]: `{unit} = ["{variant}"]`'
    elif unit == "limit" and not entry.remedy:
        line = "[multiples]" if variant == "multiple" else f"[limits]: `{variant.replace('-', '_')} = N`"
    return f"List it under {line}. {entry.remedy}".strip() if line else entry.remedy


def manual(entries: Iterable[Entry]) -> str:
    """A section for each kind."""
    kinds = by_kind(entries)
    rows = [[f"[{kind}](#{kind.lower()})", _fields(kind), MEANINGS[kind]] for kind in kinds]
    blocks = [_INTRODUCTION, table(["kind", "fields", "meaning"], rows)]
    for kind, found in kinds.items():
        columns = {
            "code": [f"`{entry.code}`" for entry in found],
            "cause": [entry.cause for entry in found],
            "meaning": [_prose(entry.meaning) for entry in found],
            "remedy": [_prose(general_remedy(entry)) for entry in found],
        }
        columns = {heading: cells for heading, cells in columns.items() if any(cells)}
        blocks += [f"## {kind}", table(list(columns), zip(*columns.values(), strict=True))]
    return "\n\n".join(blocks) + "\n"


def _fields(kind: str) -> str:
    return ", ".join(f"`{each.name}`" for each in fields(KINDS[kind]) if not each.kw_only) if kind in KINDS else ""


def _prose(text: str) -> str:
    """An entry's text for a table's cell. Its only markup is code spans."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"[*<\[]", r"\\\g<0>", part) for part in parts[::2]]
    return "`".join(parts).replace("|", r"\|")
