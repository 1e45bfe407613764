"""The arrays that a tokenizer of transformers gives, checked and taken apart into sequences without padding."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.calls import Floats
from enginecheck.refusals.words import listed

_NAMES = ("input_ids", "attention_mask", "token_type_ids")


class Row(NamedTuple):
    """One sequence. `start` is the number of padding tokens before it, which most models count as positions."""

    ids: NDArray[np.integer]
    types: NDArray[np.integer]
    start: int = 0
    batch_length: int = 0  # with the padding: longrope picks its factors by this


def unpadded(inputs: Mapping[str, Any]) -> tuple[list[Row], int]:
    """The sequences, and the length to which they were padded."""
    given = {name: value for name, value in inputs.items() if value is not None}
    if strange := [name for name in given if name not in _NAMES]:
        raise TypeError(f"`forward` takes {listed(_NAMES, 3)} for this model, and not {listed(strange, 3)}")
    if "input_ids" not in given:
        raise TypeError("`forward` needs input_ids")
    ids = _matrix("input_ids", given["input_ids"])
    mask, types = (
        _matrix(name, given[name], ids.shape) if name in given else np.full(ids.shape, absent)
        for name, absent in (("attention_mask", 1), ("token_type_ids", 0))
    )
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("attention_mask must hold only 0 and 1")
    rows = []
    for number, marks in enumerate(mask):
        start, count = int(marks.argmax()), int(marks.sum())
        if not count or not marks[start : start + count].all():
            raise ValueError(f"row {number} of attention_mask must mark one run of tokens, with padding only around it")
        rows.append(Row(ids[number, start : start + count], types[number, start : start + count], start, len(marks)))
    return rows, ids.shape[1]


def _matrix(name: str, value: Any, shape: tuple[int, ...] | None = None) -> NDArray[np.int64]:
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length: pad them, and pass attention_mask") from None
    if array.ndim != 2 or not array.size or array.shape != (shape or array.shape):
        wanted = f"{list(shape)}, as input_ids is" if shape else "[batch, tokens]"
        raise ValueError(f"{name} must be {wanted}, not {list(array.shape)}")
    if array.dtype.kind not in "iub" and not (name == "attention_mask" and np.isin(array, (0, 1)).all()):
        raise ValueError(f"{name} must hold whole numbers, not {array.dtype}")
    return array.astype(np.int64)


def padded(rows: Sequence[Row], length: int, results: Sequence[Floats]) -> Floats:
    """[batch, length, width]: each sequence's result where its tokens were, and zeros at the padding."""
    out = np.zeros((len(rows), length, results[0].shape[1]), np.float32)
    for place, row, result in zip(out, rows, results, strict=True):
        place[row.start : row.start + len(result)] = result
    return out
