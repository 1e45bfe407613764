"""What every `Stored` in a scheme of several tensors has: its layout, and a run of the rows that its parts hold."""

from collections.abc import Mapping
from dataclasses import Field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader.formats.blocks import Blocks, Rows, require_rows
from enginecheck.loader.formats.layout import Layout

Index = NDArray[np.intp]


class SchemeRows:
    """The rows from `start`. A subclass is a dataclass with these fields."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    layout: Layout
    parts: Mapping[str, Blocks]
    start: int
    rows: int

    @property
    def format(self) -> str:
        """The name of the scheme."""
        return self.layout.name

    @property
    def raw(self) -> None:
        """ggml has no such layout."""
        return None

    def narrow(self, start: int, count: int) -> Self:
        """Some consecutive rows, without a copy."""
        require_rows(self.rows, start, count)
        return replace(self, start=self.start + start, rows=count)

    def index(self, rows: Rows) -> Index:
        """The chosen rows' numbers in the parts."""
        if isinstance(rows, slice):
            return np.arange(*rows.indices(self.rows)) + self.start
        index = np.asarray(rows, np.intp)
        if index.size and not (-self.rows <= index.min() and index.max() < self.rows):
            raise IndexError(f"a row lies outside a matrix of {self.rows} rows")
        return index % max(self.rows, 1) + self.start
