"""Refusal kinds, the Report that holds them, and its output formats."""

from enginecheck.refusals.kinds import (
    Attention,
    EmbeddingScale,
    Ffn,
    Format,
    Limit,
    LogitSoftcap,
    MissingTensor,
    Mixer,
    Norm,
    Program,
    Refusal,
    Shape,
    UnreadTensor,
    Values,
)
from enginecheck.refusals.report import CheckpointError, Findings, Memory, Model, Notice, Refused, Report

__all__ = [
    "Attention",
    "CheckpointError",
    "EmbeddingScale",
    "Ffn",
    "Findings",
    "Format",
    "Limit",
    "LogitSoftcap",
    "Memory",
    "MissingTensor",
    "Mixer",
    "Model",
    "Norm",
    "Notice",
    "Program",
    "Refusal",
    "Refused",
    "Report",
    "Shape",
    "UnreadTensor",
    "Values",
]
