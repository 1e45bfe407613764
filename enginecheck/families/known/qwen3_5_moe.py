"""Qwen3.5 with experts and its vision tower."""

from dataclasses import replace

from enginecheck.families.known import qwen3_5

# Under the further prefix, transformers does not merge experts that are stored one by one.
FAMILY = replace(qwen3_5.FAMILY, text="qwen3_5_moe_text", more_bodies=())
