"""A config's keys by their dotted paths, and the changes that shrink it. Only values change, never the spelling."""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Kind = Literal["size", "length", "token", "tower"]

_TOWER = re.compile(r"(^|\.)(\w*(vision|visual|audio|vq)\w*_config|vision|audio|mm)\.")
_NOT_THE_MODEL = re.compile(
    r"(general|tokenizer|quantize|split)\.|(.*\.)?((quantization|compression)(_config)?|label2id|task_specific_params)\."
)


class Change(NamedTuple):
    """One config value that a twin does not share with its source.

    A "size" is a width or a count, a "length" is in tokens, a "token" is a token id, and a "tower" key is part of a
    vision or audio model. If the source's config lacks the key, `stated` is false and `real` is the default.
    """

    real: Any
    twin: Any
    kind: Kind
    stated: bool = True


class Keys:
    """config.json, or GGUF's metadata. `defaults` has the values of absent keys. Paths in `keep` never change."""

    def __init__(self, config: Mapping[str, Any], defaults: Mapping[str, Any], keep: Collection[str]) -> None:
        self._config, self._keep = config, keep
        self.gguf = "general.architecture" in config
        self._places = {".".join(place): (place, value) for place, value in _leaves(config, ())}
        self.real = {path: value for path, (_, value) in self._places.items() if not _NOT_THE_MODEL.match(path)}
        self.real |= {path: value for path, value in defaults.items() if path not in self._places}
        self.changes: dict[str, Change] = {}

    def stated(self, path: str) -> bool:
        """Whether the source's config has the key."""
        return path in self._places

    def paths(self, pattern: str, tower: bool = False) -> list[str]:
        """The language model's keys, or the towers', whose path ends in `pattern`. Those in text_config come first."""
        ending = re.compile(rf"(^|\.)({pattern})$").search
        found = [path for path in self.real if ending(path) and bool(_TOWER.search(path)) == tower]
        return sorted(found, key=lambda path: not path.startswith("text_config."))

    def numbers(self, pattern: str) -> list[int]:
        """The positive whole numbers under those keys. A key may hold a list, with one for each layer."""
        return [number for path in self.paths(pattern) for number in _items(self.real[path]) if _is_size(number)]

    def first(self, pattern: str) -> int:
        """The first of `numbers`, or 0."""
        return next(iter(self.numbers(pattern)), 0)

    def kept(self, pattern: str) -> bool:
        """Whether one of those keys must keep its real value."""
        return any(path in self._keep for path in self.paths(pattern))

    def resize(self, pattern: str, new: Callable[[int], int], kind: Kind = "size") -> None:
        """Replace each of `numbers`."""
        for path in self.paths(pattern):
            self.map(path, lambda value: new(value) if _is_size(value) else value, kind)

    def map(self, path: str, new: Callable[[Any], Any], kind: Kind) -> None:
        """Replace one key's value, or each item of its list."""
        real = self.real[path]
        self.set(path, [new(each) for each in real] if _is_list(real) else new(real), kind)

    def set(self, path: str, value: Any, kind: Kind) -> None:
        """Give one key another value."""
        real = list(self.real[path]) if _is_list(self.real.get(path)) else self.real.get(path)
        if path not in self._keep and value != real:
            self.changes[path] = Change(real, value, kind, self.stated(path))

    def patched(self) -> dict[str, Any]:
        """A copy of the config with the changes."""
        config = {key: copy.deepcopy(each) if isinstance(each, dict) else each for key, each in self._config.items()}
        for path, change in self.changes.items():
            *outer, last = self._places[path][0] if change.stated else [path] if self.gguf else path.split(".")
            block = config
            for key in outer:
                block[key] = block.get(key) or {}
                block = block[key]
            block[last] = change.twin
        return config


def _leaves(block: Mapping[str, Any], outer: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in block.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*outer, key))
        else:
            yield (*outer, key), value


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _items(value: Any) -> Sequence[Any]:
    return value if _is_list(value) else [value]


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0
