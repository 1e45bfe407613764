"""Qwen2.5-VL, which differs from Qwen2-VL only in its vision tower."""

from dataclasses import replace

from enginecheck.families.known import qwen2_vl

FAMILY = replace(qwen2_vl.FAMILY, text="qwen2_5_vl_text", tower="qwen2_5_vl")
