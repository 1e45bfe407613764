"""Fixtures as graphs with float weights, and text for them."""

from functools import cache

import gguf
import numpy as np

from enginecheck.examine.headers import examine
from enginecheck.repair.distill import Network
from tests.support import fixture, read_tensors


@cache
def model(name, spelling="gguf"):
    return Network(examine(fixture(name, spelling)).plan.graph, read_tensors(name, spelling))


def text(size=2048, seed=0):
    """Ids that are as unevenly common as words are."""
    return (np.random.default_rng(seed).zipf(1.3, size) % 72).tolist()


def matrices(source, format):
    return {name: format for name, shape in source.graph.weights.items() if len(shape) == 2 and shape[1] % 32 == 0}


def read_back(blocks, format):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[format])


def plainly_rounded(tensor, format):
    return read_back(gguf.quantize(tensor, gguf.GGMLQuantizationType[format]), format)


def written(source, result, formats):
    """The model that a reader of the result gets."""
    rounded = {name: read_back(blocks, formats[name]) for name, blocks in result.blocks.items()}
    return Network(source.graph, source.weights | rounded | result.floats)
