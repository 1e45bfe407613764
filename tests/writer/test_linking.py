"""Where only the config changes, the output has the source's own weight files."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import enginecheck
from tests.repair.support import contents
from tests.support import copy_safetensors, read_tensors, recorded, relative_error


def sharded(folder, metadata=None):
    copy_safetensors("llama", folder)
    (folder / "model.safetensors").unlink()
    tensors = read_tensors("llama")
    files = {name: f"part{place % 2}.safetensors" for place, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: np.array(tensors[name]) for name in files if files[name] == file}, folder / file, metadata)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def is_llama(folder):
    with enginecheck.load(folder) as engine:
        return relative_error(engine.logits(recorded("llama").ids), recorded("llama").logits) < 1e-4


def test_the_weights_are_linked_and_not_run(tmp_path):
    source = copy_safetensors("llama", tmp_path / "source")
    before, steps = contents(source), set()
    result = enginecheck.fix(source, tmp_path / "out", progress=lambda what, *_: steps.add(what))
    assert [each.code for each in result.rewrites] == ["fix.rope"]
    assert (tmp_path / "out/model.safetensors").samefile(source / "model.safetensors")
    assert (result.measured.relative_error, "Verifying" in steps, contents(source)) == (0, False, before)
    assert is_llama(tmp_path / "out")


def test_they_are_copied_where_no_link_can_be_made(tmp_path, monkeypatch):
    def link(*_, **__):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", link)
    source = copy_safetensors("llama", tmp_path / "source")
    enginecheck.fix(source, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()


def test_shards_replace_an_earlier_output_s_one_file(tmp_path):
    out = copy_safetensors("qwen3", tmp_path / "out")
    enginecheck.fix(sharded(tmp_path / "source"), out, force=True)
    assert sorted(each.name for each in out.glob("*.safetensors")) == [
        f"model-0000{number}-of-00002.safetensors" for number in (1, 2)
    ]
    assert is_llama(out)


def test_replacing_the_output_leaves_the_source_alone(tmp_path):
    source = copy_safetensors("llama", tmp_path / "source")
    before = contents(source)
    enginecheck.fix(source, tmp_path / "out")
    enginecheck.fix(copy_safetensors("phi3", tmp_path / "other"), tmp_path / "out", "minimal", force=True)
    assert contents(source) == before


def test_a_file_of_another_framework_is_written_anew(tmp_path):
    result = enginecheck.fix(sharded(tmp_path / "source", {"format": "np"}), tmp_path / "out")
    assert (result.measured.tokens, (tmp_path / "out/model.safetensors").exists()) == (32, True)


@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        ({"extra_special_tokens": ["<a>"]}, {"additional_special_tokens": ["<a>"]}),
        ({"tokenizer_class": "TokenizersBackend"}, {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ({"extra_special_tokens": {"image_token": "<a>"}}, {"extra_special_tokens": {"image_token": "<a>"}}),
    ],
)
def test_the_tokenizer_s_settings_are_those_that_transformers_4_loads(tmp_path, saved, wanted):
    source = copy_safetensors("llama", tmp_path / "source")
    (source / "tokenizer_config.json").write_text(json.dumps(saved))
    enginecheck.fix(source, tmp_path / "out", "transformers-4", ignore=["target.unmeasured"])
    assert json.loads((tmp_path / "out/tokenizer_config.json").read_text()) == wanted
