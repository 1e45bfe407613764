"""ModelOpt's banks of experts, as Llama 4 and gpt-oss have them: [experts, in, out], quantised along the input."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np

from enginecheck.loader.formats.blocks import Blocks, Rows
from enginecheck.loader.formats.coded import Coded, Floats
from enginecheck.loader.formats.layout import Layout
from enginecheck.loader.formats.mxfp4 import E2M1
from enginecheck.loader.formats.scaled import Scaled
from enginecheck.loader.formats.scheme_rows import SchemeRows


@dataclass(frozen=True, eq=False)
class Stacked(SchemeRows):
    """A `Stored` over the rows from `start` of a bank."""

    layout: Layout
    parts: Mapping[str, Blocks]
    start: int
    rows: int
    columns: int

    @classmethod
    def of(cls, layout: Layout, parts: Mapping[str, Blocks], shape: tuple[int, ...]) -> Self:
        """`shape` is the float weight's."""
        return cls(layout, parts, 0, prod(shape[:-1]), shape[-1])

    def decode(self, rows: Rows) -> Floats:
        """The chosen rows as [count, columns]."""
        with np.errstate(all="ignore"):
            return self.values(rows) * self.scales(rows)

    def values(self, rows: Rows) -> Floats:
        """Those rows before they are scaled."""
        index, values = self.index(rows), self.parts["values"]
        if not self.layout.floats:
            return values.decode(index)
        return E2M1.take(values.raw[index // 2] >> (index % 2 * 4).astype(np.uint8)[:, None] & 15)

    def scales(self, rows: Rows) -> Floats:
        """The scale of each value in those rows, or the one that all share."""
        if not self.layout.floats:
            return self.parts["scales"].decode(slice(None))
        groups = self.parts["scales"].decode(self.index(rows) // self.layout.tile[0])
        return groups * self.parts["overall"].decode(slice(None))

    def transposed(self) -> Scaled:
        """A copy of one expert, in the layout of ModelOpt's other matrices."""
        layout, parts = self.layout._replace(label="", tile=self.layout.tile[::-1]), dict(self.parts)
        for role, part in self._own_parts().items():
            parts[role] = Blocks(part.format, np.ascontiguousarray(part.raw.T), part.rows)
        return (Coded if layout.floats else Scaled).of(self.format, layout, parts, (self.columns, self.rows))

    def release(self) -> None:
        """Give the mapped pages back to the system."""
        for part in self._own_parts().values():
            part.release()

    def _own_parts(self) -> dict[str, Blocks]:
        """The rows of bytes that hold these rows."""
        heights = {"values": 2, "scales": self.layout.tile[0]} if self.layout.floats else {"values": 1}
        return {role: self.parts[role].narrow(self.start // n, self.rows // n) for role, n in heights.items()}
