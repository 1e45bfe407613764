"""SmolVLM2, which on text and pictures is Idefics3."""

from enginecheck.families.known.idefics3 import FAMILY

__all__ = ["FAMILY"]
