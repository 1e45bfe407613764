"""A config as an engine reads it: without the settings that it ignores, and with the values that it has built in."""

import re
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from enginecheck.examine.examined import Examined
from enginecheck.lowering.family_tables import FamilyTable
from enginecheck.runtimes.measured.settings import ABSENT, KeyPath, Setting, Values, settings_of, value_at, with_value

NULL = "null"  # TOML has none


class Substitution(NamedTuple):
    """The engine has `value` in the place of a setting. `how` names the entry of the family's table that says so."""

    setting: Setting
    how: Literal["ignores", "fixed", "follows", "defaults"]
    value: Any
    other: str = ""  # the key that it follows


class ReadConfig(NamedTuple):
    """`settings` are those of `config` that the engine did not put there itself."""

    config: Values
    substitutions: list[Substitution]
    settings: list[Setting]


def read_config(examined: Examined, table: FamilyTable, asks: Collection[str]) -> ReadConfig:
    """One substitution may lead to another: with `rope_parameters` ignored, `rope_theta` is absent."""
    config, made = examined.checkpoint.config or {}, list[Substitution]()
    needs = [name.removesuffix("=absent") for name in table.fails if re.fullmatch(r"[\w.]+=absent", name)]
    while True:
        own = {each.setting.path for each in made if each.value is not ABSENT}
        settings = [each for each in settings_of(examined, config, asks, needs) if each.path not in own]
        if not (found := next(filter(None, (_substitution(each, table, config) for each in settings)), None)):
            return ReadConfig(config, made, settings)
        made.append(found)
        config = with_value(config, found.setting.path, found.value)


def _substitution(setting: Setting, table: FamilyTable, config: Values) -> Substitution | None:
    """An entry for the setting itself comes before one for its key."""
    if setting.name in table.reads or setting.name in table.fails:
        return None
    if setting.value == "absent" and setting.key in table.defaults:
        return Substitution(setting, "defaults", _value(table.defaults[setting.key]))
    for name in (setting.name, setting.key):
        if name in table.ignores and value_at(config, setting.path) is not ABSENT:
            return Substitution(setting, "ignores", ABSENT)
        if name in table.fixed:
            return Substitution(setting, "fixed", _value(table.fixed[name]))
        if other := table.follows.get(name):
            return Substitution(setting, "follows", nearest(config, setting.path, other), other)
    return None


def nearest(config: Values, path: KeyPath, key: str) -> Any:
    """The value of `key` in the block that holds `path`, or else in one around it. None if there is none."""
    places = ((*path[:depth], key) for depth in reversed(range(len(path))))
    values = (value_at(config, each) for each in places if each != path)
    return next((each for each in values if each is not ABSENT), None)


def _value(stored: Any) -> Any:
    return None if stored == NULL else stored
