"""A quantisation block whose keys are accounted for: each is read, is the quantiser's recipe, or refuses."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from enginecheck.loader.formats.layout import WHOLE, Invalid
from enginecheck.refusals import Findings, Program

T = TypeVar("T")


class QuantConfig:
    """Typed reads of one block. A null counts as absent, and a value of another type raises Invalid."""

    def __init__(self, values: object, key: str, findings: Findings) -> None:
        if not isinstance(values, Mapping):
            raise Invalid(key, f"is {_shown(values)}, not an object")
        self.values: Mapping[str, Any] = values
        self.key = key
        self.findings = findings
        self.undecodable: list[str] = []  # shared with the nested blocks
        self._read: set[str] = set()

    def path(self, name: str) -> str:
        """The full key of a setting."""
        return f"{self.key}.{name}"

    def get(self, name: str, default: Any = None) -> Any:
        """A value of any type."""
        self._read.add(name)
        value = self.values.get(name)
        return default if value is None else value

    def typed(self, name: str, default: T) -> T:
        """A value of the same type as its default."""
        value: T = self.get(name, default)
        if type(value) is not type(default):
            raise self.invalid(name, f"not of type {type(default).__name__}")
        return value

    def word(self, name: str, default: str, allowed: Collection[str] = ()) -> str:
        """A string in lower case, which is one of `allowed` if any are given."""
        value = self.typed(name, default).lower()
        if allowed and value not in allowed:
            raise self.invalid(name, f"not one of {', '.join(allowed)}")
        return value

    def names(self, name: str) -> list[str]:
        """A list of strings."""
        value = self.get(name, [])
        if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
            raise self.invalid(name, "not a list of names")
        return value

    def group(self, name: str, default: int) -> int:
        """The columns that share a scale, where -1 means all."""
        value = self.typed(name, default)
        if value <= 0 and value != -1:
            raise self.invalid(name, "neither positive nor -1")
        return WHOLE if value == -1 else value

    def tile(self, name: str) -> tuple[int, int] | None:
        """A block's height and width."""
        value = self.get(name)
        if isinstance(value, str) and len(value) < 20 and value.replace("x", "", 1).isdecimal():
            value = [int(side or 0) for side in value.split("x")]
        match value:
            case None:
                return None
            case [int(height), int(width)] if height > 0 and width > 0:
                return height, width
        raise self.invalid(name, "not two positive integers")

    def inner(self, name: str) -> "QuantConfig":
        """A nested block, with its own account."""
        block = QuantConfig(self.get(name, {}), self.path(name), self.findings)
        block.undecodable = self.undecodable
        return block

    def cannot_decode(self, name: str) -> None:
        """Refuse the scheme under this name. Reading goes on, since its size can still be told."""
        self.undecodable.append(name)

    def invalid(self, name: str, reason: str) -> Invalid:
        """The error for a setting's value."""
        return Invalid(self.path(name), f"is {_shown(self.values.get(name))}, {reason}")

    def forbid(self, name: str, what: str) -> None:
        """Refuse a setting that changes the function, if it is on."""
        if self.get(name):
            self.findings.refuse(Program(f"{self.path(name)} {what}", code="quant.function", key=self.path(name)))

    def close(self, recipe: Collection[str] = ()) -> None:
        """Refuse every key that was not read, is not in `recipe` and holds something."""
        for name, value in self.values.items():
            if name not in self._read and name not in recipe and value not in (None, [], {}):
                why = f"{self.path(name)} is an unknown quantisation setting"
                self.findings.refuse(Program(why, code="quant.unknown-key", key=self.path(name)))

    def note_activations(self, name: str) -> None:
        """Record, once, that the checkpoint asks for a rounding that the engine does not apply."""
        note_activations(self.findings, self.path(name))


def note_activations(findings: Findings, key: str) -> None:
    """Record, once, that activations or the cache are declared as quantised."""
    if all(note.code != "quant.activations" for note in findings.notes):
        message = "activations or the KV cache are declared as quantised; the engine does not round them that way"
        findings.note("quant.activations", message, key)


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:59]}…"
