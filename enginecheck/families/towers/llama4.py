"""Llama 4: a ViT with rope and a class token on each tile, then squares of patches joined, and three projections."""

from functools import partial

from enginecheck.families.blocks.stream import norm
from enginecheck.families.family import Norms
from enginecheck.families.towers.blocks import attention, layers, mlp, rope
from enginecheck.families.towers.builder import Tower, TowerBuilder
from enginecheck.program import TracedTensor
from enginecheck.program.towers import merge_patches, patch_positions


def projected(m: TowerBuilder, x: TracedTensor, role: str, inputs: str, outputs: int) -> TracedTensor:
    """The key `inputs` states the width of `x` once more."""
    projection, key = m.projection(role, outputs, m.config.size(inputs)), m.config.path(inputs)
    if projection.weight.size() == x.size():
        return projection(x)
    m.misfit(f"{key} is {projection.weight.size()}, and the rows that it stands for have {x.size()} values", key)
    m.inert[m.name(f"{role}.weight")] = outputs, projection.weight.size()
    return x


def forward(m: TowerBuilder) -> TracedTensor:
    c = m.config
    x = m.linear(m.patches(c.size("num_channels"), "last"), "patch_embedding.linear", m.hidden)
    table = m.weight("positional_embedding_vlm", m.fix_size(extra=1), m.hidden)
    x = norm(
        m, x + patch_positions(m.grid, table, m.weight("class_embedding", m.hidden), "table", "last"), "layernorm_pre"
    )
    mixer = partial(attention, rotary=rope(m, "adjacent", kinds=("default",)))
    x = norm(m, layers(m, x, mixer, partial(mlp, function="gelu"))[-1], "layernorm_post")
    size = max(round(1 / (ratio := c.positive("pixel_shuffle_ratio"))), 1)
    if size * ratio != 1 or m.side % size:
        m.misfit(f"a pixel_shuffle_ratio of {ratio:g} joins no whole squares of patches", c.path("pixel_shuffle_ratio"))
    x = projected(
        m,
        merge_patches(x, m.grid, size, first=1),
        "vision_adapter.mlp.fc1",
        "intermediate_size",
        c.size("projector_input_dim"),
    )
    x = projected(m, x.gelu(), "vision_adapter.mlp.fc2", "projector_output_dim", c.size("projector_output_dim"))
    return projected(m, x.gelu(), m.projector("linear_1"), "vision_output_dim", m.text.hidden)


TOWER = Tower(
    forward,
    "llama4",
    outer={"image_token_index": 200092},
    outer_aliases={"image_token_id": "image_token_index"},
    defaults={"hidden_size": 768, "num_hidden_layers": 34, "num_attention_heads": 16, "num_channels": 3}
    | {"intermediate_size": 5632, "vision_output_dim": 7680, "image_size": 448, "patch_size": 14, "rope_theta": 10000.0}
    | {"pixel_shuffle_ratio": 0.5, "projector_input_dim": 4096, "projector_output_dim": 4096},
    inert=(
        "hidden_act",
        "norm_eps",
        "vision_feature_select_strategy",
        "vision_feature_layer",
        "multi_modal_projector_bias",
    ),
    norms=Norms("layer", 1e-5, bias=True),
    names={
        "layers": "model.layers",
        "layer_norm1": "input_layernorm",
        "layer_norm2": "post_attention_layernorm",
        "self_attn.out_proj": "self_attn.o_proj",
    },
    bodies=("vision_model.", "model.vision_model."),
    heads=("multi_modal_projector.", "model.multi_modal_projector."),
)
