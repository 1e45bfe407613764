"""Reads the file of `verify --logits`: token ids, and the logits that another engine computed for them."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.refusals.addresses import without_secrets

_ID_NAMES = ("ids", "input_ids", "token_ids", "tokens")


class Dump(NamedTuple):
    """`logits` is [rows, vocabulary], for the last `rows` ids. `layers` is [layers, ids, hidden]: the hidden states."""

    ids: list[int]
    logits: NDArray[np.float32]
    layers: NDArray[np.float32] | None
    inputs: Mapping[str, NDArray[Any]] = MappingProxyType({})  # the processor's other arrays, by their names


def read_dump(path: str | os.PathLike[str]) -> Dump:
    """Read an .npz or a JSON file. Raises ValueError with the cause. Nothing is unpickled."""
    try:
        with open(path, "rb") as file:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            return _validated(np.load(file, allow_pickle=False) if zipped else json.load(file))
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        raise ValueError(f"{without_secrets(path)} is neither an .npz file nor JSON") from None
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{without_secrets(path)}: {getattr(error, 'strerror', None) or error}") from None


def _validated(table: object) -> Dump:
    if isinstance(table, Mapping) and "logits" in table and "pixel_values" in table and "input_ids" not in table:
        pixels, logits = (np.asarray(table[name], np.float32) for name in ("pixel_values", "logits"))
        return Dump(
            [], np.atleast_2d(_without_batch_axis(logits, 2)), None, {"pixel_values": _without_batch_axis(pixels, 3)}
        )
    if isinstance(table, Mapping) and "logits" in table and "decoder_input_ids" in table:
        ranks = {"decoder_input_ids": 1, "input_features": 2}
        inputs = {name: _without_batch_axis(table[name], rank) for name, rank in ranks.items() if name in table}
        source = _without_batch_axis(next((table[name] for name in _ID_NAMES if name in table), ()), 1).tolist()
        return Dump(source, np.atleast_2d(_without_batch_axis(table["logits"], 2).astype(np.float32)), None, inputs)
    if not isinstance(table, Mapping) or "logits" not in table or not any(name in table for name in _ID_NAMES):
        raise ValueError("it must hold `ids` and `logits`")
    ids = _without_batch_axis(table[next(name for name in _ID_NAMES if name in table)], 1)
    logits = np.atleast_2d(_without_batch_axis(table["logits"], 2).astype(np.float32))
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids):
        raise ValueError(f"the ids must be one list of whole numbers, not {ids.dtype} of {list(ids.shape)}")
    if logits.ndim != 2 or not 0 < len(logits) <= len(ids):
        raise ValueError(f"the logits are {list(logits.shape)}, and must have a row for each of up to {len(ids)} ids")
    layers = np.asarray(table["layers"], np.float32) if "layers" in table else None
    layers = layers[:, 0] if layers is not None and layers.shape[1:-2] == (1,) else layers
    types = {name: _without_batch_axis(table[name], 1) for name in ("token_type_ids",) if name in table}
    return Dump(ids.tolist(), logits, layers, types)


def _without_batch_axis(value: Any, rank: int) -> NDArray[Any]:
    array = np.asarray(value)
    return np.asarray(array[0]) if array.ndim == rank + 1 and len(array) == 1 else array
