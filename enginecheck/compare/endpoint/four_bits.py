"""A checkpoint's weights rounded to 4 bits, to measure how far quantisation can move this model's logprobs."""

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.formats.blocks import Blocks
from enginecheck.loader.stored import Stored
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.lowering.admission import roles
from enginecheck.lowering.units.base import name_of

_BLOCK = 32
_VALUES_AT_ONCE = 1 << 20


class FourBitWeights(Weights):
    """Rounds each matrix when it is asked for. Embeddings, the head and routers stay, as in most quantisers."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        super().__init__(checkpoint)
        uses = list(roles(plan.graph))
        routers = [node.inputs[0] for node in plan.graph if node.op == "route"]
        kept = {name_of(node.inputs[1]) for node in routers if node and node.op == "linear" and node.inputs[1]}
        vocabulary = plan.graph.output.size()
        matrices = {name for role, names, _ in uses if role == "matrix" for name in names} - kept
        self._rounded = {name for name in matrices if vocabulary != checkpoint.tensors[name].shape[0]}
        self._transposed = {name for _, names, transposed in uses if transposed for name in names}
        self._made: dict[str, Stored] = {}

    def __getitem__(self, name: str) -> Stored:
        if name not in self._rounded:
            return super().__getitem__(name)
        if name not in self._made:
            original = super().__getitem__(name)
            # The engine reads blocks only by whole rows, so other matrices keep their rounded values as floats.
            packed = name not in self._transposed and original.columns % _BLOCK == 0
            step = max(_VALUES_AT_ONCE // original.columns, 1)
            bands = (original.decode(slice(start, start + step)) for start in range(0, original.rows, step))
            raw = np.concatenate([_rounded(band, packed) for band in bands])
            self._made[name] = Blocks("Q4_0" if packed else "F16", raw, original.columns)
            original.release()
        return self._made[name]


def _rounded(values: NDArray[np.float32], packed: bool) -> NDArray[np.uint8]:
    """Rows of Q4_0 or F16. There are 7 steps to a block's largest value, not Q4_0's 8, so a Q4_0 source moves too."""
    rows, columns = values.shape
    blocks = np.pad(values, ((0, 0), (0, -columns % _BLOCK))).reshape(rows, -1, _BLOCK)
    scales = (np.abs(blocks).max(-1, keepdims=True) / 7).astype("<f2")
    codes = np.rint(blocks / np.where(scales > 0, scales, 1).astype(np.float32)).clip(-7, 7)
    if not packed:
        return np.ascontiguousarray((codes * scales).reshape(rows, -1)[:, :columns], "<f2").view(np.uint8)
    nibbles = (codes + 8).astype(np.uint8)
    pairs = nibbles[..., : _BLOCK // 2] | nibbles[..., _BLOCK // 2 :] << 4
    return np.concatenate([scales.view(np.uint8), pairs], -1).reshape(rows, -1)
