"""What the matrices of a quantised model take, worked out from its config alone."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from math import ceil, prod

from enginecheck.loader.checkpoint import Checkpoint, TensorInfo
from enginecheck.loader.formats.declared import declared_scheme
from enginecheck.loader.formats.layout import Layout, Parts, Scheme
from enginecheck.loader.formats.parts import tiles
from enginecheck.loader.formats.schemes import declared_blocks
from enginecheck.loader.formats.types import REFUSED
from enginecheck.refusals import Findings

# transformers holds a router as a bare parameter, which quantisers pass over.
_ROUTER = re.compile(r"\.(gate|router(\.\w+)?|shared_expert_gate)$")
_BODIES = ("model.language_model.", "language_model.model.", "language_model.", "backbone.", "model.")
_BODY = re.compile(f"^({'|'.join(map(re.escape, _BODIES))})")


def declared_sizes(
    checkpoint: Checkpoint, matrices: Mapping[str, tuple[int, ...]], embeddings: Iterable[str], float_bytes: int
) -> dict[str, TensorInfo] | None:
    """Those of the `matrices` that the declared scheme quantises. None if it is one whose size is not known.

    `embeddings` names those that are looked up. An unstated scale takes `float_bytes`.
    """
    scheme, layouts = declared_layouts(checkpoint, matrices, embeddings)
    if scheme is None:
        return {}
    if layouts is None:
        return None
    size = cache(lambda layout, shape: _bytes(layout, shape, float_bytes))
    parts = cache(lambda layout: Parts({}, layout) if scheme.layouts else None)
    found = {}
    for name, layout in layouts.items():
        format = layout.name if scheme.layouts else REFUSED + scheme.name
        found[name] = TensorInfo(name, format, matrices[name], 0, 0, size(layout, matrices[name]), parts(layout))
    return found


def declared_layouts(
    checkpoint: Checkpoint, matrices: Mapping[str, tuple[int, ...]], embeddings: Iterable[str]
) -> tuple[Scheme | None, dict[str, Layout] | None]:
    """The declared scheme, and the layout of each of the `matrices` that it quantises, if that is known."""
    blocks = declared_blocks(checkpoint.config or {})
    scheme = declared_scheme(replace(checkpoint, findings=Findings()), blocks, floats_only=False)
    if not (scheme and (layouts := scheme.sized or scheme.layouts)):
        return scheme, None
    text = json.dumps(blocks, default=str).replace("\\", "")
    tables, spelled = set(embeddings), _spelling(text)
    found = {}
    for name, shape in matrices.items():
        module = name.removesuffix(".weight")
        if (name in tables and not scheme.embeddings) or _ROUTER.search(module):
            continue
        if len(shape) > 2:
            # Quantisers split a bank of experts into modules. These replace only the linear modules that are there.
            if scheme.name == "bitsandbytes" or (module != name and scheme.name != "MLX"):
                continue
            module = "{}.0.{}".format(*module.rpartition(".")[::2])
        elif name not in tables and "." not in module and module not in text:
            module = "lm_head"  # a head of another name, such as embed_out
        if own := layouts(spelled(module)):
            found[name] = own[0]
    return scheme, found


def _spelling(block: str) -> Callable[[str], str]:
    """Respells a module as the block's text does. A model has other names in a file than in transformers."""
    body = next((each for each in _BODIES if f"{each}layers" in block), None)
    head = "language_model.lm_head" if "language_model.lm_head" in block else "lm_head"
    mixture = "block_sparse_moe" if "block_sparse_moe" in block or ".mlp" not in block else "mlp"

    def spelled(module: str) -> str:
        if module.endswith("lm_head"):
            return head
        return (_BODY.sub(body, module) if body else module).replace("block_sparse_moe", mixture)

    return spelled


def _bytes(layout: Layout, shape: tuple[int, ...], float_bytes: int) -> int:
    *bank, rows, columns = shape
    count = tiles(rows, layout.tile[0]) * tiles(columns, layout.tile[1])
    zero = 0 if not layout.zeros else layout.bits / 8 if layout.zeros_are_packed else 1
    order = 4 * columns if layout.reordered or layout.name == "GPTQ" else 0
    values = rows * columns * layout.bits / 8
    sides = 16 if layout.packed and layout.format == "PACKED_INT" else 0  # weight_shape
    return prod(bank) * ceil(values + count * ((layout.scale_bytes or float_bytes) + zero) + order + sides)
