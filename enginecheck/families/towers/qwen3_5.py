"""Qwen3.5: Qwen3-VL's tower without DeepStack."""

from dataclasses import replace
from functools import partial

from enginecheck.families.towers import qwen3_vl

TOWER = replace(
    qwen3_vl.TOWER,
    forward=partial(qwen3_vl.forward, sections=(11, 11, 10)),
    outer={"image_token_id": 248056},
    defaults={**qwen3_vl.BASE, "hidden_act": "gelu_pytorch_tanh"},
    inert=("deepstack_visual_indexes",),
)
