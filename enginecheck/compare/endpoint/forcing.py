"""Teacher forcing: the checkpoint's logprobs along the text that the server wrote."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.compare.endpoint.replies import Generated, Reply, Scored
from enginecheck.engine.engine import Engine

Logprobs = NDArray[np.float64]


def log_softmax(logits: NDArray[np.floating]) -> Logprobs:
    """Of one position's logits."""
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - logits.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))


class Position(NamedTuple):
    """One generated token. `ids` are the tokens that the server listed, its best first."""

    chosen: int
    ids: list[int]
    theirs: Logprobs
    ours: Logprobs
    our_best: int


class Forced(NamedTuple):
    """A reply up to its first token that cannot be identified."""

    kind: str
    prompt: list[int]
    reply: Reply
    positions: list[Position]
    after: Logprobs | None  # the checkpoint's, after the whole reply; None if that could not be followed to its end


class Forcer:
    """Identifies the server's tokens, which may come as ids, bytes, text or the vocabulary's own spelling."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lexicon = engine, engine.tokenizer.lexicon
        self._by_piece: dict[bytes, list[int]] = defaultdict(list)
        for token in range(min(self._lexicon.size, engine.vocabulary or 0)):
            if piece := self._lexicon.piece(token):
                self._by_piece[piece].append(token)
            if token in self._lexicon.control:  # servers often give these no text
                self._by_piece[b""].append(token)
        self._by_spelling = {name.encode(errors="replace"): token for name, token in self._lexicon.tokens().items()}

    def follow(self, kind: str, prompt: list[int], reply: Reply) -> Forced:
        """Feed the prompt, and then each token that the server chose."""
        tokens, session, positions = reply.tokens or (), self._engine.session(), list[Position]()
        # SentencePiece drops the leading space of a token that is decoded alone.
        stripped = self._lexicon.pads_start and not any(one.piece[:1] == b" " for each in tokens for one in each.best)
        ours = log_softmax(session.feed(prompt))
        for token in tokens:
            if session.length >= self._engine.context or not (position := self._position(token, ours, stripped)):
                return Forced(kind, prompt, reply, positions, None)
            positions.append(position)
            ours = log_softmax(session.feed([position.chosen]))
        return Forced(kind, prompt, reply, positions, ours)

    def _position(self, token: Generated, ours: Logprobs, stripped: bool) -> Position | None:
        if (chosen := self._identify(token.chosen, ours, stripped, ())) is None:
            return None
        listed = {chosen: token.chosen.logprob} if np.isfinite(token.chosen.logprob) else {}
        others = list(token.best)
        if listed and (same := [each for each in others if each[:2] == token.chosen[:2]]):
            others.remove(min(same, key=lambda each: abs(each.logprob - token.chosen.logprob)))
        for each in others:
            if (found := self._identify(each, ours, stripped, list(listed))) is not None:
                listed[found] = each.logprob
        ids = sorted(listed, key=lambda each: -listed[each])
        return Position(chosen, ids, np.array([listed[each] for each in ids]), ours[ids], int(ours.argmax()))

    def _identify(self, token: Scored, ours: Logprobs, stripped: bool, taken: Sequence[int]) -> int | None:
        """Of several tokens with one text, the one whose logprob is nearest to the server's."""
        piece = token.piece
        own = self._lexicon.piece(token.id) if token.id is not None and token.id < len(ours) else None
        if (
            token.id is not None
            and own is not None
            and (piece in (b"", own) or self._by_spelling.get(piece) == token.id)
        ):
            candidates = [token.id]
        elif (own and piece.endswith(own)) or "\ufffd".encode() in piece:
            return None  # a part of a character: llama-server joins it with the other parts, and others replace it
        else:
            candidates = [*self._by_piece.get(piece, ()), *(self._by_piece.get(b" " + piece, ()) if stripped else ())]
            if not candidates and self._by_spelling.get(piece, len(ours)) < len(ours):
                candidates = [self._by_spelling[piece]]
        free = (each for each in candidates if each not in taken)
        return min(free, key=lambda each: abs(ours[each] - token.logprob), default=None)


def replay(engine: Engine, forced: Forced) -> list[Logprobs]:
    """Another engine's logprobs for the same tokens at the same positions."""
    session, unfed, rows = engine.session(), forced.prompt, []
    for position in forced.positions:
        rows.append(log_softmax(session.feed(unfed))[position.ids])
        unfed = [position.chosen]
    return rows
