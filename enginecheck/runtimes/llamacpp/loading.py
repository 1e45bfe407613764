"""What llama.cpp's loader requires in one architecture, from the files in `architectures/`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

from enginecheck.runtimes.llamacpp.pinned import known

FFN_KEY, HEADS_KEY, KV_HEADS_KEY = "feed_forward_length", "attention.head_count", "attention.head_count_kv"
PATTERN_KEY = "attention.sliding_window_pattern"
MOST_LAYERS = 512
UNUSED_WINDOW = "llama.cpp aborts if a sliding window is set and no layer uses it"
# Whether it makes a cache for windows, by its sliding_window: absent, 0, or above 0.
NEVER, IF_SET, UNLESS_ZERO, ALWAYS = (False,) * 3, (False, False, True), (True, False, True), (True,) * 3

Assertions = Iterator[tuple[str, bool, str]]  # a key, whether it is at fault, and why


class Numbers:
    """The numbers under an architecture's name. What is absent or of another type counts as 0, or as no list."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.architecture, self._metadata = architecture, metadata
        self.depth = self.size("block_count") - self.size("nextn_predict_layers")

    def get(self, name: str) -> Any:
        """A value of any type."""
        return self._metadata.get(f"{self.architecture}.{name}")

    def size(self, name: str) -> int:
        """An integer."""
        return value if type(value := self.get(name)) is int else 0

    def listed(self, name: str) -> list[int]:
        """The integers of a list."""
        value = self.get(name)
        return [each for each in value if isinstance(each, int)] if isinstance(value, Sequence) else []

    def by_layer(self, name: str) -> list[int]:
        """A list, or else the one integer."""
        return self.listed(name) or [self.size(name)]

    def at(self, name: str, layer: int) -> int:
        """One layer's entry in a list, or else the one integer."""
        return next(iter(self.listed(name)[layer:]), self.size(name))

    def sliding(self, period: int) -> list[bool]:
        """Whether each layer has the window. Without a pattern, the last of every `period` has none."""
        period = period if self.get(PATTERN_KEY) is None else self.size(PATTERN_KEY)
        usual = (not period or (layer + 1) % period for layer in range(min(self.depth, MOST_LAYERS)))
        return list(map(bool, self.listed(PATTERN_KEY) or usual))


class DraftLayer(NamedTuple):
    """The tensors that llama.cpp loads in a draft layer, with their shapes."""

    needed: Mapping[str, tuple[int, ...]]
    optional: Mapping[str, tuple[int, ...]]
    required: bool = False  # the file must have the layer, and cannot leave it to another
    scaled: bool = False  # the experts may have stored scales


def ungrouped(keys: Numbers) -> Assertions:
    """For an architecture that sizes the keys' tensors by the number of query heads."""
    heads = keys.at(HEADS_KEY, 0)
    why = f"in {keys.architecture}, llama.cpp needs as many KV heads as the {heads} heads"
    yield KV_HEADS_KEY, keys.at(KV_HEADS_KEY, 0) not in (0, heads), why


class Loading(NamedTuple):
    """What loading checks or passes over, beyond what the family's program shows."""

    types: Mapping[str, str] = {}  # of the keys that it reads and the family does not
    square: bool = False  # heads × head size must equal embedding_length
    window_cache: tuple[bool, bool, bool] = NEVER
    uneven: Collection[str] = ()  # the sizes that may differ by layer
    ignored: Collection[str] = ()  # sizes that it reads for every architecture, and does not use in this one
    projection: str | None = None  # an optional one after the last layer
    optional: tuple[str, ...] = ()  # starts of the modules that a draft layer may have or lack
    draft_needs: tuple[str, ...] = ()  # further norms that a draft layer must have
    dense_first: bool = False  # a draft layer may have experts where no other has
    whole_drafts: bool = False  # a draft layer cannot be left to another file
    # From the keys, a layer's number and the vocabulary's size. By default it is like the last layer of attention.
    draft_layer: Callable[[Numbers, int, int], DraftLayer] | None = None
    assertions: Callable[[Numbers], Assertions] = lambda _: iter(())


def module_of(architecture: str) -> ModuleType | None:
    """An architecture's file, if it has one."""
    name = f"enginecheck.runtimes.llamacpp.architectures.{architecture.replace('-', '_')}"
    return import_module(name) if architecture in known("architectures") and find_spec(name) else None


@cache
def loading(architecture: str) -> Loading:
    """An architecture's LOADING."""
    return getattr(module_of(architecture), "LOADING", Loading())
