"""Qwen2.5-VL: Qwen2-VL's tower with RMSNorm, a gated MLP, and windows in most layers."""

from dataclasses import replace
from functools import partial

from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.family import Norms
from enginecheck.families.towers import qwen2_vl
from enginecheck.families.towers.blocks import attention, layers, rope
from enginecheck.families.towers.builder import TowerBuilder
from enginecheck.program import TracedTensor


def mixer(m: TowerBuilder, x: TracedTensor) -> TracedTensor:
    c = m.config
    merge = c.size("spatial_merge_size")
    window = c.size("window_size") // merge // c.size("patch_size") * merge
    if not window:
        raise c.invalid("window_size", "at least one square of merged patches")
    whole = m.layer in c.items("fullatt_block_indexes")
    return attention(m, x, rope(m, "halves"), fused=True, window=None if whole else window)


def forward(m: TowerBuilder) -> TracedTensor:
    return qwen2_vl.merger(m, layers(m, qwen2_vl.embedding(m), mixer, partial(gated_ffn, bias=True))[-1])


TOWER = replace(
    qwen2_vl.TOWER,
    forward=forward,
    defaults={**qwen2_vl.BASE, "hidden_act": "silu", "intermediate_size": 3420, "out_hidden_size": 3584}
    | {"window_size": 112, "fullatt_block_indexes": (7, 15, 23, 31)},
    keys={"num_channels": "in_channels"},
    norms=Norms(eps=1e-6),
)
