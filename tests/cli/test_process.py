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

from tests.cli.documents import valid_json, valid_sarif
from tests.loader.server import serving
from tests.support import MODELS, fixture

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


def test_the_actions_script(tmp_path):
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    assert not any("${{" in step.get("run", "") for step in action["runs"]["steps"])
    step = action["runs"]["steps"][-1]
    for name in ("llama", "gemma2"):
        shutil.copy(fixture(name, "gguf"), tmp_path / f"my {name}.gguf")
    inputs = dict.fromkeys(action["inputs"], "") | {"strict": "false", "targets": "minimal\n", "sarif": "r.sarif"}
    inputs["sources"] = "  my *.gguf\r\n\n$(touch ran)\n--version\n"
    environment = {name: inputs.get(value.split()[1].removeprefix("inputs.")) for name, value in step["env"].items()}
    environment |= {
        "PYTHON": sys.executable,
        "RUNNER_TEMP": ".",
        "GITHUB_OUTPUT": "out",
        "GITHUB_STEP_SUMMARY": "summary",
    }
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], cwd=tmp_path, env=os.environ | environment)
    outputs = dict(line.split("=", 1) for line in (tmp_path / "out").read_text().splitlines())
    assert (done.returncode, outputs["exit-code"], (tmp_path / "ran").exists()) == (2, "2", False)
    reports = valid_json((tmp_path / outputs["report"]).read_text())["reports"]
    assert {each["source"]: each["verdict"] for each in reports} == {
        "my gemma2.gguf": "refused",
        "my llama.gguf": "admitted",
        "$(touch ran)": "unreadable",
        "--version": "unreadable",
    }
    assert "1 admitted, 1 refused, 2 unreadable" in (tmp_path / "summary").read_text("utf-8")
    assert valid_sarif((tmp_path / "r.sarif").read_text())["results"]


def test_each_hook_checks_the_files_that_it_picks(cli):
    for hook in yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text()):
        files = [path for path in (MODELS / "gemma2").iterdir() if re.search(hook["files"], path.as_posix())]
        command = shlex.split(hook["entry"])[1:]
        assert (cli(*command, *files).code, cli(*command, "--target", "minimal", *files).code) == (0, 1)
