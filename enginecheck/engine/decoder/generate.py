"""When a reply ends, and the generation loop of a model that has no scheduler."""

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
    stops, most = StopStrings(stop), reply_tokens(len(ids), max_tokens, room)

    def pieces() -> Iterator[str]:
        decoder, unfed = codec.decoder(ids), ids
        for _ in range(most):
            token = sampler(feed(unfed))
            if token in codec.stop_ids:
                break
            yield stops.add(decoder.add(token))
            if stops.found:
                return
            unfed = [token]
        yield stops.add(decoder.finish()) + stops.finish()

    return (text for text in pieces() if text)


def reply_tokens(prompt: int, max_tokens: int | None, room: int) -> int:
    """The most tokens that may follow a prompt of this length, in a context that has so much `room`."""
    if max_tokens is not None and (
        isinstance(max_tokens, bool) or not isinstance(max_tokens, Integral) or max_tokens < 0
    ):
        raise ValueError(f"max_tokens must be a whole number, 0 or more, not {max_tokens!r}")
    if not prompt:
        raise TextError("the prompt is empty, and the tokenizer adds no BOS to start from")
    if prompt > room:
        raise TextError(f"the prompt has {prompt:,} tokens, and the context has room for {room:,}")
    fits = room - prompt + 1  # the last token is never fed
    return fits if max_tokens is None else min(fits, int(max_tokens))


class StopStrings:
    """Passes on the text before the first stop string, and holds back what may be the start of one."""

    def __init__(self, stop: str | Sequence[str] | None) -> None:
        given: Any = [] if stop is None else stop
        self._stops: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if not all(isinstance(each, str) and each for each in self._stops):
            raise ValueError(f"stop must hold strings that are not empty, not {stop!r}")
        self._held, self.found = "", False

    def add(self, piece: str) -> str:
        """The text that this piece settles. Add none once a stop string is `found`."""
        if not self._stops:
            return piece
        held, stops = self._held + piece, self._stops
        if places := [at for stop in stops if (at := held.find(stop)) >= 0]:
            self._held, self.found = "", True
            return held[: min(places)]
        settled = next((at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops)), len(held))
        self._held = held[settled:]
        return held[:settled]

    def finish(self) -> str:
        """What was held back."""
        return self._held
