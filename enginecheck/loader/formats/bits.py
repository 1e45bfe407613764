"""Unsigned fields in a run of 32-bit words, lowest bits first. A field may straddle two words."""

import numpy as np
from numpy.typing import NDArray


def unpack(raw: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` fields of each row of bytes, as [rows, count]."""
    rows, width = raw.shape
    if bits == 8:
        return raw[:, :count]
    if 8 % bits == 0:
        fields = np.empty((rows, width, 8 // bits), np.uint8)
        for place in range(8 // bits):
            fields[:, :, place] = raw >> (place * bits) & (1 << bits) - 1
        return fields.reshape(rows, -1)[:, :count]
    byte, shift = np.divmod(np.arange(count) * bits, 8)
    pairs = raw.astype(np.uint16)
    pairs[:, :-1] |= pairs[:, 1:] << 8
    return (pairs[:, byte] >> shift.astype(np.uint16) & (1 << bits) - 1).astype(np.uint8)


def pick(words: NDArray[np.uint32], bits: int, index: NDArray[np.intp], add: int = 0) -> NDArray[np.uint32]:
    """The fields at `index` of each row of words, as [len(index), rows]. `add` is first added to every word."""
    word, shift = np.divmod(index * bits, 32)
    shifts = shift.astype(np.uint32)[:, None]
    fields = _columns(words, word, add) >> shifts
    if 32 % bits and (split := np.flatnonzero(shift + bits > 32)).size:
        fields[split] |= _columns(words, word[split] + 1, add) << (32 - shifts[split])
    fields &= (1 << bits) - 1
    return fields


def _columns(words: NDArray[np.uint32], index: NDArray[np.intp], add: int) -> NDArray[np.uint32]:
    # Neighbouring fields share a word, and the strided read is the slow part, so each column is read once.
    distinct, inverse = np.unique(index, return_inverse=True)
    columns = np.ascontiguousarray(words[:, distinct].T)
    return (columns + np.uint32(add))[inverse]
