"""Bytes -> Checkpoint: sources, both containers, and weight formats."""

from enginecheck.loader.checkpoint import Checkpoint, Progress, TensorInfo
from enginecheck.loader.opening import expand_source, open_adapter, open_checkpoint, open_config

__all__ = ["Checkpoint", "Progress", "TensorInfo", "expand_source", "open_adapter", "open_checkpoint", "open_config"]
