"""A GGUF's rope over several axes, on text."""

import math
from dataclasses import replace

from enginecheck.families.blocks.rope import Rotary, rope
from enginecheck.families.builder import Builder

KEYS: dict[str, str | None] = {"mrope_section": "rope.dimension_sections"}


def has_sections(m: Builder) -> bool:
    """Whether a GGUF turns the sections on, in an architecture that may do without."""
    c = m.config
    return bool(m.gguf) and c.given("mrope_section") and all(c.numbers("mrope_section", 4, least=0)[:2])


def sectioned_rope(m: Builder, interleaved: bool, partial: bool = False) -> Rotary:
    """Plain rope, since text has one position on three axes. llama.cpp leaves the pairs of the fourth at position 0."""
    rotary = rope(m, partial=partial)
    if not m.gguf:
        return rotary
    sections = m.config.numbers("mrope_section", 4, least=0)
    if math.inf in sections or not any(sections[:3]):
        raise m.config.invalid("mrope_section", "a list of 4 finite numbers, the first three not all 0")
    if "still pairs" not in m.memo:
        places = (pair % (int(sum(sections)) or 1) for pair in range(min(rotary.rope.dims // 2, 1 << 16)))
        ends = [3 * each for each in sections[:3]] if interleaved else [sum(sections[:3])] * 3
        m.memo["still pairs"] = tuple(pair for pair, place in enumerate(places) if place >= ends[place % 3])
    return rotary._replace(rope=replace(rotary.rope, still=m.memo["still pairs"]))
