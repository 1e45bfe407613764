"""The helpers that other tests rest on, against the safetensors and gguf packages."""

import gguf
import numpy as np
import safetensors

from tests import support
from tests.support import REMOVE

NORM, HEAD = "model.norm.weight", "lm_head.weight"


def test_relative_error_fails_what_cannot_be_compared():
    assert support.relative_error([3.0, 5.0], [3.0, 4.0]) == 0.2
    assert support.relative_error([np.nan, 4.0], [3.0, 4.0]) == np.inf
    assert support.relative_error([[3.0, 4.0]], [3.0, 4.0]) == np.inf


def test_edits_reach_inside_and_leave_the_original():
    config = {"a": 1, "b": {"c": 2, "d": 3}}
    assert support.edited(config, {"a": REMOVE, "b.c": None, "e.f": 4}) == {"b": {"c": None, "d": 3}, "e": {"f": 4}}
    assert config == {"a": 1, "b": {"c": 2, "d": 3}}


def test_a_safetensors_copy_changes_only_what_it_is_told_to(tmp_path):
    extra = np.arange(3, dtype=np.int32)
    support.copy_safetensors("llama", tmp_path, tensors={NORM: REMOVE, "extra": extra}, rename={HEAD: "head"})
    want = dict(safetensors.deserialize(support.fixture("llama").read_bytes()))
    del want[NORM]
    want |= {"head": want.pop(HEAD), "extra": {"dtype": "I32", "shape": [3], "data": extra.tobytes()}}
    assert dict(safetensors.deserialize((tmp_path / "model.safetensors").read_bytes())) == want


def test_an_unedited_gguf_copy_is_the_converters_file(tmp_path):
    for name in ("llama-chat", "llama-q4_0", "gemma4_text"):
        assert support.copy_gguf(name, tmp_path).read_bytes() == support.fixture(name, "gguf").read_bytes()


def test_a_gguf_copy_takes_edits(tmp_path):
    metadata = {"llama.block_count": 3, "llama.rope.freq_base": REMOVE, "llama.list": [0.5, 2.0]}
    reader = gguf.GGUFReader(support.copy_gguf("llama", tmp_path, metadata=metadata, tensors={"output.weight": REMOVE}))
    assert reader.fields["llama.block_count"].contents() == 3
    assert reader.fields["llama.list"].contents() == [0.5, 2.0]
    assert "llama.rope.freq_base" not in reader.fields
    assert "output.weight" not in [tensor.name for tensor in reader.tensors]


def test_both_spellings_decode_to_the_same_values():
    assert np.array_equal(support.read_tensors("llama")[HEAD], support.read_tensors("llama", "gguf")["output.weight"])
