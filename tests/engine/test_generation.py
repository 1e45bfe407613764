"""Every fixture's session against each step of transformers' `generate`, run by the class in `architectures`."""

import pytest

from tests import support
from tests.support import copy_safetensors, decode, fixture_names, load_for, recorded, relative_error

pytestmark = pytest.mark.oracle

# Shorter than every window, chunk, temperature floor and original context of the fixtures. The 28 ids pass them all.
PREFIX = 3


def assert_generates_alike(name, folder, count=None):
    import torch
    import transformers

    from fixtures import reference, shrink  # noqa: F401  (it tells transformers how kimi_k2 stores its experts)

    reference.quiet()
    declared = getattr(transformers, support.read_config(name)["architectures"][0])
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = declared.from_pretrained(
        folder, dtype=torch.float32, generation_config=transformers.GenerationConfig(), **eager
    )
    ids = recorded(name).ids[:count]
    want = reference.decoded(model, ids, PREFIX)
    for backend in support.BACKENDS:
        with load_for(folder / "model.safetensors", len(ids), backend=backend, context=count) as engine:
            errors = map(relative_error, decode(engine, ids, PREFIX), want)
        assert max(errors) < support.tolerance(model.state_dict()), backend


@pytest.mark.parametrize("name", fixture_names())
def test_every_fixture(name):
    assert_generates_alike(name, support.MODELS / name)


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_an_indexer_that_takes_every_key(name, tmp_path):
    folder = copy_safetensors(name, tmp_path, config={"index_topk": 12})
    assert_generates_alike(name, folder, 12)
