"""Qwen4 with its vision tower, which is left out."""

from dataclasses import replace

from enginecheck.families.known import qwen3_5

FAMILY = replace(qwen3_5.FAMILY, text="qwen4_text", tower=None)
