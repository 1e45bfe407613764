"""Gemma 4 Unified with its embedders of images and sound."""

from dataclasses import replace

from enginecheck.families.known import gemma4

FAMILY = replace(gemma4.FAMILY, text="gemma4_unified_text", tower=None)
