"""Gemma 3: SigLIP, then squares of patches averaged and projected. A picture's tokens all see each other."""

from math import isqrt

from enginecheck.families.blocks.stream import epsilon, norm
from enginecheck.families.towers import siglip
from enginecheck.families.towers.blocks import attending_layers
from enginecheck.families.towers.builder import Tower, TowerBuilder
from enginecheck.program import TracedTensor
from enginecheck.program.towers import merge_patches


def forward(m: TowerBuilder) -> TracedTensor:
    x = norm(m, siglip.siglip(m)[-1], "post_layernorm")
    size = m.side // isqrt(m.outer.size("mm_tokens_per_image"))
    if not size:
        m.misfit(f"mm_tokens_per_image is more than the {m.limit} patches of a picture", "mm_tokens_per_image")
        size = 1
    marks = m.token("boi_token_id"), m.token("eoi_token_id")
    m.splice = m.splice._replace(marks=marks, unmasked=attending_layers(m), longest=(m.side // size) ** 2)
    gain = m.weight(m.projector("mm_soft_emb_norm.weight"), m.hidden) + 1
    x = merge_patches(x, m.grid, size, "mean").rms_norm(gain, epsilon(m))
    return x.linear(m.weight(m.projector("mm_input_projection_weight"), m.hidden, m.text.hidden).t())


TOWER = Tower(
    forward,
    "gemma3",
    outer={"image_token_index": 262144, "boi_token_index": 255999, "eoi_token_index": 256000}
    | {"mm_tokens_per_image": 256},
    outer_aliases={f"{name}_token_id": f"{name}_token_index" for name in ("image", "boi", "eoi")},
    types={"siglip_vision_model": siglip.SIGLIP},
    defaults={},
    inert=siglip.INERT,
    norms=siglip.NORMS,
    names=siglip.NAMES,
    bodies=siglip.BODIES,
    heads=siglip.HEADS,
    left_out=siglip.POOLING,
)
