"""Matrices that are (value - zero) * scale: FP8, GPTQ, AWQ and the integers of compressed-tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader.formats.bits import pick, unpack
from enginecheck.loader.formats.blocks import Blocks, Rows
from enginecheck.loader.formats.layout import Layout
from enginecheck.loader.formats.scheme_rows import Index, SchemeRows
from enginecheck.refusals import CheckpointError

AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # the field of its word that holds each of eight rows
_BY_COLUMN = ("GPTQ", "AWQ")  # these store the transposed matrix


@dataclass(frozen=True, eq=False)
class Scaled(SchemeRows):
    """A `Stored` over the rows from `start` of a matrix or bank. Each matrix of a bank is `height` rows."""

    layout: Layout
    parts: Mapping[str, Blocks]
    order: Index | None  # each column's tile, where they do not lie in runs
    height: int
    start: int
    rows: int
    columns: int

    @classmethod
    def of(cls, name: str, layout: Layout, parts: Mapping[str, Blocks], shape: tuple[int, ...]) -> Self:
        """Check the parts whose values the headers could not show. `shape` is the float weight's."""
        *_, height, columns = shape
        if "shape" in parts and (said := _integers(parts["shape"]).tolist()) != list(shape):
            raise CheckpointError(
                f"{name} is packed as {list(shape)}, but its weight_shape says {said}", code="source.damaged"
            )
        runs = np.arange(columns) // min(layout.tile[1] or columns, columns)
        order = _integers(parts["order"]) if "order" in parts else runs
        if layout.format not in _BY_COLUMN and (order == -1).any():  # compressed-tensors' mark for "not set"
            order = runs
        if order.min() < 0 or order.max() > runs[-1]:
            raise CheckpointError(f"the g_idx of {name} names groups outside 0 to {runs[-1]}", code="source.damaged")
        if layout.format not in _BY_COLUMN:  # one row for each band of tiles, however the file shapes them
            across = int(runs[-1]) + 1
            gridded = ("scales",) if layout.zeros_are_packed else ("scales", "zeros")
            parts = {role: _regrid(part, across) if role in gridded else part for role, part in parts.items()}
        return cls(layout, parts, None if np.array_equal(order, runs) else order, height, 0, prod(shape[:-1]), columns)

    def decode(self, rows: Rows) -> NDArray[np.float32]:
        """The chosen rows as [count, columns]."""
        index = self.index(rows)
        if not index.size:
            return np.zeros((0, self.columns), np.float32)
        values = self.values(index)
        with np.errstate(all="ignore"):
            if (zeros := self.zeros(index)) is not None:
                self._apply(np.subtract, values, zeros)
            self._apply(np.multiply, values, self._scales(index))
        return values

    def scales(self, rows: Rows) -> NDArray[np.float32]:
        """The scales of the chosen rows, as [count, tiles across]."""
        return self._scales(self.index(rows))

    def factors(self, index: Index) -> tuple[NDArray[np.float32], float]:
        """Those rows' scales, with any factor that is stored once for the whole matrix left apart."""
        return self._scales(index), 1.0

    def transposed(self) -> NoReturn:
        """There is none."""
        raise ValueError(f"a matrix in {self.format} cannot be transposed")

    def release(self) -> None:
        """Give the mapped pages of the values back to the system."""
        values = self.parts["values"]
        if self.layout.format not in _BY_COLUMN:
            values.narrow(self.start, self.rows).release()
        elif self.start + self.rows == self.height:  # every page holds a little of each row, so wait for the last
            values.release()

    def values(self, index: Index) -> NDArray[np.float32]:
        """Those rows before zeros and scales are applied."""
        values, bits = self.parts["values"], self.layout.bits
        if not self.layout.packed:
            return values.decode(index)
        if self.layout.format == "AWQ":
            return pick(_words(values), bits, _awq_fields(index)).astype(np.float32)
        if self.layout.format == "GPTQ":
            raw = np.ascontiguousarray(_words(values)[:, index].T).view(np.uint8)
            return unpack(raw, bits, self.columns).astype(np.float32, order="C")
        fields = unpack(values.raw[index], bits, self.columns)
        return np.subtract(fields, 1 << bits - 1, dtype=np.float32, order="C")

    def zeros(self, index: Index) -> NDArray[np.float32] | None:
        """Those rows' zeros, as [count, tiles across]."""
        zeros, bits = self.parts.get("zeros"), self.layout.bits
        if zeros is None:
            return None
        if not self.layout.zeros_are_packed:
            return zeros.decode(self._bands(index))
        if self.layout.format == "PACKED_INT":
            return pick(_words(zeros).T, bits, index).astype(np.float32) - np.float32(1 << bits - 1)
        if self.layout.format == "AWQ":
            fields = pick(_words(zeros), bits, _awq_fields(index))
        elif not self.layout.zeros_less_one:
            fields = pick(_words(zeros), bits, index)
        elif 32 % bits:
            fields = (pick(_words(zeros), bits, index) + 1) % (1 << bits)
        else:  # GPTQModel subtracts the ones from whole words, so a zero of 0 has borrowed from its neighbour
            fields = pick(_words(zeros), bits, index, add=0xFFFFFFFF // ((1 << bits) - 1))
        return fields.astype(np.float32)

    def _scales(self, index: Index) -> NDArray[np.float32]:
        scales = self.parts["scales"]
        if self.layout.format in _BY_COLUMN:
            chosen = scales.raw.view(f"u{scales.raw.shape[1] // scales.columns}")[:, index]
            return Blocks(scales.format, np.ascontiguousarray(chosen.T).view(np.uint8), scales.rows).decode(slice(None))
        return scales.decode(self._bands(index))

    def _bands(self, index: Index) -> Index:
        """The row of the scales for each row of the values. Every matrix of a bank starts a new band."""
        side = min(self.layout.tile[0] or self.height, self.height)
        matrix, row = np.divmod(index, self.height)
        bands: Index = matrix * -(-self.height // side) + row // side
        return bands

    def _apply(self, operation: np.ufunc, values: NDArray[np.float32], by_tile: NDArray[np.float32]) -> None:
        across = by_tile.shape[1]
        if self.order is not None:
            operation(values, by_tile.take(self.order, axis=1), out=values)
        elif across == 1 or across * self.layout.tile[1] == self.columns:
            tiles = values.reshape(len(values), across, -1)
            operation(tiles, by_tile[:, :, None], out=tiles)
        else:
            operation(values, by_tile.repeat(self.layout.tile[1], axis=1)[:, : self.columns], out=values)


def _regrid(part: Blocks, across: int) -> Blocks:
    size = part.raw.shape[1] // part.columns
    return Blocks("F8_E8M0" if part.format == "U8" else part.format, part.raw.reshape(-1, across * size), across)


def _words(part: Blocks) -> NDArray[np.uint32]:
    return part.raw.view(np.uint32)


def _integers(part: Blocks) -> Index:
    return part.raw.view("<i8" if part.format == "I64" else "<i4").astype(np.intp).ravel()


def _awq_fields(index: Index) -> Index:
    fields: Index = index - index % 8 + AWQ_PLACES[index % 8]
    return fields
