"""A GGUF's header while it is being respelled."""

import re
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

from enginecheck.loader import Checkpoint
from enginecheck.refusals import Findings

_TYPES: dict[type, str] = {bool: "bool", int: "u32", float: "f32", str: "str"}
_SHARED = ("general.", "tokenizer.")


class EditedHeader:
    """Keys are named without the architecture. A value of the wrong type is left for tracing to refuse."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.source = checkpoint
        self.metadata, self.types = dict(checkpoint.config or {}), dict(checkpoint.types)
        self.tensors = dict(checkpoint.tensors)
        self.architecture = str(self.metadata.get("general.architecture"))

    def path(self, key: str) -> str:
        """A key's whole name."""
        return key if key.startswith(_SHARED) else f"{self.architecture}.{key}"

    def get(self, key: str, default: Any = None) -> Any:
        """A key's value."""
        return self.metadata.get(self.path(key), default)

    def number(self, key: str, default: float = 0) -> Any:
        """A key's value, if it is a number."""
        value = self.get(key)
        return value if type(value) in (int, float) else default

    def items(self, key: str) -> list[Any]:
        """A key's values, if it is an array."""
        value = self.get(key)
        return list(value) if isinstance(value, Sized) and not isinstance(value, str) else []  # type: ignore[call-overload]

    def set(self, key: str, value: Any) -> None:
        """Give a key a value, in the type that llama.cpp expects."""
        path = self.path(key)
        self.metadata[path] = value
        if isinstance(value, list):
            self.types[path] = "array[bool]" if isinstance(value[0], bool) else "array[i32]"
        else:
            self.types[path] = _TYPES[type(value)]

    def default(self, key: str, value: Any) -> None:
        """Set a key that is absent."""
        if self.get(key) is None:
            self.set(key, value)

    def drop(self, *keys: str) -> None:
        """Remove the keys that are there."""
        for path in map(self.path, keys):
            self.metadata.pop(path, None)
            self.types.pop(path, None)

    def drop_if(self, key: str, value: Any) -> None:
        """Remove a key that says what llama.cpp assumes. With another value it stays, and is refused as unknown."""
        if self.get(key) == value:
            self.drop(key)

    def move(self, keys: Mapping[str, str]) -> None:
        """Rename keys. Where both names are there, the new one counts."""
        for old, new in keys.items():
            if self.get(old) is not None and self.get(new) is None:
                self.metadata[self.path(new)], self.types[self.path(new)] = self.get(old), self.types[self.path(old)]
            self.drop(old)

    def become(self, architecture: str) -> None:
        """Rename the architecture, and its keys with it."""
        old = f"{self.architecture}."

        def moved(table: dict[str, Any]) -> dict[str, Any]:
            others = {key: value for key, value in table.items() if not key.startswith((old, f"{architecture}."))}
            own = {key: value for key, value in table.items() if key.startswith(old)}
            return others | {f"{architecture}.{key.removeprefix(old)}": value for key, value in own.items()}

        self.metadata, self.types, self.architecture = moved(self.metadata), moved(self.types), architecture
        self.set("general.architecture", architecture)

    def rename(self, pattern: str, new: str) -> None:
        """Rename the tensors that match. One whose new name is taken stays, and is refused as unread."""
        renamed = {}
        for name, info in self.tensors.items():
            other = re.sub(pattern, new, name)
            name = name if other in self.tensors else other
            renamed[name] = info._replace(name=name)
        self.tensors = renamed

    def size(self, tensor: str, axis: int) -> int | None:
        """The length of one of a tensor's axes, counted from the end."""
        shape = self.tensors[tensor].shape if tensor in self.tensors else ()
        return shape[axis] if len(shape) >= -axis else None

    def checkpoint(self) -> Checkpoint:
        """The edited checkpoint, with a copy of the source's findings."""
        findings = Findings()
        findings.extend(self.source.findings)
        return replace(self.source, config=self.metadata, types=self.types, tensors=self.tensors, findings=findings)
