"""GPT-SW3: GPT-2 under another name."""

from dataclasses import replace

from enginecheck.families.known import gpt2

FAMILY = replace(gpt2.FAMILY, classes=("GPT2",), gguf=None)
