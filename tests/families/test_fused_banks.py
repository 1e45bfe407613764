"""Only some of llama.cpp's architectures load the experts' gate and up as one tensor."""

import numpy as np
import pytest

import enginecheck
from tests import support


@pytest.mark.parametrize(
    ("name", "loads"), [("deepseek_v3", True), ("qwen3_next", True), ("qwen3_moe", False), ("glm4_moe", False)]
)
def test_a_fused_bank_is_admitted_where_llama_cpp_loads_it(name, loads, tmp_path):
    stored, changes = support.read_tensors(name, "gguf"), {}
    for gate in (key for key in stored if "ffn_gate_exps" in key):
        up, both = (gate.replace("gate", other) for other in ("up", "gate_up"))
        changes |= {both: np.concatenate([stored[gate], stored[up]], 1), gate: support.REMOVE, up: support.REMOVE}
    assert enginecheck.check(support.copy_gguf(name, tmp_path, tensors=changes), "llama.cpp").admitted == loads
