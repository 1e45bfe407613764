"""A model's program: traced tensors, their ops, and the Graph that holds them. Nothing here imports NumPy at first."""

from enginecheck.program.attributes import Buckets, Mask, Rope, Routing, Temperature
from enginecheck.program.graph import Graph, trace
from enginecheck.program.shapes import ACTIVATIONS, Dim, Dims, ShapeError
from enginecheck.program.tensor import Relative, TracedTensor, Tracer

__all__ = [
    "ACTIVATIONS",
    "Buckets",
    "Dim",
    "Dims",
    "Graph",
    "Mask",
    "Relative",
    "Rope",
    "Routing",
    "ShapeError",
    "Temperature",
    "TracedTensor",
    "Tracer",
    "trace",
]
