"""Qwen2-VL: a ViT with rope on a picture of any size, whose tokens keep their rows and columns in the text's rope."""

from functools import partial

from enginecheck.families.blocks.stream import norm
from enginecheck.families.config import Config
from enginecheck.families.family import Norms
from enginecheck.families.towers.blocks import attention, convolved, layers, mlp, rope
from enginecheck.families.towers.builder import Tower, TowerBuilder
from enginecheck.program import TracedTensor
from enginecheck.program.towers import merge_patches


def embedding(m: TowerBuilder, bias: bool = False) -> TracedTensor:
    """A picture is a video of equal frames, which are traced as further channels."""
    frames = m.config.size("temporal_patch_size")
    return convolved(m, m.patches(m.config.size("num_channels") * frames), "patch_embed.proj", bias, frames)


def merged(m: TowerBuilder, x: TracedTensor) -> TracedTensor:
    return merge_patches(x, m.grid, m.config.size("spatial_merge_size"))


def projected(m: TowerBuilder, x: TracedTensor, first: str, second: str) -> TracedTensor:
    width, key = m.config.size("out_hidden_size"), m.config.path("out_hidden_size")
    if width != m.text.hidden:
        m.misfit(f"{key} is {width}, and the language model's width {m.text.hidden}", key)
    return m.linear(m.linear(x, first, x.size(), bias=True).gelu(), second, width, bias=True)


def sections(m: TowerBuilder, default: tuple[int, ...]) -> tuple[Config, list[int], int]:
    """The text's rope block, its `mrope_section`, and the number of its pairs."""
    given = m.text.memo.get("rope block") or Config({}, {})
    block = Config(given.values, {"mrope_section": default}, given.prefix)
    sizes = list(block.items("mrope_section"))
    if len(sizes) < 3 or not all(type(each) is int and 0 <= each < 1 << 16 for each in sizes):
        raise block.invalid("mrope_section", "a list of 3 whole numbers")
    return block, sizes, next((node.attrs["rope"].dims // 2 for node in m.text_graph if node.op == "rope"), 0)


def merger(m: TowerBuilder, x: TracedTensor) -> TracedTensor:
    block, sizes, pairs = sections(m, (16, 24, 24))
    if sum(sizes) != pairs:
        m.misfit(f"mrope_section adds up to {sum(sizes)}, and a head has {pairs} pairs", block.path("mrope_section"))
    m.splice = m.splice._replace(axes=tuple(axis % 3 for axis, size in enumerate(sizes) for _ in range(size)))
    return projected(m, merged(m, norm(m, x, "merger.ln_q")), "merger.mlp.0", "merger.mlp.2")


def forward(m: TowerBuilder) -> TracedTensor:
    x, width = embedding(m), int(m.hidden * m.config.positive("mlp_ratio"))
    mixer = partial(attention, rotary=rope(m, "halves"), fused=True)
    return merger(m, layers(m, x, mixer, partial(mlp, width=max(width, 1)))[-1])


BASE = {"depth": 32, "num_heads": 16, "in_channels": 3, "patch_size": 14, "spatial_merge_size": 2}
BASE |= {"temporal_patch_size": 2, "hidden_size": 3584, "rope_theta": 10000}

TOWER = Tower(
    forward,
    "qwen2_vl",
    outer={"image_token_id": 151655},
    defaults={**BASE, "embed_dim": 1280, "mlp_ratio": 4, "hidden_act": "quick_gelu"},
    inert=("in_chans", "spatial_patch_size", "tokens_per_second"),
    keys={"hidden_size": "embed_dim", "out_hidden_size": "hidden_size", "num_channels": "in_channels"},
    aliases={"num_attention_heads": "num_heads", "num_hidden_layers": "depth"},
    norms=Norms("layer", 1e-6, bias=True),
    names={
        "layers": "blocks",
        "layer_norm1": "norm1",
        "layer_norm2": "norm2",
        "self_attn": "attn",
        "self_attn.out_proj": "attn.proj",
    },
    bodies=("visual.", "model.visual."),
)
