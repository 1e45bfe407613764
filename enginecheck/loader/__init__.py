"""Bytes -> Checkpoint: sources, both containers, and weight formats."""
