"""Distillation: a rewritten or quantised model learns the original's distribution on a text."""

from enginecheck.repair.distill.grids import FORMATS, quantize
from enginecheck.repair.distill.models import Network, Score, divergence, require_gradients
from enginecheck.repair.distill.run import Distilled, distill
from enginecheck.repair.distill.settings import DistillError, DistillSettings, Event
from enginecheck.repair.distill.windows import windows

__all__ = [
    "FORMATS",
    "DistillError",
    "DistillSettings",
    "Distilled",
    "Event",
    "Network",
    "Score",
    "distill",
    "divergence",
    "quantize",
    "require_gradients",
    "windows",
]
