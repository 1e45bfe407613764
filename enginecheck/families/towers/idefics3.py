"""Idefics3 and SmolVLM: SigLIP on each tile, then squares of patches joined and projected."""

from enginecheck.families.blocks.stream import norm
from enginecheck.families.towers import siglip
from enginecheck.families.towers.builder import Tower, TowerBuilder
from enginecheck.program import TracedTensor
from enginecheck.program.towers import merge_patches


def forward(m: TowerBuilder) -> TracedTensor:
    x, size = norm(m, siglip.siglip(m, "nearest")[-1], "post_layernorm"), m.outer.size("scale_factor")
    if m.side % size:
        m.misfit(f"scale_factor is {size}, and no divisor of the {m.side} patches along a side", "scale_factor")
    return m.linear(merge_patches(x, m.grid, size), m.projector("modality_projection.proj"), m.text.hidden)


TOWER = Tower(
    forward,
    "idefics3",
    outer={"image_token_id": 128257, "scale_factor": 2},
    defaults={**siglip.SIGLIP, "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    norms=siglip.NORMS,
    names=siglip.NAMES,
    bodies=("model.vision_model.", "vision_model.", "model.model.vision_model."),
    heads=("model.connector.", "connector.", "model.model.connector."),
)
