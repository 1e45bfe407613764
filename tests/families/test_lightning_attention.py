"""MiniMax's decay tables, which are absent from the published checkpoints and stored by `save_pretrained`."""

import numpy as np
import pytest

import enginecheck
from tests.support import copy_safetensors, fixture, recorded, relative_error

PREFIX = "model.layers.0.self_attn."


def tables(block=8):
    rate = (1 + 1e-5) * 0.25 ** np.arange(1, 5).reshape(4, 1, 1)
    places = np.arange(1, block + 1)[:, None]
    found = {"slope_rate": rate, "query_decay": np.exp(-rate * places), "key_decay": np.exp(-rate * (block - places))}
    found["diagonal_decay"] = np.tril(np.exp(-rate * abs(places - places.T)))[None]
    return {PREFIX + name: values.astype(np.float32) for name, values in found.items()}


@pytest.mark.parametrize("block", [8, 64])
def test_tables_that_agree_with_the_config_are_admitted(block, tmp_path):
    folder = copy_safetensors("minimax", tmp_path, config={"block_size": block}, tensors=tables(block))
    want = recorded("minimax")
    with enginecheck.load(folder) as engine:
        assert relative_error(engine.logits(want.ids), want.logits) < 3e-4


@pytest.mark.parametrize("name", tables())
@pytest.mark.parametrize(
    "edit", [lambda x: x * np.float32(1.001), lambda x: x.astype(np.float16), lambda x: x[..., None]]
)
def test_a_table_that_differs_is_refused(name, edit, tmp_path):
    stored = tables(64)
    stored[name] = edit(stored[name])
    report = enginecheck.check(copy_safetensors("minimax", tmp_path, config={"block_size": 64}, tensors=stored))
    assert [(each.code, each.tensor) for each in report.refusals] == [("tensor.unread", name)]


@pytest.mark.oracle
def test_the_tables_that_transformers_saves_are_admitted(tmp_path):
    from fixtures import reference

    reference.load(fixture("minimax").parent)[0].save_pretrained(tmp_path)
    assert PREFIX.encode() + b"diagonal_decay" in (tmp_path / "model.safetensors").read_bytes()
    assert enginecheck.check(tmp_path).refusals == ()
