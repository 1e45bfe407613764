"""Rope in the families whose config has a block for each kind of layer, into which transformers merges nothing."""

from collections.abc import Mapping
from typing import Any

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.families.blocks.rope import Rotary, block, from_block
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config


def defaults(blocks: Mapping[str, Mapping[str, Any] | None] | None = None) -> dict[str, Any]:
    """A family's defaults for the rope keys, with the `blocks` that stand for an absent `rope_parameters`."""
    return {"rope_parameters": blocks, "rope_scaling": None}


def _blocks(m: Builder) -> Config:
    if "ropes" not in m.memo:
        key = "rope_scaling" if m.config.block("rope_scaling") else "rope_parameters"
        m.memo["ropes"] = every = block(m, m.config.block(key) or m.config.defaults[key] or {}, key)
        every.read.update(dict.fromkeys((FULL, SLIDING)))
    found: Config = m.memo["ropes"]
    return found


def rope_of(m: Builder, kind: str, size: int, partial: bool = False) -> Rotary | None:
    """The rope of one kind of layer, or None if its block is null."""
    c, every = m.config, _blocks(m)
    if every.get(kind) is None:
        return None
    if ("rope", kind, size) not in m.memo:
        p = block(m, every.block(kind), every.path(kind).removeprefix(c.prefix))
        p.outer = every
        share = "partial_rotary_factor"
        # transformers copies the outer one in only once it has built a scaled rope, so its effect depends on order.
        if not p.given(share) and c.given(share) and c.get(share) not in (None, 1):
            raise c.invalid(share, f"stated in {every.path(kind)}")
        if not partial and p.number(share, 1.0) != 1 and p.text("rope_type") != "proportional":
            raise p.invalid(share, "1 in this family")
        m.memo["rope", kind, size] = from_block(m, p, size, partial)
    rotary: Rotary = m.memo["rope", kind, size]
    return rotary


def required_rope(m: Builder, kind: str, size: int, partial: bool = False) -> Rotary:
    """The same in a family that has no layers without rope."""
    rotary = rope_of(m, kind, size, partial)
    if rotary is None:
        raise _blocks(m).invalid(kind, "an object")
    return rotary
