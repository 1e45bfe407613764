"""Matrices whose values or scales take a further step: FP4, bitsandbytes' codebooks and MLX's biases."""

import json
from dataclasses import dataclass
from functools import cached_property
from math import gcd

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader.formats.bits import unpack
from enginecheck.loader.formats.blocks import Blocks, Rows, byte_values
from enginecheck.loader.formats.layout import Layout
from enginecheck.loader.formats.mxfp4 import E2M1
from enginecheck.loader.formats.scaled import Scaled
from enginecheck.loader.formats.scheme_rows import Index

Floats = NDArray[np.float32]

_DIVISOR = "weight_global_scale"  # compressed-tensors' overall scale divides, and ModelOpt's multiplies


@dataclass(frozen=True, eq=False)
class Coded(Scaled):
    """codebook[code] * scale + bias. Without a codebook, the codes are the values."""

    @cached_property
    def codebook(self) -> Floats | None:
        """The value of each code."""
        if "codebook" in self.parts:
            return self._flat("codebook")
        if not self.layout.floats:
            return None
        return E2M1 if self.layout.bits == 4 else byte_values("F8_E4M3")

    def decode(self, rows: Rows) -> Floats:
        """The chosen rows as [count, columns]."""
        with np.errstate(all="ignore"):
            if self.format == "BNB_INT8":  # in bitsandbytes' order, which rounds differently
                index = self.index(rows)
                return self.values(index) * super()._scales(index) * np.float32(1 / 127)
            values = super().decode(rows)
            if "biases" in self.parts and values.size:
                self._apply(np.add, values, self.parts["biases"].decode(self.index(rows)))
        return values

    def values(self, index: Index) -> Floats:
        """Those rows before scales and biases are applied."""
        if self.format == "BNB_INT8":
            return super().values(index)
        raw = self.parts["values"].raw[index]
        if self.format == "BNB_4BIT":  # the first of two neighbours is in the upper half of their byte
            raw = (raw << 4 | raw >> 4).astype(np.uint8, copy=False)
        codes = unpack(raw, self.layout.bits, self.columns)
        return codes.astype(np.float32, order="C") if self.codebook is None else self.codebook.take(codes)

    def gaps(self, index: Index) -> Floats | float:
        """From each of those `values` to the further of its neighbours in the codebook."""
        if self.codebook is None:
            return 1.0
        levels = np.unique(np.nan_to_num(self.codebook))
        steps = np.diff(levels, prepend=levels[0], append=levels[-1])
        gaps: Floats = np.maximum(steps[:-1], steps[1:]).take(np.searchsorted(levels, self.values(index)), mode="clip")
        return gaps

    def factors(self, index: Index) -> tuple[Floats, float]:
        """Those rows' scales, with any factor that is stored once for the whole matrix left apart."""
        if not self.layout.overall:
            return self._scales(index), 1.0
        with np.errstate(all="ignore"):
            overall = self._flat("overall")[0]
            return super()._scales(index), float(1 / overall if self.layout.overall == _DIVISOR else overall)

    def _scales(self, index: Index) -> Floats:
        with np.errstate(all="ignore"):
            if self.format == "BNB_4BIT":
                starts = index[:, None] * self.columns + np.arange(0, self.columns, self.layout.tile[1])
                return self._absmax(starts // self.layout.blocks[0])
            scales = super()._scales(index)
            if self.format == "BNB_INT8":
                return scales / np.float32(127)
            if self.layout.overall:
                overall = self._flat("overall")
                return scales / overall if self.layout.overall == _DIVISOR else scales * overall
        return scales

    def _absmax(self, blocks: Index) -> Floats:
        """The scales of some of bitsandbytes' blocks, which run on from one row into the next."""
        if "scale codebook" not in self.parts:
            return self._flat("absmax").take(blocks)
        scales = self._flat("scale codebook").take(self.parts["absmax"].raw.ravel().take(blocks))
        offset = np.float32(json.loads(self.parts["state"].raw.tobytes())["nested_offset"])
        return scales * self._flat("scale scales").take(blocks // self.layout.blocks[1]) + offset

    def _flat(self, role: str) -> Floats:
        return self.parts[role].decode(slice(None)).ravel()


def coded(name: str, layout: Layout, parts: dict[str, Blocks], shape: tuple[int, ...]) -> Scaled:
    """`shape` is the float weight's."""
    if layout.format == "BNB_4BIT":
        rows, columns = shape
        values = Blocks("U8", parts["values"].raw.reshape(rows, -1), columns // 2)
        layout = layout._replace(tile=(1, gcd(columns, layout.blocks[0])))
        return Coded(layout, parts | {"values": values}, None, rows, 0, rows, columns)
    if layout.floats and layout.tile[1] == 16:  # MLX stores NVFP4's scales as plain bytes
        parts = parts | {"scales": Blocks("F8_E4M3", parts["scales"].raw, parts["scales"].columns)}
    return Coded.of(name, layout, parts, shape)
