"""How tensor parallelism cuts each matrix of a model."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from enginecheck.lowering import Plan
from enginecheck.lowering.units.attention import Heads, LatentAttention, SelfAttention
from enginecheck.lowering.units.base import Unit, leaf
from enginecheck.lowering.units.ffn import Experts, FeedForward, PerLayerInput
from enginecheck.lowering.units.kimi_delta import KimiDelta
from enginecheck.lowering.units.parts import Linear
from enginecheck.lowering.units.recurrent import DeltaNet, Mamba2, ShortConv
from enginecheck.lowering.units.scans import LightningAttention, Mamba1
from enginecheck.lowering.units.stream import Embedding
from enginecheck.program import TracedTensor as Node
from enginecheck.program.graph import stored


class Split(NamedTuple):
    """A matrix, or a bank of them, whose outputs or inputs the devices share in whole `pieces`.

    With `copies`, more devices than pieces each get a copy of one. So one piece is a matrix that every device has.
    """

    what: str  # the pieces, in the plural
    pieces: int
    weight: Node
    axis: Literal["outputs", "inputs"] = "outputs"
    copies: bool = False

    @property
    def names(self) -> Sequence[str]:
        """The stored tensors."""
        return stored(leaf(self.weight))[0]

    def divides(self, devices: int) -> bool:
        """Whether each device gets whole pieces."""
        return self.pieces % devices == 0 or (self.copies and devices % self.pieces == 0)

    def ways(self, devices: int) -> int:
        """How many different parts there are."""
        return min(devices, self.pieces) if self.copies else devices

    def part(self, devices: int) -> int:
        """The length of a device's part, along the axis."""
        return self.weight.size(-2 if self.axis == "outputs" else -1) // self.ways(devices)


def splits(plan: Plan) -> list[list[Split]]:
    """The matrices of the layers. Those in one inner list are fused into one, and so must be quantised alike."""
    return [fused for unit in plan.units for fused in _splits(unit) if fused]


def _whole(*projections: Linear | None) -> Iterator[list[Split]]:
    return ([Split("", 1, each.weight, copies=True)] for each in projections if each)


def _outputs(what: str, count: int, *projections: Linear | None, copies: bool = False) -> list[Split]:
    return [Split(what, count, each.weight, copies=copies) for each in projections if each]


def _splits(unit: Unit) -> Iterator[list[Split]]:
    if isinstance(unit, SelfAttention):
        own = [each.projection for each in (unit.k, unit.v) if isinstance(each, Heads)]
        heads = "attention heads", unit.q.count
        yield _outputs(*heads, unit.q.projection) + _outputs("KV heads", unit.k.count, *dict.fromkeys(own), copies=True)
        yield [Split(*heads, unit.out.weight, "inputs")]
    elif isinstance(unit, LatentAttention):
        yield from _whole(unit.q_down, unit.latent, unit.k_rope.projection)
        yield [Split("attention heads", unit.q.count, unit.out.weight, "inputs")]
    elif isinstance(unit, FeedForward):
        yield _outputs("FFN channels", unit.up.width, unit.gate, unit.up)
        yield [Split("FFN channels", unit.up.width, unit.down.weight, "inputs")]
        yield from _whole(unit.output_gate)
    elif isinstance(unit, Experts):
        gate, up, down = unit.banks
        yield [Split("channels of an expert", up.size(1), bank) for bank in (gate, up) if bank]
        yield [Split("channels of an expert", up.size(1), down, "inputs")]
        yield from _whole(unit.router, unit.into, unit.out)
    elif isinstance(unit, DeltaNet | KimiDelta):
        yield _outputs("linear attention's key heads", unit.k.count, unit.q.projection, unit.k.projection)
        yield [Split("linear attention's value heads", unit.v.count, unit.out.weight, "inputs")]
    elif isinstance(unit, Mamba2):
        yield _outputs("Mamba groups", unit.b.count, unit.b.projection, unit.c.projection, copies=unit.b.count == 1)
        yield [Split("Mamba heads", unit.x.count, unit.out.weight, "inputs")]
    elif isinstance(unit, Mamba1):
        yield [Split("Mamba channels", unit.x.projection.width, unit.out.weight, "inputs")]
    elif isinstance(unit, LightningAttention):
        yield [Split("linear attention's heads", unit.count, unit.out.weight, "inputs")]
    elif isinstance(unit, ShortConv):
        yield [Split("convolution channels", unit.x.width, unit.out.weight, "inputs")]
    elif isinstance(unit, PerLayerInput):
        yield from _whole(unit.gate, unit.down)
    elif isinstance(unit, Embedding) and unit.positions:
        yield [Split("", 1, unit.positions, copies=True)]
