"""The character map of a GGUF's Unigram tokenizer."""

import struct

from enginecheck.text.errors import TextError


class CharacterMap:
    """SentencePiece's normaliser: a double-array trie of bytes, in which the longest match is replaced.

    The one in `tokenizers` works by graphemes, and so loses a mark that follows a replaced character.
    """

    def __init__(self, stored: bytes) -> None:
        size = int.from_bytes(stored[:4], "little")
        if not 4 <= size < len(stored) - 4:
            raise _damaged_map()
        self._units, self._texts = struct.unpack_from(f"<{size // 4}I", stored, 4), stored[4 + size :]

    def __call__(self, text: str) -> str:
        given, out, start = text.encode(), bytearray(), 0
        while start < len(given):
            try:
                replacement, start = self._longest(given, start)
            except (IndexError, ValueError):
                raise _damaged_map() from None
            out += replacement
        return out.decode(errors="replace")

    def _longest(self, given: bytes, start: int) -> tuple[bytes, int]:
        """What stands for the bytes from `start`, and where they end."""
        found, node = (given[start : start + 1], start + 1), _offset(self._units[0])
        for at in range(start, len(given)):
            node ^= given[at]
            if not given[at] or (unit := self._units[node]) & 0x800000FF != given[at]:
                break
            node ^= _offset(unit)
            if unit & 0x100:
                first = self._units[node] & 0x7FFFFFFF
                found = self._texts[first : self._texts.index(0, first)], at + 1
        return found


def _offset(unit: int) -> int:
    return unit >> 10 << ((unit & 0x200) >> 6)


def _damaged_map() -> TextError:
    return TextError("tokenizer.ggml.precompiled_charsmap is damaged")
