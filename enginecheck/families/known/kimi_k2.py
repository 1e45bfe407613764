"""Kimi K2: DeepSeek-V3 under another `model_type`. transformers reads it as that, but only inside Kimi K2.5."""

from dataclasses import replace

from enginecheck.families.known import deepseek_v3

FAMILY = replace(deepseek_v3.FAMILY, classes=("DeepseekV3",), gguf=None)
