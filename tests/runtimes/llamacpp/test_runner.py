"""llama.cpp's runner. The tests of its logits need llama-cpp-python, and those of the converter $LLAMA_CPP_SOURCE."""

import os
from importlib.util import find_spec

import pytest

import enginecheck
from enginecheck.runtimes.llamacpp.probe import RUNNER
from enginecheck.runtimes.probing.agreement import row_errors
from enginecheck.runtimes.probing.process import EngineError, EngineProcess, scratch_folder
from tests.support import REMOVE, copy_gguf, copy_safetensors, fixture, recorded

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
real = pytest.mark.skipif(not find_spec("llama_cpp"), reason="needs llama-cpp-python")

# Keeps the converter's interface, and objects with what its stand-in vocabulary wrote.
CONVERTER = """
import sys
from unittest.mock import Mock

class ModelBase:
    gguf_writer = Mock()
    def write(self):
        self.set_vocab()

class Model(ModelBase):
    def set_vocab(self):
        raise NotImplementedError("the pre-tokenizer is not known")

def main():
    Model().write()
    {last}
"""


def run(checkpoint, ids=(3, 4, 5), converter=None):
    with scratch_folder() as scratch, EngineProcess(RUNNER, scratch, options={"converter": converter}) as process:
        return process.run(checkpoint, ids, len(ids) // 2)


@pytest.fixture
def mocks(tmp_path, monkeypatch):
    (tmp_path / "llama_cpp.py").write_text("__version__ = '0.0.1'")
    (tmp_path / "transformers.py").write_text("AutoConfig = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path


def test_the_converter_is_given_a_vocabulary_and_its_objection_is_an_answer(mocks):
    last = "raise ValueError(Model.gguf_writer.add_token_list.call_args[0][0][-1])"
    (mocks / "convert_hf_to_gguf.py").write_text(CONVERTER.format(last=last))
    answer = run(fixture("llama").parent, converter=str(mocks))
    assert (answer.version, answer.stage, answer.error) == ("0.0.1", "load", "ValueError: <071>")


@pytest.mark.parametrize(
    ("text", "said"),
    [(CONVERTER.format(last="import no_such_module"), "no_such_module"), ("", "must name llama.cpp's convert_hf")],
    ids=["lacks a module", "another script"],
)
def test_a_broken_converter_gives_no_verdict(mocks, text, said):
    (mocks / "convert.py").write_text(text)
    with pytest.raises(EngineError, match=said):
        run(fixture("llama").parent, converter=str(mocks / "convert.py"))


def test_a_broken_library_gives_the_install_hint(mocks):
    (mocks / "llama_cpp.py").write_text("raise OSError('libllama.so is missing')")
    with pytest.raises(EngineError, match=r"(?s)libllama.so is missing.*pip install llama-cpp-python"):
        run(fixture("llama", "gguf"))


@real
@pytest.mark.parametrize("name", ["llama", "llama-q4_0", "mamba2"])
def test_real_logits_are_those_of_the_widened_file(name):
    want = recorded(name)
    answer = run(fixture(name, "gguf"), want.ids)
    assert (len(answer.logits), len(answer.decoded)) == (28, 14)
    assert max(row_errors(want.llama_cpp, rows).max() for rows in (answer.logits, answer.decoded)) < 1e-4


@real
def test_a_real_objection_is_quoted(tmp_path):
    answer = run(copy_gguf("llama", tmp_path, tensors={"blk.0.ffn_down.weight": REMOVE}))
    assert answer.stage == "load" and "blk.0.ffn_down.weight" in answer.error


@real
@pytest.mark.oracle
@pytest.mark.skipif(not SOURCE, reason="set LLAMA_CPP_SOURCE")
def test_the_real_converter_drops_a_window(tmp_path):
    source = copy_safetensors("mistral", tmp_path, config={"sliding_window": 7})
    report = enginecheck.probe(source, "llama.cpp", converter=SOURCE)
    assert [(each.code, each.key) for each in report.refusals] == [("probe.ignored-key", "sliding_window")]
