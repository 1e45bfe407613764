"""What `load` puts off or leaves out in order to be quick, and the estimate of memory for short contexts."""

import json
import shutil
import subprocess
import sys

import pytest

from enginecheck import CheckpointError, TextError, check, load
from enginecheck.loader import open_checkpoint
from enginecheck.loader.weights import Weights
from tests.support import MODELS, copy_safetensors, fixture


@pytest.fixture
def chat(tmp_path):
    return shutil.copytree(MODELS / "llama-chat", tmp_path / "chat", ignore=shutil.ignore_patterns("*.gguf"))


@pytest.mark.parametrize("spelling", ["safetensors", "gguf"])
def test_token_ids_need_no_tokenizer_library(spelling):
    code = "import sys, enginecheck; enginecheck.load(sys.argv[1]).logits([1]); sys.exit('tokenizers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, fixture("llama-chat", spelling)], check=False).returncode == 0


def test_text_works_after_the_folder_is_deleted(chat):
    with load(chat) as kept:
        want, report = "".join(kept.generate("Hello", 8)), kept.report
    with load(chat) as engine:
        shutil.rmtree(chat)
        assert "".join(engine.generate("Hello", 8)) == want
        assert engine.report == report
        assert engine.tokenizer.chat_template


@pytest.mark.parametrize(
    ("name", "text", "code"),
    [
        ("chat_template.jinja", "{% if %}", "text.template-unusable"),
        ("tokenizer.json", json.dumps({"model": 1}), "text.tokenizer-unusable"),
    ],
)
def test_the_report_has_the_tokenizers_warnings_whenever_it_is_read(chat, name, text, code):
    (chat / name).write_text(text)
    with load(chat) as engine, load(chat, ignore=[code]) as waiving:
        shutil.rmtree(chat)
    assert [warning.code for warning in engine.report.warnings] == [code]
    assert [warning.code for warning in waiving.report.waived] == [code]
    with pytest.raises(TextError):
        engine.tokenizer.render([{"role": "user", "content": "Hello"}])


def test_a_header_that_changes_in_place_after_the_check_is_noticed(tmp_path):
    path = tmp_path / "model.gguf"
    data = fixture("llama", "gguf").read_bytes()
    path.write_bytes(data)
    checkpoint = open_checkpoint(path)
    path.write_bytes(data.replace(b"blk.0.ffn_up", b"blk.9.ffn_up"))
    with pytest.raises(CheckpointError, match="has changed since it was checked"):
        Weights(checkpoint)["blk.0.ffn_up.weight"]


@pytest.mark.parametrize("fits", [1, 40, 128, 700])
@pytest.mark.parametrize("asked", [8, 3000])
def test_the_longest_context_is_exact_on_either_side_of_a_step(tmp_path, fits, asked):
    source = copy_safetensors("llama", tmp_path, config={"max_position_embeddings": 4096})
    limit = check(source, context=fits).memory.total
    assert check(source, context=asked, memory=limit).memory.longest_context == fits
