"""vLLM's runner, against a mock of the package and, in the Python that $ENGINECHECK_TEST_VLLM names, the real one."""

import json
import os
import shutil
from pathlib import Path

import pytest

import enginecheck
from enginecheck.runtimes.probing.process import EngineError, EngineProcess, scratch_folder
from enginecheck.runtimes.vllm.probe import RUNNER
from tests.support import fixture

PYTHON = os.environ.get("ENGINECHECK_TEST_VLLM")


@pytest.fixture
def mock(tmp_path, monkeypatch):
    """Runs checkpoints, and gives the last answer with the arguments of each `LLM`."""
    shutil.copy(Path(__file__).with_name("mock_vllm.py"), tmp_path / "vllm.py")

    def run(device, fault="", times=1):
        settings = {"PYTHONPATH": tmp_path, "MOCK_NOTES": tmp_path / "notes", "MOCK_DEVICE": device}
        for name, value in {**settings, "MOCK_FAULT": fault, "VLLM_NO_USAGE_STATS": "0"}.items():
            monkeypatch.setenv(name, str(value))
        with scratch_folder() as scratch, EngineProcess(RUNNER, scratch) as process:
            answers = [process.run(fixture("llama").parent, [5, 3, 7, 2, 4], 2) for _ in range(times)]
        return answers[-1], list(map(json.loads, (tmp_path / "notes").read_text().splitlines()))

    return run


def test_it_decodes_the_given_tokens_privately_and_runs_no_code(mock):
    answer, [told] = mock("cpu")
    assert (answer.version, answer.device, answer.precision) == ("0.0.1", "cpu", "float32")
    assert answer.logits[:, 1].tolist() == [5, 3, 7, 2, 4]
    assert answer.decoded[:, 1].tolist() == [107, 102, 104]
    assert told["trust_remote_code"] is False
    environment = told["environment"]
    assert (environment["VLLM_HOST_IP"], environment["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")
    assert environment["VLLM_CACHE_ROOT"].startswith(environment["TMPDIR"])


def test_a_gpu_runs_its_own_precision_and_each_model_in_a_new_process(mock):
    answer, [first, second] = mock("cuda", times=2)
    assert (answer.device, answer.precision, first["dtype"]) == ("cuda", "bfloat16", "auto")
    assert first["pid"] != second["pid"]


def test_a_model_without_float32_kernels_runs_in_16_bits(mock):
    answer, _ = mock("cpu", "float32")
    assert (answer.error, answer.precision) == (None, "bfloat16")


@pytest.mark.parametrize(("fault", "said"), [("refuses", "ValueError: head size 16"), ("aborts", "Abort")])
def test_an_objection_to_the_twin_is_an_answer(mock, fault, said):
    answer, _ = mock("cuda", fault)
    assert answer.stage == "load" and said in answer.error


@pytest.mark.parametrize(
    ("device", "fault", "said"),
    [
        ("", "", "finds no device"),
        ("cuda", "broken", "cannot run a plain Llama"),
        ("cuda", "starved", "out of memory"),
        ("cuda", "unsteerable", "cannot be made to decode"),
    ],
)
def test_a_broken_vllm_gives_no_verdict(mock, device, fault, said):
    with pytest.raises(EngineError, match=rf"(?s){said}.*pip install vllm"):
        mock(device, fault)


@pytest.mark.skipif(not PYTHON, reason="set ENGINECHECK_TEST_VLLM to a Python that has vLLM")
def test_real_vllm_computes_a_llama(tmp_path):
    config = json.loads((fixture("llama").parent / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "hidden_size": 256, "head_dim": 64}))
    assert not enginecheck.probe(tmp_path, "vllm", PYTHON, config_only=True).refusals
