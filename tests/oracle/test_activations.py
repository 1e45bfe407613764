"""Every name of an activation that a config may give, against live transformers."""

import pytest

import enginecheck
from enginecheck.families.blocks.ffn import _ACTIVATIONS
from tests.support import TOLERANCE, copy_safetensors, recorded, relative_error

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize("name", _ACTIVATIONS)
def test_an_activation_matches_transformers(name, tmp_path):
    from fixtures import reference

    folder, ids = copy_safetensors("llama", tmp_path, config={"hidden_act": name}), recorded("llama").ids
    want = reference.single_pass(reference.load(folder)[0], ids)
    for backend in ("numpy", "native"):
        with enginecheck.load(folder, backend=backend) as engine:
            assert relative_error(engine.logits(ids), want) < TOLERANCE
