"""XLM-RoBERTa: RoBERTa with another tokenizer."""

from dataclasses import replace

from enginecheck.families.encoders import roberta

FAMILY = replace(roberta.FAMILY, defaults={**roberta.FAMILY.defaults, "vocab_size": 30522})
