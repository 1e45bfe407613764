"""`enginecheck probe`, with runner commands that behave and misbehave."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import enginecheck
from tests import support

ROOT = Path(__file__).parents[2]
EXAMPLE = shlex.join([sys.executable, str(ROOT / "examples" / "runner.py")])
LLAMA = support.fixture("llama")
WRITE = "import json, sys; ids = json.load(open(sys.argv[2]))['ids']; json.dump({}, open(sys.argv[3], 'w'))"


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """The folder for temporary files, which every test must leave empty."""
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr("tempfile.tempdir", None)
    yield folder
    assert not list(folder.iterdir())


def python(code):
    return shlex.join([sys.executable, "-c", code])


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def test_the_example_is_admitted_with_evidence_in_every_format(cli, tmp_path):
    source = support.copy_safetensors("llama", tmp_path / "source", config={"auto_map": {"AutoConfig": "a.B"}})
    outputs = [f"-o{name}={name}" for name in ("text", "markdown", "junit", "sarif")]
    result = cli("probe", source, "--engine=mine", "--runner", EXAMPLE, "--format=json", "--keep=twin", *outputs)
    evidence = result.json["evidence"]
    assert (evidence["engine"], evidence["version"]) == ("mine", enginecheck.__version__)
    assert evidence["error"] < 1e-4 and not [each for each in result.json["refusals"] if "probe" in each["code"]]
    for name in ("text", "markdown", "junit", "sarif"):
        assert "float32" in (tmp_path / name).read_text()
    assert "auto_map" not in (tmp_path / "twin" / "config.json").read_text()
    assert cli("verify", "twin", "--logits", "twin/engine.npz").code == 0


def test_keep_takes_no_folder_that_has_files(cli, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("mine")
    for place in ("mine", "mine/config.json"):
        result = cli("probe", LLAMA, "--runner", EXAMPLE, "--keep", place)
        assert result.code == 2 and place in result.err
    assert (tmp_path / "mine" / "config.json").read_text() == "mine"


def test_status_3_is_a_refusal_with_the_engines_words(cli):
    result = cli("probe", LLAMA, "--runner", "sh -c 'echo loading; echo no such \x1b[2Jmodel >&2; exit 3'")
    assert result.code == 1 and "it: no such \\x1b[2Jmodel" in result.words and "\x1b" not in result.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--engine=mlx", "--python=/no/python"], ["/no/python", "pip install mlx-lm"]),
        (["--engine=transformers", "--python=/bin/echo"], ["ended with status 0", "pip install torch transformers"]),
        (["--runner=no-such-command"], ["no-such-command cannot be started"]),
        (["--runner", "sh -c 'echo last words; kill -KILL $$'"], ["last words", "status -9"]),
        (["--runner", "sh -c 'echo rubbish | tee $2'"], ["rubbish", "no .npz or JSON"]),
        (["--runner", "sh -c 'sleep 60'", "--timeout=0.2"], ["within 0.2 s"]),
        (["--runner", python(WRITE.format("{'ids': ids, 'logits': [[0, 1]]}"))], ["logits for 2 tokens"]),
        (["--runner", python(WRITE.format("{'ids': [1], 'logits': [[0, 1]]}"))], ["not those of the input"]),
        (["--runner", python(WRITE.format("{'ids': ids, 'logits': [[0] * 512] * 999}"))], ["shape [999, 512]"]),
    ],
)
def test_an_engine_that_gives_no_logits_gives_no_verdict(cli, arguments, words):
    result = cli("probe", LLAMA, *arguments, "--format=json")
    assert (result.code, result.json["error_code"], result.json["refusals"]) == (2, "probe.engine", [])
    assert all(each in result.json["error"] for each in words), result.json["error"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([LLAMA], "give --engine"),
        ([LLAMA, "--engine=tgi"], "choose from transformers"),
        ([support.fixture("llama", "gguf"), "--engine=mlx"], "this is gguf"),
        ([LLAMA, "--engine=mlx", "--timeout=nan"], "timeout"),
        ([LLAMA, "--runner="], "one whole command"),
    ],
)
def test_wrong_usage_is_named(cli, arguments, words):
    result = cli("probe", *arguments)
    assert result.code == 2 and words in result.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_no_process_outlives_an_interrupt(tmp_path, number):
    mark = tmp_path / "pid"
    runner = shlex.join(["sh", "-c", f"trap '' TERM; sleep 60 & echo $! >{mark}.new; mv {mark}.new {mark}; wait"])
    command = [sys.executable, "-m", "enginecheck", "probe", LLAMA, "--runner", runner]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job inherits SIG_IGN)
    with subprocess.Popen(command, preexec_fn=restore) as process:
        while not mark.exists() and process.poll() is None:
            time.sleep(0.02)
        os.kill(process.pid, number)
    assert process.returncode == 128 + number and not is_running(int(mark.read_text()))
