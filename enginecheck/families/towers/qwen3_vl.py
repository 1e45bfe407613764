"""Qwen3-VL: Qwen2-VL's tower with learned positions. Some layers also feed the text's first layers (DeepStack)."""

from dataclasses import replace
from functools import partial

from enginecheck.families.blocks.stream import norm
from enginecheck.families.towers import qwen2_vl
from enginecheck.families.towers.blocks import attention, layers, rope, side_by_side
from enginecheck.families.towers.builder import TowerBuilder
from enginecheck.families.towers.qwen2_vl import merged, projected
from enginecheck.program import TracedTensor
from enginecheck.program.towers import patch_positions


def deepstack(m: TowerBuilder, states: list[TracedTensor]) -> list[TracedTensor]:
    """In the order of the tower's layers. Those that no layer of the text takes are left out."""
    listed = m.config.items("deepstack_visual_indexes") if m.config.knows("deepstack_visual_indexes") else ()
    features = []
    for layer in [layer for layer in range(m.depth) if layer in listed][: m.text.depth]:
        module = f"deepstack_merger_list.{listed.index(layer)}"
        x = norm(m, merged(m, states[layer + 1]), f"{module}.norm")
        features.append(projected(m, x, f"{module}.linear_fc1", f"{module}.linear_fc2"))
    if spare := "|".join(map(str, range(len(listed)))):
        m.left_out[rf".*visual\.deepstack_merger_list\.({spare})\."] = "DeepStack mergers that no layer uses"
    return features


def forward(m: TowerBuilder, sections: tuple[int, ...] = (24, 20, 20)) -> TracedTensor:
    x, table = (
        qwen2_vl.embedding(m, bias=True),
        m.weight("pos_embed.weight", m.config.size("num_position_embeddings"), m.hidden),
    )
    x = x + patch_positions(m.grid, table, None, "bilinear", "none")
    states = layers(m, x, partial(attention, rotary=rope(m, "halves"), fused=True))
    rows = projected(m, merged(m, norm(m, states[-1], "merger.norm")), "merger.linear_fc1", "merger.linear_fc2")
    more, (_, sizes, pairs) = deepstack(m, states), qwen2_vl.sections(m, sections)
    # The axes take turns, until those of the rows and columns have had their share.
    axes = tuple(pair % 3 if pair // 3 < sizes[pair % 3] else 0 for pair in range(pairs))
    m.splice = m.splice._replace(axes=axes, deepstack=len(more))
    return side_by_side(iter([rows, *more]))


BASE = {**qwen2_vl.BASE, "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
BASE |= {"out_hidden_size": 3584, "num_position_embeddings": 2304}

TOWER = replace(
    qwen2_vl.TOWER,
    forward=forward,
    defaults={**BASE, "hidden_act": "gelu_pytorch_tanh", "deepstack_visual_indexes": (8, 16, 24)},
    keys={"num_channels": "in_channels"},
    names={**qwen2_vl.TOWER.names, "mlp.fc1": "mlp.linear_fc1", "mlp.fc2": "mlp.linear_fc2"},
    bodies=("model.visual.", "visual.", "model.model.visual."),
)
