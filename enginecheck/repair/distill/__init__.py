"""Distillation: a rewritten or quantised model learns the original's distribution on a text."""

from enginecheck.repair.distill.grids import FORMATS, quantize
from enginecheck.repair.distill.models import Divergence, Model, divergence, require_gradients
from enginecheck.repair.distill.run import Distilled, distill
from enginecheck.repair.distill.settings import DistillError, Event, Settings
from enginecheck.repair.distill.windows import windows

__all__ = [
    "FORMATS",
    "DistillError",
    "Distilled",
    "Divergence",
    "Event",
    "Model",
    "Settings",
    "distill",
    "divergence",
    "quantize",
    "require_gradients",
    "windows",
]
