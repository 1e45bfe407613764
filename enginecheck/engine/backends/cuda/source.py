"""The kernels' source, put together into modules: one for each format of weights, and one for all the rest."""

import re
from importlib.resources import files
from typing import Any, get_args

import numpy as np

from enginecheck.engine.backends.cuda.formats import DEVICE_FORMATS
from enginecheck.engine.calls import Activation

OPTIONS = ("--std=c++17",)

WARP = 32
PAGE = 128  # the positions in a page of the cache: a multiple of WARP
SLIDING = 1 << 40  # added to the offset of a cache that lies in the sliding caches' pages
BAND = 4  # the rows of a matrix that one block multiplies
TILE = 4  # the tokens that it multiplies them by, unless there is only one
ACTIVATIONS: tuple[str, ...] = get_args(Activation)

GENERAL = "general"
MODULES = (GENERAL, *DEVICE_FORMATS)

PART = np.dtype([(field, np.int64) for field in ("weights", "bias", "out", "rows")])  # as in matrices.cu
_TYPES: dict[str, Any] = {
    "int": np.int32,
    "i64": np.int64,
    "float": np.float32,
    "Part": lambda fields: np.array([fields], PART),  # CuPy passes an array of one element by value
}


def source(module: str) -> str:
    """The text to compile."""
    if module == GENERAL:
        constants = f"constexpr int PAGE = {PAGE}; constexpr long long SLIDING = {SLIDING}; "
        constants += f"enum {{ {', '.join(ACTIVATIONS).upper()} }};"
        parts = [*map(_read, ("rows.cu", "attention.cu", "recurrent.cu", "sparse.cu"))]
    else:
        constants = f"constexpr int BAND = {BAND}, TILE = {TILE};"
        parts = [_read("formats.cuh"), f"using Format = {module};", _read("matrices.cu")]
    return "\n".join([constants, _read("common.cuh"), *parts])


def signatures(text: str) -> dict[str, tuple[Any, ...]]:
    """For each kernel, what makes each argument into its parameter's type. CuPy passes them on unchecked."""
    return {
        name: tuple(np.uint64 if "*" in each else _TYPES[each.split()[0]] for each in parameters.split(","))
        for name, parameters in re.findall(r"^KERNEL (\w+)\(([^)]*)\)", text, re.MULTILINE)
    }


def _read(name: str) -> str:
    return f'#line 1 "{name}"\n' + (files(__package__) / "kernels" / name).read_text("utf-8")
