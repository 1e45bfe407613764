"""The generation loop: from a prompt's ids to text as it comes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError


def stream(
    codec: Codec,
    feed: Callable[[Sequence[int]], NDArray[np.float32]],
    ids: list[int],
    sampler: Callable[[NDArray[np.float32]], int],
    *,
    max_tokens: int | None,
    room: int,
    stop: Sequence[str] | None = (),
) -> Iterator[str]:
    """Yield the text that follows `ids`, up to a stop token, a stop string or `max_tokens` tokens.

    `feed` is given at most `room` tokens in all. Bad arguments raise at once, before the first piece is asked for.
    """
    given: Any = [] if stop is None else stop
    stops: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) and each for each in stops):
        raise ValueError(f"stop must hold strings that are not empty, not {stop!r}")
    if max_tokens is not None and (
        isinstance(max_tokens, bool) or not isinstance(max_tokens, Integral) or max_tokens < 0
    ):
        raise ValueError(f"max_tokens must be a whole number, 0 or more, not {max_tokens!r}")
    if not ids:
        raise TextError("the prompt is empty, and the tokenizer adds no BOS to start from")
    if len(ids) > room:
        raise TextError(f"the prompt has {len(ids):,} tokens, and the context has room for {room:,}")
    fits = room - len(ids) + 1  # the last token is never fed

    def pieces() -> Iterator[str]:
        decoder, unfed = codec.decoder(ids), ids
        for _ in range(fits if max_tokens is None else min(fits, max_tokens)):
            token = sampler(feed(unfed))
            if token in codec.stop_ids:
                break
            yield decoder.add(token)
            unfed = [token]
        yield decoder.finish()

    return (text for text in _until(stops, pieces()) if text)


def _until(stops: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """The text before the first stop string. What may be the start of one is held back until that is settled."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            yield held[: min(found)]
            return
        settled = next((at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops)), len(held))
        yield held[:settled]
        held = held[settled:]
    yield held
