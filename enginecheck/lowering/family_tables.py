"""The part of a target file that differs by family, and what `targets measure` records of an engine."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from enginecheck.lowering.strict_toml import require_known

LISTS = ("units", "formats", "limits", "multiples", "sets")
CONTAINERS = {"safetensors": "families", "gguf": "gguf"}
"""The table that has each container's families: by `model_type`, or by `general.architecture`."""

_HEADER = re.compile(r'^(?=\[(families|gguf)\."?([^]."]+)"?\]$)', re.MULTILINE)


@dataclass(frozen=True)
class Measured:
    """The engine that a target was measured on. `engine` is its name for `probe`, and `name` that in messages."""

    engine: str = ""
    name: str = ""
    version: str = ""
    device: str = ""
    formats: tuple[str, ...] = ()  # of safetensors, in which it gave the right logits
    gguf_formats: tuple[str, ...] = ()
    asks: tuple[str, ...] = ()  # the config keys that it looks up in every family

    def __str__(self) -> str:
        return f"{self.name or self.engine} {self.version}".strip()


@dataclass(frozen=True)
class FamilyTable:
    """One family in one engine. A setting is `key=value`, or `key` for any ordinary number or list."""

    lists: tuple[Mapping[str, Any], ...] = ()  # tables that replace the target's own, each over the one before
    unsupported: str = ""  # the error with which the engine says that it lacks the family
    unmeasured: str = ""  # why no checkpoint of the family gave the right logits
    variants: tuple[str, ...] = ()  # the feature codes that it computed
    tensors: tuple[str, ...] = ()  # the names that it loaded, with * for a number
    asks: tuple[str, ...] = ()  # the keys that it looks up, beside the family's own
    reads: tuple[str, ...] = ()  # settings that it followed, where another value would have shown
    accepts: tuple[str, ...] = ()  # settings that did no harm, where they had no effect on the model
    ignores: tuple[str, ...] = ()  # settings that it treats as absent
    fixed: Mapping[str, Any] = field(default_factory=dict)  # the value that it uses in a setting's place
    follows: Mapping[str, str] = field(default_factory=dict)  # the other key whose value it uses there
    defaults: Mapping[str, Any] = field(default_factory=dict)  # its own values for absent keys
    fails: Mapping[str, str] = field(default_factory=dict)  # settings that it stops at, or gets wrong


class FamilyTables(Mapping[str, FamilyTable]):
    """Tables by names such as "families.llama". One that is given as TOML text is parsed when it is first used."""

    def __init__(self, tables: Mapping[str, FamilyTable | str] | None = None) -> None:
        self._tables = dict(tables or {})

    def __getitem__(self, name: str) -> FamilyTable:
        if isinstance(table := self._tables[name], str):
            table = self._tables[name] = FamilyTables().extended(tomllib.loads(table))[name]
        return table

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def of(self, container: str, family: str | None) -> FamilyTable | None:
        """The table for a checkpoint."""
        return self.get(f"{CONTAINERS[container]}.{family}")

    def extended(self, document: Mapping[str, Any]) -> "FamilyTables":
        """These tables, with each entry that `document` has in the place of theirs."""
        tables = dict(self._tables)
        for group in CONTAINERS.values():
            for family, entries in _table(document.get(group, {}), group).items():
                name = f"{group}.{family}"
                entries, old = dict(_table(entries, name)), self.get(name, FamilyTable())
                lists = {key: entries.pop(key) for key in LISTS if key in entries}
                new = replace(old, **checked_entries(entries, old, name))
                tables[name] = replace(new, lists=(*old.lists, lists)) if lists else new
        return FamilyTables(tables)


def split_tables(text: str) -> tuple[str, FamilyTables]:
    """A file as `to_toml` writes it: what comes before the families, and their tables, which a check rarely needs."""
    start, *rest = _HEADER.split(text)
    return start, FamilyTables({f"{rest[at]}.{rest[at + 1]}": rest[at + 2] for at in range(0, len(rest), 3)})


def checked_entries(entries: object, like: Measured | FamilyTable, where: str) -> dict[str, Any]:
    """A table as arguments for the dataclass `like`, whose values show each field's type."""
    table = _table(entries, where)
    names = [each.name for each in fields(like) if each.name != "lists"]
    require_known(table, [*names, *LISTS] if isinstance(like, FamilyTable) else names, f"key in [{where}]")
    for key, value in table.items():
        if isinstance(getattr(like, key), str):
            valid, wanted = isinstance(value, str), "a string"
        elif isinstance(getattr(like, key), tuple):
            valid, wanted = isinstance(value, list) and _all_text(value), "a list of strings"
        elif key in ("follows", "fails"):
            valid, wanted = isinstance(value, dict) and _all_text(list(value.values())), "a table of strings"
        else:
            valid, wanted = isinstance(value, dict), "a table"
        if not valid:
            raise ValueError(f"{where}.{key} must be {wanted}")
    return {key: tuple(value) if isinstance(value, list) else value for key, value in table.items()}


def _all_text(values: list[Any]) -> bool:
    return all(isinstance(each, str) for each in values)


def _table(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a table")
    return value
