"""Checkpoint -> Graph. A family is a claim about a checkpoint's program; recorded logits are what proves it."""

from enginecheck.families.registry import ARCHITECTURES, FAMILIES
from enginecheck.families.tracing import Traced, trace_checkpoint

__all__ = ["ARCHITECTURES", "FAMILIES", "Traced", "trace_checkpoint"]
