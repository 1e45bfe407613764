"""Typed reading of a config. Every read is recorded, so that the Keys account can tell what is left."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from enginecheck.families import spelling
from enginecheck.families.conventions import Conventions, Gguf

MOST = 1 << 40  # above any size or context, and far from what overflows a float32


class ConfigError(Exception):
    """A key has a value from which no program can be built."""

    def __init__(self, key: str, why: str, code: str = "program.config") -> None:
        super().__init__(why)
        self.key = key
        self.code = code


class Config:
    """config.json, or one block of it. An absent key has its default; null is a value of its own."""

    def __init__(
        self,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any],
        prefix: str = "",
        keys: Mapping[str, str | None] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.values = values
        self.defaults = defaults
        self.prefix = prefix
        self.read: dict[str, None] = {}
        self.outer: Config | None = None  # for the rope block of one kind of layer, the block that holds it
        self._keys = keys or {}
        self._aliases = aliases or {}
        self._given_aliases = [key for key in values if key in self._aliases]

    def _own(self, key: str) -> str:
        key = self._keys.get(key) or key
        return self._aliases.get(key, key)

    def _stored(self, key: str) -> str:
        """The name that the value is under. transformers applies an alias last, so that it wins."""
        stored = own = self._own(key)
        if self._aliases:
            self.read[own] = None
            for alias in self._given_aliases:
                if self._aliases[alias] == own:
                    self.read[stored := alias] = None
        return stored

    def path(self, key: str) -> str:
        """The key as the checkpoint spells it."""
        return self.prefix + self._stored(key)

    def knows(self, key: str) -> bool:
        """Whether the family has this key at all."""
        return self._own(key) in self.defaults

    def given(self, key: str) -> bool:
        """Whether the checkpoint has this key."""
        return self._stored(key) in self.values

    def get(self, key: str) -> Any:
        """The value, whatever its type."""
        stored = self._stored(key)
        self.read[stored] = None
        if stored in self.values:
            return self.values[stored]
        if not self.knows(key):
            raise ConfigError(self.path(key), f"{self.path(key)} is missing")
        return self.defaults[self._own(key)]

    def invalid(self, key: str, wanted: str) -> ConfigError:
        """The error for a value that is not what is `wanted`."""
        shown = "null" if self.get(key) is None else reprlib.repr(self.get(key))
        return ConfigError(self.path(key), f"{self.path(key)} is {shown}, and must be {wanted}")

    def _typed(self, key: str, kind: str) -> Any:
        return self.get(key)

    def count(self, key: str, otherwise: int | None = None, least: int = 0) -> int:
        """A whole number from 0. Null means `otherwise`, if there is one."""
        value = self._typed(key, "u32")
        value = otherwise if value is None else value
        if type(value) is not int or not least <= value <= MOST:
            raise self.invalid(key, f"a whole number from {least}")
        return value

    def size(self, key: str, otherwise: int | None = None) -> int:
        """A whole number from 1. Null means `otherwise`, if there is one."""
        return self.count(key, otherwise, least=1)

    def optional_size(self, key: str) -> int | None:
        """A whole number from 1, or null."""
        return None if self.get(key) is None else self.size(key)

    def number(self, key: str, otherwise: float | None = None, least: float = -MOST) -> float:
        """A finite number. Null means `otherwise`, if there is one."""
        value = self._typed(key, "f32")
        value = otherwise if value is None else value
        if not isinstance(value, int | float) or isinstance(value, bool) or not least <= value <= MOST:
            raise self.invalid(key, "a finite number" + (" above 0" if least > 0 else " from 0" if not least else ""))
        return float(value)

    def positive(self, key: str, otherwise: float | None = None) -> float:
        """A number above 0. Null means `otherwise`, if there is one."""
        return self.number(key, otherwise, least=1 / MOST)

    def optional_positive(self, key: str) -> float | None:
        """A number above 0, or null."""
        return None if self.get(key) is None else self.positive(key)

    def flag(self, key: str) -> bool:
        """True or false. Null is false."""
        value = self._typed(key, "bool")
        if value not in (None, True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def text(self, key: str) -> str:
        """A string."""
        value = self._typed(key, "str")
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def items(self, key: str, length: int | None = None) -> Sequence[Any]:
        """A list, of `length` items if that is given."""
        value = self.get(key)
        if isinstance(value, str) or not isinstance(value, Sequence) or length not in (None, len(value)):
            raise self.invalid(key, "a list" if length is None else f"a list of {length}")
        return value

    def numbers(self, key: str, length: int, least: float = -math.inf) -> tuple[float, ...]:
        """A list of `length` numbers."""
        values = self.items(key, length)
        if not all(type(value) in (int, float) and (least <= value <= MOST or value == math.inf) for value in values):
            raise self.invalid(key, f"a list of {length} numbers")
        return tuple(map(float, values))

    def limits(self, key: str) -> tuple[float, float]:
        """A lower and an upper limit. One beyond MOST, such as the 1e308 that strict JSON needs, is infinite."""
        values = self.items(key, 2)
        if not all(type(value) in (int, float) and -math.inf <= value for value in values):
            raise self.invalid(key, "a list of 2 numbers")
        low, high = (math.inf if value > MOST else -math.inf if value < -MOST else float(value) for value in values)
        return low, high

    def block(self, key: str) -> Mapping[str, Any]:
        """A nested object. Null is an empty one."""
        value = self.get(key)
        if value is not None and not isinstance(value, Mapping):
            raise self.invalid(key, "an object")
        return value or {}


class GgufConfig(Config):
    """The metadata under an architecture's name. llama.cpp loads a value only if it is stored in the expected type."""

    def __init__(
        self, metadata: Mapping[str, Any], types: Mapping[str, str], architecture: str, family: Conventions
    ) -> None:
        prefix, gguf = f"{architecture}.", family.gguf or Gguf()
        values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        keys = {**spelling.KEYS, **gguf.keys}
        renamed = {
            key: family.defaults[own]
            for key, own in {**family.aliases, **family.keys}.items()
            if own in family.defaults
        }
        defaults = {key: value for key, value in {**family.defaults, **renamed}.items() if not keys.get(key)}
        defaults = {key: value for key, value in defaults.items() if key not in keys.values()}
        defaults |= {keys.get(key) or key: value for key, value in {**spelling.DEFAULTS, **gguf.defaults}.items()}
        super().__init__(values, defaults, prefix, keys)
        self.layer: int | None = None  # some sizes may be lists, with one for each layer
        self.metadata, self.types = metadata, types

    def knows(self, key: str) -> bool:
        return bool(self._keys.get(key)) or key in self.defaults

    def given(self, key: str) -> bool:
        return bool(self._keys.get(key)) and super().given(key)

    def get(self, key: str) -> Any:
        stored = self._own(key)
        if self._keys.get(key):
            self.read[stored] = None
            if stored in self.values:
                return self.values[stored]
        if stored not in self.defaults:
            raise ConfigError(self.path(key), f"{self.path(key)} is missing")
        return self.defaults[stored]

    def _typed(self, key: str, kind: str) -> Any:
        value = self.get(key)
        found = self.types.get(self.path(key), kind) if self.given(key) else kind
        if kind == "u32" and found in ("array[u32]", "array[i32]") and self._own(key) in _BY_LAYER:
            values = self.items(key, self.size("num_hidden_layers"))
            # llama.cpp routes every layer by the first one's count, and sums only as many as the layer's own.
            if self._own(key) == "expert_used_count" and len(set(values)) > 1:
                raise self.invalid(key, "the same in every layer")
            return values[self.layer or 0]
        if found != kind:
            raise ConfigError(self.path(key), f"{self.path(key)} is stored as {found}, and llama.cpp needs {kind}")
        return value


_BY_LAYER = (
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_used_count",
    "attention.head_count",
    "attention.head_count_kv",
)
