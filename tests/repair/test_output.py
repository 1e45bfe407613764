"""Nothing is lost: the source stays, and the output appears whole or not at all."""

import json
import signal
import subprocess
import sys

import pytest

import enginecheck
from enginecheck.cli import invoke
from enginecheck.repair import tensors
from tests.repair.support import contents
from tests.support import copy_safetensors, fixture

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")
KILLED = """import os, signal, sys, enginecheck
kill = lambda what, done, total: what == "Writing" and 2 * done > total and os.kill(os.getpid(), signal.SIGKILL)
enginecheck.fix(*sys.argv[1:], "minimal", force=True, progress=kill)"""
FULL = """import resource, sys, enginecheck.cli
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
sys.exit(enginecheck.cli.invoke(["fix", sys.argv[1], "-o", sys.argv[2], "--target", "minimal"]))"""


def child(code, *arguments):
    return subprocess.run([sys.executable, "-B", "-c", code, *arguments], capture_output=True, text=True, check=False)


@posix
def test_a_kill_leaves_the_old_output_and_the_next_run_clears_up(tmp_path):
    output = copy_safetensors("llama", tmp_path / "out")
    before = contents(output)
    assert child(KILLED, fixture("granite"), output).returncode == -signal.SIGKILL
    assert contents(output) == before
    assert [path for path in tmp_path.rglob("*.safetensors") if path.parent != output] == []
    enginecheck.fix(fixture("granite"), output, "minimal", force=True)
    assert list(tmp_path.iterdir()) == [output]


@posix
def test_a_full_disk_leaves_nothing(tmp_path):
    done = child(FULL, fixture("granite", "gguf"), tmp_path / "out.gguf")
    assert (done.returncode, "cannot write" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


@posix
def test_two_runs_do_not_share_an_output(tmp_path):
    def second(what, done, total):
        if what == "Writing" and done == total:
            with pytest.raises(enginecheck.FixError, match="another process"):
                enginecheck.fix(fixture("llama"), tmp_path / "out")

    assert enginecheck.fix(fixture("llama"), tmp_path / "out", progress=second).written


def test_an_output_that_computes_something_else_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "scaled", lambda tensor, *_: tensor)
    with pytest.raises(enginecheck.FixError, match="not kept"):
        enginecheck.fix(fixture("granite"), tmp_path / "out", "minimal")
    assert list(tmp_path.iterdir()) == []


def test_force_replaces_a_checkpoint_and_keeps_other_files(tmp_path):
    output = copy_safetensors("llama-chat", tmp_path / "out")
    (output / "notes.txt").write_text("mine")
    with pytest.raises(enginecheck.FixError, match="--force"):
        enginecheck.fix(fixture("llama"), output)
    enginecheck.fix(fixture("llama"), output, force=True)
    assert ((output / "notes.txt").read_text(), (output / "tokenizer.json").exists()) == ("mine", False)
    (output / "photos").mkdir()
    with pytest.raises(enginecheck.FixError, match="photos"):
        enginecheck.fix(fixture("llama"), output, force=True)


@posix
@pytest.mark.parametrize("place", ["source", "source/fixed", "source/config.json", ".", "link", "link/fixed"])
def test_the_source_is_never_the_output(place, tmp_path):
    source = copy_safetensors("llama", tmp_path / "source")
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    with pytest.raises(enginecheck.FixError, match="never changed"):
        enginecheck.fix(source, tmp_path / place, force=True)
    assert contents(source) == before


@pytest.mark.parametrize(
    ("name", "flags", "code", "want"),
    [
        ("granite", [], 0, {"verdict": "admitted", "written": True, "exact": True}),
        ("granite", ["--dry-run"], 0, {"verdict": "admitted", "written": False, "measured": None}),
        ("gemma", ["--approximate", "--max-kl", "0"], 1, {"verdict": "refused", "written": False, "exact": False}),
        ("gemma2", [], 1, {"verdict": "refused", "written": False, "rewrites": []}),
        ("absent", [], 2, {"verdict": "unreadable", "written": False}),
    ],
)
def test_the_command(name, flags, code, want, tmp_path, capfd):
    line = ["fix", str(fixture(name)), "--target", "minimal", "-o", str(tmp_path / "out"), "--force", *flags]
    assert invoke([*line, "--format", "json"]) == code
    found = json.loads(capfd.readouterr().out)
    assert want.items() <= found.items()
    assert (tmp_path / "out").exists() == want["written"]
    assert invoke(line) == code
    shown = " ".join("".join(capfd.readouterr()).split())
    assert all(each["message"] in shown for each in (*found["rewrites"], *found["refusals"]))
