"""SigLIP, of which the engine computes the vision tower."""

from enginecheck.families.vision import clip, siglip_vision_model

FAMILY = clip.with_text_tower(siglip_vision_model.FAMILY, "vision_config")
