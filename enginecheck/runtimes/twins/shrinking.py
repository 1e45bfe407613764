"""The config of a twin. It goes by the keys' common names, so that it also serves a family that we do not know."""

import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from enginecheck.families.builder import UNLIMITED
from enginecheck.runtimes.twins import lengths, sizes
from enginecheck.runtimes.twins.keys import Change, Keys
from enginecheck.runtimes.twins.refusals import NoTwin

_FIRST_ORDINARY_ID = 128  # converters give Gemma special tokens up to 107
_DECODED = 16
_HEAD_COUNTS = (4, 2, 6, 8, 12, 16, 24, 32)
# Keys that name code, or files that a twin does not have.
_DROPPED = ("auto_map", "custom_pipelines", "transformers_weights", "configuration_files")


@dataclass(frozen=True)
class Shrunk:
    """A twin's config. `context` stands for the one that was asked for, and `tokens` is the length of its input."""

    config: dict[str, Any]
    changes: dict[str, Change]
    vocabulary: int
    context: int
    tokens: int

    def ids(self, seed: int = 0) -> tuple[int, ...]:
        """An input without special tokens."""
        first = _FIRST_ORDINARY_ID if self.vocabulary >= sizes.VOCABULARY else min(3, self.vocabulary - 1)
        return tuple(random.Random(seed).choices(range(first, min(self.vocabulary, sizes.VOCABULARY)), k=self.tokens))

    @property
    def prefix(self) -> int:
        """How many ids to prefill, before decoding the rest one by one."""
        return self.tokens - min(_DECODED, self.tokens // 2)


def shrink_config(
    config: Mapping[str, Any],
    context: int | None = None,
    *,
    keep: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
) -> Shrunk:
    """The first of `shrunk_configs`. The caller must check that it is still the same architecture."""
    return next(shrunk_configs(config, context, keep=keep, defaults=defaults))


def shrunk_configs(
    config: Mapping[str, Any],
    context: int | None = None,
    *,
    keep: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
    limit: int | None = None,
    used: Collection[int] | None = None,
    step: int = 32,
    vocabulary: int | None = None,
) -> Iterator[Shrunk]:
    """Ways to shrink a config, the preferred one first. Raises NoTwin if no key gives the width.

    Paths in `keep` stay as they are. `defaults` has the values of absent keys, by path. `limit` is the model's own
    context, and `used` are the lengths that its program has. Widths become multiples of `step`. `vocabulary` is a
    size to have in place of the usual one.
    """
    config = _without_code(config)
    real = Keys(config, defaults or {}, keep)
    if not real.first(sizes.HIDDEN):
        raise NoTwin("twin.features", "the config has no hidden_size, under any of its common names")
    limit = limit or real.first(lengths.LIMIT) or UNLIMITED
    vocabulary = real.first(sizes.VOCABULARIES) if real.kept(sizes.VOCABULARIES) else vocabulary or sizes.VOCABULARY
    heads = max(real.numbers(sizes.head_keys(real)[0]), default=_HEAD_COUNTS[-1])
    seen = []
    for count in (*_HEAD_COUNTS, heads):
        for proportional in (False, True):
            keys = Keys(config, defaults or {}, keep)
            cut = sizes.Cut(heads if keys.kept(sizes.HEADS) else count, proportional, step)
            sizes.cut_towers(keys, sizes.cut_sizes(keys, cut))
            sizes.cut_vocabulary(keys, vocabulary)
            own = lengths.cut_lengths(keys, context or limit, limit, used)
            if keys.changes not in seen:
                seen.append(keys.changes)
                yield Shrunk(keys.patched(), dict(sorted(keys.changes.items())), vocabulary, *own)


def _without_code(block: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in block.items() if key not in _DROPPED}
    return {key: _without_code(value) if isinstance(value, Mapping) else value for key, value in kept.items()}
