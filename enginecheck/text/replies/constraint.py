"""Holding a reply to a grammar, through llguidance."""

from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from enginecheck.text.lexicon import Lexicon
from enginecheck.text.replies.layout import marker

_SPECIAL = b"\xff"  # how llguidance marks a token that is no text

_tokenizers: WeakKeyDictionary[Codec, LLTokenizer] = WeakKeyDictionary()
_building = Lock()


class GrammarConstraint:
    """One reply's place in a grammar. Raises TextError if llguidance cannot enforce the grammar."""

    def __init__(self, codec: Codec, vocabulary: int, grammar: str) -> None:
        with _building:
            if codec not in _tokenizers or _tokenizers[codec].vocab_size != vocabulary:
                _tokenizers[codec] = _tokenizer(codec.lexicon, vocabulary)
            tokenizer = _tokenizers[codec]
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._vocabulary = vocabulary
        self.allowed()  # a schema that nothing satisfies may show only here

    def allowed(self) -> NDArray[np.bool_]:
        """[vocabulary]: the tokens that may come next."""
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():  # its mask then allows the stop tokens, as if the reply were whole
            reason = self._matcher.get_error().partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
            raise TextError(f"the schema cannot be enforced: {reason:.300}")
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=self._vocabulary, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        """Move past the token that was drawn."""
        self._matcher.consume_token(token)


class _Vocabulary:
    """A tokenizer as llguidance takes it. Each token is the text that the parser sees of it."""

    bos_token_id = None

    def __init__(self, lexicon: Lexicon, size: int, stops: list[int]) -> None:
        self._encode, self.eos_token_id, self.special_token_ids = lexicon.encode, stops[0], stops
        pieces = (marker(lexicon, at).encode() if at in lexicon.control else lexicon.piece(at) for at in range(size))
        self.tokens = [b"" if piece.startswith(_SPECIAL) else piece for piece in pieces]
        for token in stops:
            self.tokens[token] = _SPECIAL + b"<stop %d>" % token
        self._by_piece = {piece: token for token, piece in enumerate(self.tokens) if piece}

    def __call__(self, data: bytes) -> list[int]:
        """The tokens of text that the grammar forces, in the middle of a reply."""
        # After a newline, SentencePiece adds no space. A normalizer or a control token may still change the text.
        ids = self._encode("\n" + data.decode())[len(self._encode("\n")) :]
        if all(token < len(self.tokens) for token in ids) and b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        ids = []
        while data:
            size = next((n for n in range(min(len(data), 32), 0, -1) if data[:n] in self._by_piece), 0)
            if not size:
                break  # llguidance then finds no token to allow
            ids.append(self._by_piece[data[:size]])
            data = data[size:]
        return ids


def _tokenizer(lexicon: Lexicon, size: int) -> LLTokenizer:
    if not (stops := sorted(token for token in lexicon.stop_ids if 0 <= token < size)):
        raise ValueError("the checkpoint has no stop token, with which a reply that follows a schema could end")
    return LLTokenizer(TokenizerWrapper(_Vocabulary(lexicon, size, stops)), eos_token=stops)
