"""OLMo 3: OLMo 2 with a window in three layers of four, and a rope for each kind of layer."""

from enginecheck.families.blocks.layers import FULL, SLIDING, patterned_window
from enginecheck.families.blocks.rope import by_layer_type, head_size
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import olmo2
from enginecheck.program import TracedTensor

_THETA = 5e5


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    window = patterned_window(m, period=4)
    thetas = {FULL: m.config.get("rope_theta"), SLIDING: _THETA}  # the top-level theta misses layers with a window
    return olmo2.attend(m, x, by_layer_type(m, SLIDING if window else FULL, head_size(m), thetas), window)


FAMILY = Family(
    lambda m: olmo2.forward(m, mixer),
    defaults={**olmo2.FAMILY.defaults, "rope_theta": _THETA, "sliding_window": 4096, "layer_types": None},
)
