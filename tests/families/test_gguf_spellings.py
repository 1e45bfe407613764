"""GGUF files that llama.cpp does not load: unknown architectures, and draft blocks in one without them."""

import pytest

from enginecheck import check
from tests.support import REMOVE, GgufFile, copy_gguf, fixture


def as_architecture(name, architecture):
    metadata = GgufFile(fixture(name, "gguf")).metadata
    old = f"{metadata['general.architecture']}."
    own = {key: value for key, value in metadata.items() if key.startswith(old)}
    new = {f"{architecture}.{key.removeprefix(old)}": value for key, value in own.items()}
    return {"metadata": dict.fromkeys(own, REMOVE) | new | {"general.architecture": architecture}}


def test_an_unknown_architecture_is_not_told_to_pass_a_config(tmp_path):
    (refusal,) = check(copy_gguf("llama", tmp_path, **as_architecture("llama", "magic"))).refusals
    assert (refusal.code, "--config" in refusal.message + refusal.remedy) == ("program.unknown-family", False)


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_moe", "gemma2", "mamba2"])
def test_draft_blocks_in_an_architecture_that_has_none(tmp_path, name):
    key = f"{GgufFile(fixture(name, 'gguf')).metadata['general.architecture']}.nextn_predict_layers"
    assert [each.key for each in check(copy_gguf(name, tmp_path, metadata={key: 1})).refusals] == [key]
    assert check(copy_gguf(name, tmp_path, metadata={key: 0})).admitted


def test_a_number_of_chosen_experts_that_differs_by_layer(tmp_path):
    key = "qwen3moe.expert_used_count"
    assert [each.key for each in check(copy_gguf("qwen3_moe", tmp_path, metadata={key: [3, 1]})).refusals] == [key]
    assert check(copy_gguf("qwen3_moe", tmp_path, metadata={key: [2, 2]})).admitted
