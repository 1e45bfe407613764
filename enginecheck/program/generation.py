"""The settings by which an encoder-decoder generates and hears."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Generation(NamedTuple):
    """The settings of transformers' `generate` that the engine follows. A count of 0 turns its rule off."""

    start: int
    stops: tuple[int, ...]
    forced_first: tuple[int, ...]
    forced_last: tuple[int, ...]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    bad_words: tuple[tuple[int, ...], ...]
    min_length: int
    min_new_tokens: int
    no_repeat: int  # the length of the runs of tokens that may not come twice
    no_copy: int  # and of those that may not be taken from the input
    repetition_penalty: float


class Speech(NamedTuple):
    """Whisper's further settings. `forced` follows the start token, with None for a language that is to be detected."""

    forced: tuple[int | None, ...]
    languages: Mapping[str, int]
    tasks: Mapping[str, int]
    language: str | None
    task: str | None
    no_timestamps: int | None  # the timestamps' ids follow it
    timestamps: bool  # a short sound is decoded with them too
    latest_start: int | None  # the highest first timestamp
    max_length: int | None
    max_new_tokens: int | None


class Framing(NamedTuple):
    """How samples become frames."""

    rate: int
    hop: int
    fft: int
    padding: float


class GenerationSettings(NamedTuple):
    """Each of those, or why it cannot be used."""

    generation: Generation | str
    speech: Speech | str
    framing: Framing | str


def usable(setting: T | str) -> T:
    """One of `GenerationSettings`. Raises ValueError with the reason in its place."""
    if isinstance(setting, str):
        raise ValueError(setting)
    return setting
