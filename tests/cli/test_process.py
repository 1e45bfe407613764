"""What only a real process shows: pipes, terminals, signals, encodings, imports, and the scripts that call it."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from enginecheck.cli.defaults import Defaults
from tests.cli.documents import valid_json, valid_sarif
from tests.cli.registries import put
from tests.loader.server import serving
from tests.support import MODELS, copy_safetensors, fixture

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses signals, terminals and bash")

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "enginecheck"]
REFUSED = [MODELS / "gemma2", "--target", "minimal"]


def test_a_plain_check_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], *REFUSED], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert (done.returncode, "click" in imported) == (1, True)
    assert imported.isdisjoint({"numpy", "rich", "gguf", "tokenizers", "jinja2", "huggingface_hub", "pydantic", "ssl"})


def test_a_closed_pipe_keeps_the_verdict():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, MODELS / "llama"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, and any bytes in a file name")
def test_a_full_disk_and_an_ascii_terminal(tmp_path):
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*COMMAND, MODELS / "llama"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, b"cannot write to standard output" in done.stderr) == (2, True)
    file = shutil.copy(fixture("llama", "gguf"), tmp_path / os.fsdecode(b"\xff\xc3\xa9.gguf"))
    done = subprocess.run(
        [*COMMAND, file, *REFUSED], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (done.returncode, done.stderr) == (1, b"")
    assert "x refused" in done.stdout.decode("ascii")


def test_a_terminal_gets_progress_and_an_interrupt_ends_every_job(request):
    import pty

    # A shell starts a background job with SIGINT ignored, and a child would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    screen, terminal = pty.openpty()
    release, shown = threading.Event(), b""
    with serving(MODELS / "llama") as server:
        server.intercept = lambda _: release.wait(30)
        command = [*COMMAND, "-j", "2", f"{server.url}/model.gguf", f"{server.url}/model.safetensors"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
        ) as run:
            os.close(terminal)
            try:
                while b"Checking" not in shown:
                    shown += os.read(screen, 4096)
                run.send_signal(signal.SIGINT)
                assert (run.wait(15), run.stdout.read()) == (130, b"")
            finally:
                run.kill()
                release.set()
    with suppress(OSError):
        shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert b"Traceback" not in shown


def run_action(folder, **inputs):
    """The exit code and the outputs of the Action's last step."""
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    assert not any("${{" in step.get("run", "") for step in action["runs"]["steps"])
    step = action["runs"]["steps"][-1]
    inputs = dict.fromkeys(action["inputs"], "") | {name.replace("_", "-"): value for name, value in inputs.items()}
    assert inputs.keys() == action["inputs"].keys()
    environment = {name: inputs.get(value.split()[1].removeprefix("inputs.")) for name, value in step["env"].items()}
    # The step's -I drops PYTHONPATH, and these sources need not be the installed ones.
    python = put(folder / "python", f'#!/bin/sh\nshift\nexec {shlex.quote(sys.executable)} "$@"')
    python.chmod(0o755)
    environment |= {"PYTHON": str(python), "PYTHONPATH": str(ROOT), "RUNNER_TEMP": "."}
    environment |= {"GITHUB_OUTPUT": "out", "GITHUB_STEP_SUMMARY": "summary"}
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], cwd=folder, env=os.environ | environment)
    outputs = dict(line.split("=", 1) for line in (folder / "out").read_text().splitlines())
    assert outputs["exit-code"] == str(done.returncode)
    return done.returncode, valid_json((folder / outputs["report"]).read_text())


def test_the_actions_script(tmp_path):
    for name in ("llama", "gemma2"):
        shutil.copy(fixture(name, "gguf"), tmp_path / f"my {name}.gguf")
    sources = "  my *.gguf\r\n\n$(touch ran)\n--version\n"
    code, document = run_action(tmp_path, sources=sources, strict="false", targets="minimal\n", sarif="r.sarif")
    assert (code, (tmp_path / "ran").exists()) == (2, False)
    assert {each["source"]: each["verdict"] for each in document["reports"]} == {
        "my gemma2.gguf": "refused",
        "my llama.gguf": "admitted",
        "$(touch ran)": "unreadable",
        "--version": "unreadable",
    }
    assert "1 admitted, 1 refused, 2 unreadable" in (tmp_path / "summary").read_text("utf-8")
    assert valid_sarif((tmp_path / "r.sarif").read_text())["results"]


def test_the_action_gates_a_tree(tmp_path):
    copy_safetensors("mistral", tmp_path / "m/a"), put(tmp_path / "m/old/broken.gguf")
    inputs = {"sources": "m", "recursive": "true", "exclude": "old\n", "targets": "minimal", "raise": "text.no-*"}
    inputs |= {"fail_on": "target, checkpoint", "memory": "1GiB", "base": str(MODELS / "mistral"), "jobs": "2"}
    assert run_action(tmp_path, **inputs, baseline="false", json="base.json")[0] == 1
    code, document = run_action(tmp_path, **inputs, baseline="base.json")
    (report,) = document["reports"]
    assert (code, report["fail_on"], report["raise"]) == (0, ["checkpoint", "target"], ["text.no-tokenizer"])
    assert "0 new, 3 known" in (tmp_path / "summary").read_text("utf-8")


def test_the_action_has_an_input_for_each_setting():
    text = (ROOT / "action.yml").read_text()
    flags = {name.replace("_", "-") for name in Defaults._fields} - {"format", "raised"} | {"raise"}
    assert [flag for flag in flags if not re.search(rf"each_line --{flag}=|switch {flag} ", text)] == []


def test_each_hook_checks_the_files_that_it_picks(cli):
    for hook in yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text()):
        files = [path for path in (MODELS / "gemma2").iterdir() if re.search(hook["files"], path.as_posix())]
        command = shlex.split(hook["entry"])[1:]
        assert (cli(*command, *files).code, cli(*command, "--target", "minimal", *files).code) == (0, 1)
