"""SigLIP and CLIP, as the towers that several families share."""

from enginecheck.families.blocks.stream import LAYER_NORM, norm
from enginecheck.families.towers.blocks import convolved, layers
from enginecheck.families.towers.builder import TowerBuilder
from enginecheck.families.vision import clip_vision_model, siglip_vision_model
from enginecheck.program import TracedTensor, towers

SIGLIP, CLIP = siglip_vision_model.FAMILY.defaults, clip_vision_model.FAMILY.defaults
NORMS, NAMES = LAYER_NORM, {"layers": "encoder.layers"}
INERT = ("vision_use_head", "projection_dim", "initializer_factor", "vocab_size")

# LLaVA's names, which transformers also gives to Gemma 3 and Mistral 3.
_STARTS = ("", "model.", "model.model.")
BODIES = tuple(f"{start}vision_tower.{inner}" for start in _STARTS for inner in ("vision_model.", ""))
HEADS = tuple(f"{start}multi_modal_projector." for start in _STARTS)
POOLING = {r".*vision_tower\.(vision_model\.)?head\.": "the tower's pooled embedding"}


def siglip(m: TowerBuilder, positions: towers.Positions = "table") -> list[TracedTensor]:
    """The hidden states, without the final norm."""
    x = convolved(m, m.patches(m.config.size("num_channels")), "embeddings.patch_embedding", True)
    table = m.weight("embeddings.position_embedding.weight", m.fix_size(), m.hidden)
    return layers(m, x + towers.patch_positions(m.grid, table, None, positions, "none"))


def clip(m: TowerBuilder) -> list[TracedTensor]:
    """The hidden states."""
    x = convolved(m, m.patches(m.config.size("num_channels"), "first"), "embeddings.patch_embedding", False)
    table = m.weight("embeddings.position_embedding.weight", m.fix_size(extra=1), m.hidden)
    x = x + towers.patch_positions(m.grid, table, m.weight("embeddings.class_embedding", m.hidden), "table", "first")
    return layers(m, norm(m, x, "pre_layrnorm"))
