"""Ollama's runner, against a mock of the program and, where it is installed, the real one."""

import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import enginecheck
from enginecheck.runtimes.ollama.checkpoints import copy_gguf, write_plain_llama
from enginecheck.runtimes.ollama.probe import RUNNER
from enginecheck.runtimes.probing.process import EngineError, EngineProcess, scratch_folder
from tests.support import GgufFile, copy_safetensors, fixture

LLAMA = fixture("llama").parent
IDS = [5, 6, 7, 8, 9]
real = pytest.mark.skipif(not shutil.which("ollama"), reason="needs `ollama` on the PATH")


@pytest.fixture
def mock(tmp_path, monkeypatch):
    """Starts the runner in a Python that has the mock beside it, and so before any real `ollama`."""
    python, program = tmp_path / "python", tmp_path / "ollama"
    python.symlink_to(sys.executable)
    program.write_text(f"#!/bin/sh\nexec '{sys.executable}' '{Path(__file__).with_name('mock_ollama.py')}' \"$@\"\n")
    program.chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(Path(np.__file__).parents[1]))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("MOCK_NOTES", str(tmp_path / "notes"))

    @contextmanager
    def started(fault=""):
        monkeypatch.setenv("MOCK_FAULT", fault)
        with scratch_folder() as scratch, EngineProcess(RUNNER, scratch, str(python)) as process:
            yield process

    return started


def notes(folder, key):
    return [line[key] for line in map(json.loads, (folder / "notes").read_text().splitlines()) if key in line]


def test_each_position_is_asked_for_from_an_empty_cache_and_then_through_it(mock, tmp_path):
    with mock() as process:
        answer = process.run(LLAMA, IDS, 3)
    assert (answer.version, answer.device, answer.precision) == ("0.0.1", "gpu", "quantised")
    assert answer.logits[:, 1].tolist() == [-7, -8, -9, -10]
    assert answer.decoded[:, 1].tolist() == [-9, -10]
    assert answer.logits.shape == (4, 72) and np.isnan(answer.logits[:, 20:]).all()
    prompts = notes(tmp_path, "ids")
    assert prompts == [[0], IDS[:2], [0], IDS[:3], [0], IDS[:4], [0], IDS, [0], IDS[:3], IDS[:4], IDS]


def test_the_server_is_private_and_leaves_nothing(mock, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    monkeypatch.setenv("OLLAMA_NO_CLOUD", "0")
    with mock() as process:
        process.ask()
    [told] = notes(tmp_path, "environment")
    assert (told["OLLAMA_HOST"], told["OLLAMA_NO_CLOUD"]) == ("127.0.0.1:0", "1")
    assert Path(told["OLLAMA_MODELS"]).parent == Path(told["HOME"])
    assert not Path(told["HOME"]).exists()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("refuses", "error loading model: invalid n_rot"),
        ("panics", "panic: index out of range"),
        ("traps", "SIGFPE: floating-point exception"),
    ],
)
def test_an_objection_is_quoted_from_the_log_and_the_next_checkpoint_runs(mock, tmp_path, fault, said):
    (tmp_path / "plain").mkdir()
    with mock(fault) as process:
        answer = process.run(LLAMA, IDS, 3)
        assert answer.stage == "load" and answer.error.endswith(said)
        assert process.run(write_plain_llama(tmp_path / "plain"), IDS, 3).error is None


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("ends", "no backend"),
        ("broken", "cannot run a plain Llama"),
        ("starved", "more system memory"),
        ("adds-bos", "2 tokens of a prompt of 1"),
    ],
)
def test_a_broken_ollama_gives_no_verdict(mock, fault, said):
    with mock(fault) as process, pytest.raises(EngineError, match=said):
        process.run(LLAMA, IDS, 3)


def test_an_absent_ollama_gives_the_install_hint(mock, tmp_path):
    (tmp_path / "ollama").unlink()
    with mock() as process, pytest.raises(EngineError, match=r"no `ollama` on the PATH\nInstall Ollama"):
        process.ask()


@pytest.mark.parametrize("name", ["llama-q4_0", "llama-chat", "gpt_oss"])
def test_a_gguf_changes_only_its_tokenizer(name, tmp_path):
    size = copy_gguf(fixture(name, "gguf"), tmp_path / "copy.gguf")
    before, after = GgufFile(fixture(name, "gguf")), GgufFile(tmp_path / "copy.gguf")
    assert len(before.tensors["token_embd.weight"]) == size
    assert after.metadata["tokenizer.ggml.tokens"][17] == "<017>"
    np.testing.assert_equal(after.tensors, before.tensors)
    others = [{key: file.metadata[key] for key in file.metadata if "tokenizer" not in key} for file in (before, after)]
    assert others[0] == others[1]


@real
def test_real_ollama_computes_gemma():
    assert not enginecheck.probe(fixture("gemma"), "ollama").refusals


@real
def test_real_ollama_computes_a_gguf():
    assert not enginecheck.probe(fixture("qwen3", "gguf"), "ollama").refusals


@real
def test_real_ollama_ignores_an_activation(tmp_path):
    report = enginecheck.probe(copy_safetensors("gemma", tmp_path, config={"hidden_act": "relu"}), "ollama")
    assert [(each.code, each.key) for each in report.refusals] == [("probe.ignored-key", "hidden_act")]
